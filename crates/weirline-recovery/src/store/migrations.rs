//! Brings a store to this release's version. This is a stored format: see `docs/formats.md`.

use super::database::{Connection, values};
use crate::{Error, Result};

/// Written for PostgreSQL. One that has been released never changes.
pub(super) const MIGRATIONS: &[&str] = &[include_str!("1.sql")];

/// 0 if the store has no tables.
pub(super) fn version(connection: &Connection, known: &[&str]) -> Result<usize> {
    let exists = connection.choose(
        "SELECT name FROM sqlite_schema WHERE name = 'dead_letter_migrations'",
        "SELECT relname::text FROM pg_class WHERE relname = 'dead_letter_migrations' \
         AND pg_table_is_visible(oid)",
    );
    if connection.query(exists, values![])?.is_empty() {
        return Ok(0);
    }
    let mut rows =
        connection.query("SELECT max(version) FROM dead_letter_migrations", values![])?;
    match rows[0].integer() as usize {
        later if later > known.len() => Err(Error::Refused(format!(
            "the review store is at version {later}, which needs a later release of Weirline"
        ))),
        version => Ok(version),
    }
}

/// The script that takes a PostgreSQL store from version `from` to the last.
pub(super) fn script(known: &[&str], from: usize) -> String {
    let step =
        |(sql, version)| format!("{sql}INSERT INTO dead_letter_migrations VALUES ({version});\n");
    known.iter().zip(1..).skip(from).map(step).collect()
}

/// Runs under the store's write lock, so of replicas that start together only the first does it.
pub(super) fn migrate(connection: &Connection, known: &[&str]) -> Result<()> {
    let sql = script(known, version(connection, known)?);
    let for_sqlite = [
        (" bigint", " INTEGER"),
        (" bytea", " BLOB"),
        (" timestamptz", " TEXT"),
        ("\n);", "\n) STRICT;"),
    ];
    let changes = connection.choose(&for_sqlite[..], &[]);
    connection.run(&changes.iter().fold(sql, |sql, (from, to)| sql.replace(from, to)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Store;

    #[test]
    fn a_later_migration_runs_once_or_not_at_all_and_an_earlier_release_refuses_its_store() {
        let folder = tempfile::TempDir::new().unwrap();
        let store = Store::sqlite(folder.path().join("review.db"));
        let upgrade = |sql| store.write(|tx| migrate(tx, &[MIGRATIONS[0], sql]));
        let add = "ALTER TABLE dead_letters ADD COLUMN note text;\n";
        assert!(upgrade("ALTER TABLE dead_letters ADD COLUMN note text; nonsense;").is_err());
        upgrade(add).and(upgrade(add)).unwrap();
        let earlier = Store::sqlite(folder.path().join("review.db")).read(|_| Ok(()));
        assert!(
            earlier.unwrap_err().to_string().contains("version 2, which needs a later release")
        );
    }
}
