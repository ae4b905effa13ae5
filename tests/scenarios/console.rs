//! The console, in real Chromium, and what it refuses.

use reqwest::blocking::Client;
use weirline_testkit::{Browser, Message, Process, wait_until};

use crate::review_rig::*;
use crate::rig::*;
use crate::sql_rig::*;

const HOSTILE: &str = "<img src=x onerror=window.pwned=1>";
const RULES: &str = "[validate.fields]\n'sum.cents' = { type = 'integer', min = 0 }\n";

#[test]
fn a_reviewer_finds_corrects_replays_and_discards_with_mouse_and_keyboard() {
    let rig = Rig::new(2);
    let database = Database::sqlite(&rig, "CREATE TABLE t (id text, body text)");
    let top = "recovery.listen = '127.0.0.1:0'\nrecovery.token = 'sesame'";
    let desk =
        Desk::new(&rig, &database, top, &format!("columns = {{ body = '$value' }}\n{RULES}"));
    let payment = |partner: &str, id: &str, cents: i32| {
        let value = format!(
            r#"{{"id":"{id}","rate":0.10000000000000000001,"sum":{{"cents":{cents}}},"tags":[1,[]]}}"#
        );
        Message::new(0, id, value).with_header("x-partner-id", Some(partner.as_bytes()))
    };
    let mut messages = Vec::from_iter((0..130).map(|n| payment("acme", &format!("p{n}"), -1 - n)));
    messages.push(
        payment(HOSTILE, HOSTILE, -1).with_header(HOSTILE, Some("\u{202e}gnp.exe".as_bytes())),
    );
    messages.push(Message::new(1, b"\xff", b"\x89PNG\0<script>"));
    rig.send_unchecked(&messages);
    desk.catch_up();
    let (_run, recover, browser) = (desk.start("run"), desk.start("recover"), Browser::start());
    let url = address_in(&recover);

    browser.open(&url);
    browser.type_into("input[name=token]", "wrong\n");
    browser.wait_for("dialog", "not the token");
    browser.type_into("input[name=token]", "sesame\n");
    browser.wait_for(".tile.PENDING_REVIEW", "132");
    browser.wait_for("tbody tr:first-child", "acme");
    browser.wait_for("td", HOSTILE);
    assert_ne!(browser.evaluate("document.querySelectorAll('.plot rect').length"), 0);
    assert!(browser.errors().iter().all(|error| error.contains("401")));
    browser.screenshot("overview");

    browser.press("j\n");
    browser.wait_for(".foot", "Show more");
    browser.press("m");
    browser.wait_for(".foot", "That is all 130");
    browser.screenshot("list");
    browser.press("/\"P77\"\n");
    browser.wait_for(".foot", "That is all 1.");
    browser.press("j\n");
    browser.wait_for(".value .failing", r#""cents": -78"#);
    browser.wait_for(".notice", "reject it");
    browser.screenshot("letter");

    browser.press("e");
    let text = browser.evaluate("document.querySelector('textarea').value");
    browser.type_into("textarea", &text.as_str().unwrap().replace("-78", "78"));
    browser.wait_for(".editor .notice", "passes");
    browser.wait_for("ins", r#""cents": 78"#);
    assert_eq!(browser.evaluate("document.querySelectorAll('ins, del').length"), 2);
    browser.type_into("input[name=who]", "reviewer");
    browser.screenshot("editor");
    browser.type_into("input[name=why]", "a refund by mistake\n");
    browser.wait_for(".history", "by reviewer (console)");
    browser.press("tr");
    browser.wait_for("dialog .figures .good", "1");
    browser.wait_for("dialog button:enabled", "Replay 1");
    browser.press("\n");
    browser.wait_for("dialog .notice", "Sent 1 dead letter.");
    browser.press("\n");
    browser.wait_for(".badge", "Resolved");
    browser.screenshot("resolved-dark");
    let landed = r#"{"id":"p77","rate":0.10000000000000000001,"sum":{"cents":78},"tags":[1,[]]}"#;
    assert_eq!(database.sql("SELECT body FROM t"), landed);
    assert_eq!(browser.evaluate("getComputedStyle(document.documentElement).colorScheme"), "dark");

    for (condition, shows) in
        [("original_offset = 130", "‹U+202E›gnp.exe"), ("original_partition = 1", "89 50 4e 47 00")]
    {
        let id = database.sql(&format!("SELECT id FROM dead_letters WHERE {condition}"));
        browser.type_into("#search input", &format!("#{id}\n"));
        browser.wait_for("main", shows);
        assert_eq!(
            browser.evaluate(
                "[window.pwned, document.querySelector('main img, main script')].some(Boolean)"
            ),
            false
        );
        browser.screenshot(&format!("hostile-{id}"));
    }

    browser.open(&format!("{url}/#/letters?partner=acme"));
    browser.wait_for(".foot", "Show more");
    browser.press("jxjxd");
    browser.wait_for("dialog button:enabled", "Discard 2");
    browser.click("dialog button.danger");
    browser.wait_for("dialog .notice", "Discarded 2");
    browser.press("\n");
    browser.wait_for(".actions", "All that match");
    browser.press("r");
    browser.wait_for("dialog button:enabled", "Replay 127");
    browser.wait_for("dialog .causes", "expected at least 0");
    browser.screenshot("preview");
    // One that arrives after the preview is not part of it.
    rig.send_unchecked(&[payment("acme", "late", -1)]);
    wait_until("the late one", || database.sql("SELECT count(*) FROM dead_letters") == "133");
    browser.click("dialog button.primary");
    browser.wait_for("dialog .notice", "Sent 127");
    browser.wait_for("dialog .figures .bad", "127");
    assert_eq!(database.sql("SELECT sum(replay_count) FROM dead_letters"), "128");
    assert_eq!(database.sql(STATES), "DISCARDED|2\nPENDING_REVIEW|130\nRESOLVED|1");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn it_refuses_other_origins_other_host_names_and_requests_without_the_token() {
    let rig = Rig::new(1);
    let desk = |recovery: &str| Desk {
        rig: &rig,
        settings: format!("[sink.stdout]\n[recovery]\n{recovery}"),
    };
    assert_mentions(
        &desk("listen = '0.0.0.0:9465'").expect(2, "check --offline"),
        &["recovery.token", "off loopback"],
    );
    let client = Client::builder().no_proxy().build().unwrap();
    let status = |url: &str, headers: &[(&str, &str)]| {
        let request = headers
            .iter()
            .fold(client.get(url), |request, &(name, value)| request.header(name, value));
        request.send().unwrap().status().as_u16()
    };

    let open = desk("listen = 'localhost:0'\nhosts = ['dlq.example.com']").start("recover");
    let (page, data) = (address_in(&open), address_in(&open) + "/api/overview");
    for (headers, expected) in [
        (&[][..], 200),
        (&[("origin", &*page), ("sec-fetch-site", "same-origin")], 200),
        (&[("host", "DLQ.example.com"), ("origin", "https://dlq.example.com")], 200),
        (&[("host", "localhost.example.com")], 403),
        (&[("origin", "http://127.0.0.1:1")], 403),
        (&[("origin", "null")], 403),
        (&[("sec-fetch-site", "same-site")], 403),
    ] {
        assert_eq!(status(&data, headers), expected, "{headers:?}");
    }
    assert_eq!(
        [
            status(&page, &[("sec-fetch-site", "cross-site")]),
            status(&page, &[("host", "example.com")])
        ],
        [200, 403]
    );
    let form = client.post(format!("{page}/api/jobs")).header("content-type", "text/plain");
    assert_eq!(form.body(r#"{"action":"discard","selection":{}}"#).send().unwrap().status(), 415);

    let locked = desk("listen = '127.0.0.1:0'\ntoken = 'sesame'").start("recover");
    let data = address_in(&locked) + "/api/overview";
    let with = |token| status(&data, &[("authorization", token)]);
    assert_eq!([status(&data, &[]), with("Bearer sesam"), with("Bearer sesame")], [401, 401, 200]);
    assert!(!locked.stderr().contains("sesame"));
}

#[test]
fn the_demo_can_keep_its_console_open() {
    let mut demo = Process::start(&mut weirline("demo --keep"));
    let (url, client) = (address_in(&demo), Client::builder().no_proxy().build().unwrap());
    let overview = || client.get(format!("{url}/api/overview")).send().unwrap().text().unwrap();
    wait_until("its letters", || overview().contains(r#""PENDING_REVIEW":39"#));
    demo.signal("INT");
    assert_eq!(demo.wait(), Some(0));
}
