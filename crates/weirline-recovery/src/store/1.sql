CREATE TABLE dead_letter_migrations (
    version bigint PRIMARY KEY
);
CREATE TABLE dead_letters (
    id bigint PRIMARY KEY,
    consumer_group text NOT NULL,
    original_topic text NOT NULL,
    original_partition bigint NOT NULL,
    original_offset bigint NOT NULL,
    original_timestamp bigint NOT NULL,
    state text NOT NULL,
    replay_count bigint NOT NULL,
    error_class text NOT NULL,
    error_message text NOT NULL,
    error_round bigint NOT NULL,
    partner_id text,
    failed_at timestamptz NOT NULL,
    payload_round bigint NOT NULL,
    trace_id text,
    handler_version text,
    original_topic_id bigint,
    attempts bigint NOT NULL,
    outcome_unknown bigint NOT NULL,
    is_reference bigint NOT NULL,
    history text NOT NULL,
    record_key bytea,
    headers bytea NOT NULL,
    payload bytea,
    correction bytea
);
CREATE UNIQUE INDEX dead_letters_by_origin ON dead_letters
    (original_partition, original_offset, original_timestamp, original_topic, consumer_group);
CREATE INDEX dead_letters_by_cause ON dead_letters
    (coalesce(partner_id, ''), error_class, consumer_group, failed_at, id) WHERE state = 'PENDING_REVIEW';
CREATE INDEX dead_letters_pending_review ON dead_letters
    (failed_at, id, consumer_group, error_class, coalesce(partner_id, '')) WHERE state = 'PENDING_REVIEW';
CREATE INDEX dead_letters_replaying ON dead_letters
    (failed_at, id, consumer_group, error_class, coalesce(partner_id, '')) WHERE state = 'REPLAYING';
CREATE INDEX dead_letters_resolved ON dead_letters
    (failed_at, id, consumer_group, error_class, coalesce(partner_id, '')) WHERE state = 'RESOLVED';
CREATE INDEX dead_letters_superseded ON dead_letters
    (failed_at, id, consumer_group, error_class, coalesce(partner_id, '')) WHERE state = 'SUPERSEDED';
CREATE INDEX dead_letters_discarded ON dead_letters
    (failed_at, id, consumer_group, error_class, coalesce(partner_id, '')) WHERE state = 'DISCARDED';
CREATE TABLE dead_letter_actions (
    id bigint PRIMARY KEY,
    action text NOT NULL,
    happened_at timestamptz NOT NULL,
    who text,
    why text,
    error_class text,
    forced bigint NOT NULL,
    correction bytea
);
CREATE TABLE dead_letter_early_actions (
    consumer_group text NOT NULL,
    record_id text NOT NULL,
    action_id bigint NOT NULL,
    round bigint NOT NULL,
    PRIMARY KEY (consumer_group, record_id, action_id, round)
);
CREATE TABLE dead_letter_outbox (
    action_id bigint PRIMARY KEY,
    consumer_group text NOT NULL,
    letters text NOT NULL
);
CREATE TABLE dead_letter_counts (
    consumer_group text NOT NULL,
    state text NOT NULL,
    error_class text NOT NULL,
    partner_id text NOT NULL,
    letters bigint NOT NULL,
    PRIMARY KEY (consumer_group, state, error_class, partner_id)
);
CREATE TABLE dead_letter_times (
    consumer_group text NOT NULL,
    state text NOT NULL,
    span_ms bigint NOT NULL,
    starts_ms bigint NOT NULL,
    error_class text NOT NULL,
    letters bigint NOT NULL,
    PRIMARY KEY (consumer_group, state, span_ms, starts_ms, error_class)
);
CREATE TABLE dead_letter_bookmarks (
    consumer_group text NOT NULL,
    topic text NOT NULL,
    kafka_partition bigint NOT NULL,
    next_offset bigint NOT NULL,
    PRIMARY KEY (consumer_group, topic, kafka_partition)
);
CREATE TABLE dead_letter_intakes (
    consumer_group text PRIMARY KEY,
    seen_ms bigint NOT NULL
);
