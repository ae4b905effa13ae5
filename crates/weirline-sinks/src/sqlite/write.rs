//! Writes a batch's changes in order, and finds those that SQLite refuses.

use rusqlite::types::{Assign, Null};
use rusqlite::{Connection, ErrorCode, ToSql, TransactionBehavior, params_from_iter};

use crate::sql::cell::Cell;
use crate::sql::suspects::Suspects;
use crate::sql::table::{Change, Table};

/// Says of each change whether the table took it.
pub(super) fn apply(
    connection: &Connection,
    table: &Table,
    changes: &[Change<'_>],
) -> rusqlite::Result<Vec<bool>> {
    let has_same_statement = |a: &Change<'_>, b: &Change<'_>| match (a, b) {
        (Change::Write(a), Change::Write(b)) => {
            a.iter().zip(b).all(|(a, b)| a.is_given() == b.is_given())
        }
        (a, b) => matches!((a, b), (Change::Delete(_), Change::Delete(_))),
    };
    let mut taken = Vec::with_capacity(changes.len());
    for run in changes.chunk_by(has_same_statement) {
        let sql = match &run[0] {
            Change::Delete(_) => table.delete(),
            Change::Write(cells) => {
                let given = || {
                    table
                        .columns
                        .iter()
                        .zip(cells)
                        .filter(|(_, cell)| cell.is_given())
                        .map(|(column, _)| column)
                };
                table.insert(
                    given(),
                    &format!("({})", vec!["?"; given().count()].join(", ")),
                    cells,
                )
            }
        };
        let mut statement = connection.prepare_cached(&sql)?;
        for change @ (Change::Write(cells) | Change::Delete(cells)) in run {
            let changed =
                statement.execute(params_from_iter(cells.iter().filter(|it| it.is_given())))?;
            taken.push(changed > 0 || matches!(change, Change::Delete(_)));
        }
    }
    Ok(taken)
}

/// Names the changes that break a constraint, which saves halving their batch. All is rolled back.
pub(super) fn search(
    connection: &mut Connection,
    table: &Table,
    changes: &[Change<'_>],
    suspects: &mut Suspects<'_>,
) -> Option<()> {
    let mut refused_among = |chosen: Vec<usize>| {
        let transaction =
            connection.transaction_with_behavior(TransactionBehavior::Immediate).ok()?;
        let mut refused = Vec::new();
        for at in chosen {
            let Err(error) = apply(&transaction, table, &changes[at..=at]) else { continue };
            // A refusal can roll the transaction back, and the next change would then be for good.
            let goes_on = error.sqlite_error_code() == Some(ErrorCode::ConstraintViolation)
                && !transaction.is_autocommit();
            goes_on.then(|| refused.push(at))?;
        }
        Some(refused)
    };
    for at in refused_among((0..changes.len()).collect())? {
        if refused_among(suspects.lane_of(at))? == [at] {
            suspects.name(at);
        }
        if suspects.is_out_of_time() {
            break;
        }
    }
    Some(())
}

impl ToSql for Cell<'_> {
    fn to_sql(&self, to: Assign<'_>) -> rusqlite::Result<()> {
        match self {
            Self::Null => Null.to_sql(to),
            Self::Boolean(flag) => flag.to_sql(to),
            Self::Integer(number) => number.to_sql(to),
            Self::Float(number) => number.to_sql(to),
            Self::Text(text) => (**text).to_sql(to),
            Self::Bytes(bytes) => (**bytes).to_sql(to),
            Self::Uuid(id) => id.to_string().to_sql(to),
            Self::Date(date) => date.to_string().to_sql(to),
            Self::Time(time) => time.to_string().to_sql(to),
            Self::Instant(instant) => instant.to_string().to_sql(to),
            Self::Default | Self::Numeric(_) | Self::Local(_) | Self::Array(_) => {
                unreachable!("no SQLite column gives one")
            }
        }
    }
}
