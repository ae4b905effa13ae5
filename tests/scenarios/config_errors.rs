//! A config's mistakes come all at once, each with its line, its cause and the likely fix.

use weirline_testkit::Process;

use crate::rig::*;

const GOOD: &str = "[kafka]\nbrokers = \"localhost:9092\"\n[source]\ntopics = [\"a\"]\ngroup = \"g\"\n[sink.stdout]\n";

fn check(config: impl AsRef<[u8]>) -> (Option<i32>, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("weirline.toml"), config).unwrap();
    let mut check = Process::start(weirline("check --offline").current_dir(folder.path()));
    (check.wait(), check.stderr())
}

#[test]
fn every_mistake_is_shown_at_its_line_with_a_fix() {
    let (code, report) = check(
        r#"[kafka]
brokers = "${WEIRLINE_UNSET}"
[source]
topics = ["two words"]
concurrency = 8
properties = { "enable.auto.commit" = true, "sesion.timeout.ms" = 6000 }
[processing]
ordering = "keys"
timout = "5s"
memory = "lots"
stall_after = 60
[retry]
attempts = 0
[sink.http]
url = "localhost:8080"
"#,
    );
    assert_eq!(code, Some(2));
    let errors: Vec<_> = report.split("error: ").skip(1).collect();
    let expected = [
        (2, "WEIRLINE_UNSET is not set"),
        (3, "add group = "),
        (4, "is not a topic name"),
        (5, "belongs under [processing]"),
        (6, "auto commit"),
        (6, "\"session.timeout.ms\""),
        (8, "did you mean \"key\""),
        (9, "did you mean `timeout`"),
        (10, "such as \"128MiB\""),
        (11, "with its unit"),
        (13, "at least 1"),
        (15, "http://"),
    ];
    assert_eq!(errors.len(), expected.len(), "{report}");
    for (error, (line, fix)) in errors.iter().zip(expected) {
        assert_mentions(error, &[&format!("weirline.toml:{line}:"), fix]);
    }
}

#[test]
fn no_secret_shows_in_a_report() {
    for lines in [
        "[kafka.properties]\n\"sasl.password\" = \"hunter2",
        "[kafka.properties]\n\"sasl.pasword\" = \"hunter2\"",
        "[kafka.properties]\nsasl.password = hunter2",
        "[source.properties]\nx = { \"ssl.key.pem\" = \"hunter2\", acks = 0 }",
        "[sink.http]\nurl = \"htp://u:hunter2@host\"\nheaders = { \"X Key\" = \"hunter2\" }",
        "[sink.http.headers]\nX-Key = \"hunter2\\n\"",
    ] {
        let (code, report) = check(format!("{GOOD}{lines}"));
        assert!(code == Some(2) && !report.contains("hunter2"), "{report}");
    }
}

#[test]
fn a_file_as_people_save_it_works_or_has_its_cause_named() {
    assert_eq!(check(format!("\u{feff}{}", GOOD.replace('\n', "\r\n"))).0, Some(0));
    assert_mentions(
        &check(GOOD.replace("\"g\"", "“g”")).1,
        &["weirline.toml:5:", "typographic quotes"],
    );
    assert_mentions(&check(b"# caf\xe9\n").1, &["line 1", "save it as UTF-8"]);
    assert_mentions(&check(GOOD.replace("[sink.stdout]", "")).1, &["no sink is set"]);
    assert_mentions(&check(format!("{GOOD}[sink.http]\nurl = 'http://a'")).1, &["only one sink"]);
    assert_mentions(&check("#".repeat(2 << 20)).1, &["limit of 1 MiB"]);
    assert_eq!(check(format!("a = {}", "[".repeat(100_000))).0, Some(2));
}
