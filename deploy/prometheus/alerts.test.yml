# Each trouble fires its own alert, with the owner, and no other: promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a silent producer
    interval: 1m
    input_series:
      - { series: 'weirline_producer_silence_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 3600x40 }
      - { series: 'weirline_consumer_lag_records{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 0x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineProducerSilent",owner="ops"}', value: 1 }]
  - name: no brokers
    interval: 1m
    input_series:
      - { series: 'weirline_broker_reachable{group="g",owner="ops",instance="a"}', values: 0x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineBrokersLost",owner="ops"}', value: 1 }]
  - name: no leader
    interval: 1m
    input_series:
      - { series: 'weirline_broker_offline_partitions{group="g",owner="ops",instance="a",topic="t"}', values: 2x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlinePartitionsOffline",owner="ops"}', value: 1 }]
  - name: a dead broker of three
    interval: 1m
    input_series:
      - { series: 'weirline_broker_under_replicated_partitions{group="g",owner="ops",instance="a",topic="t"}', values: 4x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineUnderReplicated",owner="ops"}', value: 1 }]
  - name: the last member gone
    interval: 1m
    input_series:
      - { series: 'weirline_consumer_ready{group="g",owner="ops",instance="a"}', values: 1x10 stale }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineNoMembers",owner="ops"}', value: 1 }]
  - name: a stall
    interval: 1m
    input_series:
      - { series: 'weirline_consumer_state{group="g",owner="ops",instance="a",topic="t",partition="0",state="stalled"}', values: 1x40 }
      - { series: 'weirline_consumer_lag_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 900x40 }
      - { series: 'weirline_consumer_catch_up_seconds{group="g",owner="ops",instance="a"}', values: 9999x40 }
      - { series: 'weirline_sink_in_flight{group="g",owner="ops",instance="a"}', values: 0x40 }
      - { series: 'weirline_sink_concurrency{group="g",owner="ops",instance="a"}', values: 64x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineStalled",owner="ops"}', value: 1 }]
  - name: a rebalance storm
    interval: 1m
    input_series:
      - { series: 'weirline_consumer_rebalances_total{group="g",owner="ops",instance="a"}', values: 0+2x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineRebalancing",owner="ops"}', value: 1 }]
  - name: too few members
    interval: 1m
    input_series:
      - { series: 'weirline_consumer_lag_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 900x40 }
      - { series: 'weirline_consumer_catch_up_seconds{group="g",owner="ops",instance="a"}', values: 9999x40 }
      - { series: 'weirline_sink_in_flight{group="g",owner="ops",instance="a"}', values: 3x40 }
      - { series: 'weirline_sink_concurrency{group="g",owner="ops",instance="a"}', values: 64x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineFallingBehind",owner="ops"}', value: 1 }]
  - name: retention closing in
    interval: 1m
    input_series:
      - { series: 'weirline_consumer_retention_left_seconds{group="g",owner="ops",instance="a"}', values: 3600x40 }
      - { series: 'weirline_consumer_lag_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 90000x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineRetentionNear",owner="ops"}', value: 1 }]
  - name: a stuck record
    interval: 1m
    input_series:
      - { series: 'weirline_consumer_state{group="g",owner="ops",instance="a",topic="t",partition="0",state="stalled"}', values: 1x40 }
      - { series: 'weirline_consumer_lag_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 900x40 }
      - { series: 'weirline_consumer_catch_up_seconds{group="g",owner="ops",instance="a"}', values: 9999x40 }
      - { series: 'weirline_consumer_blocked_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 0+60x40 }
      - { series: 'weirline_sink_in_flight{group="g",owner="ops",instance="a"}', values: 1x40 }
      - { series: 'weirline_sink_concurrency{group="g",owner="ops",instance="a"}', values: 64x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineRecordStuck",owner="ops"}', value: 1 }]
  - name: a bad release
    interval: 1m
    input_series:
      - { series: 'weirline_consumer_state{group="g",owner="ops",instance="a",topic="t",partition="0",state="rejecting"}', values: 1x40 }
      - { series: 'weirline_consumer_blocked_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 0+60x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineRejecting",owner="ops"}', value: 1 }]
  - name: an outage
    interval: 1m
    input_series:
      - { series: 'weirline_consumer_state{group="g",owner="ops",instance="a",topic="t",partition="0",state="sink_down"}', values: 1x40 }
      - { series: 'weirline_consumer_lag_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 900x40 }
      - { series: 'weirline_consumer_catch_up_seconds{group="g",owner="ops",instance="a"}', values: 9999x40 }
      - { series: 'weirline_consumer_blocked_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 0+60x40 }
      - { series: 'weirline_sink_in_flight{group="g",owner="ops",instance="a"}', values: 64x40 }
      - { series: 'weirline_sink_concurrency{group="g",owner="ops",instance="a"}', values: 64x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineSinkDown",owner="ops"}', value: 1 }]
  - name: a slow sink
    interval: 1m
    input_series:
      - { series: 'weirline_consumer_lag_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 900x40 }
      - { series: 'weirline_consumer_catch_up_seconds{group="g",owner="ops",instance="a"}', values: 9999x40 }
      - { series: 'weirline_sink_in_flight{group="g",owner="ops",instance="a"}', values: 64x40 }
      - { series: 'weirline_sink_concurrency{group="g",owner="ops",instance="a"}', values: 64x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineSinkSlow",owner="ops"}', value: 1 }]
  - name: a dead letter
    interval: 1m
    input_series:
      - { series: 'weirline_consumer_dead_lettered_total{group="g",owner="ops",instance="a"}', values: 0x25 1x15 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineDeadLetters",owner="ops"}', value: 1 }]
  - name: a forgotten review
    interval: 1m
    input_series:
      - { series: 'weirline_recovery_oldest_pending_seconds{group="g",owner="ops",instance="a"}', values: 90000x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="WeirlineReviewOverdue",owner="ops"}', value: 1 }]
  - name: all is well
    interval: 1m
    input_series:
      - { series: 'weirline_producer_silence_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 1x40 }
      - { series: 'weirline_consumer_lag_records{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 0x40 }
      - { series: 'weirline_broker_reachable{group="g",owner="ops",instance="a"}', values: 1x40 }
      - { series: 'weirline_broker_offline_partitions{group="g",owner="ops",instance="a",topic="t"}', values: 0x40 }
      - { series: 'weirline_broker_under_replicated_partitions{group="g",owner="ops",instance="a",topic="t"}', values: 0x40 }
      - { series: 'weirline_consumer_ready{group="g",owner="ops",instance="a"}', values: 1x40 }
      - { series: 'weirline_consumer_state{group="g",owner="ops",instance="a",topic="t",partition="0",state="flowing"}', values: 1x40 }
      - { series: 'weirline_consumer_blocked_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 0x40 }
      - { series: 'weirline_consumer_rebalances_total{group="g",owner="ops",instance="a"}', values: 2x40 }
      - { series: 'weirline_consumer_lag_seconds{group="g",owner="ops",instance="a",topic="t",partition="0"}', values: 1x40 }
      - { series: 'weirline_consumer_catch_up_seconds{group="g",owner="ops",instance="a"}', values: 0x40 }
      - { series: 'weirline_consumer_retention_left_seconds{group="g",owner="ops",instance="a"}', values: 600000x40 }
      - { series: 'weirline_consumer_dead_lettered_total{group="g",owner="ops",instance="a"}', values: 7x40 }
      - { series: 'weirline_sink_in_flight{group="g",owner="ops",instance="a"}', values: 3x40 }
      - { series: 'weirline_sink_concurrency{group="g",owner="ops",instance="a"}', values: 64x40 }
      - { series: 'weirline_recovery_oldest_pending_seconds{group="g",owner="ops",instance="a"}', values: 60x40 }
    promql_expr_test:
      - expr: count by (alertname, owner) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []
