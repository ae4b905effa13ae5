//! The HTTP workload: the binary against a bare loop, on one client, server and concurrency.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::ensure;
use serde_json::{Value, json};
use weirline_testkit::{HttpServer, Request, unique};

use crate::meter::{Meter, number};
use crate::pass::Arguments;
use crate::start_binary;

/// Times what reaches a server that answers at once, while `client` posts to its URL.
pub(crate) fn serve(
    count: u64,
    client: impl FnOnce(&str) -> anyhow::Result<()>,
) -> anyhow::Result<Value> {
    let meter = Meter::new(count);
    let server = HttpServer::start(move |request: Request| async move {
        // The quotes of `{"id":1,"account":"acct-2","seq":3,...`.
        let mut fields = request.body.split(|&byte| byte == b'"');
        let account = number(&fields.nth(5).unwrap_or_default()["acct-".len()..]);
        let sequence = number(&fields.nth(2).unwrap_or_default()[1..]) as i64;
        meter.enter(account, sequence);
        meter.leave(account, sequence);
        204
    });
    client(&server.url())?;
    ensure!(meter.is_finished(), "not every record was posted");
    let result = meter.result();
    Ok(
        json!({ "records_per_s": result["records_per_s"], "order_violations": result["order_violations"] }),
    )
}

pub(crate) fn post_through(
    binary: &Path,
    brokers: &str,
    topic: &str,
    url: &str,
) -> anyhow::Result<()> {
    let (mut run, _config) = start_binary(
        binary,
        "--until-caught-up",
        brokers,
        (topic, &unique("bench")),
        &format!("sink.http.url = {url:?}"),
    )?;
    ensure!(run.wait() == Some(0), "{}", run.stderr());
    Ok(())
}

pub(crate) fn post_bare(arguments: &Arguments) -> anyhow::Result<Value> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let client = reqwest::Client::builder().no_proxy().build()?;
    let (url, count): (reqwest::Url, _) = (arguments.url.parse()?, arguments.count);
    let post_all = |account| {
        let (client, url) = (client.clone(), url.clone());
        let batch = arguments.batch;
        async move {
            while let id = NEXT.fetch_add(1, Relaxed)
                && id < count
            {
                let body = format!(
                    r#"{{"id":{id},"account":"acct-{account}","seq":{id},"note":"{:145}"}}"#,
                    ""
                );
                let request = client.post(url.clone()).header("content-type", "application/json");
                request
                    .header("idempotency-key", id)
                    .body(if batch > 1 { body.repeat(batch) } else { body })
                    .send()
                    .await?
                    .error_for_status()?;
            }
            anyhow::Ok(())
        }
    };
    tokio::runtime::Runtime::new()?.block_on(async {
        let loops: tokio::task::JoinSet<_> = (0..arguments.concurrency).map(post_all).collect();
        loops.join_all().await.into_iter().collect::<anyhow::Result<()>>()
    })?;
    Ok(json!({}))
}
