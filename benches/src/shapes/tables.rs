//! The SQL sinks, each beside its database taking the same rows with no Kafka and no JSON.

use std::path::Path;
use std::time::Instant;

use rusqlite::types::Value;
use rusqlite::{Connection, params_from_iter};
use weirline_testkit::Postgres;

use super::data::Data;
use crate::time_binary;

const BATCH: usize = 5000;

/// Both are seconds: the sink's, and the bare database's.
pub(super) fn postgres(
    brokers: &str,
    topic: &str,
    data: &Data,
    server: &Postgres,
    (options, constraint): (&str, &str),
) -> anyhow::Result<[f64; 2]> {
    let sql = |text: &str| server.sql("postgres", text);
    let more: String = (0..data.more_fields).map(|n| format!(", f{n} bigint")).collect();
    sql(&format!(
        "DROP TABLE IF EXISTS t, rows; CREATE TABLE t (id bigint PRIMARY KEY, account text, seq bigint, amount numeric(18,2),
         currency text, partner_id text, occurred_at timestamptz, note text {more} {constraint}); CHECKPOINT"
    ));
    let settings =
        format!("[sink.postgres]\nurl = {:?}\ntable = 't'\n{options}", server.url("postgres"));
    let ours = time_binary(brokers, topic, &settings)?;
    let file = format!("'{}/rows.bin' (FORMAT binary)", sql("SHOW data_directory"));
    sql(&format!(
        "COPY t TO {file}; CREATE UNLOGGED TABLE rows AS TABLE t; TRUNCATE t; CHECKPOINT"
    ));
    let started = Instant::now();
    sql(&match options.contains("upsert") {
        false => format!("COPY t FROM {file}"),
        true => "INSERT INTO t TABLE rows ON CONFLICT (id) DO UPDATE SET seq = excluded.seq".into(),
    });
    Ok([ours, started.elapsed().as_secs_f64()])
}

pub(super) fn sqlite(brokers: &str, topic: &str, folder: &Path) -> anyhow::Result<[f64; 2]> {
    let folder = tempfile::TempDir::new_in(folder)?;
    let create = |name: &str| {
        let connection = Connection::open(folder.path().join(name))?;
        let table =
            "CREATE TABLE t (id integer, account text, seq integer, amount text, currency text,
                     partner_id text, occurred_at datetime, note text)";
        connection
            .execute_batch(&format!("PRAGMA journal_mode = WAL; {table}"))
            .map(|()| connection)
    };
    let (filled, mut bare) = (create("ours")?, create("bare")?);
    let ours = time_binary(
        brokers,
        topic,
        &format!("sink.sqlite = {{ path = {:?}, table = 't' }}", folder.path().join("ours")),
    )?;
    let values =
        |row: &rusqlite::Row<'_>| (0..8).map(|at| row.get(at)).collect::<Result<Vec<Value>, _>>();
    let rows: Vec<_> =
        filled.prepare("SELECT * FROM t")?.query_map([], values)?.collect::<Result<_, _>>()?;
    let started = Instant::now();
    for batch in rows.chunks(BATCH) {
        let transaction = bare.transaction()?;
        let mut insert =
            transaction.prepare_cached("INSERT INTO t VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?;
        batch.iter().try_for_each(|row| insert.execute(params_from_iter(row)).map(drop))?;
        drop(insert);
        transaction.commit()?;
    }
    Ok([ours, started.elapsed().as_secs_f64()])
}
