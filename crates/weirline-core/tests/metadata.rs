//! The format of a commit's metadata.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weirline_core::{Checkpoint, Lineage, MetadataError};

/// Written by version 1 of the format. Every later release must read it: never change it.
const VERSION_1: &str = "wl1:1000:5eed1e55:123456789abcdef:1a:UgA38AAIUCgAAAAEqBOCQA:da87a0ac";

fn sample() -> Checkpoint {
    let lineage = Lineage { log: 0x5eed_1e55, run: 0x0123_4567_89ab_cdef, owner: 26 };
    Checkpoint { offset: 1000, done: vec![1001..1002, 1005..1900, 70_000..5_000_000_000], lineage }
}

#[test]
fn the_stored_sample_of_version_1_is_read_and_written() {
    assert_eq!(sample().metadata(4096), VERSION_1);
    assert_eq!(Checkpoint::from_commit(1000, VERSION_1.as_bytes()), Ok(sample()));
}

#[test]
fn metadata_that_is_foreign_later_moved_cut_or_changed_is_refused() {
    let read = |offset, text: &str| Checkpoint::from_commit(offset, text.as_bytes());
    assert_eq!(read(1000, "bcAAE="), Err(MetadataError::Foreign));
    assert_eq!(read(1000, &VERSION_1.replace("wl1", "wl2")), Err(MetadataError::Foreign));
    assert_eq!(read(900, VERSION_1), Err(MetadataError::Moved));
    for at in 1..VERSION_1.len() {
        assert!(read(1000, &VERSION_1[..at]).is_err());
        assert!(read(1000, &format!("{}~{}", &VERSION_1[..at], &VERSION_1[at + 1..])).is_err());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_does_not_fit_is_cut_from_the_high_end(
        offset in 0..i64::MAX / 2,
        steps in prop::collection::vec((0..40u32, 0..40u32, any::<u64>()), 0..300),
        limit in prop_oneof![0..200usize, Just(100_000)],
    ) {
        let mut from = offset;
        let stretch = |(gap, width, bits): (u32, u32, u64)| {
            let start = from + (bits % (1 << gap)) as i64;
            from = start + 1 + (bits.reverse_bits() % (1 << width)) as i64;
            start..from
        };
        let whole = Checkpoint { offset, done: steps.into_iter().map(stretch).collect(), ..sample() };
        let metadata = whole.metadata(limit);
        prop_assert!(metadata.len() <= limit && metadata.is_ascii());
        let read = Checkpoint::from_commit(offset, metadata.as_bytes()).unwrap();
        prop_assert!(whole.done.starts_with(&read.done));
        prop_assert!(limit < 100_000 || read == whole);
    }
}
