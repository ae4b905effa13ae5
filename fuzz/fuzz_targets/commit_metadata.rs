//! Commit metadata may be any bytes. What is accepted must be well formed, and survive a round trip.

#![no_main]

use weirline_core::Checkpoint;

libfuzzer_sys::fuzz_target!(|input: (i64, &[u8])| {
    let (offset, bytes) = input;
    // A fuzzer cannot guess a checksum, so the same bytes are also tried inside a valid frame.
    let mut framed = [format!("wl1:{offset}:1:1:1:").as_bytes(), bytes].concat();
    framed.extend(format!(":{:08x}", crc32fast::hash(&framed)).bytes());
    for read in [bytes, &framed].map(|metadata| Checkpoint::from_commit(offset, metadata)) {
        let Ok(checkpoint) = read else { continue };
        let mut from = checkpoint.offset;
        assert_eq!(from, offset);
        for stretch in &checkpoint.done {
            assert!(from <= stretch.start && stretch.start < stretch.end);
            from = stretch.end;
        }
        let written = checkpoint.metadata(usize::MAX);
        assert_eq!(Checkpoint::from_commit(offset, written.as_bytes()), Ok(checkpoint));
    }
});
