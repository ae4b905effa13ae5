//! The window and the lanes, against naive models.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::Index as Pick;
use proptest::test_runner::RngSeed;

use super::*;
use crate::lanes::{LaneId, Lanes};

struct Offsets(Vec<i64>);

impl Chunk for Offsets {
    type Record = i64;

    fn count(&self) -> usize {
        self.0.len()
    }

    fn offset(&self, index: usize) -> i64 {
        self.0[index]
    }

    fn key_hash(&self, _: usize) -> Option<u64> {
        None
    }

    fn record(&self, index: usize, _: u32) -> i64 {
        self.0[index]
    }

    fn extract(&self, index: usize) -> Self {
        Self(vec![self.0[index]])
    }
}

#[derive(Clone, Debug)]
enum Step {
    /// The holes before each record.
    Admit(Vec<i64>),
    Skip(i64),
    Open,
    Settle(Pick),
    Unpin,
    HandOver,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        2 => prop::collection::vec(prop_oneof![4 => Just(0), 1 => 0..5i64], 1..12).prop_map(Step::Admit),
        1 => (0..4i64).prop_map(Step::Skip),
        12 => Just(Step::Open),
        9 => any::<Pick>().prop_map(Step::Settle),
        2 => Just(Step::Unpin),
        1 => Just(Step::HandOver),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_checkpoint_covers_exactly_the_settled_records(steps in prop::collection::vec(step(), 0..300)) {
        let mut window = Window::<Offsets, ()>::new(Checkpoint::at(0));
        let (mut log, mut end) = (Vec::new(), 0);
        let (mut open, mut settled) = (Vec::new(), BTreeSet::new());
        for step in steps {
            match step {
                Step::Admit(holes) => {
                    let offsets: Vec<_> = holes.iter().map(|hole| (end += hole + 1, end - 1).1).collect();
                    log.extend(&offsets);
                    window.admit(Offsets(offsets));
                }
                Step::Skip(holes) => window.skip_to((end += holes, end).1),
                Step::Open => {
                    let is_new = |offset: &&i64| !settled.contains(*offset) && open.iter().all(|(_, o)| o != *offset);
                    let expected = log.iter().find(is_new).copied();
                    let slot = window.open(|_| ());
                    prop_assert_eq!(slot.map(|slot| window.offset(slot)), expected);
                    open.extend(slot.zip(expected));
                }
                Step::Settle(pick) if !open.is_empty() => {
                    let (slot, offset) = open.swap_remove(pick.index(open.len()));
                    prop_assert_eq!(window.record(slot, 1), offset);
                    window.settle(slot);
                    settled.insert(offset);
                }
                Step::Settle(_) => {}
                Step::Unpin => window.unpin(),
                Step::HandOver => {
                    let commit = window.checkpoint();
                    let again: Vec<_> = log.iter().copied().filter(|&offset| offset >= commit.offset).collect();
                    window = Window::new(commit);
                    again.chunks(5).for_each(|chunk| window.admit(Offsets(chunk.into())));
                    window.skip_to(end);
                    open.clear();
                }
            }
            let Checkpoint { offset: prefix, done, .. } = window.checkpoint();
            for offset in &log {
                let covered = *offset < prefix || done.iter().any(|stretch| stretch.contains(offset));
                prop_assert_eq!(covered, settled.contains(offset));
            }
            if window.unsettled() == 0 {
                prop_assert_eq!((prefix, window.chunks.len()), (end, 0));
            }
        }
    }

    #[test]
    fn a_lanes_head_is_its_oldest_record(steps in prop::collection::vec((0..5u64, any::<Option<Pick>>()), 0..300)) {
        let mut lanes = Lanes::default();
        let mut model: Vec<(Option<LaneId>, Slot)> = Vec::new();
        let of = |model: &[(Option<LaneId>, Slot)], lane: Option<LaneId>| -> Vec<Slot> {
            model.iter().filter(|(other, _)| lane.is_some() && *other == lane).map(|&(_, slot)| slot).collect()
        };
        for (number, (key, leaving)) in steps.into_iter().enumerate() {
            let is_head = |&(lane, slot): &(_, Slot)| of(&model, lane).first().is_none_or(|&head| head == slot);
            let heads: Vec<_> = model.iter().copied().filter(is_head).collect();
            prop_assert_eq!(lanes.heads(), heads.len());
            prop_assert!(model.iter().all(|record| lanes.is_head(record.0, record.1) == heads.contains(record)));
            match leaving.filter(|_| !heads.is_empty()) {
                Some(pick) => {
                    let (lane, slot) = *pick.get(&heads);
                    model.retain(|&(_, other)| other != slot);
                    prop_assert_eq!(Vec::from_iter(lanes.followers(lane)), of(&model, lane));
                    prop_assert_eq!(lanes.leave(lane), of(&model, lane).first().copied());
                }
                None => {
                    let (lane, slot) = (LaneId::new(key), Slot::new(number));
                    prop_assert_eq!(lanes.join(lane, slot), of(&model, lane).last().copied());
                    model.push((lane, slot));
                }
            }
        }
    }
}
