//! A SIGKILL at each step of a replay, after which it still lands once and is resolved.

use weirline_testkit::{Process, wait_until};

use crate::review_rig::*;
use crate::rig::*;
use crate::sql_rig::*;

/// While `gate` names a step, a transaction that comes to it waits, and then never commits.
const GATES: &str = "
    CREATE TABLE gate (step text);
    CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NOT EXISTS (SELECT FROM gate WHERE step = TG_ARGV[0]) THEN RETURN NULL; END IF;
        WHILE EXISTS (SELECT FROM gate WHERE step = TG_ARGV[0]) LOOP PERFORM pg_sleep(0.02); END LOOP;
        RAISE 'its process was killed';
    END $$;
    CREATE TRIGGER marking AFTER INSERT ON dead_letter_outbox EXECUTE FUNCTION gate('marking');
    CREATE TRIGGER sent AFTER DELETE ON dead_letter_outbox EXECUTE FUNCTION gate('sent');
    CREATE TRIGGER writing AFTER INSERT ON t EXECUTE FUNCTION gate('writing');
    CREATE TRIGGER resolving AFTER UPDATE ON dead_letters FOR EACH ROW WHEN (new.state = 'RESOLVED')
        EXECUTE FUNCTION gate('resolving')";
/// Takes the place of a process that is sending, for which the next one waits.
const OTHER_SENDER: &str = "DO $$ BEGIN PERFORM pg_advisory_lock(hashtext('dead_letter_outbox'));
    WHILE EXISTS (SELECT FROM gate) LOOP PERFORM pg_sleep(0.02); END LOOP; END $$";
const AT_GATE: &str = "SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
const COUNTS: &str = "SELECT count(*), count(DISTINCT n) FROM t WHERE n < 0";
const EACH: i64 = 30;

#[test]
fn a_replay_lands_once_whichever_process_is_killed_at_whichever_step() {
    let steps = ["marking", "marked", "sent", "writing", "written", "resolving"];
    let (rig, database) = (Rig::new(3), Database::postgres("CREATE TABLE t (n bigint)"));
    let (strict, desk) =
        (Desk::new(&rig, &database, "", STRICT), Desk::new(&rig, &database, "", ""));
    strict.catch_up();
    database.sql(GATES);
    let review_topic = format!("{}.review", rig.group);
    for (step, round) in steps.into_iter().zip(1..) {
        send_values(&rig, &numbers((0..EACH).flat_map(|n| [n, -1000 * round - n])));
        strict.catch_up();
        let landed = format!("{0}|{0}", round * EACH);
        let replay = || desk.start("dlq replay --all --yes");
        let mut victim: Process = match step {
            "marking" | "marked" | "sent" => {
                database.sql(&format!("INSERT INTO gate VALUES ('{step}')"));
                if let ("marked", Database::Postgres(name)) = (step, &database) {
                    let name = name.clone();
                    std::thread::spawn(move || SERVER.sql(&name, OTHER_SENDER));
                    wait_until("the other sender", || database.sql(AT_GATE) == "t");
                }
                replay()
            }
            _ => {
                assert_eq!(replay().wait(), Some(0));
                database.sql(&format!("INSERT INTO gate VALUES ('{step}')"));
                match step {
                    "written" => rig.kafka.configure(&review_topic, &[("max.message.bytes", "1")]),
                    "resolving" => drop(desk.expect(0, "run --until-caught-up")),
                    _ => {}
                }
                desk.start(if step == "resolving" { "recover" } else { "run" })
            }
        };
        wait_until(step, || match step {
            "written" => {
                database.sql(COUNTS) == landed && victim.stderr().contains("does not take")
            }
            "marked" => database.sql(STATES).contains("REPLAYING"),
            _ => database.sql(AT_GATE) == "t",
        });
        victim.signal("KILL");
        assert_eq!(victim.wait(), None);
        database.sql("DELETE FROM gate");
        rig.kafka.configure(&review_topic, &[]);

        // Once its letters are marked, the recovery group finishes what the command began.
        // It goes first, since it does not send again what has its outcome already.
        let recover = desk.start("recover");
        wait_until("the outbox", || database.sql("SELECT count(*) FROM dead_letter_outbox") == "0");
        let running = [desk.start("run"), recover];
        if step == "marking" {
            assert_mentions(&database.sql(STATES), &[&format!("PENDING_REVIEW|{EACH}")]);
            desk.expect(0, "dlq replay --all --yes");
        }
        wait_until("the outcomes", || database.sql(STATES) == format!("RESOLVED|{}", round * EACH));
        for mut process in running {
            process.signal("TERM");
            assert_eq!(process.wait(), Some(0));
        }
        desk.catch_up();
        assert_eq!(database.sql(COUNTS), landed, "after a kill at {step}");
    }
    let sent: i64 = rig.kafka.ends(&format!("{}.{}.replay", rig.group, rig.topic)).iter().sum();
    assert_eq!(sent, (steps.len() as i64 + 1) * EACH, "only the kill after sending repeats them");
    let logged = "SELECT count(*) FROM dead_letters JOIN dead_letter_actions AS done ON who IS NOT NULL \
         AND history LIKE done.id || '/1/replayed %'";
    assert_eq!(database.sql(logged), (steps.len() as i64 * EACH).to_string());
}
