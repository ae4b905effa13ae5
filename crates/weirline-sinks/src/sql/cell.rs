//! Turns a value into what a column stores: exactly, or not at all.

use std::borrow::Cow;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::Offset;
use weirline::Failure;
use weirline_rules::{Decimal, Kind, Moment, TimeError, Value, read_moment};

/// PostgreSQL's limits on a numeric, before and after the point.
const WIDEST_NUMERIC: (i64, i64) = (131_072, 16_383);
const MOST_DIMENSIONS: usize = 6;

/// What a column holds. A time's number is the decimal places of a second that it keeps.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Type {
    Integer {
        bits: u32,
    },
    /// With its precision and scale, if it has them.
    Numeric(Option<(i64, i64)>),
    Float4,
    Float8,
    /// With its most characters, if it has a limit.
    Text(Option<usize>),
    Boolean,
    Uuid,
    Date,
    Time(u32),
    LocalTimestamp(u32),
    Instant(u32),
    Json {
        binary: bool,
    },
    Bytes,
    Array {
        of: Box<Type>,
        oid: u32,
    },
    /// An SQLite column that turns whatever looks like a number into an integer or a float.
    Numberish {
        needs_number: bool,
    },
    /// SQLite does that in a column declared as JSON too.
    NumberishJson,
    /// An SQLite column that keeps whatever it is given.
    Any,
    Unsupported(String),
}

#[derive(Debug)]
pub(crate) enum Cell<'a> {
    /// The record has no such field.
    Default,
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Numeric(Box<Decimal>),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    Uuid(uuid::Uuid),
    Date(Date),
    Time(Time),
    Local(DateTime),
    Instant(Timestamp),
    Array(Vec<Cell<'a>>),
}

/// Takes a row's cells in the order of their columns.
pub(crate) trait RowWriter<'a> {
    fn put(&mut self, kind: &Type, cell: Cell<'a>);
}

impl<'a> RowWriter<'a> for Vec<Cell<'a>> {
    #[inline(always)]
    fn put(&mut self, _: &Type, cell: Cell<'a>) {
        self.push(cell);
    }
}

/// Where a column's value comes from.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Json(Value<'a>),
    /// A key, a whole value or a topic's name.
    Raw(&'a [u8]),
    Number(i64),
    /// A record's timestamp.
    Milliseconds(i64),
}

/// Why a value does not fit.
pub(crate) enum Misfit {
    Expected(Cow<'static, str>),
    Time(TimeError),
}

impl Misfit {
    pub(crate) fn in_column(self, column: &str) -> Failure {
        match self {
            Self::Expected(what) => {
                Failure::reject(format!("{column}: the column needs {what}")).class("InvalidField")
            }
            Self::Time(error) => {
                Failure::reject(format!("{column}: the timestamp {error}")).class(error.class())
            }
        }
    }
}

fn expected(what: impl Into<Cow<'static, str>>) -> Misfit {
    Misfit::Expected(what.into())
}

impl<'a> Input<'a> {
    fn text(self) -> Result<Cow<'a, str>, Misfit> {
        Ok(match self {
            Self::Json(value) => value.text(),
            Self::Raw(bytes) => str::from_utf8(bytes).map_err(|_| expected("UTF-8 text"))?.into(),
            Self::Number(number) | Self::Milliseconds(number) => number.to_string().into(),
        })
    }

    pub(super) fn decimal(self) -> Result<Decimal, Misfit> {
        Decimal::parse(&self.text()?).ok_or_else(|| expected("a number"))
    }

    fn integer(self) -> Option<i64> {
        match self {
            Self::Json(value) => value.integer()?.try_into().ok(),
            Self::Number(number) | Self::Milliseconds(number) => Some(number),
            Self::Raw(_) => self.decimal().ok()?.scaled(0)?.try_into().ok(),
        }
    }

    /// The instant that is known without reading any text.
    fn instant(self) -> Option<Timestamp> {
        match self {
            Self::Json(value) => value.ruled_timestamp(),
            Self::Milliseconds(milliseconds) => Timestamp::from_millisecond(milliseconds).ok(),
            _ => None,
        }
    }

    fn moment(self) -> Result<Moment, Misfit> {
        self.instant().map_or_else(
            || read_moment(&self.text()?).map_err(Misfit::Time),
            |instant| Ok(Moment::Instant(instant)),
        )
    }
}

/// Such as `"01234"`.
fn is_text_that_a_number_would_change(input: Input<'_>) -> bool {
    let is_number = matches!(input, Input::Json(value) if value.kind() == Kind::Number);
    let (Ok(text), false) = (input.text(), is_number) else { return false };
    let as_float = || Some(input.decimal().ok()?.to_float::<f64>()?.to_string());
    input.integer().map(|it| it.to_string()).or_else(as_float).is_some_and(|it| it != text)
}

fn keeps(nanoseconds: i32, places: u32) -> Result<(), Misfit> {
    match nanoseconds % 10i32.pow(9 - places) {
        0 => Ok(()),
        _ => Err(expected(format!("a time with at most {places} decimal places"))),
    }
}

impl Type {
    /// Adds a field to a row. The commonest are written with no cell passing through memory.
    #[inline(always)]
    pub(crate) fn append<'a>(
        &self,
        value: Value<'a>,
        row: &mut impl RowWriter<'a>,
    ) -> Result<(), Misfit> {
        match (self, value.ruled_timestamp()) {
            (Self::Text(None), None) if value.kind() == Kind::String => {
                row.put(self, Cell::Text(value.text()));
            }
            (Self::Integer { bits: 64 }, _) if let Ok(number) = value.raw().parse() => {
                row.put(self, Cell::Integer(number));
            }
            _ => row.put(self, self.fit(Input::Json(value))?),
        }
        Ok(())
    }

    pub(crate) fn fit<'a>(&self, input: Input<'a>) -> Result<Cell<'a>, Misfit> {
        if matches!(input, Input::Json(value) if value.kind() == Kind::Null) {
            return Ok(Cell::Null);
        }
        let inexact = || expected("a number that a float holds exactly");
        Ok(match self {
            &Self::Integer { bits } => {
                let fits = |number: &i64| matches!(number >> (bits - 1), 0 | -1);
                Cell::Integer(
                    input
                        .integer()
                        .filter(fits)
                        .ok_or_else(|| expected(format!("a whole number of {bits} bits")))?,
                )
            }
            &Self::Numeric(limits) => numeric(input.decimal()?, limits)?,
            Self::Float4 => {
                Cell::Float(input.decimal()?.to_float::<f32>().ok_or_else(inexact)?.into())
            }
            Self::Float8 => Cell::Float(input.decimal()?.to_float().ok_or_else(inexact)?),
            &Self::Text(limit) => text(input, limit)?,
            Self::Boolean => {
                Cell::Boolean(match (&*input.text()?.to_ascii_lowercase(), input.integer()) {
                    ("true", _) | (_, Some(1)) => true,
                    ("false", _) | (_, Some(0)) => false,
                    _ => return Err(expected("true or false")),
                })
            }
            Self::Uuid => Cell::Uuid(input.text()?.parse().map_err(|_| expected("a UUID"))?),
            Self::Date | Self::Time(_) | Self::LocalTimestamp(_) | Self::Instant(_) => {
                self.fit_time(input)?
            }
            Self::Json { .. } => Cell::Text(match input {
                Input::Json(value) => value.raw().into(),
                Input::Raw(bytes) => weirline_rules::Document::parse(bytes)
                    .map_err(|_| expected("JSON"))?
                    .root()
                    .raw()
                    .into(),
                number => number.text()?,
            }),
            Self::Bytes => {
                Cell::Bytes(bytes(input).ok_or_else(|| expected("Base64, or hex after \\x"))?)
            }
            Self::Array { of, .. } => array(input, of, 1)?,
            Self::NumberishJson => match (Self::Json { binary: false }).fit(input)? {
                Cell::Text(json) if Decimal::parse(&json).is_some() => {
                    Self::Numberish { needs_number: true }.fit(input)?
                }
                json => json,
            },
            Self::Numberish { needs_number: false }
                if is_text_that_a_number_would_change(input) =>
            {
                return Err(expected("the type TEXT, or SQLite turns this text into a number"));
            }
            &Self::Numberish { needs_number } => match (input.integer(), input.decimal()) {
                (Some(integer), _) => Cell::Integer(integer),
                // SQLite reads a float back with 15 digits.
                (_, Ok(number)) => Cell::Float(
                    number
                        .to_float()
                        .filter(|_| number.digits().len() <= 15)
                        .ok_or_else(inexact)?,
                ),
                (_, Err(misfit))
                    if needs_number
                        || input
                            .text()?
                            .trim()
                            .parse::<f64>()
                            .is_ok_and(|number| !number.is_nan()) =>
                {
                    return Err(misfit);
                }
                _ => text(input, None)?,
            },
            Self::Any => match input {
                Input::Json(value) if value.kind() == Kind::Number => {
                    Self::Numberish { needs_number: true }
                        .fit(input)
                        .or_else(|_| text(input, None))?
                }
                Input::Json(value) if value.kind() == Kind::Boolean => Self::Boolean.fit(input)?,
                Input::Json(_) => text(input, None)?,
                Input::Raw(bytes) => str::from_utf8(bytes)
                    .map_or(Cell::Bytes(bytes.into()), |text| Cell::Text(text.into())),
                Input::Number(number) | Input::Milliseconds(number) => Cell::Integer(number),
            },
            Self::Unsupported(name) => {
                return Err(expected(format!("a value of type {name}, which cannot be written")));
            }
        })
    }

    fn fit_time<'a>(&self, input: Input<'a>) -> Result<Cell<'a>, Misfit> {
        if let &Self::Time(places) = self {
            // The parser would drop an offset or a date, and turn second 60 into 59.
            let text = input.text()?;
            let is_plain = text.bytes().all(|byte| byte.is_ascii_digit() || b":.".contains(&byte))
                && text.get(5..8) != Some(":60");
            let time: Time = text
                .parse()
                .ok()
                .filter(|_| is_plain && text.contains(':'))
                .ok_or_else(|| expected("a time such as 09:30:00"))?;
            return keeps(time.subsec_nanosecond(), places).map(|()| Cell::Time(time));
        }
        Ok(match (self, input.moment()?) {
            (&Self::Instant(places), Moment::Instant(instant)) => {
                keeps(instant.subsec_nanosecond(), places).map(|()| Cell::Instant(instant))?
            }
            (Self::Instant(_), Moment::Local(_)) => {
                return Err(Misfit::Time(TimeError::NEEDS_ZONE));
            }
            (_, moment) => {
                let local = match moment {
                    Moment::Instant(instant) => Offset::UTC.to_datetime(instant),
                    Moment::Local(local) => local,
                };
                match *self {
                    Self::LocalTimestamp(places) => {
                        keeps(local.subsec_nanosecond(), places).map(|()| Cell::Local(local))?
                    }
                    _ if local.time() == Time::midnight() => Cell::Date(local.date()),
                    _ => return Err(expected("a date with no time of day")),
                }
            }
        })
    }
}

fn numeric<'a>(number: Decimal, limits: Option<(i64, i64)>) -> Result<Cell<'a>, Misfit> {
    let (before, after) =
        limits.map_or(WIDEST_NUMERIC, |(precision, scale)| (precision - scale, scale));
    if !number.digits().is_empty() && (number.magnitude() > before || number.scale() > after) {
        return Err(expected(format!(
            "a number with at most {before} digits before the point and {after} after it"
        )));
    }
    Ok(Cell::Numeric(number.into()))
}

fn text(input: Input<'_>, limit: Option<usize>) -> Result<Cell<'_>, Misfit> {
    let text =
        input.instant().map_or_else(|| input.text(), |instant| Ok(instant.to_string().into()))?;
    // PostgreSQL would cut spaces off the end to make it fit.
    match limit.filter(|&limit| text.len() > limit && text.chars().count() > limit) {
        Some(limit) => Err(expected(format!("at most {limit} characters"))),
        None => Ok(Cell::Text(text)),
    }
}

fn bytes(input: Input<'_>) -> Option<Cow<'_, [u8]>> {
    let text = match input {
        Input::Raw(bytes) => return Some(bytes.into()),
        Input::Json(value) if value.kind() == Kind::String => value.text(),
        _ => return None,
    };
    text.strip_prefix("\\x")
        .map_or_else(|| STANDARD.decode(&*text).ok(), |digits| hex::decode(digits).ok())
        .map(Cow::from)
}

fn array<'a>(input: Input<'a>, of: &Type, depth: usize) -> Result<Cell<'a>, Misfit> {
    let items = if let Input::Json(value) = input { value.items() } else { None };
    let items = items.filter(|_| depth <= MOST_DIMENSIONS).ok_or_else(|| expected("an array"))?;
    let nests = !matches!(of, Type::Json { .. })
        && items.first().is_some_and(|first| first.kind() == Kind::Array);
    let fit = |&item: &Value<'a>| match nests {
        true => array(Input::Json(item), of, depth + 1),
        false if item.kind() == Kind::Array && !matches!(of, Type::Json { .. }) => {
            Err(expected("an array of even depth"))
        }
        false => of.fit(Input::Json(item)),
    };
    let cells = items.iter().map(fit).collect::<Result<Vec<_>, _>>()?;
    let is_even = |cell: &Cell<'_>| {
        cell.dimensions() == cells[0].dimensions() && !cell.dimensions().contains(&0)
    };
    cells
        .iter()
        .all(is_even)
        .ok_or_else(|| expected("an array whose rows have one length, above 0"))?;
    Ok(Cell::Array(cells))
}

impl Cell<'_> {
    #[inline(always)]
    pub(crate) fn is_given(&self) -> bool {
        !matches!(self, Self::Default)
    }

    pub(crate) fn dimensions(&self) -> Vec<usize> {
        let Self::Array(items) = self else { return Vec::new() };
        [items.len()].into_iter().chain(items.first().map_or_default(Self::dimensions)).collect()
    }
}
