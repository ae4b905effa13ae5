//! The rules together: filter, schema, fields and partners, in that order.

use std::borrow::Cow;
use std::sync::Arc;

use weirline::{Builder, Failure, Record, Screen, Screening};

use crate::field::{Field, Typed, is_among};
use crate::partners::PartnerRules;
use crate::schema::Schema;
use crate::{Document, FieldRule, Kind, Literal, Partners, RuleError};

/// Where in a record something is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Locator {
    /// In the JSON field with this name or path.
    Field(String),
    /// In the header with this name.
    Header(String),
}

impl Locator {
    fn in_headers<'a>(&self, record: &'a Record) -> Option<Cow<'a, str>> {
        let Self::Header(name) = self else { return None };
        Some(str::from_utf8(record.header(name)?).ok()?.into())
    }

    fn find<'a>(
        &self,
        record: &'a Record,
        document: Option<&Document<'a>>,
    ) -> Option<Cow<'a, str>> {
        match self {
            Self::Header(_) => self.in_headers(record),
            Self::Field(path) => {
                Some(document?.get(path).filter(|value| value.kind() != Kind::Null)?.text())
            }
        }
    }
}

/// What a record must be to reach the handler. Tombstones are subject to a header filter alone.
#[derive(Clone, Default)]
#[must_use]
pub struct Rules {
    filter: Option<(Locator, Vec<Literal>)>,
    schema: Option<Arc<Schema>>,
    fields: Vec<Field>,
    partners: Option<Arc<PartnerRules>>,
    requires_json: bool,
    normalizes: bool,
}

impl Rules {
    /// Skips records that do not have one of `values` at `place`.
    pub fn filter(self, place: Locator, values: Vec<Literal>) -> Self {
        Self { filter: Some((place, values)), ..self }
    }

    /// Rejects values that are not JSON. Every rule but a header filter implies this.
    pub fn require_json(self) -> Self {
        Self { requires_json: true, ..self }
    }

    /// Holds records to a JSON Schema. It compares numbers as floats, so give money a field rule.
    pub fn schema(self, json: &str) -> Result<Self, RuleError> {
        Ok(Self { schema: Some(Arc::new(Schema::new(json)?)), ..self.require_json() })
    }

    /// Adds the rule for a field, by its name or a path such as `address.city`.
    pub fn field(mut self, path: &str, rule: &FieldRule) -> Result<Self, RuleError> {
        self.fields.retain(|field| field.path != path);
        self.fields.push(Field::new(path, rule.clone())?);
        Ok(self.require_json())
    }

    /// Lets each partner's own rules override those for the fields.
    pub fn partners(self, partners: Partners) -> Self {
        Self { partners: Some(Arc::new(PartnerRules::new(partners))), ..self.require_json() }
    }

    /// Gives the handler the ruled fields in canonical form, with times in UTC.
    pub fn normalized(self) -> Self {
        Self { normalizes: true, ..self.require_json() }
    }

    /// Reads the partner rules now, if there are any. It blocks, so call it outside async code.
    pub fn load(&self) -> Result<(), RuleError> {
        self.partners.iter().try_for_each(|partners| partners.load(&self.fields))
    }

    /// Makes these the engine's screen, and keeps the partner rules fresh while it runs.
    pub fn apply_to(self, engine: Builder) -> Builder {
        if let Some(partners) = &self.partners {
            PartnerRules::keep_fresh(
                Arc::downgrade(partners),
                self.fields.clone(),
                engine.handle(),
            );
        }
        engine.screen(self)
    }

    /// Checks the fields, and gives the normalized text if that is wanted and differs.
    fn check_fields(
        &self,
        fields: &[Field],
        document: &mut Document<'_>,
    ) -> Result<Option<String>, Failure> {
        let mut changes = Vec::new();
        for field in fields {
            let value = match field.rule.required {
                Some(false) => {
                    match document.get(&field.path).filter(|value| value.kind() != Kind::Null) {
                        Some(value) => value,
                        None => continue,
                    }
                }
                _ => document.require(&field.path)?,
            };
            let typed = field.check(value)?;
            if let Typed::Instant(instant) = typed {
                document.index.to_mut().instants.push((value.start, instant));
            }
            if self.normalizes {
                changes.extend(
                    field
                        .canonical(value, &typed)
                        .filter(|text| text != value.raw())
                        .map(|text| (value.start, value.raw().len(), text)),
                );
            }
        }
        changes.sort_unstable();
        Ok((!changes.is_empty()).then(|| {
            let mut text = document.text().to_owned();
            changes
                .iter()
                .rev()
                .for_each(|(start, length, new)| text.replace_range(*start..start + length, new));
            text
        }))
    }
}

impl Screen for Rules {
    fn screen(&self, record: &mut Record) -> Result<Screening, Failure> {
        let mut field_filter = None;
        match &self.filter {
            Some((Locator::Field(path), values)) => field_filter = Some((path, values)),
            Some((header, values))
                if header
                    .in_headers(record)
                    .is_none_or(|text| values.iter().all(|value| value.0 != text)) =>
            {
                return Ok(Screening::Skip);
            }
            _ => {}
        }
        if record.value().is_none() || !(self.requires_json || field_filter.is_some()) {
            return Ok(Screening::Pass);
        }
        let mut document = Document::parse(record.json_bytes()?)?;
        if let Some((path, values)) = field_filter
            && !document
                .get(path)
                .is_some_and(|value| is_among(value, values, value.kind() == Kind::Number))
        {
            return Ok(Screening::Skip);
        }
        self.schema.iter().try_for_each(|schema| schema.check(document.text()))?;

        let loaded = self.partners.as_ref().map(|partners| (partners, partners.loaded.load()));
        let mut fields = &self.fields;
        if let Some((partners, loaded)) = &loaded {
            let waiting = || {
                Failure::unavailable(
                    partners.trouble().unwrap_or("the partner rules are being loaded".into()),
                )
            };
            let all = &loaded.as_ref().ok_or_else(waiting)?.fields;
            fields = partners
                .settings
                .id
                .find(record, Some(&document))
                .and_then(|id| all.get(&*id))
                .unwrap_or(fields);
        }
        match self.check_fields(fields, &mut document)? {
            // Normalized JSON has no frame.
            None if self.normalizes && record.value() != Some(document.text().as_bytes()) => {
                let text = document.text().to_owned();
                record.set_value(text.as_bytes());
            }
            None => record.attach(document.index.into_owned()),
            Some(text) => {
                // The places have moved, and a canonical time needs no rule to be read.
                record.set_value(text.as_bytes());
            }
        }
        Ok(Screening::Pass)
    }

    fn partner(&self, record: &Record) -> Option<String> {
        Some(
            self.partners
                .as_ref()?
                .settings
                .id
                .find(record, Document::of(record).ok().as_ref())?
                .into(),
        )
    }

    fn trouble(&self) -> Option<String> {
        self.partners.as_ref()?.trouble()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(fields: &str) -> Rules {
        let fields: std::collections::BTreeMap<String, FieldRule> = toml::from_str(fields).unwrap();
        fields.iter().fold(Rules::default(), |rules, (path, rule)| rules.field(path, rule).unwrap())
    }

    fn outcome(rules: &Rules, value: impl AsRef<[u8]>) -> String {
        let mut record = Record::builder().value(value).build();
        match rules.screen(&mut record) {
            Ok(Screening::Pass) => String::from_utf8_lossy(record.value().unwrap()).into(),
            Ok(Screening::Skip) => "skipped".into(),
            Err(failure) => format!("{}: {failure}", failure.class_name().unwrap()),
        }
    }

    #[test]
    fn a_rejection_names_the_field_the_rule_and_what_was_expected() {
        for (rule, value, expected) in [
            (
                "type = 'integer'",
                r#""unknown""#,
                "InvalidField: a: breaks the rule type: expected an integer",
            ),
            (
                "type = 'integer'",
                "1.5",
                "InvalidField: a: breaks the rule type: expected an integer",
            ),
            ("type = 'string'", "null", "MissingField: a: is required, and is missing or null"),
            (
                "type = 'decimal', scale = 2",
                "1.005",
                "InvalidField: a: breaks the rule scale: expected at most 2 decimal places",
            ),
            (
                "type = 'decimal', min = 0",
                "-1e-400",
                "InvalidField: a: breaks the rule min: expected at least 0",
            ),
            (
                "type = 'integer', max = '9007199254740992'",
                "9007199254740993",
                "InvalidField: a: breaks the rule max: expected at most 9007199254740992",
            ),
            (
                "type = 'string', pattern = '^[A-Z]{3}$'",
                r#""EURO""#,
                "InvalidField: a: breaks the rule pattern: expected a match of ^[A-Z]{3}$",
            ),
            (
                "in = ['EUR', 1]",
                r#""USD""#,
                "InvalidField: a: breaks the rule in: expected one of EUR, 1",
            ),
        ] {
            assert_eq!(
                outcome(&rules(&format!("a = {{ {rule} }}")), format!(r#"{{"a":{value}}}"#)),
                expected
            );
        }
    }

    #[test]
    fn no_spelling_is_rejected_and_normalizing_changes_only_the_ruled_fields() {
        let rules = rules(
            "n = { type = 'integer', in = [100] }\n'm.sum' = { type = 'decimal', scale = 2 }\n\
             at = { type = 'timestamp', epoch = 's' }\nnote = { type = 'string', required = false }",
        );
        let value = r#"{"at":1775208600, "n":"1e2", "m":{"sum":"1.500"}, "other":1.0e0}"#;
        assert_eq!(outcome(&rules, value), value);
        let framed = [b"\0\0\0\0\x07", value.as_bytes()].concat();
        let expected =
            r#"{"at":"2026-04-03T09:30:00Z", "n":100, "m":{"sum":"1.50"}, "other":1.0e0}"#;
        assert_eq!(outcome(&rules.clone().normalized(), framed), expected);
        assert!(
            outcome(&rules, b"\0\0\0\0\x07\x02a").contains("(schema id 7) around Avro or Protobuf")
        );
    }

    #[test]
    fn the_filter_comes_before_the_schema_whose_messages_quote_no_value() {
        let schema = r#"{"properties": {"card": {"properties": {"pan": {"maxLength": 3}}}}}"#;
        let rules = Rules::default()
            .filter(Locator::Field("op".into()), vec!["c".into()])
            .schema(schema)
            .unwrap();
        assert_eq!(outcome(&rules, r#"{"op":"d","card":{"pan":"4111"}}"#), "skipped");
        let rejection = outcome(&rules, r#"{"op":"c","card":{"pan":"4111"}}"#);
        assert!(
            rejection.starts_with("SchemaViolation: card.pan: breaks the schema's rule maxLength")
                && !rejection.contains("4111")
        );
        assert!(Rules::default().schema(r#"{"$ref": "other.json"}"#).is_err());
    }
}
