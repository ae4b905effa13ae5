//! A table's rows and the records that they should come from, in one form, so that they compare.

use std::io::Write;

use jiff::tz::Offset;
use weirline::{Failure, Record};
use weirline_rules::{Decimal, Document};

use super::SqlOptions;
use super::cell::{Cell, Input};
use super::table::{Column, Source, Table};

/// Takes a row's columns, each as its text or bytes.
type Visit<'a> = &'a mut dyn FnMut(&[Option<&[u8]>]) -> Result<(), Failure>;
type Scan = Box<dyn Fn(&str, &[&Column], Visit<'_>) -> Result<(), Failure> + Send + Sync>;

/// What a row holds, or what a record should have made it hold.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Posting {
    /// The key's columns, as text between bars. Empty if a record lacks one or it does not fit.
    pub key: Vec<u8>,
    /// The money.
    pub amount: Option<Decimal>,
    /// The version, if the upsert has a guard that is a number or a time. A later one is greater.
    pub version: Option<i128>,
}

/// Reads an SQL sink's table for an audit, and changes nothing.
pub struct Books {
    table: Table,
    /// Places among the table's columns.
    key: Vec<usize>,
    sum: Option<usize>,
    version: Option<usize>,
    scan: Scan,
}

impl Books {
    /// With no `key`, rows are matched by their positions in Kafka, or else by the primary key.
    pub(crate) fn new(
        table: Table,
        key: &[String],
        sum: Option<&str>,
        scan: impl Fn(&str, &[&Column], Visit<'_>) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Result<Self, Failure> {
        let place_of = |source: &Source| table.sources.iter().position(|other| other == source);
        let named = |name: &str| table.columns.iter().position(|column| column.name == name);
        let find = |field: &str| {
            let place = Source::parse(field).ok().and_then(|source| place_of(&source));
            place.or_else(|| named(field)).ok_or_else(|| {
                let all = Table::names(table.columns.iter());
                Failure::fatal(format!(
                    "no column of {} takes \"{field}\"; it has {all}",
                    table.name
                ))
            })
        };
        let primary: Vec<_> = table.keys().map(|(place, _)| place).collect();
        let position =
            [Source::Topic, Source::Partition, Source::Offset].map(|part| place_of(&part));
        let key = match position {
            _ if !key.is_empty() => {
                key.iter().map(|field| find(field)).collect::<Result<_, _>>()?
            }
            [_, Some(_), Some(_)] if !table.upserts() => position.into_iter().flatten().collect(),
            _ => primary.clone(),
        };
        if key.is_empty() {
            let why = format!(
                "{} has no primary key; name the field that tells records apart",
                table.name
            );
            return Err(Failure::fatal(why));
        }
        if table.upserts()
            && (key.len() != primary.len() || !key.iter().all(|at| primary.contains(at)))
        {
            return Err(Failure::fatal(
                "an upsert is matched by its primary key, so name no other",
            ));
        }
        Ok(Self {
            key: if table.upserts() { primary } else { key },
            sum: sum.map(find).transpose()?,
            version: table.options.version.as_deref().and_then(named),
            table,
            scan: Box::new(scan),
        })
    }

    /// The sink's options.
    pub fn options(&self) -> &SqlOptions {
        &self.table.options
    }

    /// The names of the columns that rows are matched by.
    pub fn key_columns(&self) -> Vec<&str> {
        self.key.iter().map(|&place| &*self.table.columns[place].name).collect()
    }

    /// What `record` should have written, as far as it can be read.
    pub fn posting(&self, record: &Record) -> Posting {
        if record.value().is_none() {
            let key = self.table.key_of(record).ok().filter(|_| self.table.upserts());
            let key = write_key(key.unwrap_or_default().into_iter().map(Some));
            return Posting { key, ..Posting::default() };
        }
        let document = Document::of(record).ok();
        self.read(|place| {
            let (column, source) = (&self.table.columns[place], &self.table.sources[place]);
            Table::input(column, source, record, document.as_ref()).ok()?
        })
    }

    /// Gives every row, from one snapshot of the table.
    pub fn rows(
        &self,
        mut each: impl FnMut(Posting) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let places: Vec<_> = self.key.iter().copied().chain(self.sum).chain(self.version).collect();
        let columns: Vec<_> = places.iter().map(|&place| &self.table.columns[place]).collect();
        (self.scan)(&self.table.name, &columns, &mut |row| {
            each(self.read(|place| row[places.iter().position(|&at| at == place)?].map(Input::Raw)))
        })
    }

    fn read<'a>(&self, input: impl Fn(usize) -> Option<Input<'a>>) -> Posting {
        let cell = |place: usize| self.table.columns[place].kind.fit(input(place)?).ok();
        Posting {
            key: write_key(self.key.iter().map(|&place| cell(place))),
            amount: self.sum.and_then(|place| input(place)?.decimal().ok()),
            version: self.version.and_then(cell).and_then(rank),
        }
    }
}

fn write_key<'a>(cells: impl Iterator<Item = Option<Cell<'a>>>) -> Vec<u8> {
    let mut key = Vec::new();
    for (place, cell) in cells.enumerate() {
        key.extend((place > 0).then_some(b'|'));
        let mut escaped = |bytes: &[u8]| {
            for &byte in bytes {
                key.extend(
                    matches!(byte, b'|' | b'\\' | b'"').then_some(b'\\').into_iter().chain([byte]),
                );
            }
            key.write_all(if bytes.is_empty() { b"\"\"" } else { b"" })
        };
        let written = match cell {
            None | Some(Cell::Default | Cell::Null | Cell::Array(_)) => return Vec::new(),
            Some(Cell::Text(text)) => escaped(text.as_bytes()),
            Some(Cell::Bytes(bytes)) => escaped(&bytes),
            Some(Cell::Boolean(flag)) => write!(key, "{}", u8::from(flag)),
            Some(Cell::Integer(number)) => write!(key, "{number}"),
            Some(Cell::Float(number)) => write!(key, "{number}"),
            Some(Cell::Numeric(number)) => {
                write!(key, "{}", number.with_scale(number.scale().max(0)))
            }
            Some(Cell::Uuid(id)) => write!(key, "{id}"),
            Some(Cell::Date(date)) => write!(key, "{date}"),
            Some(Cell::Time(time)) => write!(key, "{time}"),
            Some(Cell::Local(local)) => write!(key, "{local}"),
            Some(Cell::Instant(instant)) => write!(key, "{instant}"),
        };
        written.expect("memory takes it");
    }
    key
}

fn rank(version: Cell<'_>) -> Option<i128> {
    let local = match version {
        Cell::Integer(number) => return Some(number.into()),
        Cell::Numeric(number) => return number.scaled(9),
        Cell::Instant(instant) => return Some(instant.as_nanosecond()),
        Cell::Local(local) => local,
        Cell::Date(date) => date.into(),
        _ => return None,
    };
    Some(Offset::UTC.to_timestamp(local).ok()?.as_nanosecond())
}
