//! The manual's configs, commands and links, tried as they are written.

use std::path::{Path, PathBuf};

use weirline_testkit::{Message, Process, wait_until};

use crate::rig::*;
use crate::sql_rig::{Database, SERVER};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const LEAST: &str =
    "kafka.brokers = 'b:1'\nsource = { topics = ['t'], group = 'g' }\nsink.stdout = {}";

/// The README comes first, as it sets up what the other pages use.
fn pages() -> Vec<(PathBuf, String)> {
    let mut docs = Vec::from_iter(
        Path::new(ROOT).join("docs").read_dir().unwrap().map(|it| it.unwrap().path()),
    );
    docs.retain(|path| path.extension().is_some_and(|kind| kind == "md"));
    docs.sort();
    let top = ["README.md", "ARCHITECTURE.md", "CONTRIBUTING.md", "CHANGELOG.md"]
        .map(|name| Path::new(ROOT).join(name));
    top.into_iter()
        .chain(docs)
        .map(|path| (path.clone(), std::fs::read_to_string(path).unwrap()))
        .collect()
}

/// Each with its language.
fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
}

fn merge(base: &mut toml::Table, more: toml::Table) {
    for (name, value) in more {
        match (base.get_mut(&name), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(more)) if name != "sink" => {
                merge(base, more)
            }
            (_, value) => drop(base.insert(name, value)),
        }
    }
}

#[test]
fn every_config_is_accepted_and_the_reference_is_the_binarys() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let pages = pages();
    let all =
        pages.iter().flat_map(|(_, page)| blocks(page)).filter(|(language, _)| *language == "toml");
    let (partners, mut configs): (Vec<_>, Vec<_>) =
        all.map(|(_, text)| text.to_owned()).partition(|text| text.contains("-bank.fields]"));
    write("partners.toml", &partners.concat());
    write("payment.schema.json", "{}");
    let reference =
        String::from_utf8(weirline("init --print reference").output().unwrap().stdout).unwrap();
    assert!(
        configs.contains(&reference),
        "paste `weirline init --print reference` into docs/configuration.md"
    );
    let manifest = include_str!("../../deploy/kubernetes.yaml");
    configs.push(
        manifest.split_once("weirline.toml: |").unwrap().1.split_once("---").unwrap().0.into(),
    );
    for text in configs {
        let mut config = LEAST.parse().unwrap();
        merge(&mut config, text.parse().unwrap());
        write("weirline.toml", &config.to_string());
        let mut check = weirline("check --offline");
        let secrets = ["TOKEN", "ADMIN_TOKEN", "KAFKA_PASSWORD"].map(|name| (name, "secret"));
        let output = check
            .envs(secrets)
            .env("DATABASE_URL", "postgres://h/d")
            .current_dir(&folder)
            .output()
            .unwrap();
        assert!(output.status.success(), "{text}\n{output:?}");
    }
}

/// Those in the running text are fragments, so they are parsed and not run.
#[test]
fn every_command_that_is_mentioned_exists_and_every_link_leads_somewhere() {
    let pages = pages();
    let anchor =
        |heading: &str| heading.to_lowercase().replace(' ', "-").replace([',', '`', '\''], "");
    for (path, page) in &pages {
        let prose: String = page.split("```").step_by(2).collect();
        for span in
            prose.split('`').skip(1).step_by(2).filter_map(|span| span.strip_prefix("weirline "))
        {
            let example = |word| match word {
                "SHELL" => "bash",
                "N" | "P" | "ID" => "1",
                word => word,
            };
            let words = Vec::from_iter(span.split_whitespace().map(example)).join(" ");
            assert!(
                weirline(&format!("{words} --help")).output().unwrap().status.success(),
                "{span}"
            );
        }
        for link in prose.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = std::fs::read(if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            })
            .expect(link);
            let has_it = |line: &str| {
                line.starts_with('#') && anchor(line.trim_start_matches(['#', ' '])) == heading
            };
            assert!(
                heading.is_empty() || String::from_utf8_lossy(&target).lines().any(has_it),
                "{link}"
            );
        }
    }
}

#[test]
fn every_command_in_a_block_runs() {
    let rig = Rig::new(2);
    let database = Database::postgres(
        "CREATE TABLE payments (id bigint PRIMARY KEY, cents bigint, amount numeric, occurred_at timestamptz)",
    );
    let (Database::Postgres(name), folder) = (&database, rig.folder.path()) else { unreachable!() };
    let payment = |n: usize| {
        let value = format!(
            r#"{{"id":{n},"cents":1,"amount":"{}","occurred_at":"2026-04-03T09:30:00Z"}}"#,
            n as i64 - 20
        );
        Message::new(n as i32 % 2, n.to_string(), value).with_header("x-partner-id", Some(b"acme"))
    };
    rig.send_unchecked(&Vec::from_iter((0..50).map(payment)));
    let here = |text: &str| {
        let text = text
            .replace("localhost:9092", rig.kafka.brokers())
            .replace("postgres://postgres@localhost/postgres", &SERVER.url(name));
        text.replace("[\"payments\"]", &format!("[{:?}]", rig.topic))
            .replace("\"settlement\"", &format!("{:?}", rig.group))
    };
    let (pages, mut servers, mut count) = (pages(), Vec::new(), 0);
    let config = here(blocks(&pages[0].1).find(|(language, _)| *language == "toml").unwrap().1);
    let config = format!(
        "admin.listen = '127.0.0.1:{}'\n{config}",
        weirline_testkit::HttpServer::unused_port()
    );
    let config = config + "[source.properties]\nsession.timeout.ms = 6000";
    let lines = pages.iter().flat_map(|(_, page)| blocks(page)).flat_map(|(language, text)| {
        text.lines().filter_map(
            move |line| if language == "sh" { Some(line) } else { line.strip_prefix("$ ") },
        )
    });
    for line in lines.map(|line| here(line.split(" #").next().unwrap())) {
        let words = Vec::from_iter(shlex::Shlex::new(&line));
        let start = |more: &str| {
            Process::start(
                weirline("").args(&words[1..]).args(more.split_whitespace()).current_dir(folder),
            )
        };
        let mut process = match (&*words[0], words.get(1).map_or("", |word| word)) {
            // These build. `scripts/check-install` tries them.
            ("cargo" | "scripts/test" | "benches/run", _) => continue,
            // It stands in for minutes of waiting.
            ("weirline-loadtest", command) => {
                let on_kafka =
                    format!("--duration 500ms --rate 100 --brokers {}", rig.kafka.brokers());
                let short = match command {
                    "sweep" => "--duration 100ms --backlog 200 --partitions 2",
                    "settlement" => "--duration 10s --events 500 --partitions 3",
                    "drill" => &on_kafka,
                    _ => "",
                };
                crate::load_tester::start(folder, &format!("{} {short}", words[1..].join(" ")))
            }
            (_, "run" | "recover") => {
                servers.push(start(""));
                let has_all = || {
                    String::from_utf8_lossy(
                        &weirline("dlq list").current_dir(folder).output().unwrap().stdout,
                    )
                    .matches("acme")
                    .count()
                        == 20
                };
                wait_until("its work", || {
                    rig.committed() == [25, 25] && (words[1] == "run" || has_all())
                });
                continue;
            }
            (_, "dlq") if words[2] == "replay" => start("--yes"),
            _ => start(""),
        };
        assert_eq!(process.wait(), Some(0), "{line}: {}", process.stdout());
        if words[1] == "init" {
            std::fs::write(folder.join("weirline.toml"), &config).unwrap();
        }
        count += 1;
    }
    assert!(count >= 12, "only {count} commands were found");
}
