//! Reads dates and times, and never guesses which instant one means.

use jiff::Timestamp;
use jiff::civil::{DateTime, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use serde::Deserialize;

use crate::Decimal;

/// The zones that RFC 2822 defines. A parser must read any other as UTC, which would be a guess.
const MAIL_ZONES: [&str; 12] =
    ["GMT", "UT", "UTC", "Z", "EST", "EDT", "CST", "CDT", "MST", "MDT", "PST", "PDT"];
const LONGEST_TEXT: usize = 128;

/// The unit of a number that counts from 1970.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Epoch {
    /// Seconds.
    S,
    /// Milliseconds.
    Ms,
    /// Microseconds.
    Us,
    /// Nanoseconds.
    Ns,
}

/// What a text says about when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// One instant.
    Instant(Timestamp),
    /// A reading of some clock.
    Local(DateTime),
}

/// Why a value is not one instant. Each says what was expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TimeError {
    /// It could be several.
    #[error("is ambiguous: {0}")]
    Ambiguous(&'static str),
    /// It is none.
    #[error("is not a valid time: {0}")]
    Invalid(&'static str),
}

impl TimeError {
    /// A local time where an instant is needed.
    pub const NEEDS_ZONE: Self =
        Self::Ambiguous("a local time needs an offset, or a rule that gives its zone");

    /// The class of its dead letter.
    pub fn class(self) -> &'static str {
        match self {
            Self::Ambiguous(_) => "AmbiguousTimestamp",
            Self::Invalid(_) => "InvalidTimestamp",
        }
    }
}

const UNREADABLE: TimeError = TimeError::Invalid("expected one such as 2026-04-03T09:30:00Z");
const OUT_OF_RANGE: TimeError =
    TimeError::Invalid("it is out of range, or finer than a nanosecond");
const NO_UNIT: TimeError = TimeError::Ambiguous("a number needs a rule that gives its epoch unit");

/// What a field's rule decides.
#[derive(Clone, Debug, Default)]
pub(crate) struct TimeRule {
    pub(crate) formats: Vec<String>,
    pub(crate) zone: Option<TimeZone>,
    pub(crate) epoch: Option<Epoch>,
}

impl TimeRule {
    /// Whether a time that is written in this format can be read back.
    pub(crate) fn can_read(format: &str) -> bool {
        let sample = Timestamp::constant(1_775_208_600, 0)
            .to_zoned_datetime(TimeZone::get("Europe/Berlin").expect("a bundled zone"));
        jiff::fmt::strtime::format(format, &sample)
            .is_ok_and(|text| read_as(format, &text).is_some())
    }

    pub(crate) fn instant(&self, text: &str) -> Result<Timestamp, TimeError> {
        let mut readings = self.formats.iter().filter_map(|format| read_as(format, text.trim()));
        let moment = match readings.next() {
            Some(first) if readings.any(|other| other != first) => Err(TimeError::Ambiguous(
                "it fits two of the rule's formats, with different results",
            )),
            Some(first) => first,
            None => match self.epoch.and_then(|unit| Some((unit, Decimal::parse(text.trim())?))) {
                Some((unit, count)) => {
                    let nanoseconds = count
                        .scaled([9, 6, 3, 0][unit as usize])
                        .filter(|n| n.abs() < 10i128.pow(21));
                    nanoseconds
                        .and_then(|n| Timestamp::from_nanosecond(n).ok())
                        .map(Moment::Instant)
                        .ok_or(OUT_OF_RANGE)
                }
                None => read_moment(text),
            },
        };
        match (moment?, &self.zone) {
            (Moment::Instant(instant), _) => Ok(instant),
            (Moment::Local(local), Some(zone)) => in_zone(local, zone),
            (Moment::Local(_), None) => Err(TimeError::NEEDS_ZONE),
        }
    }
}

fn in_zone(local: DateTime, zone: &TimeZone) -> Result<Timestamp, TimeError> {
    match zone.to_ambiguous_timestamp(local).offset() {
        AmbiguousOffset::Unambiguous { offset } => {
            offset.to_timestamp(local).map_err(|_| OUT_OF_RANGE)
        }
        AmbiguousOffset::Fold { .. } => {
            Err(TimeError::Ambiguous("the clocks show it twice as daylight saving ends"))
        }
        AmbiguousOffset::Gap { .. } => {
            Err(TimeError::Invalid("the clocks skip it as daylight saving begins"))
        }
    }
}

fn place(
    local: DateTime,
    offset: Option<Offset>,
    zone: Option<TimeZone>,
) -> Result<Moment, TimeError> {
    match (offset, zone) {
        (Some(offset), _) => {
            offset.to_timestamp(local).map(Moment::Instant).map_err(|_| OUT_OF_RANGE)
        }
        (None, Some(zone)) => in_zone(local, &zone).map(Moment::Instant),
        (None, None) => Ok(Moment::Local(local)),
    }
}

/// The parsers would turn second 60 into 59.
fn refuse_leap_second(text: &str, read: Time) -> Result<(), TimeError> {
    if read.second() != 59 {
        return Ok(());
    }
    // A fraction can hold any digits.
    let before_fraction = text
        .rfind(['.', ','])
        .filter(|&point| text[..point].contains(':') || text[..point].len() >= 15);
    let clock = &text[..before_fraction.unwrap_or(text.len())];
    match clock.contains(":60")
        || clock.contains(&format!("{:02}{:02}60", read.hour(), read.minute()))
    {
        true => Err(TimeError::Invalid("a leap second cannot be stored")),
        false => Ok(()),
    }
}

/// Nothing, if the text is not in this format.
fn read_as(format: &str, text: &str) -> Option<Result<Moment, TimeError>> {
    let parts = BrokenDownTime::parse(format, text).ok()?;
    let Ok(local) = parts.to_datetime() else {
        return parts.to_timestamp().ok().map(|instant| Ok(Moment::Instant(instant)));
    };
    let zone = parts.iana_time_zone().map(TimeZone::get).transpose().ok()?;
    Some(refuse_leap_second(text, local.time()).and_then(|()| place(local, parts.offset(), zone)))
}

fn read_iso(text: &str) -> Option<Result<Moment, TimeError>> {
    let pieces = Pieces::parse(text).ok()?;
    let local = pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()));
    let (offset, zone) = (pieces.to_numeric_offset(), pieces.to_time_zone().ok()?);
    Some(refuse_leap_second(text, local.time()).and_then(|()| place(local, offset, zone)))
}

/// Reads ISO 8601 and RFC 3339 with their common variations, and RFC 2822.
pub fn read_moment(text: &str) -> Result<Moment, TimeError> {
    let trimmed = text.trim();
    let digits = leading_digits(trimmed);
    match (digits, trimmed.as_bytes().get(digits)) {
        (4, Some(b'-')) => {}
        // `20260403` is a date to ISO 8601, and seconds to others.
        _ if Decimal::parse(trimmed).is_some() => return Err(NO_UNIT),
        (1..=2, Some(b'/' | b'.' | b'-')) => {
            return Err(TimeError::Ambiguous(
                "the order of day and month needs a rule that gives its format",
            ));
        }
        _ => {}
    }
    read_iso(text).unwrap_or_else(|| {
        if text.len() > LONGEST_TEXT { Err(UNREADABLE) } else { read_unusual(trimmed) }
    })
}

fn leading_digits(text: &str) -> usize {
    text.bytes().take_while(u8::is_ascii_digit).count()
}

fn read_unusual(text: &str) -> Result<Moment, TimeError> {
    let (time, last_word) = text.rsplit_once(' ').unwrap_or((text, ""));
    let has_offset = last_word.starts_with(['+', '-']);
    if let Ok(mail) = jiff::fmt::rfc2822::parse(text) {
        refuse_leap_second(text, mail.time())?;
        if has_offset || MAIL_ZONES.contains(&last_word) {
            return Ok(Moment::Instant(mail.timestamp()));
        }
    }
    // Go writes an offset and then the zone's name.
    let follows_offset =
        time.rsplit_once(' ').is_some_and(|(_, word)| word.starts_with(['+', '-']));
    let is_name = last_word.starts_with(|c: char| c.is_ascii_alphabetic());
    let mut iso = match last_word {
        _ if is_name && follows_offset => time.into(),
        "UTC" | "GMT" | "Z" | "utc" => format!("{time}Z"),
        zone if is_name && zone.contains('/') => format!("{time}[{zone}]"),
        "AM" | "PM" | "am" | "pm" => return Err(UNREADABLE),
        _ if is_name
            && time.contains(':')
            && last_word.bytes().all(|byte| byte.is_ascii_uppercase()) =>
        {
            return Err(TimeError::Ambiguous(
                "a zone's abbreviation can stand for several offsets",
            ));
        }
        _ => text.to_owned(),
    };
    iso = iso.replace(" +", "+").replace(" -", "-");
    if leading_digits(text) == 4 && iso[4..].starts_with('/') {
        iso = iso.replacen('/', "-", 2);
    }
    // Zeros past the nanosecond change nothing.
    if let Some(point) = iso.find('.') {
        let end = point + 1 + iso[point + 1..].bytes().take_while(u8::is_ascii_digit).count();
        if end > point + 10 && iso[point + 10..end].bytes().any(|digit| digit != b'0') {
            return Err(OUT_OF_RANGE);
        }
        iso.replace_range(end.min(point + 10)..end, "");
    }
    read_iso(&iso).unwrap_or(Err(UNREADABLE))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(rule: &TimeRule, text: &str) -> String {
        rule.instant(text).map_or_else(|error| error.class().into(), |instant| instant.to_string())
    }

    #[test]
    fn every_usual_spelling_gives_the_same_instant() {
        for text in [
            "2026-04-03T09:30:00Z",
            "2026-04-03t09:30:00z",
            "2026-04-03 09:30:00+00",
            "2026-04-03T11:30+02:00",
            "2026-04-03T11:30:00,000+0200",
            "20260403T093000Z",
            "2026-04-03T09:30:00.000000000000Z",
            " 2026-04-03 09:30:00 UTC ",
            "2026-04-03 04:30:00 -05:00",
            "2026-04-03 11:30:00 +0200 CEST",
            "2026-04-03 09:30:00 +0000 UTC",
            "2026/04/03 09:30:00 GMT",
            "2026-04-03T11:30:00+02:00[Europe/Berlin]",
            "2026-04-03 11:30:00 Europe/Berlin",
            "Fri, 03 Apr 2026 09:30:00 GMT",
            "3 Apr 2026 11:30:00 +0200",
        ] {
            assert_eq!(outcome(&TimeRule::default(), text), "2026-04-03T09:30:00Z", "{text}");
        }
        assert_eq!(
            outcome(&TimeRule::default(), "2026-04-03T09:30:59.5960Z"),
            "2026-04-03T09:30:59.596Z"
        );
    }

    #[test]
    fn nothing_is_guessed_or_clamped() {
        let ambiguous = [
            "2026-04-03T09:30:00",
            "2026-04-03",
            "03/04/2026",
            "3.4.26 09:30 +0200",
            "1775208600",
            "20260403",
            "2026-04-03 09:30:00 IST",
            "Fri, 03 Apr 2026 09:30:00 CET",
            "2026-10-25 02:30:00 Europe/Berlin",
        ];
        for text in ambiguous {
            assert_eq!(outcome(&TimeRule::default(), text), "AmbiguousTimestamp", "{text}");
        }
        for text in [
            "",
            "soon",
            "2026-02-30T00:00:00Z",
            "2016-12-31T23:59:60Z",
            "20170101T052960+0530",
            "2026-04-03T09:30:00.1234567891Z",
            "2026-04-03T25:00:00Z",
        ] {
            assert_eq!(outcome(&TimeRule::default(), text), "InvalidTimestamp", "{text}");
        }
    }

    #[test]
    fn a_rule_decides_what_it_can() {
        let formats = vec!["%d/%m/%Y %H:%M".into(), "%m/%d/%Y %H:%M".into(), "%Y%m%d".into()];
        let rule =
            TimeRule { formats, zone: TimeZone::get("Europe/Berlin").ok(), epoch: Some(Epoch::Ms) };
        for (text, expected) in [
            ("13/04/2026 11:30", "2026-04-13T09:30:00Z"),
            ("20260403", "2026-04-02T22:00:00Z"),
            ("1775208600000.5", "2026-04-03T09:30:00.0005Z"),
            ("2026-04-03T09:30:00Z", "2026-04-03T09:30:00Z"),
            ("03/04/2026 11:30", "AmbiguousTimestamp"),
            ("2026-10-25T02:30:00", "AmbiguousTimestamp"),
            ("2026-03-29T02:30:00", "InvalidTimestamp"),
            ("1e30", "InvalidTimestamp"),
        ] {
            assert_eq!(outcome(&rule, text), expected, "{text}");
        }
    }
}
