//! A database for one test, in PostgreSQL or SQLite.

use std::sync::LazyLock;

use weirline_sinks::rusqlite::Connection;
use weirline_sinks::rusqlite::types::Value;
use weirline_testkit::{Message, Postgres, unique};

use crate::rig::*;

pub(crate) static SERVER: LazyLock<Postgres> = LazyLock::new(|| Postgres::start(&[]));

pub(crate) enum Database {
    Postgres(String),
    Sqlite(std::path::PathBuf),
}

impl Database {
    pub(crate) fn postgres(setup: &str) -> Self {
        let name = unique("test").replace('-', "_");
        // A session in another zone must store the same instants.
        SERVER.sql("postgres", &format!("CREATE DATABASE {name} TEMPLATE template0"));
        SERVER.sql(&name, &format!("ALTER DATABASE {name} SET timezone = 'Asia/Kolkata'; {setup}"));
        Self::Postgres(name)
    }

    pub(crate) fn sqlite(rig: &Rig, setup: &str) -> Self {
        let path = rig.folder.path().join(unique("books"));
        Connection::open(&path).unwrap().execute_batch(setup).unwrap();
        Self::Sqlite(path)
    }

    /// Runs a test on each sort of database, with a topic of its own.
    pub(crate) fn each(partitions: usize, setup: &str, test: impl Fn(&Rig, &Self)) {
        test(&Rig::new(partitions), &Self::postgres(setup));
        let rig = Rig::new(partitions);
        test(&rig, &Self::sqlite(&rig, setup));
    }

    /// Its rows, as lines of values between bars.
    #[track_caller]
    pub(crate) fn sql(&self, sql: &str) -> String {
        let path = match self {
            Self::Postgres(name) => return SERVER.sql(name, sql),
            Self::Sqlite(path) => path,
        };
        let text = |value| match value {
            Value::Null => String::new(),
            Value::Integer(number) => number.to_string(),
            Value::Real(number) => number.to_string(),
            Value::Text(text) => text,
            Value::Blob(bytes) => format!("{bytes:?}"),
        };
        let connection = Connection::open(path).unwrap();
        let mut statement = connection.prepare(sql).unwrap();
        let columns = statement.column_count();
        let rows = statement.query_map([], |row| {
            Ok(Vec::from_iter((0..columns).map(|at| text(row.get_unwrap(at)))).join("|"))
        });
        Vec::from_iter(rows.unwrap().map(Result::unwrap)).join("\n")
    }

    /// A sink into the table `t`. Lines that follow it are its options.
    pub(crate) fn sink(&self) -> String {
        match self {
            Self::Postgres(name) => {
                format!("[sink.postgres]\nurl = {:?}\ntable = 't'\n", SERVER.url(name))
            }
            Self::Sqlite(path) => {
                format!("[sink.sqlite]\npath = {:?}\ntable = 't'\n", path.file_name().unwrap())
            }
        }
    }

    /// The setting that keeps the review store in it.
    pub(crate) fn store(&self) -> String {
        match self {
            Self::Postgres(name) => format!("recovery.database = {:?}\n", SERVER.url(name)),
            Self::Sqlite(path) => format!("recovery.database = {:?}\n", path.file_name().unwrap()),
        }
    }

    /// Runs the binary to the end, and gives its log.
    #[track_caller]
    pub(crate) fn catch_up(&self, rig: &Rig, options: &str) -> String {
        let mut run = rig.binary("run --until-caught-up", &(self.sink() + options));
        assert_eq!(run.wait(), Some(0));
        run.stderr()
    }
}

/// Sends each value with a key of its own.
pub(crate) fn send_values(rig: &Rig, values: &[impl AsRef<str>]) {
    rig.send_unchecked(&rig.messages(values.len(), values.len(), |n| values[n].as_ref().into()));
}

/// Sends `{"n": n}` for each number, over 1,000 keys.
pub(crate) fn send_numbers(rig: &Rig, numbers: std::ops::Range<usize>) {
    let one = |n: usize| {
        Message::new(
            (n % 1000 % rig.partitions) as i32,
            (n % 1000).to_string(),
            format!(r#"{{"n":{n}}}"#),
        )
    };
    rig.send_unchecked(&Vec::from_iter(numbers.map(one)));
}

/// Each dead letter's offset and class, in offset order.
pub(crate) fn dead(rig: &Rig) -> Vec<(i64, String)> {
    let letters = rig.kafka.read(&rig.dead_letter_topic);
    let mut found = Vec::from_iter(
        letters.iter().map(|l| (l.origin().offset, l.header("x-error-class").unwrap().into())),
    );
    found.sort();
    found
}

pub(crate) fn dead_offsets(rig: &Rig) -> Vec<i64> {
    dead(rig).into_iter().map(|(offset, _)| offset).collect()
}
