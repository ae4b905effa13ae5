//! Reads single values. Each error says what to write instead.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned};
use toml::de::DeValue;

pub(super) type Parse<T> = fn(&DeValue<'_>) -> Result<T, String>;

pub(super) fn closest<'a>(
    given: &str,
    names: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let given = given.to_lowercase();
    let scored = names.into_iter().map(|name| (strsim::jaro_winkler(&given, name), name));
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

pub(super) fn text(value: &DeValue<'_>) -> Result<String, String> {
    match value {
        DeValue::String(text) => expand(text),
        other => Err(format!("expected text in quotes, found {}", described(other))),
    }
}

/// Text, or a number or boolean as it is spelt.
pub(super) fn scalar(value: &DeValue<'_>) -> Result<String, String> {
    match value {
        DeValue::Integer(integer) => i64::from_str_radix(integer.as_str(), integer.radix())
            .map(|number| number.to_string())
            .map_err(|_| "the number is too large".into()),
        DeValue::Float(float) => Ok(float.as_str().into()),
        DeValue::Boolean(flag) => Ok(flag.to_string()),
        DeValue::String(text) => expand(text),
        other => Err(format!("expected a single value, found {}", described(other))),
    }
}

pub(super) fn described(value: &DeValue<'_>) -> &'static str {
    match value {
        DeValue::String(_) => "text",
        DeValue::Integer(_) | DeValue::Float(_) => "a number",
        DeValue::Boolean(_) => "a boolean",
        DeValue::Datetime(_) => "a date",
        DeValue::Array(_) => "a list",
        DeValue::Table(_) => "a table",
    }
}

/// Replaces `${NAME}` from the environment. `$${` stands for `${` itself.
pub fn expand(mut rest: &str) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded += &format!("{before}${{");
            rest = after;
            continue;
        }
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let (name, after) = (after.split_once('}').filter(|(name, _)| is_name(name)))
            .ok_or("\"${\" must be followed by a variable's name and \"}\"; write \"$${\" for the characters themselves")?;
        let value = std::env::var(name)
            .map_err(|_| format!("the environment variable {name} is not set"))?;
        expanded += &format!("{before}{value}");
        rest = after;
    }
    Ok(expanded + rest)
}

/// A list, or one item by itself.
fn list<T>(value: &DeValue<'_>, item: Parse<T>) -> Result<Vec<T>, String> {
    match value {
        DeValue::Array(items) => items.iter().map(|value| item(value.get_ref())).collect(),
        one => Ok(vec![item(one)?]),
    }
}

pub(super) fn texts(value: &DeValue<'_>) -> Result<Vec<String>, String> {
    list(value, text)
}

pub(super) fn scalars(value: &DeValue<'_>) -> Result<Vec<String>, String> {
    list(value, scalar)
}

pub(super) fn flag(value: &DeValue<'_>) -> Result<bool, String> {
    scalar(value)?.parse().map_err(|_| "expected true or false".into())
}

pub(super) fn number<T: TryFrom<u64>>(value: &DeValue<'_>) -> Result<T, String> {
    let number: u64 =
        scalar(value)?.trim().parse().map_err(|_| "expected a whole number, 0 or more")?;
    number.try_into().map_err(|_| "the number is too large".into())
}

/// Nothing stands for `"auto"`.
pub(super) fn number_or_auto(value: &DeValue<'_>) -> Result<Option<usize>, String> {
    match scalar(value)?.trim() {
        "auto" => Ok(None),
        _ => number(value).map(Some).map_err(|why| format!("{why}, or \"auto\"")),
    }
}

pub(super) fn rate(value: &DeValue<'_>) -> Result<f64, String> {
    scalar(value)?
        .trim()
        .parse()
        .map_err(|_| "expected records a second, such as 500 or 0.5".into())
}

pub(super) fn durations(value: &DeValue<'_>) -> Result<Vec<Duration>, String> {
    list(value, duration)
}

pub(super) fn statuses(value: &DeValue<'_>) -> Result<Vec<u16>, String> {
    list(value, |value| {
        let status = number(value).ok().filter(|status| (300..600).contains(status));
        status.ok_or_else(|| "expected HTTP statuses from 300 to 599, such as [400, 422]".into())
    })
}

pub(super) fn bytes(value: &DeValue<'_>) -> Result<usize, String> {
    let size = scalar(value)?.trim().parse::<bytesize::ByteSize>().ok();
    size.and_then(|size| size.as_u64().try_into().ok())
        .ok_or_else(|| r#"expected a size, such as "128MiB""#.into())
}

/// A name is not looked up, as reading a config makes no connection.
pub(super) fn address(value: &DeValue<'_>) -> Result<std::net::SocketAddr, String> {
    let address = scalar(value)?.trim().replacen("localhost:", "127.0.0.1:", 1).parse();
    address.map_err(|_| r#"expected an IP address and a port, such as "127.0.0.1:9465""#.into())
}

pub(super) fn duration(value: &DeValue<'_>) -> Result<Duration, String> {
    parse_duration(&scalar(value)?)
}

/// Such as `500ms` or `1m 30s`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let span = text.trim().parse::<Span>().ok().or((text.trim() == "0").then(Span::new));
    let signed = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    let duration = signed.and_then(|signed| signed.try_into().ok());
    duration.ok_or_else(|| {
        r#"expected a duration with its unit, such as "500ms", "30s" or "2m""#.into()
    })
}

/// One of an enum's variants.
pub(super) fn choice<T: DeserializeOwned>(value: &DeValue<'_>) -> Result<T, String> {
    T::deserialize(StrDeserializer::new(&text(value)?)).map_err(|WrongChoice(message)| message)
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct WrongChoice(String);

impl de::Error for WrongChoice {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self(message.to_string())
    }

    fn unknown_variant(given: &str, choices: &'static [&'static str]) -> Self {
        let guess = closest(given, choices.iter().copied())
            .map(|name| format!("; did you mean \"{name}\"?"));
        Self(format!("expected one of \"{}\"{}", choices.join("\", \""), guess.unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_write_them_and_need_a_unit() {
        let millis = |text| parse_duration(text).ok().map(|duration| duration.as_millis());
        for (text, expected) in [
            ("500ms", 500),
            ("1.5s", 1500),
            ("2 min", 120_000),
            ("1m30s", 90_000),
            ("1d", 86_400_000),
            ("0", 0),
        ] {
            assert_eq!(millis(text), Some(expected), "{text}");
        }
        for text in ["30", "-1s", "soon", "", "1 month"] {
            assert_eq!(millis(text), None, "{text}");
        }
    }

    #[test]
    fn variables_are_replaced_once_and_can_be_escaped() {
        assert_eq!(expand("a ${CARGO_PKG_NAME} $${X} $5").unwrap(), "a weirline-cli ${X} $5");
        assert!(expand("${WEIRLINE_UNSET}").unwrap_err().contains("WEIRLINE_UNSET is not set"));
        assert!(expand("${open").is_err());
    }
}
