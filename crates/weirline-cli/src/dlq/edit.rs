//! `weirline dlq edit`

use std::io::Read;
use std::path::{Path, PathBuf};

use weirline::Screening;
use weirline_recovery::{Letter, Recovery};
use weirline_rules::{Document, LARGEST_INPUT};

use super::Signature;
use crate::exit::Exit;
use crate::terminal::{self, printable};

#[derive(clap::Args)]
pub(crate) struct Options {
    id: i64,
    /// The file with the new value, or - for standard input. JSON loses the byte order mark and
    /// line end that editors add
    #[arg(long, value_name = "FILE")]
    value_file: PathBuf,
    /// Take the file byte for byte, whatever it holds
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    signature: Signature,
}

pub(super) fn correct(recovery: &Recovery, options: &Options) -> Result<(), Exit> {
    let Options { id, value_file, raw, signature } = options;
    let (letter, _) = recovery.letter(*id)?;
    let value = read(value_file).map_err(|error| error.to_string());
    let value = value.and_then(|bytes| if *raw { Ok(bytes) } else { tidied(bytes, &letter) });
    let value =
        value.map_err(|why| Exit::usage(format!("cannot use {}: {why}", value_file.display())))?;
    recovery.edit(*id, &value, &signature.act())?;
    let verdict = match recovery.check(&letter, Some(&value)) {
        Ok(Ok(Screening::Pass)) => {
            format!("It passes the rules; `weirline dlq replay {id}` sends it.")
        }
        Ok(Ok(Screening::Skip)) => "The filter would skip it.".into(),
        Ok(Err(why)) => format!("The rules still reject it: {why}"),
        Err(why) => format!("It was not checked: {why}"),
    };
    Ok(terminal::print(&format!(
        "Saved the correction of dead letter {id}. {}",
        printable(&verdict)
    ))?)
}

fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    let reader: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    reader.take(LARGEST_INPUT as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// JSON is taken as its text. Anything else is taken as it is, unless it is to replace JSON.
fn tidied(bytes: Vec<u8>, letter: &Letter) -> Result<Vec<u8>, String> {
    let unframed = bytes.strip_prefix(letter.frame()).unwrap_or(&bytes);
    let text = unframed.strip_prefix("\u{feff}".as_bytes()).unwrap_or(unframed).trim_ascii();
    let was_json = letter.record.json_bytes().is_ok_and(|old| old.trim_ascii().starts_with(b"{"));
    let why = match Document::parse(text) {
        _ if bytes.len() > LARGEST_INPUT => {
            return Err(format!("it is over the limit of {} MiB", LARGEST_INPUT >> 20));
        }
        Ok(_) => return Ok([letter.frame(), text].concat()),
        Err(_) if text.is_empty() => "it is empty".into(),
        Err(_) if !was_json => return Ok(bytes),
        Err(_) if text.contains(&0) || str::from_utf8(text).is_err() => {
            "it is not UTF-8 text; save it as UTF-8".into()
        }
        Err(why) => why.to_string(),
    };
    Err(why + " (--raw takes any bytes)")
}
