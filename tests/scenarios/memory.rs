//! P6: resident memory stays within the budget, whatever the backlog looks like.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::thread::sleep;

use weirline_testkit::{Kafka, Message, memory_of, wait_until};

use crate::rig::*;

const MIB: usize = 1 << 20;
const BUDGET: usize = 32 * MIB;

/// Gives the binary's peak memory on a backlog, with a reader that is stuck and then slow.
fn peak(
    budget: usize,
    partitions: usize,
    record_bytes: usize,
    records: usize,
    codec: &str,
) -> usize {
    let rig = Rig::on(Kafka::shared(), partitions, &[("max.message.bytes", "20000000")]);
    let producer = rig.kafka.producer(&[
        ("compression.type", codec),
        ("linger.ms", "100"),
        ("batch.num.messages", "1000000"),
    ]);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut record = |partition: usize| {
        // A tenth is random, so it compresses about ten to one.
        let mut value = vec![b'x'; record_bytes];
        value[..record_bytes / 10].fill_with(|| rng.u8(b' '..=b'~'));
        Message {
            partition: partition as i32,
            key: Some(rng.u32(..).to_be_bytes().into()),
            value: Some(value),
            headers: Vec::new(),
        }
    };
    let at_once = (16 * MIB / record_bytes).min(100_000);
    for first in (0..records).step_by(at_once) {
        let messages =
            (first..records.min(first + at_once)).map(|n| record(n * partitions / records));
        Kafka::produce(&producer, &rig.topic, &Vec::from_iter(messages));
    }

    let settings = format!("processing.memory = {budget}\nsink.stdout.body = 'value'");
    let mut run =
        rig.command("run", &settings).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(run.stdout.take().unwrap());
    let reader = std::thread::spawn(move || {
        lines.fill_buf().unwrap();
        sleep(ms(3000));
        for n in 0..records {
            assert_eq!(lines.skip_until(b'\n').unwrap(), record_bytes + 1);
            if n % (MIB / (record_bytes + 200)).max(1) == 0 {
                sleep(ms(10));
            }
        }
    });
    wait_until("the backlog", || reader.is_finished());
    rig.wait_until_drained();
    // An unoptimised build has several times the code, which is left out.
    let peak = memory_of(run.id(), "VmHWM").unwrap()
        - if cfg!(debug_assertions) { memory_of(run.id(), "RssFile").unwrap() } else { 0 };
    run.kill().unwrap();
    run.wait().unwrap();
    reader.join().unwrap();
    rig.kafka.delete(&rig.topic);
    println!(
        "{partitions} partitions, {records} x {record_bytes} bytes, {codec}: {} MiB",
        peak / MIB
    );
    peak
}

#[test]
fn it_holds_from_1_to_1000_partitions() {
    for partitions in [1, 12, 1000] {
        assert!(
            peak(BUDGET, partitions, 2000, scaled(75_000, 500_000), "none") <= BUDGET + 32 * MIB
        );
    }
}

#[test]
fn it_holds_for_records_from_10_bytes_to_10_megabytes() {
    assert!(peak(BUDGET, 12, 10, scaled(600_000, 3_000_000), "none") <= BUDGET + 32 * MIB);
    assert!(peak(128 * MIB, 12, 10_000_000, scaled(36, 96), "none") <= (128 + 32) * MIB);
}

#[test]
fn records_of_a_sixth_of_the_budget_keep_flowing_through_its_pauses() {
    assert!(peak(8 * MIB, 12, 1_400_000, 48, "none") <= (8 + 32) * MIB);
}

#[test]
fn it_holds_for_every_codec() {
    for codec in ["gzip", "snappy", "lz4", "zstd"] {
        assert!(peak(BUDGET, 12, 2000, scaled(100_000, 500_000), codec) <= BUDGET + 128 * MIB);
    }
}

#[test]
fn it_stays_level_when_the_backlog_grows_tenfold() {
    let [small, large] = [50_000, 500_000].map(|records| peak(BUDGET, 12, 1000, records, "none"));
    assert!(large <= small + 12 * MIB && large <= BUDGET + 32 * MIB);
}
