//! The `[sink.*]` sections.

use weirline::Payload;
use weirline_sinks::{Body, HttpError, HttpOptions, HttpSink, StdoutSink};

use super::document::Section;
use super::values::{choice, duration, number, statuses, text};
use crate::sink::Sink;

pub(super) fn read(root: &Section<'_>) -> Option<Sink> {
    let sinks = root.section("sink");
    for name in ["postgres", "sqlite", "kafka"] {
        sinks.not_built(name);
    }
    let (http, stdout) = (sinks.section("http"), sinks.section("stdout"));
    match sinks.keys()[..] {
        [] => sinks
            .complain_at_header(r#"no sink is set; add [sink.stdout], or [sink.http] with a url"#),
        [first, second, ..] if http.exists() && stdout.exists() => {
            sinks.complain(
                second,
                &format!("there can be only one sink, and [sink.{first}] is set too"),
            );
        }
        _ => {}
    }
    let body = stdout.get("body", choice).unwrap_or(Body::Envelope);
    let http = http.exists().then(|| read_http(root, &http)).flatten().map(Sink::Http);
    http.or(stdout.exists().then(|| Sink::Stdout(StdoutSink::new(body))))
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
    options.quote_answers =
        root.section("dead_letter").get("payload", choice) != Some(Payload::Reference);

    let complain = |error: HttpError| match &error {
        HttpError::Header(name, _) => section.section("headers").complain(name, &error.to_string()),
        _ => section.complain("url", &error.to_string()),
    };
    HttpSink::problems(&options).into_iter().for_each(complain);
    HttpSink::new(options).map_err(complain).ok()
}
