//! A table's columns, and how a record fills them.

use weirline::{Failure, Record, ReplayOutcome};
use weirline_rules::{Document, Kind};

use super::cell::{Cell, Input, Misfit, RowWriter, Type};
use super::{Mode, SqlOptions, quoted};

/// A column that can be written, as the database describes it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Column {
    pub(crate) name: String,
    pub(crate) kind: Type,
    pub(crate) has_default: bool,
    /// Its default comes from a sequence.
    pub(crate) is_serial: bool,
    pub(crate) is_key: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Source {
    Field(String),
    Topic,
    Partition,
    Offset,
    Key,
    Value,
    Timestamp,
    Traceparent,
}

impl Source {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        Ok(match text {
            "$topic" => Self::Topic,
            "$partition" => Self::Partition,
            "$offset" => Self::Offset,
            "$key" => Self::Key,
            "$value" => Self::Value,
            "$timestamp" => Self::Timestamp,
            "$traceparent" => Self::Traceparent,
            _ if text.starts_with('$') => {
                return Err(format!(
                    "{text:?} is not one of $topic, $partition, $offset, $key, $value, $timestamp and $traceparent"
                ));
            }
            path => Self::Field(path.into()),
        })
    }
}

pub(crate) enum Change<'a> {
    /// A cell for each column.
    Write(Vec<Cell<'a>>),
    /// A cell for each column of the primary key.
    Delete(Vec<Cell<'a>>),
}

pub(crate) struct Table {
    /// Quoted.
    pub(crate) name: String,
    pub(crate) columns: Vec<Column>,
    pub(super) sources: Vec<Source>,
    /// A column takes the whole value.
    keeps_value: bool,
    pub(super) options: SqlOptions,
}

fn unforced() -> Failure {
    let why =
        "the upsert has no version to go by, so this could undo a later record; force the replay";
    Failure::reject(why).class("ReplayNeedsForce")
}

impl Table {
    /// `earlier` is the table as this run last saw it.
    pub(crate) fn new(
        name: String,
        columns: Vec<Column>,
        options: &SqlOptions,
        earlier: Option<&Self>,
    ) -> Result<Self, Failure> {
        let has = |name: &&String| columns.iter().any(|column| column.name == **name);
        let mut problems = Vec::from_iter(options.problems().into_iter().map(|(_, why)| why));
        let missing = options.columns.keys().chain(&options.version).filter(|name| !has(name));
        problems.extend(
            missing
                .map(|column| format!("it has no column {} that can be written", quoted(column))),
        );
        // Its field would be left out from now on, without a word.
        let gone = earlier
            .iter()
            .flat_map(|table| &table.columns)
            .map(|column| &column.name)
            .filter(|name| !has(name));
        problems.extend(gone.map(|column| {
            format!(
                "its column {} is gone; bring it back, or restart to go on without it",
                quoted(column)
            )
        }));
        if options.mode == Mode::Upsert && !columns.iter().any(|column| column.is_key) {
            problems.push("an upsert needs a primary key, and it has none".into());
        }
        if !problems.is_empty() {
            return Err(Failure::unavailable(format!("table {name}: {}", problems.join("; "))));
        }
        let source = |column: &Column| match options.columns.get(&column.name) {
            Some(source) => Source::parse(source).expect("it was checked"),
            None => Source::Field(column.name.clone()),
        };
        let sources: Vec<_> = columns.iter().map(source).collect();
        let keeps_value = sources.contains(&Source::Value);
        Ok(Self { name, columns, sources, keeps_value, options: options.clone() })
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = (usize, &Column)> {
        self.columns.iter().enumerate().filter(|(_, column)| column.is_key)
    }

    /// What the chosen records do to the table.
    pub(crate) fn changes<'a>(
        &self,
        records: &'a [Record],
        chosen: &[bool],
    ) -> Result<Vec<Change<'a>>, Failure> {
        let mut changes = Vec::with_capacity(records.len());
        self.fit_each(records, chosen, |record| {
            changes.push(match record.value() {
                None => Change::Delete(self.key_of(record)?),
                Some(_) => {
                    let mut cells = Vec::with_capacity(self.columns.len());
                    self.fill_row(record, &mut cells).map(|()| Change::Write(cells))?
                }
            });
            Ok(())
        })?;
        Ok(changes)
    }

    /// Gives `fit` those of the chosen records that change the table. A failure names every record
    /// that does not fit.
    pub(crate) fn fit_each<'a>(
        &self,
        records: &'a [Record],
        chosen: &[bool],
        mut fit: impl FnMut(&'a Record) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (mut misfits, mut first) = (Vec::new(), None);
        for (position, record) in
            records.iter().enumerate().filter(|(position, _)| chosen[*position])
        {
            let fitted = match record {
                _ if self.lacks_force(record) => Err(unforced()),
                _ if self.is_changed_by(record) => fit(record),
                _ => continue,
            };
            if let Err(failure) = fitted {
                first.get_or_insert(failure);
                misfits.push(position);
            }
        }
        first.map_or(Ok(()), |failure| Err(failure.blame(misfits)))
    }

    /// An insert skips a tombstone.
    pub(crate) fn is_changed_by(&self, record: &Record) -> bool {
        record.value().is_some() || self.upserts()
    }

    /// A tombstone has no version for a guard to go by.
    fn lacks_force(&self, record: &Record) -> bool {
        record.replay().is_some_and(|replay| !replay.is_forced())
            && (self.options.replay_needs_force() || (self.upserts() && record.value().is_none()))
    }

    /// Tells the replays among the chosen records whether their changes were taken, and counts
    /// those that were.
    pub(crate) fn report(&self, records: &[Record], chosen: &[bool], taken: &[bool]) -> usize {
        let changers = (records.iter().zip(chosen))
            .filter(|(record, chosen)| **chosen && self.is_changed_by(record));
        for (replay, &is_taken) in changers.map_while(|(record, _)| record.replay()).zip(taken) {
            replay.report(if is_taken {
                ReplayOutcome::Applied
            } else {
                ReplayOutcome::Superseded
            });
        }
        taken.iter().filter(|is_taken| **is_taken).count()
    }

    /// What a record has for a column.
    #[inline(always)]
    pub(crate) fn input<'a>(
        column: &Column,
        source: &Source,
        record: &'a Record,
        document: Option<&Document<'a>>,
    ) -> Result<Option<Input<'a>>, Failure> {
        Ok(match source {
            Source::Field(path) => document.and_then(|json| json.get(path)).map(Input::Json),
            Source::Topic => Some(Input::Raw(record.topic().as_bytes())),
            Source::Partition => Some(Input::Number(record.partition().into())),
            Source::Offset => Some(Input::Number(record.offset())),
            Source::Key => record.key().map(Input::Raw),
            Source::Value if matches!(column.kind, Type::Json { .. } | Type::NumberishJson) => {
                Some(Input::Raw(record.json_bytes()?))
            }
            Source::Value => record.value().map(Input::Raw),
            Source::Timestamp => record.timestamp().map(Input::Milliseconds),
            Source::Traceparent => record.header("traceparent").map(Input::Raw),
        })
    }

    pub(crate) fn fill_row<'a>(
        &self,
        record: &'a Record,
        row: &mut impl RowWriter<'a>,
    ) -> Result<(), Failure> {
        let keeps_value = self.keeps_value;
        let needs_fields = || {
            self.sources
                .iter()
                .zip(&self.columns)
                .any(|(source, column)| matches!(source, Source::Field(_)) && !column.has_default)
        };
        let document = match Document::of(record) {
            Err(_) if keeps_value && !needs_fields() => None,
            parsed => Some(parsed?),
        };
        let (mut has_content, mut place) = (keeps_value, 0);
        for (column, source) in self.columns.iter().zip(&self.sources) {
            let misfit = |why: Misfit| why.in_column(&column.name);
            if let (Source::Field(path), Some(json)) = (source, &document) {
                if let Some(value) = json.get_in_turn(path, &mut place) {
                    has_content = true;
                    if value.kind() == Kind::Null {
                        self.may_lack(column)?;
                    }
                    column.kind.append(value, row).map_err(misfit)?;
                    continue;
                }
            } else if let Some(input) = Self::input(column, source, record, None)? {
                row.put(&column.kind, column.kind.fit(input).map_err(misfit)?);
                continue;
            }
            self.may_lack(column)?;
            row.put(&column.kind, if column.has_default { Cell::Default } else { Cell::Null });
        }
        if !has_content && self.sources.iter().any(|source| matches!(source, Source::Field(_))) {
            return Err(Failure::reject(format!(
                "no field of the record has a column in {}",
                self.name
            ))
            .class("MissingField"));
        }
        Ok(())
    }

    fn may_lack(&self, column: &Column) -> Result<(), Failure> {
        let is_needed = self.upserts()
            && (self.options.version.as_ref() == Some(&column.name)
                || (column.is_key && !column.has_default));
        let why = || format!("{}: an upsert needs it, and it is missing or null", column.name);
        if is_needed { Err(Failure::reject(why()).class("MissingField")) } else { Ok(()) }
    }

    /// The Kafka key is a JSON object with the key's fields, or the value of a key of one column.
    pub(super) fn key_of<'a>(&self, record: &'a Record) -> Result<Vec<Cell<'a>>, Failure> {
        let unusable =
            || Failure::reject("a tombstone's key must give the primary key").class("MissingField");
        let key = record.key().ok_or_else(unusable)?;
        let framed = if let [0, _, _, _, _, json @ ..] = key { json } else { key };
        let json = Document::parse(framed).ok();
        let cell = |(at, column): (usize, &Column)| {
            let input =
                match (&self.sources[at], json.as_ref().map(|json| (json, json.root().kind()))) {
                    (Source::Key, _) => Input::Raw(key),
                    (Source::Field(path), Some((json, Kind::Object))) => {
                        Input::Json(json.get(path).ok_or_else(unusable)?)
                    }
                    (Source::Topic, _) => Input::Raw(record.topic().as_bytes()),
                    (Source::Field(_), _) if self.keys().count() > 1 => return Err(unusable()),
                    (Source::Field(_), Some((json, Kind::String))) => Input::Json(json.root()),
                    (Source::Field(_), _) => Input::Raw(key),
                    _ => return Err(unusable()),
                };
            column.kind.fit(input).map_err(|misfit| misfit.in_column(&column.name))
        };
        self.keys().map(cell).collect()
    }
}
