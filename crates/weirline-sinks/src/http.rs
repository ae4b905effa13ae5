//! Posts records to an HTTP endpoint.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Method, Request, Response, Url};
use sha2::{Digest, Sha256};
use weirline::{Builder, Error, Failure, Record};

use crate::{Body, envelope};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const TOMBSTONE: HeaderName = HeaderName::from_static("weirline-tombstone");
const SET_BY_THE_SINK: [&str; 3] = ["idempotency-key", "content-length", "transfer-encoding"];
/// The key, and those that the client adds.
const ADDED_HEADERS: usize = 5;
const TRACE_CONTEXT: [&str; 2] = ["traceparent", "tracestate"];
/// What the W3C asks every receiver to take.
const LONGEST_TRACE_CONTEXT: usize = 512;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// An answer is read so that its connection can be reused, unless it is this long or slow.
const LONGEST_ANSWER: (usize, Duration) = (64 << 10, Duration::from_secs(1));
const QUOTED_CHARACTERS: usize = 300;

/// The settings of an [`HttpSink`].
#[derive(Clone)]
#[non_exhaustive]
pub struct HttpOptions {
    /// Where to post.
    pub url: String,
    /// Sent with every request.
    pub headers: Vec<(String, String)>,
    /// What is sent for a record. The default is its value.
    pub body: Body,
    /// With more than 1, the default, every request is a JSON array of up to this many.
    pub max_records: usize,
    /// Statuses that reject the record. By default 400, 413 and 422.
    pub reject: Vec<u16>,
    /// Statuses that make records wait. By default 3xx, 401, 403, 404, 429, 502, 503 and 504.
    pub unavailable: Vec<u16>,
    /// Keep it below the engine's timeout, so that an unreachable host is seen as an outage.
    pub connect_timeout: Duration,
    /// Whether the start of an answer, which may echo the payload, goes into a dead letter.
    pub quote_answers: bool,
}

impl HttpOptions {
    /// The defaults.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            headers: Vec::new(),
            body: Body::Value,
            max_records: 1,
            reject: vec![400, 413, 422],
            unavailable: (300..400).chain([401, 403, 404, 429, 502, 503, 504]).collect(),
            connect_timeout: Duration::from_secs(5),
            quote_answers: true,
        }
    }
}

/// Why an [`HttpSink`] cannot be made. No message quotes a URL or a header's value.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HttpError {
    /// The URL is wrong.
    #[error("not a usable URL ({0}); write one such as \"http://localhost:8080/events\"")]
    Url(String),
    /// The header with this name is wrong.
    #[error("header \"{0}\" {1}")]
    Header(String, &'static str),
    /// TLS cannot be set up.
    #[error("the HTTP client cannot start: {0}")]
    Client(String),
}

/// Posts records, each request with an `Idempotency-Key`. Only a 2xx answer is a delivery, and
/// redirects are not followed.
#[derive(Clone)]
pub struct HttpSink(Arc<Endpoint>);

struct Endpoint {
    client: Client,
    url: Url,
    headers: HeaderMap,
    options: HttpOptions,
}

impl HttpSink {
    /// All that is wrong with the options.
    pub fn problems(options: &HttpOptions) -> Vec<HttpError> {
        let headers = options.headers.iter().filter_map(|(name, value)| header(name, value).err());
        url(&options.url).err().into_iter().chain(headers).collect()
    }

    /// Makes the sink, without connecting.
    pub fn new(options: HttpOptions) -> Result<Self, HttpError> {
        let headers = options.headers.iter().map(|(name, value)| header(name, value));
        let mut headers: HeaderMap = headers.collect::<Result<_, _>>()?;
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        let client = Client::builder()
            .user_agent(concat!("weirline/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .no_proxy()
            .connect_timeout(options.connect_timeout)
            .build()
            .map_err(|error| HttpError::Client(error.to_string()))?;
        // Building a request once moves a user and password from the URL into a header.
        let template = client.post(url(&options.url)?).headers(headers).build();
        let template = template.map_err(|error| HttpError::Url(error.without_url().to_string()))?;
        let (url, headers) = (template.url().clone(), template.headers().clone());
        Ok(Self(Arc::new(Endpoint { client, url, headers, options })))
    }

    /// The endpoint's host and port, which hold no secret.
    pub fn address(&self) -> String {
        let port = self.0.url.port_or_known_default().unwrap_or_default();
        format!("{}:{port}", self.0.url.host_str().unwrap_or_default())
    }

    /// Runs `engine` into this sink.
    pub async fn run(self, engine: Builder) -> Result<(), Error> {
        let engine = self.prepare(engine);
        let post = move |records: Vec<Record>| {
            let endpoint = self.0.clone();
            async move { endpoint.post(&records).await }
        };
        engine.run_batch(post).await
    }

    /// Sets `engine` up for a batch handler of your own that calls [`write`](Self::write).
    pub fn prepare(&self, engine: Builder) -> Builder {
        engine.batch_max_records(self.0.options.max_records)
    }

    /// Posts one call's records.
    pub async fn write(&self, records: &[Record]) -> Result<(), Failure> {
        if !(1..=self.0.options.max_records).contains(&records.len()) {
            return Err(Failure::fatal("an HTTP call must have from 1 to max_records records"));
        }
        self.0.post(records).await
    }
}

fn url(text: &str) -> Result<Url, HttpError> {
    let url = Url::parse(text).map_err(|error| HttpError::Url(error.to_string()))?;
    match url.scheme() {
        "http" | "https" => Ok(url),
        _ => Err(HttpError::Url("it does not start with http:// or https://".into())),
    }
}

fn header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), HttpError> {
    let wrong = |why| HttpError::Header(name.into(), why);
    let name =
        HeaderName::try_from(name).map_err(|_| wrong("has a name that HTTP does not allow"))?;
    if SET_BY_THE_SINK.contains(&name.as_str()) {
        return Err(wrong("is set for each request by the sink; remove it"));
    }
    let value = HeaderValue::try_from(value);
    let mut value =
        value.map_err(|_| wrong("has a line break or control character in its value"))?;
    value.set_sensitive(true);
    Ok((name, value))
}

impl Endpoint {
    async fn post(&self, records: &[Record]) -> Result<(), Failure> {
        let mut request = Request::new(Method::POST, self.url.clone());
        *request.body_mut() = Some(self.body(records)?.into());
        let headers = request.headers_mut();
        headers.reserve(self.headers.len() + ADDED_HEADERS);
        headers.extend(self.headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        headers
            .insert(IDEMPOTENCY_KEY, idempotency_key(records).try_into().map_err(Failure::fatal)?);
        if self.options.max_records == 1 && records[0].value().is_none() {
            headers.insert(TOMBSTONE, HeaderValue::from_static("true"));
        }
        for name in TRACE_CONTEXT {
            let shared = records[0]
                .header(name)
                .filter(|&first| records.iter().all(|it| it.header(name) == Some(first)));
            let value = shared
                .filter(|value| value.len() <= LONGEST_TRACE_CONTEXT)
                .and_then(|value| HeaderValue::from_bytes(value).ok());
            headers.extend(value.map(|value| (HeaderName::from_static(name), value)));
        }
        match self.client.execute(request).await {
            Ok(response) => self.judge(response).await,
            Err(error) if error.is_connect() => Err(Failure::unavailable(error.without_url())),
            Err(error) => Err(Failure::retry(error.without_url())),
        }
    }

    fn body(&self, records: &[Record]) -> Result<Bytes, Failure> {
        let mut body = Vec::new();
        match (self.options.max_records, self.options.body) {
            (1, Body::Value) => return Ok(records[0].value_bytes().unwrap_or_default()),
            (1, Body::Envelope) => envelope::write(&records[0], &mut body),
            (_, form) => {
                if form == Body::Value {
                    require_json(records)?;
                }
                body.reserve(records.iter().map(|it| it.value().map_or(0, <[u8]>::len) + 2).sum());
                for record in records {
                    body.push(if body.is_empty() { b'[' } else { b',' });
                    match form {
                        Body::Value => body.extend_from_slice(record.json_bytes()?),
                        Body::Envelope => envelope::write(record, &mut body),
                    }
                }
                body.push(b']');
            }
        }
        Ok(body.into())
    }

    async fn judge(&self, response: Response) -> Result<(), Failure> {
        let status = response.status();
        let delay = response.headers().get(RETRY_AFTER).and_then(retry_after).unwrap_or_default();
        let answer = read_answer(response).await;
        if status.is_success() {
            return Ok(());
        }
        let rejects = self.options.reject.contains(&status.as_u16());
        let mut message = format!("HTTP {status}");
        if !rejects && self.options.unavailable.contains(&status.as_u16()) {
            // This message is logged, so it leaves the answer out.
            return Err(Failure::unavailable(message).after(delay));
        }
        if self.options.quote_answers && !answer.is_empty() {
            message += ": ";
            message.extend(String::from_utf8_lossy(&answer).chars().take(QUOTED_CHARACTERS));
        }
        Err(if rejects { Failure::reject(message) } else { Failure::retry(message).after(delay) })
    }
}

/// Anything else, such as `1,2`, would change the array around it.
fn require_json(records: &[Record]) -> Result<(), Failure> {
    let fault = |record: &Record| match record.json_bytes().map(envelope::as_json) {
        _ if record.value().is_none() => Some(Failure::reject(
            "a tombstone has no value for a JSON array; send envelopes, or skip tombstones",
        )),
        Ok(json) => json.err().map(|error| Failure::reject(error).class("MalformedJson")),
        Err(failure) => Some(failure),
    };
    match records.iter().find_map(fault) {
        Some(first) => {
            Err(first.blame((0..records.len()).filter(|&at| fault(&records[at]).is_some())))
        }
        None => Ok(()),
    }
}

/// The same for the same records, and different for any others.
fn idempotency_key(records: &[Record]) -> String {
    if let [only] = records {
        return only.id();
    }
    let offsets = |hash: Sha256, record: &Record| hash.chain_update(record.offset().to_be_bytes());
    let digest = records.iter().fold(Sha256::new(), offsets).finalize();
    format!("{}+{}", records[0].id(), hex::encode(&digest[..16]))
}

fn retry_after(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok()?.trim();
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    Some(text.parse().ok().map(Duration::from_secs).or_else(until_date)?.min(LONGEST_RETRY_AFTER))
}

async fn read_answer(mut response: Response) -> Vec<u8> {
    let mut answer = Vec::new();
    if response.content_length() != Some(0) {
        let read = async {
            while answer.len() < LONGEST_ANSWER.0
                && let Ok(Some(chunk)) = response.chunk().await
            {
                answer.extend_from_slice(&chunk);
            }
        };
        // The status has decided already.
        let _ = tokio::time::timeout(LONGEST_ANSWER.1, read).await;
    }
    answer
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A receiver keeps these, so a batch must get the same one from every release.
    #[test]
    fn the_key_of_a_batch_is_its_first_id_and_half_the_sha_256_of_its_offsets() {
        let at = |offset| Record::builder().topic("t").offset(offset).timestamp(5).build();
        assert_eq!(idempotency_key(&[at(7), at(9)]), "t:0:7:5+73cfe01d0c04fe76944d229ca4b5d7b0");
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_a_minute() {
        let wait = |text: &str| retry_after(&text.try_into().unwrap());
        assert_eq!(wait("7"), Some(Duration::from_secs(7)));
        assert_eq!(wait("86400"), Some(LONGEST_RETRY_AFTER));
        assert_eq!(wait("Tue, 31 Dec 2999 23:59:59 GMT"), Some(LONGEST_RETRY_AFTER));
        assert_eq!(wait("Wed, 21 Oct 2015 07:28:00 GMT"), None);
        assert_eq!(wait("soon"), None);
    }

    #[test]
    fn batches_with_the_same_ends_and_another_middle_have_different_keys() {
        let key = |offsets: [i64; 3]| {
            idempotency_key(&offsets.map(|at| Record::builder().offset(at).build()))
        };
        assert_eq!(key([1, 2, 9]), key([1, 2, 9]));
        assert_ne!(key([1, 2, 9]), key([1, 3, 9]));
    }
}
