//! Reads a dead-letter topic's records, whoever wrote them.

use weirline::{DeadLetter, Failure, Header, Record};

const CONNECT: &str = "__connect.errors.";
/// Spring's recoverer writes the first, and its retry topics the second.
const SPRING: [&str; 2] = ["kafka_dlt-", "kafka_"];

/// A record that says nothing of where it came from stands for itself, so that it is not lost.
pub(crate) fn read(letter: &Record) -> Result<DeadLetter, Failure> {
    let known =
        DeadLetter::read(letter)?.or_else(|| from_spring(letter)).or_else(|| from_connect(letter));
    Ok(known.unwrap_or_else(|| {
        let why = "no header says where the record came from or why it failed";
        DeadLetter::new(letter, letter.clone(), "UnknownOrigin".into(), why.into())
    }))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// `com.example.BadDateException` is `BadDateException`.
fn short_name(class: Option<&[u8]>) -> String {
    class.and_then(|name| name.rsplit(|&byte| byte == b'.').next()).map_or("Rejected".into(), text)
}

/// The record as it was, without the headers that `is_added`.
fn original(
    letter: &Record,
    (topic, partition, offset): (&[u8], i32, i64),
    timestamp: i64,
    is_added: impl Fn(&[u8]) -> bool,
) -> Option<Record> {
    let topic =
        str::from_utf8(topic).ok().filter(|name| name.len() < 250 && !name.contains('\0'))?;
    let headers = letter.headers().filter(|header| !is_added(header.name));
    let record = Record::builder()
        .topic(topic)
        .partition(partition)
        .offset(offset)
        .timestamp(timestamp.max(-1));
    (partition >= 0 && offset >= 0)
        .then(|| record.contents(letter.key(), letter.value(), headers).build())
}

/// Numbers are big-endian. A record that fails again gets a second origin, and the first counts.
fn from_spring(letter: &Record) -> Option<DeadLetter> {
    let named = |name: &'static str| {
        let is_it = move |header: &Header<'_>| {
            SPRING
                .iter()
                .any(|prefix| header.name.strip_prefix(prefix.as_bytes()) == Some(name.as_bytes()))
        };
        letter.headers().filter(is_it).filter_map(|header| header.value)
    };
    let first = |name| named(name).next();
    let long = |name| Some(i64::from_be_bytes(first(name)?.try_into().ok()?));
    let partition = i32::from_be_bytes(first("original-partition")?.try_into().ok()?);
    let position = (first("original-topic")?, partition, long("original-offset")?);
    let is_added = |name: &[u8]| {
        let own = ["kafka_dlt-", "kafka_original-", "kafka_exception-", "retry_topic-"];
        own.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
    };
    let record = original(letter, position, long("original-timestamp").unwrap_or(-1), is_added)?;
    let last = |names: &[&'static str]| names.iter().find_map(|name| named(name).last());
    let class = short_name(last(&["exception-cause-fqcn", "exception-fqcn", "key-exception-fqcn"]));
    let message = last(&["exception-message", "key-exception-message"]).map(text);
    Some(DeadLetter::new(letter, record, class, message.unwrap_or_default()))
}

/// Everything is text, and the letter has its record's timestamp.
fn from_connect(letter: &Record) -> Option<DeadLetter> {
    let get = |name: &str| letter.header(format!("{CONNECT}{name}"));
    let number = |name| str::from_utf8(get(name)?).ok()?.parse::<i64>().ok();
    let position = (get("topic")?, number("partition")?.try_into().ok()?, number("offset")?);
    let is_added = |name: &[u8]| name.starts_with(CONNECT.as_bytes());
    let record = original(letter, position, letter.timestamp().unwrap_or(-1), is_added)?;
    let message = get("exception.message").map_or_default(text);
    Some(DeadLetter::new(letter, record, short_name(get("exception.class.name")), message))
}
