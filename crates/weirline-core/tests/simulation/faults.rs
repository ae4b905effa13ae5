//! What goes wrong: the sink's answers, and the faults of processes, brokers and operators.

use weirline_core::{Cause, FailureKind, Fault, Time};

use crate::log::{Id, Nature};
use crate::member::Member;
use crate::world::{Event, World, ms};

#[derive(Default)]
pub(crate) struct Weather {
    sink_down_until: Time,
    /// How the sink fails while it is down. `None` is a hang.
    sink_fault: Option<Fault>,
    pub(crate) acks_lost_until: Time,
    pub(crate) commits_fail_until: Time,
}

fn fault(kind: FailureKind) -> Fault {
    Fault::new(kind, Cause::Answer, "simulated")
}

impl World {
    /// What the sink answers to a call, unless it hangs.
    pub(crate) fn answer(&mut self, records: &[Id]) -> Option<Result<(), Fault>> {
        if self.now < self.weather.sink_down_until {
            return self.weather.sink_fault.clone().map(Err);
        }
        let log = &mut self.log[records[0].partition].records;
        let Some(at) = records.iter().position(|id| log[id.index].nature != Nature::Good) else {
            return Some(Ok(()));
        };
        let nature = &mut log[records[at].index].nature;
        let culprits = Vec::from_iter((records.len() > 1 && self.rng.bool()).then_some(at));
        Some(Err(match *nature {
            Nature::Rejected => Fault { culprits, ..fault(FailureKind::Reject) },
            Nature::AlwaysFails => Fault { culprits, ..fault(FailureKind::Retry) },
            Nature::Panics => Fault { cause: Cause::Panic, ..fault(FailureKind::Retry) },
            Nature::Flaky(left) => {
                *nature = if left > 1 { Nature::Flaky(left - 1) } else { Nature::Good };
                Fault { delay: ms(self.rng.u64(0..2) * 200), ..fault(FailureKind::Retry) }
            }
            Nature::Fatal => {
                *nature = Nature::Good;
                fault(FailureKind::Fatal)
            }
            Nature::Hangs | Nature::Good => return None,
        }))
    }

    pub(crate) fn strike(&mut self) {
        let who = self.rng.usize(..self.members.len());
        let until = self.now + ms(self.rng.u64(10..4000));
        let partition = self.rng.choice(Vec::from_iter(self.members[who].owned.keys().copied()));
        let is_cut_off = self.members[who].lease_ends.is_some();
        match (self.rng.u8(..11), partition) {
            (0, _) if !is_cut_off => self.crash(who),
            (1, _) if !is_cut_off => self.stop(who),
            (2, _) if !is_cut_off => self.cut_off(who),
            (3 | 4, Some(partition)) => {
                self.tally.count("hand-over");
                self.hand_over(who, partition);
            }
            (5, Some(partition)) => {
                let member = &mut self.members[who];
                let owned = member.owned.get_mut(&partition).expect("it is owned");
                owned.paused = !owned.paused;
                member.scheduler.set_paused(owned.id, owned.paused, self.now);
            }
            (6, Some(partition)) => self.evict_blocker(who, partition, |_, _| true),
            (7, _) => self.weather.acks_lost_until = until,
            (8, _) => self.weather.commits_fail_until = until,
            _ => {
                self.tally.count("outage");
                let refusal = Fault {
                    delay: ms(self.rng.u64(0..2) * 700),
                    ..fault(FailureKind::Unavailable)
                };
                let ways = [Some(refusal), Some(fault(FailureKind::Retry)), None];
                self.weather.sink_fault = self.rng.choice(ways).expect("there are three");
                self.weather.sink_down_until = until;
            }
        }
        self.settle_down(who);
    }

    fn crash(&mut self, who: usize) {
        self.tally.count("crash");
        for partition in Vec::from_iter(self.members[who].owned.keys().copied()) {
            self.schedule(0..1000, Event::Assign(partition));
        }
        self.restart(who);
    }

    pub(crate) fn restart(&mut self, who: usize) {
        self.members[who] = Member::new(self.policy, self.rng.u64(..), self.members[who].life + 1);
    }

    pub(crate) fn stop(&mut self, who: usize) {
        self.tally.count("stop");
        self.members[who].stopping = true;
        for partition in Vec::from_iter(self.members[who].owned.keys().copied()) {
            self.hand_over(who, partition);
        }
    }

    /// The group moves on once the member's lease and calls have run out, and tells it later.
    fn cut_off(&mut self, who: usize) {
        self.tally.count("lost partitions");
        let (lease, member) = (self.rng.u64(0..200), &mut self.members[who]);
        member.lease_ends = Some(self.now + ms(lease));
        member.scheduler.set_member_until(self.now + ms(lease));
        let session = lease + self.policy.timeout.as_millis() as u64 + 1;
        for partition in Vec::from_iter(member.owned.keys().copied()) {
            self.schedule(session..session + 100, Event::Assign(partition));
        }
        self.schedule(0..3000, Event::Reconnect(who));
    }

    pub(crate) fn reconnect(&mut self, who: usize) {
        for partition in Vec::from_iter(self.members[who].owned.keys().copied()) {
            self.drop_partition(who, partition);
        }
        self.members[who].lease_ends = None;
        self.members[who].scheduler.set_member_until(Time::MAX);
        self.settle_down(who);
    }

    fn evict_blocker(
        &mut self,
        who: usize,
        partition: usize,
        agrees: impl Fn(Nature, u32) -> bool,
    ) {
        let (member, log) = (&mut self.members[who], &self.log[partition]);
        let id = member.owned[&partition].id;
        let Some(blocker) = member.scheduler.report(id, self.now).and_then(|report| report.blocker)
        else {
            return;
        };
        let index = log.index_from(blocker.offset);
        if agrees(log.records[index].nature, blocker.attempts) {
            if member.scheduler.evict(id, blocker.offset, self.now).is_ok() {
                self.evicted.insert(Id { partition, index });
            } else if self.now >= self.calm_from {
                self.log[partition].records[index].nature = Nature::Good;
            }
        }
    }

    /// Does only what the manual says that an operator must: ends pauses, pays for dead letters,
    /// and evicts a record that is really bad and has stalled in plain sight.
    pub(crate) fn operate(&mut self) {
        for who in 0..self.members.len() {
            for partition in Vec::from_iter(self.members[who].owned.keys().copied()) {
                let member = &mut self.members[who];
                let owned = member.owned.get_mut(&partition).expect("it is owned");
                if std::mem::take(&mut owned.paused) {
                    member.scheduler.set_paused(owned.id, false, self.now);
                }
                if let Some(&first) = owned.blocking.first() {
                    let (id, log) = (owned.id, &mut self.log[partition].records);
                    if self.rng.bool() {
                        member.scheduler.evict(id, log[first].offset, self.now).expect("it blocks");
                    } else {
                        for index in std::mem::take(&mut owned.blocking) {
                            owned.condemned.remove(&index);
                            member.oracle.renew(Id { partition, index });
                            log[index].nature =
                                if self.rng.bool() { Nature::Good } else { log[index].nature };
                        }
                        member.scheduler.unblock(id, self.now);
                    }
                }
                let parked =
                    member.scheduler.report(owned.id, self.now).expect("it is assigned").parked;
                member.oracle.allow(parked as u64 * 10);
                member.scheduler.allow_dead_letters(parked as u64 * 10);
                self.evict_blocker(who, partition, |nature, attempts| {
                    matches!(nature, Nature::AlwaysFails | Nature::Hangs) && attempts > 12
                });
            }
            self.settle_down(who);
        }
    }
}
