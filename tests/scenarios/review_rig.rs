//! The commands of one config, whose review store shares its database with the sink.

use serde_json::Value;
use weirline::Builder;
use weirline_recovery::{Act, Outcomes, Recovery, Selection, Store};
use weirline_testkit::{Process, wait_until};

use crate::rig::*;
use crate::sql_rig::*;

/// Rejects negative numbers.
pub(crate) const STRICT: &str = "[validate.fields]\nn = { type = 'integer', min = 0 }\n";
pub(crate) const STATES: &str =
    "SELECT state, count(*) FROM dead_letters GROUP BY state ORDER BY state";

pub(crate) struct Desk<'a> {
    pub(crate) rig: &'a Rig,
    pub(crate) settings: String,
}

impl<'a> Desk<'a> {
    /// `top` are lines of dotted keys, and `bottom` starts with the sink's options.
    pub(crate) fn new(rig: &'a Rig, database: &Database, top: &str, bottom: &str) -> Self {
        let quick = "source.properties = { 'session.timeout.ms' = 6000 }\nprocessing.commit_interval = '50ms'";
        Self {
            rig,
            settings: format!("{quick}\n{}{top}\n{}{bottom}", database.store(), database.sink()),
        }
    }

    pub(crate) fn start(&self, arguments: &str) -> Process {
        self.rig.binary(arguments, &self.settings)
    }

    /// Gives all that it printed.
    #[track_caller]
    pub(crate) fn expect(&self, code: i32, arguments: &str) -> String {
        let mut process = self.start(arguments);
        assert_eq!(
            process.wait(),
            Some(code),
            "{arguments}: {}{}",
            process.stdout(),
            process.stderr()
        );
        process.stdout() + &process.stderr()
    }

    #[track_caller]
    pub(crate) fn stdout(&self, arguments: &str) -> String {
        let mut process = self.start(arguments);
        process.wait();
        process.stdout()
    }

    #[track_caller]
    pub(crate) fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.stdout(&format!("{arguments} --json"))).expect(arguments)
    }

    /// Runs the engine to the end, and then the recovery group.
    #[track_caller]
    pub(crate) fn catch_up(&self) {
        self.expect(0, "run --until-caught-up");
        self.expect(0, "recover --until-caught-up");
    }

    #[track_caller]
    pub(crate) fn edit(&self, id: impl std::fmt::Display, value: impl AsRef<[u8]>) -> String {
        let file = self.rig.folder.path().join("value");
        std::fs::write(&file, value).unwrap();
        self.expect(
            0,
            &format!("dlq edit {id} --value-file {} --as editor --reason typo", file.display()),
        )
    }
}

/// The id of the dead letter of an offset.
pub(crate) fn id_at(database: &Database, offset: i64) -> String {
    database.sql(&format!("SELECT id FROM dead_letters WHERE original_offset = {offset}"))
}

pub(crate) fn numbers(all: impl IntoIterator<Item = i64>) -> Vec<String> {
    all.into_iter().map(|n| format!(r#"{{"n":{n}}}"#)).collect()
}

/// A library user's recovery, with its group running.
pub(crate) struct Reviewer {
    pub(crate) recovery: Recovery,
    _intake: Running,
}

impl Reviewer {
    pub(crate) fn start(rig: &Rig, engine: &Builder) -> Self {
        let recovery = Recovery::new(engine, Store::sqlite(rig.folder.path().join("review.db")))
            .max_replays(100);
        let running = recovery.clone();
        let run = |engine| async move {
            running.run(engine).await.unwrap();
            Ok(())
        };
        Self { _intake: Running::start(recovery.engine(), run), recovery }
    }

    #[track_caller]
    pub(crate) fn wait_for_pending(&self, count: usize) {
        wait_until("pending letters", || {
            self.recovery.select(&Selection::default()).unwrap().ids().len() == count
        });
    }

    /// Replays all that are pending, and gives a way to wait for their outcomes.
    pub(crate) fn replay_all(&self) -> impl FnOnce() -> Outcomes {
        let chosen = self.recovery.select(&Selection::default()).unwrap();
        self.recovery.replay(&chosen, &Act::by("test"), |_| true).unwrap();
        move || {
            let known = || {
                Some(self.recovery.wait(&chosen, |_| false).unwrap()).filter(|it| it.replaying == 0)
            };
            weirline_testkit::wait_for("the outcomes", known)
        }
    }
}
