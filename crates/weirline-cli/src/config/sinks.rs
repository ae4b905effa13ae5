//! The `[sink.*]` sections.

use std::path::Path;

use weirline::Payload;
use weirline_sinks::{
    Body, Delivery, HttpError, HttpOptions, HttpSink, KafkaSink, PostgresSink, SqlOptions,
    SqliteSink, StdoutSink,
};

use super::document::Section;
use super::values::{choice, duration, number, statuses, text};
use crate::sink::Sink;

pub(super) fn read(root: &Section<'_>, folder: &Path) -> Option<Sink> {
    let sinks = root.section("sink");
    let names = ["http", "postgres", "sqlite", "kafka", "stdout"];
    let chosen: Vec<_> = names.into_iter().filter(|name| sinks.section(name).exists()).collect();
    match chosen[..] {
        [] if sinks.keys().is_empty() => sinks.complain_at_header(
            "no sink is set; add one, such as [sink.stdout] or [sink.postgres]",
        ),
        [first, second, ..] => sinks.complain(
            second,
            &format!("there can be only one sink, and [sink.{first}] is set too"),
        ),
        _ => {}
    }
    let one = |name: &&str| {
        let section = sinks.section(name);
        Some(match *name {
            "http" => Sink::Http(read_http(root, &section)?),
            "postgres" => {
                let url = section.require("url", text, r#""postgres://user@localhost/database""#);
                let options = read_sql(root, &section);
                let sink = PostgresSink::new(&url?, options)
                    .map_err(|error| section.complain("url", &error.to_string()));
                Sink::Postgres(sink.ok()?.into())
            }
            "sqlite" => {
                let (path, options) =
                    (section.require("path", text, r#""payments.db""#), read_sql(root, &section));
                Sink::Sqlite(SqliteSink::new(folder.join(path?), options).into())
            }
            "kafka" => {
                let delivery = section.get("delivery", choice).unwrap_or(Delivery::AtLeastOnce);
                Sink::Kafka(
                    KafkaSink::new(section.require("topic", text, r#""clean""#)?)
                        .delivery(delivery),
                )
            }
            _ => {
                Sink::Stdout(StdoutSink::new(section.get("body", choice).unwrap_or(Body::Envelope)))
            }
        })
    };
    // Each is read, so that its mistakes show too.
    Vec::from_iter(chosen.iter().filter_map(one)).pop()
}

/// A message may quote the payload, which a reference is meant to leave out.
fn may_quote(root: &Section<'_>) -> bool {
    root.section("dead_letter").get("payload", choice) != Some(Payload::Reference)
}

fn read_sql(root: &Section<'_>, section: &Section<'_>) -> SqlOptions {
    let mut options =
        SqlOptions::new(section.require("table", text, r#""payments""#).unwrap_or_default());
    options.mode = section.get("mode", choice).unwrap_or_default();
    options.on_conflict = section.get("on_conflict", choice).unwrap_or_default();
    options.version = section.get("version", text);
    options.columns = section.pairs("columns").into_iter().collect();
    options.delivery = section.get("delivery", choice).unwrap_or_default();
    options.timeout =
        root.section("processing").get("timeout", duration).unwrap_or(options.timeout);
    options.quote_errors = may_quote(root);
    options.problems().iter().for_each(|(option, why)| section.complain(option, why));
    options
}

fn read_http(root: &Section<'_>, section: &Section<'_>) -> Option<HttpSink> {
    let url = section.require("url", text, r#""http://localhost:8080/events""#);
    let mut options = HttpOptions::new(url.unwrap_or_default());
    options.headers = section.pairs("headers");
    options.body = section.get("body", choice).unwrap_or(options.body);
    let (reject, unavailable) =
        (section.get("reject", statuses), section.get("unavailable", statuses));
    if let Some(both) = reject
        .iter()
        .flatten()
        .find(|status| unavailable.iter().flatten().any(|other| other == *status))
    {
        section.complain("unavailable", &format!("{both} is also under reject; list it once"));
    }
    if let Some(unavailable) = unavailable {
        options.reject.retain(|status| !unavailable.contains(status));
        options.unavailable = unavailable;
    }
    options.reject = reject.unwrap_or(options.reject);

    options.max_records = root.section("batch").get("max_records", number).unwrap_or(1);
    if let Some(timeout) = root.section("processing").get("timeout", duration) {
        options.connect_timeout = options.connect_timeout.min(timeout / 2);
    }
    options.quote_answers = may_quote(root);

    let complain = |error: HttpError| match &error {
        HttpError::Header(name, _) => section.section("headers").complain(name, &error.to_string()),
        _ => section.complain("url", &error.to_string()),
    };
    HttpSink::problems(&options).into_iter().for_each(complain);
    HttpSink::new(options).map_err(complain).ok()
}
