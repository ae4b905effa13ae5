//! The statements that write a table's rows.

use super::cell::{Cell, Type};
use super::table::{Column, Table};
use super::{Mode, OnConflict, quoted};

impl Table {
    /// Whether a plain insert of every row does all that the options ask.
    pub(crate) fn only_appends(&self) -> bool {
        (self.options.mode, self.options.on_conflict) == (Mode::Insert, OnConflict::Reject)
    }

    pub(crate) fn upserts(&self) -> bool {
        self.options.mode == Mode::Upsert
    }

    pub(crate) fn names<'a>(columns: impl Iterator<Item = &'a Column>) -> String {
        columns.map(|column| quoted(&column.name)).collect::<Vec<_>>().join(", ")
    }

    /// `values` is the rest of a `VALUES` clause for `columns`, in rows that give the same serial
    /// columns as `row`.
    pub(crate) fn insert<'a>(
        &self,
        columns: impl Iterator<Item = &'a Column>,
        values: &str,
        row: &[Cell<'_>],
    ) -> String {
        let insert = format!(
            "INSERT INTO {} AS stored ({}) VALUES {values}",
            self.name,
            Self::names(columns)
        );
        let is_replaced = |(column, cell): &(&Column, &Cell<'_>)| {
            !column.is_key && (!column.is_serial || cell.is_given())
        };
        let replaced = self.columns.iter().zip(row).filter(is_replaced).map(|(column, _)| column);
        let assignments: Vec<_> =
            replaced.map(|column| format!("{0} = excluded.{0}", quoted(&column.name))).collect();
        if self.only_appends() {
            return insert;
        }
        let keys = Self::names(self.keys().map(|(_, column)| column));
        if !self.upserts() {
            return format!(
                "{insert} ON CONFLICT {} DO NOTHING",
                if keys.is_empty() { keys } else { format!("({keys})") }
            );
        } else if assignments.is_empty() {
            return format!("{insert} ON CONFLICT ({keys}) DO NOTHING");
        }
        let guard = |version: &Column| {
            let [stored, new] = ["stored", "excluded"].map(|row| comparable(row, version));
            format!(" WHERE {stored} IS NULL OR {stored} <= {new}")
        };
        let is_version = |column: &&Column| self.options.version.as_ref() == Some(&column.name);
        let guard = self.columns.iter().find(is_version).map_or_default(guard);
        format!("{insert} ON CONFLICT ({keys}) DO UPDATE SET {}{guard}", assignments.join(", "))
    }

    pub(crate) fn delete(&self) -> String {
        let is_equal = |((_, column), number): ((_, &Column), usize)| {
            format!("{} = ${number}", quoted(&column.name))
        };
        format!(
            "DELETE FROM {} WHERE {}",
            self.name,
            self.keys().zip(1..).map(is_equal).collect::<Vec<_>>().join(" AND ")
        )
    }
}

/// A version as it is compared. As text, `09:30:00Z` would come after `09:30:00.5Z`.
fn comparable(row: &str, column: &Column) -> String {
    let value = format!("{row}.{}", quoted(&column.name));
    match column.kind {
        // Only SQLite, which keeps times as text, has nine places.
        Type::Text(_) | Type::Instant(9) | Type::Any | Type::Numberish { .. } => format!(
            "CASE WHEN CAST({value} AS text) LIKE '____-__-__T%Z' THEN rtrim({value}, 'Z') ELSE {value} END"
        ),
        _ => value,
    }
}
