//! The HTTP sink, through the binary.

use std::sync::{Arc, mpsc};
use std::thread::sleep;
use std::time::Instant;

use parking_lot::Mutex;
use weirline_testkit::{Answer, HttpServer, Message, Request, wait_until};

use crate::rig::*;

const QUICK_BUDGET: &str =
    "retry = { attempts = 2, deadline = '100ms', backoff = '20ms', max_backoff = '200ms' }";
const EXACT: &str = r#"{"a":123456789012345678.123456789,"b":0.10,"c":1e400}"#;

#[test]
fn an_endpoint_that_is_absent_misconfigured_or_overloaded_gets_no_dead_letters() {
    let rig = Rig::new(2);
    let port = HttpServer::unused_port();
    let run = rig.binary(
        "run",
        &format!(
            "sink.http.url = 'http://user:hunter2@127.0.0.1:{port}/?key=hunter2'\n{QUICK_BUDGET}"
        ),
    );
    rig.send_good(100, 20);
    wait_until("the outage in the log", || run.stderr().contains("the sink is unavailable"));

    let (status, refusals) = (Arc::new(Mutex::new(200)), Counter::new());
    let current = status.clone();
    let _server = rig.serve_on(port, move |request: Request| {
        assert_eq!(
            (request.method.as_str(), request.header("authorization")),
            ("POST", Some("Basic dXNlcjpodW50ZXIy"))
        );
        let status = *current.lock();
        (status != 200).then(|| refusals.add());
        async move {
            Answer { status, headers: vec![("location", "/login".into())], body: String::new() }
        }
    });
    for code in [401, 403, 404, 429, 502, 503, 504, 301, 302, 307] {
        rig.wait_until_drained();
        *status.lock() = code;
        // One record alone would go on credit, if the status were not known to be an outage.
        rig.send_good(if code % 2 == 0 { 1 } else { 40 }, 20);
        let before = refusals.get();
        wait_until("its budget to be long past", || refusals.get() > before + 4);
        sleep(ms(300));
        *status.lock() = 200;
    }
    assert!(rig.finish().is_empty());
    assert!(!run.stderr().contains("hunter2"));
}

#[test]
fn retry_after_is_honoured_and_the_idempotency_key_stays_the_same() {
    let rig = Rig::new(1);
    rig.send(&[Message::new(0, "k", EXACT)]);
    let (calls, (seen, requests)) = (Counter::new(), mpsc::channel());
    let server =
        rig.serve(move |request: Request| {
            seen.send((Instant::now(), request)).unwrap();
            let status = if calls.add() == 1 { 429 } else { 204 };
            async move {
                Answer { status, headers: vec![("retry-after", "2".into())], body: String::new() }
            }
        });
    let settings = format!(
        "sink.http = {{ url = {:?}, headers = {{ X-Team = '${{CARGO_PKG_NAME}}' }} }}",
        server.url()
    );
    assert_eq!(rig.binary("run --until-caught-up", &settings).wait(), Some(0));

    let [(first_at, first), (second_at, second)] = &Vec::from_iter(requests.try_iter())[..] else {
        panic!("not two requests")
    };
    assert!(*second_at - *first_at >= ms(2000));
    assert_eq!(first.header("idempotency-key"), second.header("idempotency-key"));
    assert_eq!(
        (second.header("x-team"), &second.body[..]),
        (Some("weirline-tests"), EXACT.as_bytes())
    );
}

#[test]
fn each_status_has_its_meaning_and_the_lists_can_be_changed() {
    let rig = Rig::new(1);
    let codes = ["400", "413", "422", "500", "409", "200"];
    rig.send(&rig.messages(6, 6, |n| codes[n].into()));
    let server = rig.serve(|request: Request| async move {
        let status = String::from_utf8_lossy(&request.body).parse().unwrap_or(200);
        Answer { status, headers: Vec::new(), body: "told you".into() }
    });
    let _run = rig.binary(
        "run",
        &format!(
            "sink.http = {{ url = {:?}, reject = [400, 409, 413, 422] }}\n{QUICK_BUDGET}",
            server.url()
        ),
    );

    rig.keep_busy_until("five dead letters", || rig.dead_letters().len() == 5);
    for letter in rig.finish() {
        let code = codes[letter.origin().offset as usize];
        assert_eq!(
            letter.header("x-error-class"),
            Some(if code == "500" { "RetriesExhausted" } else { "Rejected" })
        );
        assert_mentions(letter.header("x-exception-message").unwrap(), &[code, "told you"]);
    }
}

/// Runs to the end, and gives the bodies that were accepted.
fn bodies(rig: &Rig, settings: &str) -> Vec<String> {
    let (seen, bodies) = mpsc::channel();
    let server = HttpServer::start(move |request: Request| {
        let body = String::from_utf8(request.body.into()).unwrap();
        let status = if body.contains("refused") { 422 } else { 200 };
        (status == 200).then(|| seen.send(body));
        async move { status }
    });
    let settings = format!("sink.http.url = {:?}\n{settings}", server.url());
    assert_eq!(rig.binary("run --until-caught-up", &settings).wait(), Some(0));
    bodies.try_iter().collect()
}

#[test]
fn a_batch_is_a_json_array_that_no_record_can_break_or_alter() {
    let rig = Rig::new(1);
    let values = [EXACT, "1,2", "null", r#""refused""#, "", "3"];
    rig.send_unchecked(&rig.messages(6, 1, |n| values[n].into()));

    let items: Vec<_> = bodies(&rig, "batch.max_records = 10")
        .iter()
        .map(|array| array[1..array.len() - 1].to_owned())
        .collect();
    assert_eq!(items.join(","), format!("{EXACT},null,3"));
    let dead: Vec<_> = rig
        .dead_letters()
        .iter()
        .map(|letter| {
            format!("{} {}", letter.origin().offset, letter.header("x-error-class").unwrap())
        })
        .collect();
    assert_eq!(dead, ["1 MalformedJson", "3 Rejected", "4 MalformedJson"]);
}

#[test]
fn an_envelope_holds_the_key_headers_position_and_value() {
    let rig = Rig::new(1);
    rig.send_unchecked(&[Message::new(0, b"\xff", EXACT)
        .with_header("h", None)
        .with_header("h", Some(b"v"))]);
    let expected = format!(
        r#""attempt":1,"key_base64":"/w==","headers":[{{"name":"h","value":null}},{{"name":"h","value":"v"}}],"value":{EXACT}}}"#
    );
    assert_mentions(
        &bodies(&rig, "sink.http.body = 'envelope'")[0],
        &[&rig.topic, r#""partition":0,"offset":0"#, &expected],
    );
}
