# Each alert has the labels group, owner and culprit. Point the runbook links at your copy of it.
groups:
  - name: weirline
    rules:
      - alert: WeirlineProducerSilent
        expr: >-
          min by (group, owner, topic) (weirline_producer_silence_seconds) > 1800
          and on (group) sum by (group) (weirline_consumer_lag_records) == 0
        for: 5m
        labels: { severity: warning, culprit: producer }
        annotations:
          summary: "No record has reached {{ $labels.topic }} for {{ $value | humanizeDuration }} (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlineproducersilent
      - alert: WeirlineBrokersLost
        expr: max by (group, owner) (weirline_broker_reachable) == 0
        for: 1m
        labels: { severity: critical, culprit: broker }
        annotations:
          summary: "No broker answers {{ $labels.group }} (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinebrokerslost
      - alert: WeirlinePartitionsOffline
        expr: max by (group, owner, topic) (weirline_broker_offline_partitions) > 0
        for: 1m
        labels: { severity: critical, culprit: broker }
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.topic }} have no leader (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinepartitionsoffline
      - alert: WeirlineUnderReplicated
        expr: max by (group, owner, topic) (weirline_broker_under_replicated_partitions) > 0
        for: 5m
        labels: { severity: warning, culprit: broker }
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.topic }} are short of a copy (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlineunderreplicated
      - alert: WeirlineNoMembers
        expr: >-
          max by (group, owner) (last_over_time(weirline_consumer_ready[6h]))
          unless on (group) weirline_consumer_ready
        for: 2m
        labels: { severity: critical, culprit: consumer }
        annotations:
          summary: "No member of {{ $labels.group }} can be scraped (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinenomembers
      - alert: WeirlineStalled
        expr: >-
          max by (group, owner, topic, partition) (weirline_consumer_state{state="stalled"})
          unless on (group, topic, partition) weirline_consumer_blocked_seconds > 0
        for: 2m
        labels: { severity: critical, culprit: consumer }
        annotations:
          summary: "{{ $labels.topic }}[{{ $labels.partition }}] has records to settle and does not move (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinestalled
      - alert: WeirlineRebalancing
        expr: max by (group, owner) (increase(weirline_consumer_rebalances_total[15m])) > 10
        for: 5m
        labels: { severity: warning, culprit: consumer }
        annotations:
          summary: "{{ $labels.group }} keeps rebalancing (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinerebalancing
      - alert: WeirlineFallingBehind
        expr: >-
          max by (group, owner) (
            weirline_consumer_lag_seconds > 300
            and on (instance, group) weirline_consumer_catch_up_seconds > 1800
            and on (instance, group) weirline_sink_in_flight < 0.75 * weirline_sink_concurrency
            unless on (group, topic, partition) weirline_consumer_blocked_seconds > 5
            unless on (group, topic, partition) weirline_consumer_state{state=~"sink_down|rejecting|stalled"}
          )
        for: 10m
        labels: { severity: warning, culprit: consumer }
        annotations:
          summary: "{{ $labels.group }} is {{ $value | humanizeDuration }} behind, with the sink not busy (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinefallingbehind
      - alert: WeirlineRetentionNear
        expr: >-
          min by (group, owner) (weirline_consumer_retention_left_seconds) < 21600
          and on (group) max by (group) (weirline_consumer_lag_seconds) > 600
        for: 5m
        labels: { severity: critical, culprit: consumer }
        annotations:
          summary: "Retention may delete unread records of {{ $labels.group }} in {{ $value | humanizeDuration }} (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlineretentionnear
      - alert: WeirlineRecordStuck
        expr: >-
          max by (group, owner, topic, partition) (weirline_consumer_blocked_seconds) > 5
          unless on (group) weirline_consumer_state{state=~"sink_down|rejecting"}
        for: 5m
        labels: { severity: critical, culprit: record }
        annotations:
          summary: "One record has held {{ $labels.topic }}[{{ $labels.partition }}] back for {{ $value | humanizeDuration }} (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinerecordstuck
      - alert: WeirlineRejecting
        expr: max by (group, owner) (weirline_consumer_state{state="rejecting"})
        for: 1m
        labels: { severity: critical, culprit: producer }
        annotations:
          summary: "{{ $labels.group }} rejects more records than it applies, and has halted those (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinerejecting
      - alert: WeirlineSinkDown
        expr: max by (group, owner) (weirline_consumer_state{state="sink_down"})
        for: 2m
        labels: { severity: critical, culprit: sink }
        annotations:
          summary: "The sink of {{ $labels.group }} takes no records (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinesinkdown
      - alert: WeirlineSinkSlow
        expr: >-
          max by (group, owner) (
            weirline_consumer_lag_seconds > 300
            and on (instance, group) weirline_consumer_catch_up_seconds > 1800
            and on (instance, group) weirline_sink_in_flight >= 0.75 * weirline_sink_concurrency
          ) unless on (group) weirline_consumer_state{state="sink_down"}
        for: 10m
        labels: { severity: warning, culprit: sink }
        annotations:
          summary: "{{ $labels.group }} is {{ $value | humanizeDuration }} behind, with the sink at its limit (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinesinkslow
      - alert: WeirlineDeadLetters
        expr: sum by (group, owner) (increase(weirline_consumer_dead_lettered_total[15m])) > 0
        labels: { severity: info, culprit: record }
        annotations:
          summary: "{{ $labels.group }} has new dead letters (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinedeadletters
      - alert: WeirlineReviewOverdue
        expr: max by (group, owner) (weirline_recovery_oldest_pending_seconds) > 86400
        for: 15m
        labels: { severity: warning, culprit: record }
        annotations:
          summary: "A dead letter of {{ $labels.group }} has waited for {{ $value | humanizeDuration }} (owner: {{ $labels.owner }})"
          runbook_url: docs/runbook.md#weirlinereviewoverdue
