//! Weirline's promises, as scenarios on real Apache Kafka.
//!
//! Tests wait for conditions and assert no timings, beyond deadlines that the engine promises.
//! With `WEIRLINE_TEST_FULL` set, the long scenarios run at full length.

mod acknowledgement;
mod admin;
mod audit;
mod backpressure;
mod batches;
mod broker_faults;
mod chaos;
mod commands;
mod commit_metadata;
mod config_errors;
mod console;
mod dead_letters;
mod drills;
mod embedding;
mod exactly_once;
mod foreign_letters;
mod held_keys;
mod http_sink;
mod isolation;
mod kafka_sink;
mod load_tester;
mod log_changes;
mod manual;
mod memory;
mod names;
mod outages;
mod policies;
mod rebalances;
mod replay;
mod replay_kills;
mod retry_topics;
mod review_rig;
mod review_store;
mod rig;
mod security;
mod sql_outages;
mod sql_rig;
mod sql_rows;
mod takeover;
mod traces;
mod transactions;
mod validation;
