//! A record's `traceparent` reaches the sink, its dead letter, its replay and the OTLP collector.

use std::sync::Arc;

use parking_lot::Mutex;
use weirline_testkit::{HttpServer, Message, Process, Request};

use crate::review_rig::Desk;
use crate::rig::*;
use crate::sql_rig::Database;

/// Its ids spell out text, to be found in what the collector is sent.
const PARENT: &str = "00-61207472616365206f66206f7572732e-6120706172656e74-01";

#[test]
fn the_trace_context_passes_through_sinks_dead_letters_and_replays() {
    let (mut rig, seen, exported) =
        (Rig::new(1), Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(Vec::new())));
    let (headers, spans) = (seen.clone(), exported.clone());
    let sink = HttpServer::start(move |request: Request| {
        headers.lock().push(request.header("traceparent").map(String::from));
        std::future::ready(if headers.lock().len() == 1 { 422 } else { 200 })
    });
    let collector = HttpServer::start(move |request: Request| {
        spans.lock().extend(request.body);
        std::future::ready(200)
    });
    let traced = |parent: &str| {
        Message::new(0, "key", "{}").with_header("traceparent", Some(parent.as_bytes()))
    };
    rig.send_unchecked(&[traced(PARENT), traced("x\r\nInjected: 1")]);
    let desk = Desk { rig: &rig, settings: format!("sink.http.url = {:?}", sink.url()) };
    desk.catch_up();
    assert_eq!(desk.json("dlq show 1")["trace_id"], PARENT[3..35]);
    desk.expect(0, "dlq replay 1 --yes");
    let mut run = rig.command("run --until-caught-up", &desk.settings);
    run.env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.url()).env("NO_PROXY", "127.0.0.1");
    assert_eq!(Process::start(&mut run).wait(), Some(0));
    assert_eq!(*seen.lock(), [Some(PARENT.into()), None, Some(PARENT.into())]);
    assert_mentions(
        &String::from_utf8_lossy(&exported.lock()),
        &["a trace of ours.", "a parent", &format!("process {}", rig.topic)],
    );

    rig.change_group();
    let database = Database::sqlite(&rig, "CREATE TABLE t (trace text)");
    database.catch_up(&rig, "columns = { trace = '$traceparent' }");
    assert_eq!(database.sql("SELECT trace FROM t ORDER BY rowid LIMIT 1"), PARENT);
}
