//! The readers of JSON, numbers and times never panic, and agree with an independent parser.

#![no_main]

use weirline_rules::{Decimal, Document, Moment, read_moment};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(document) = Document::parse(bytes) {
        assert!(serde_json::from_slice::<&serde_json::value::RawValue>(bytes).is_ok());
        if let Ok(serde_json::Value::Object(fields)) = serde_json::from_slice(bytes) {
            for (name, expected) in fields {
                let found = document.get(&name).expect("every field is found");
                assert_eq!(
                    serde_json::from_str::<serde_json::Value>(found.raw()).ok(),
                    Some(expected)
                );
                let _ = (found.text(), found.items(), found.integer(), found.timestamp());
            }
        }
    }
    let Ok(text) = str::from_utf8(bytes) else { return };
    if let Some(number) = Decimal::parse(text) {
        assert_eq!(Decimal::parse(&number.to_string()).as_ref(), Some(&number));
        assert!(number.to_float::<f64>().is_none_or(|float| text.parse() == Ok(float)));
    }
    if let Ok(Moment::Instant(instant)) = read_moment(text) {
        assert_eq!(read_moment(&instant.to_string()), Ok(Moment::Instant(instant)));
    }
});
