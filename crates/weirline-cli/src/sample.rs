//! Tries the rules on a sample of records.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use weirline::{Builder, Record, Screen};
use weirline_rules::{LARGEST_INPUT, Rules, Trial};

use crate::exit::Exit;

pub(crate) fn of_file(rules: &Rules, path: &Path) -> Result<Trial, Exit> {
    let mut sample = Trial::default();
    read_json_lines(path, |number, value| {
        add(&mut sample, rules, Record::builder().value(value).build(), || {
            format!("line {number}")
        });
        Ok(true)
    })?;
    Ok(sample)
}

/// Gives each line that is not blank, with its number, for as long as `each` asks for more. One that
/// is too long for the rules is cut just past their limit.
pub fn read_json_lines(
    path: &Path,
    mut each: impl FnMut(usize, &[u8]) -> Result<bool, Exit>,
) -> Result<(), Exit> {
    let unusable =
        |why: &dyn std::fmt::Display| Exit::usage(format!("cannot use {}: {why}", path.display()));
    let mut file = BufReader::new(std::fs::File::open(path).map_err(|error| unusable(&error))?);
    let (mut is_first, mut line) = (true, Vec::new());
    for number in 1.. {
        line.clear();
        let size = (&mut file)
            .take(LARGEST_INPUT as u64 + 1)
            .read_until(b'\n', &mut line)
            .map_err(|error| unusable(&error))?;
        if size > LARGEST_INPUT && !line.ends_with(b"\n") {
            file.skip_until(b'\n')?;
        }
        let value = match line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii() {
            _ if size == 0 => break,
            [] => continue,
            [b'{' | b'['] | [b'[', .., b']' | b','] if is_first => {
                return Err(unusable(
                    &"it must have one record on each line; `jq -c '.[]'` turns an array into that",
                ));
            }
            text if number == 1 && text.contains(&0) => {
                return Err(unusable(&"it is not UTF-8 text; save it as UTF-8"));
            }
            _ if size > LARGEST_INPUT => &line,
            text => text,
        };
        is_first = false;
        if !each(number, value)? {
            break;
        }
    }
    Ok(())
}

pub(crate) fn of_topics(rules: &Rules, engine: &Builder, mut count: usize) -> Result<Trial, Exit> {
    let mut sample = Trial::default();
    let (client, mut partitions) = (engine.client(), Vec::new());
    for topic in client.topics() {
        partitions.extend(client.partitions(topic).map_err(Exit::check_failed)?);
    }
    // What the short partitions cannot give, the longer ones do.
    partitions.sort_by_key(|partition| partition.end - partition.first);
    for (left, partition) in (1..=partitions.len()).rev().zip(&partitions) {
        let share = (count / left).min((partition.end - partition.first) as usize);
        count -= share;
        let read = client.read(partition, partition.end - share as i64..partition.end, |record| {
            add(&mut sample, rules, record.clone(), || record.position().to_string());
            Ok::<_, weirline::Error>(())
        });
        read.map_err(Exit::check_failed)?;
    }
    Ok(sample)
}

fn add(sample: &mut Trial, rules: &Rules, mut record: Record, place: impl Fn() -> String) {
    sample.add(rules.screen(&mut record), place);
}

pub(crate) fn summary(sample: &Trial) -> String {
    if sample.is_empty() {
        return "it holds no records, so the rules were not tried".into();
    }
    let Trial { passed, skipped, rejected, .. } = sample;
    format!("{passed} would pass, {skipped} would be skipped, {rejected} would be rejected")
}
