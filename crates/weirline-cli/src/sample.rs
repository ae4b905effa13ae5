//! What the rules would do to a sample of records, grouped by cause.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use comfy_table::{Table, presets};
use serde::Serialize;
use weirline::{Builder, Record, Screen, Screening};
use weirline_rules::{LARGEST_INPUT, Rules};

use crate::exit::Exit;
use crate::terminal::printable;

const EXAMPLES: usize = 3;
const MOST_CAUSES: usize = 1000;

#[derive(Default, Serialize)]
pub(crate) struct Sample {
    passed: u64,
    skipped: u64,
    pub(crate) rejected: u64,
    #[serde(serialize_with = "as_list")]
    causes: BTreeMap<(String, String), Cause>,
}

#[derive(Serialize)]
struct Cause {
    class: String,
    message: String,
    count: u64,
    examples: Vec<String>,
}

fn by_count(causes: &BTreeMap<(String, String), Cause>) -> Vec<&Cause> {
    let mut sorted: Vec<_> = causes.values().collect();
    sorted.sort_by_key(|cause| std::cmp::Reverse(cause.count));
    sorted
}

fn as_list<S: serde::Serializer>(
    causes: &BTreeMap<(String, String), Cause>,
    to: S,
) -> Result<S::Ok, S::Error> {
    by_count(causes).serialize(to)
}

impl Sample {
    pub(crate) fn of_file(rules: &Rules, path: &Path) -> Result<Self, Exit> {
        let unusable = |why: &dyn std::fmt::Display| {
            Exit::usage(format!("cannot use {}: {why}", path.display()))
        };
        let mut file = BufReader::new(std::fs::File::open(path).map_err(|error| unusable(&error))?);
        let (mut sample, mut line) = (Self::default(), Vec::new());
        for number in 1.. {
            line.clear();
            let size = (&mut file)
                .take(LARGEST_INPUT as u64 + 1)
                .read_until(b'\n', &mut line)
                .map_err(|error| unusable(&error))?;
            if size > LARGEST_INPUT && !line.ends_with(b"\n") {
                file.skip_until(b'\n')?;
            }
            match line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii() {
                _ if size == 0 => break,
                [] => {}
                [b'{' | b'['] | [b'[', .., b']' | b','] if sample.is_empty() => {
                    return Err(unusable(
                        &"it must have one record on each line; `jq -c '.[]'` turns an array into that",
                    ));
                }
                text if number == 1 && text.contains(&0) => {
                    return Err(unusable(&"it is not UTF-8 text; save it as UTF-8"));
                }
                _ if size > LARGEST_INPUT => {
                    sample.add(rules, Record::builder().value(&line).build(), || {
                        format!("line {number}")
                    })
                }
                text => sample
                    .add(rules, Record::builder().value(text).build(), || format!("line {number}")),
            }
        }
        Ok(sample)
    }

    pub(crate) fn of_topics(rules: &Rules, engine: &Builder, count: usize) -> Result<Self, Exit> {
        let mut sample = Self::default();
        let add = |record: Record| {
            sample.add(rules, record.clone(), || {
                format!("{}[{}] offset {}", record.topic(), record.partition(), record.offset())
            })
        };
        engine.sample(count, add).map_err(Exit::check_failed)?;
        Ok(sample)
    }

    fn add(&mut self, rules: &Rules, mut record: Record, place: impl Fn() -> String) {
        let failure = match rules.screen(&mut record) {
            Ok(Screening::Pass) => return self.passed += 1,
            Ok(Screening::Skip) => return self.skipped += 1,
            Err(failure) => failure,
        };
        self.rejected += 1;
        // Where in its text a record breaks is no part of the cause.
        let (class, message) =
            (failure.class_name().unwrap_or("Rejected").to_owned(), failure.to_string());
        let mut key = (class, message.split(" at line ").next().unwrap_or_default().to_owned());
        if self.causes.len() >= MOST_CAUSES && !self.causes.contains_key(&key) {
            key.1 = "other causes".into();
        }
        let (class, message) = key.clone();
        let cause = self.causes.entry(key).or_insert(Cause {
            class,
            message,
            count: 0,
            examples: Vec::new(),
        });
        cause.count += 1;
        cause.examples.extend((cause.examples.len() < EXAMPLES).then(place));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.passed + self.skipped + self.rejected == 0
    }

    pub(crate) fn summary(&self) -> String {
        if self.is_empty() {
            return "it holds no records, so the rules were not tried".into();
        }
        format!(
            "{} would pass, {} would be skipped, {} would be rejected",
            self.passed, self.skipped, self.rejected
        )
    }

    pub(crate) fn table(&self) -> String {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(["count", "class", "cause", "first seen"]);
        for cause in by_count(&self.causes) {
            table.add_row([
                cause.count.to_string(),
                cause.class.clone(),
                printable(&cause.message),
                cause.examples.join(", "),
            ]);
        }
        if self.causes.is_empty() { String::new() } else { format!("\n{}", table.trim_fmt()) }
    }
}
