//! JSON Schema, with messages that name the field and quote no value.

use jsonschema::Validator;
use jsonschema::json::JsonText;
use weirline::Failure;

use crate::RuleError;

pub(crate) struct Schema(Validator<JsonText>);

impl Schema {
    /// References to other files or URLs are not followed.
    pub(crate) fn new(text: &str) -> Result<Self, RuleError> {
        let schema = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        let schema =
            schema.map_err(|error| RuleError(format!("the schema is not JSON: {error}")))?;
        let options = jsonschema::options_for().offline().should_validate_formats(true);
        let refused = |error: jsonschema::ValidationError<'_>| {
            RuleError(format!(
                "not a usable JSON Schema, at \"{}\": {error}",
                error.instance_path()
            ))
        };
        options.build(&schema).map(Self).map_err(refused)
    }

    pub(crate) fn check(&self, json: &str) -> Result<(), Failure> {
        let violation = |why| Failure::reject(why).class("SchemaViolation");
        let value = JsonText::parse(json.as_bytes())
            .map_err(|error| violation(format!("the schema cannot judge the value: {error}")))?;
        self.0.validate(value.root()).map_err(|error| {
            let path = error.instance_path().to_string().trim_start_matches('/').replace('/', ".");
            let rule = error.schema_path().to_string();
            let field = if path.is_empty() { "the record" } else { &path };
            violation(format!(
                "{field}: breaks the schema's rule {}: {}",
                rule.rsplit('/').next().unwrap_or_default(),
                error.masked()
            ))
        })
    }
}
