//! The `[filter]` and `[validate]` sections.

use std::path::Path;
use std::time::Duration;

use weirline_rules::{FieldRule, LARGEST_INPUT, Literal, Locator, PartnerSource, Partners, Rules};

use super::document::Section;
use super::read_text;
use super::values::{choice, duration, flag, number, scalar, scalars, text, texts};

const REFRESH: Duration = Duration::from_secs(30);

#[derive(serde::Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Output {
    Original,
    Normalized,
}

/// Also says whether some are fetched from a URL.
pub(super) fn read(root: &Section<'_>, folder: &Path) -> (Option<Rules>, bool) {
    let (filter, validate) = (root.section("filter"), root.section("validate"));
    let mut rules = Rules::default();
    if filter.exists() {
        let (place, values) = (locator(&filter), filter.require("in", scalars, r#"["c", "u"]"#));
        if values.as_ref().is_some_and(Vec::is_empty) {
            filter.complain("in", "it is empty, so every record would be skipped");
        }
        rules = place
            .zip(values)
            .into_iter()
            .fold(rules, |rules, (place, values)| rules.filter(place, literals(values)));
    }
    if validate.exists() {
        rules = rules.require_json();
    }
    if validate.get("output", choice) == Some(Output::Normalized) {
        rules = rules.normalized();
    }
    if let Some(path) = validate.get("schema", text) {
        let with_schema = read_text(&folder.join(path), LARGEST_INPUT)
            .and_then(|json| rules.clone().schema(&json).map_err(|why| why.to_string()));
        rules = with_schema.map_err(|why| validate.complain("schema", &why)).unwrap_or(rules);
    }
    rules = fields(rules, &validate.section("fields"), "");

    let (partners, mut is_remote) = (validate.section("partners"), false);
    if partners.exists() {
        let (id, source) =
            (locator(&partners), partners.require("rules", text, r#""partners.toml""#));
        let refresh = partners.get("refresh", duration).unwrap_or(REFRESH);
        if refresh.is_zero() {
            partners.complain("refresh", "must be longer than 0");
        }
        if let Some((id, source)) = id.zip(source) {
            is_remote = source.starts_with("http://") || source.starts_with("https://");
            let source = if is_remote {
                PartnerSource::Url(source)
            } else {
                PartnerSource::File(folder.join(source))
            };
            rules = rules.partners(Partners { id, source, refresh });
        }
    }
    ((filter.exists() || validate.exists()).then_some(rules), is_remote)
}

fn literals(values: Vec<String>) -> Vec<Literal> {
    values.into_iter().map(Literal).collect()
}

fn locator(section: &Section<'_>) -> Option<Locator> {
    match (section.get("field", text), section.get("header", text)) {
        (Some(field), None) => return Some(Locator::Field(field)),
        (None, Some(header)) => return Some(Locator::Header(header)),
        (None, None) => {
            section.complain("field", r#"missing; add field = "name" or header = "name""#)
        }
        (Some(_), Some(_)) => section.complain("header", "set either field or header, not both"),
    }
    None
}

/// A table that holds only tables is a step of a path, as in `address.city = { .. }`.
fn fields(mut rules: Rules, section: &Section<'_>, prefix: &str) -> Rules {
    for name in section.keys() {
        let (field, path) = (section.section(name), format!("{prefix}{name}"));
        if field.holds_only_tables() {
            rules = fields(rules, &field, &format!("{path}."));
            continue;
        }
        let rule = FieldRule {
            kind: field.get("type", choice),
            required: field.get("required", flag),
            min: field.get("min", scalar).map(Literal),
            max: field.get("max", scalar).map(Literal),
            scale: field.get("scale", number),
            pattern: field.get("pattern", text),
            allowed: field.get("in", scalars).map(literals),
            formats: field.get("formats", texts),
            zone: field.get("zone", text),
            epoch: field.get("epoch", choice),
        };
        // With a type that is wrong, its options would seem wrong too.
        if rule.kind.is_some() || !field.keys().contains(&"type") {
            rules = rules
                .clone()
                .field(&path, &rule)
                .map_err(|why| section.complain(name, &why.to_string()))
                .unwrap_or(rules);
        }
    }
    rules
}
