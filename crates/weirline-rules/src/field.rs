//! The rule for one field.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use regex::Regex;
use serde::Deserialize;
use weirline::Failure;

use crate::timestamp::TimeRule;
use crate::{Decimal, Epoch, Kind, RuleError, Value};

/// What a field must be.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum FieldType {
    /// A JSON string.
    String,
    /// A whole number in any spelling, also in quotes.
    Integer,
    /// An exact number in any spelling, also in quotes.
    #[serde(alias = "number")]
    Decimal,
    /// `true` or `false`, also in quotes.
    Boolean,
    /// One instant.
    Timestamp,
    /// A JSON object.
    Object,
    /// A JSON array.
    Array,
}

/// A bound or an allowed value, as text. In a file it may also be a number or a boolean.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Literal(pub String);

impl From<&str> for Literal {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl<'de> Deserialize<'de> for Literal {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let refuse = |why| Err(serde::de::Error::custom(why));
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => Ok(Self(text)),
            toml::Value::Float(float)
                if Decimal::parse(&float.to_string()).is_none_or(|n| n.digits().len() > 15) =>
            {
                refuse("write this number in quotes, so that it is not rounded")
            }
            toml::Value::Array(_) | toml::Value::Table(_) => refuse("expected a single value"),
            other => Ok(Self(other.to_string())),
        }
    }
}

/// The rule for one field. In a partner's rules, one with no type changes only what it names.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct FieldRule {
    /// What it must be.
    #[serde(rename = "type")]
    pub kind: Option<FieldType>,
    /// Whether it must be there, and not null. The default is true.
    pub required: Option<bool>,
    /// The least number or the earliest instant.
    pub min: Option<Literal>,
    /// The greatest number or the latest instant.
    pub max: Option<Literal>,
    /// The most decimal places that a decimal may need.
    pub scale: Option<u16>,
    /// A regular expression that a string must match somewhere, unless it is anchored.
    pub pattern: Option<String>,
    /// The allowed values.
    #[serde(rename = "in")]
    pub allowed: Option<Vec<Literal>>,
    /// `strptime` formats of a timestamp, which are tried before the usual spellings.
    pub formats: Option<Vec<String>>,
    /// The IANA zone of a timestamp that has none.
    pub zone: Option<String>,
    /// The unit of a timestamp that is a number.
    pub epoch: Option<Epoch>,
}

impl FieldRule {
    /// A required field of this type.
    pub fn of(kind: FieldType) -> Self {
        Self { kind: Some(kind), ..Self::default() }
    }

    pub(crate) fn over(self, base: Option<&Self>) -> Self {
        let Some(base) =
            base.filter(|base| self.kind.is_none_or(|kind| Some(kind) == base.kind)).cloned()
        else {
            return self;
        };
        Self {
            kind: base.kind,
            required: self.required.or(base.required),
            min: self.min.or(base.min),
            max: self.max.or(base.max),
            scale: self.scale.or(base.scale),
            pattern: self.pattern.or(base.pattern),
            allowed: self.allowed.or(base.allowed),
            formats: self.formats.or(base.formats),
            zone: self.zone.or(base.zone),
            epoch: self.epoch.or(base.epoch),
        }
    }
}

/// A value that has passed as its type, in a form that compares exactly.
#[derive(Clone, PartialEq, PartialOrd)]
pub(crate) enum Typed {
    Number(Decimal),
    Instant(Timestamp),
    Boolean(bool),
    Other,
}

#[derive(Clone)]
pub(crate) struct Field {
    pub(crate) path: String,
    pub(crate) rule: FieldRule,
    bounds: [Option<Typed>; 2],
    pattern: Option<Regex>,
    time: TimeRule,
}

pub(crate) fn is_among(value: Value<'_>, literals: &[Literal], as_number: bool) -> bool {
    let text = value.text();
    let equals = |number| {
        literals.iter().any(|literal| Decimal::parse(&literal.0).as_ref() == Some(&number))
    };
    literals.iter().any(|literal| literal.0 == text)
        || (as_number && value.decimal().is_some_and(equals))
}

impl Field {
    pub(crate) fn new(path: &str, rule: FieldRule) -> Result<Self, RuleError> {
        use FieldType::{Decimal as Exact, Integer, String as Text, Timestamp as Time};
        let is_for = |kinds: &[FieldType]| rule.kind.is_some_and(|kind| kinds.contains(&kind));
        for (is_set, applies, option) in [
            (
                rule.min.is_some() || rule.max.is_some(),
                is_for(&[Integer, Exact, Time]),
                "min and max need type = \"integer\", \"decimal\" or \"timestamp\"",
            ),
            (rule.scale.is_some(), is_for(&[Exact]), "scale needs type = \"decimal\""),
            (rule.pattern.is_some(), is_for(&[Text]), "pattern needs type = \"string\""),
            (
                rule.formats.is_some() || rule.zone.is_some() || rule.epoch.is_some(),
                is_for(&[Time]),
                "formats, zone and epoch need type = \"timestamp\"",
            ),
        ] {
            if is_set && !applies {
                return Err(RuleError(option.into()));
            }
        }
        let unknown = |zone| {
            RuleError(format!("{zone:?} is not a time zone; name one such as \"Europe/Berlin\""))
        };
        let zone = rule
            .zone
            .as_ref()
            .map(|zone| TimeZone::get(zone).map_err(|_| unknown(zone)))
            .transpose()?;
        let time =
            TimeRule { formats: rule.formats.clone().unwrap_or_default(), zone, epoch: rule.epoch };
        if let Some(format) = time.formats.iter().find(|format| !TimeRule::can_read(format)) {
            return Err(RuleError(format!(
                "{format:?} does not give a date; write a format such as \"%d/%m/%Y %H:%M\""
            )));
        }
        let bound = |literal: &Option<Literal>| {
            let Some(Literal(text)) = literal else { return Ok(None) };
            let typed = if is_for(&[Time]) {
                time.instant(text).ok().map(Typed::Instant)
            } else {
                Decimal::parse(text).map(Typed::Number)
            };
            typed
                .map(Some)
                .ok_or_else(|| RuleError(format!("the bound {text:?} is not of the field's type")))
        };
        let bounds = [bound(&rule.min)?, bound(&rule.max)?];
        if matches!(&bounds, [Some(min), Some(max)] if min > max) {
            return Err(RuleError("min is above max".into()));
        }
        let pattern = rule.pattern.as_deref().map(Regex::new).transpose();
        let pattern =
            pattern.map_err(|error| RuleError(format!("the pattern does not work: {error}")))?;
        Ok(Self { path: path.into(), rule, bounds, pattern, time })
    }

    fn invalid(&self, rule: &str, expected: impl std::fmt::Display) -> Failure {
        Failure::reject(format!("{}: breaks the rule {rule}: expected {expected}", self.path))
            .class("InvalidField")
    }

    /// No message quotes the value, so that records with one cause have one message.
    #[inline(always)]
    pub(crate) fn check(&self, value: Value<'_>) -> Result<Typed, Failure> {
        let wrong_type = |expected| self.invalid("type", expected);
        let must_be = |kind, expected| {
            (value.kind() == kind).then_some(Typed::Other).ok_or_else(|| wrong_type(expected))
        };
        let typed = match self.rule.kind {
            None => Typed::Other,
            Some(FieldType::String) => must_be(Kind::String, "a string")?,
            Some(FieldType::Object) => must_be(Kind::Object, "an object")?,
            Some(FieldType::Array) => must_be(Kind::Array, "an array")?,
            Some(FieldType::Boolean) => {
                Typed::Boolean(value.boolean().ok_or_else(|| wrong_type("true or false"))?)
            }
            Some(FieldType::Decimal) => {
                Typed::Number(value.decimal().ok_or_else(|| wrong_type("a decimal number"))?)
            }
            Some(FieldType::Integer) => Typed::Number(
                value
                    .decimal()
                    .filter(|n| n.scale() <= 0)
                    .ok_or_else(|| wrong_type("an integer"))?,
            ),
            Some(FieldType::Timestamp) => {
                Typed::Instant(self.time.instant(&value.text()).map_err(|error| {
                    Failure::reject(format!("{}: the timestamp {error}", self.path))
                        .class(error.class())
                })?)
            }
        };
        let FieldRule { min, max, scale, allowed, .. } = &self.rule;
        if let (Some(bound), Some(Literal(min))) = (&self.bounds[0], min)
            && typed < *bound
        {
            return Err(self.invalid("min", format_args!("at least {min}")));
        }
        if let (Some(bound), Some(Literal(max))) = (&self.bounds[1], max)
            && typed > *bound
        {
            return Err(self.invalid("max", format_args!("at most {max}")));
        }
        if let (Typed::Number(number), &Some(scale)) = (&typed, scale)
            && number.scale() > scale.into()
        {
            return Err(self.invalid("scale", format_args!("at most {scale} decimal places")));
        }
        if let Some(pattern) =
            self.pattern.as_ref().filter(|pattern| !pattern.is_match(&value.text()))
        {
            return Err(self.invalid("pattern", format_args!("a match of {pattern}")));
        }
        let as_number = matches!(typed, Typed::Number(_)) || value.kind() == Kind::Number;
        if let Some(allowed) =
            allowed.as_ref().filter(|allowed| !is_among(value, allowed, as_number))
        {
            let names: Vec<_> = allowed.iter().map(|Literal(text)| text.as_str()).collect();
            return Err(self.invalid("in", format_args!("one of {}", names.join(", "))));
        }
        Ok(typed)
    }

    /// The JSON text of a value's canonical form, if its type has one.
    pub(crate) fn canonical(&self, value: Value<'_>, typed: &Typed) -> Option<String> {
        Some(match typed {
            Typed::Other => return None,
            Typed::Boolean(flag) => flag.to_string(),
            Typed::Instant(instant) => format!("\"{instant}\""),
            Typed::Number(number) if self.rule.kind == Some(FieldType::Integer) => {
                number.with_scale(0)
            }
            // One in quotes stays so: that is how a producer keeps readers from rounding it.
            Typed::Number(number) => {
                let quote = if value.kind() == Kind::String { "\"" } else { "" };
                format!(
                    "{quote}{}{quote}",
                    number.with_scale(self.rule.scale.map_or(number.written_scale(), i64::from))
                )
            }
        })
    }
}
