//! The job's one constraint, in whichever of its five forms it came.

use inferry_generation::Constraint;
use inferry_schemas::{Job, JobError, JsonSchema, ResponseFormat, StructuredOutputs};
use serde_json::{Map, Value};

use super::check::{invalid, unsupported};
use super::schema::{check_bytes, check_size};

/// The constraint, and the field that holds it.
pub(super) fn find(job: &Job) -> Result<Option<(&'static str, Constraint)>, JobError> {
    let mut found = Vec::new();
    let mut add = |field, constraint: Option<Result<Constraint, String>>| {
        found.extend(constraint.map(|constraint| (field, constraint)));
    };
    add("response_format", job.response_format.as_ref().and_then(response_format));
    add("json_schema", job.json_schema.as_ref().map(schema));
    add("regex", job.regex.as_deref().map(regex));
    add("ebnf", job.ebnf.as_deref().map(grammar));
    if let Some(outputs) = &job.structured_outputs {
        check_options(outputs)?;
        for constraint in structured_outputs(outputs) {
            add("structured_outputs", constraint);
        }
    }

    let mut found = found.into_iter();
    match (found.next(), found.next()) {
        (None, _) => Ok(None),
        (Some((field, constraint)), None) => {
            Ok(Some((field, constraint.map_err(|problem| invalid(field, problem))?)))
        }
        (Some((first, _)), Some((second, _))) => {
            Err(invalid(second, format!("a job takes one constraint, and {first} has another")))
        }
    }
}

fn response_format(format: &ResponseFormat) -> Option<Result<Constraint, String>> {
    match (format.kind.as_str(), &format.json_schema) {
        ("text", None) => None,
        ("json_object", None) => Some(Ok(Constraint::JsonObject)),
        ("json_schema", Some(named)) => Some(schema(&named.schema)),
        _ => Some(Err(
            "its type must be text, json_object, or json_schema with a `json_schema`".into()
        )),
    }
}

fn structured_outputs(outputs: &StructuredOutputs) -> [Option<Result<Constraint, String>>; 5] {
    [
        outputs.json.as_ref().map(schema),
        (outputs.json_object == Some(true)).then_some(Ok(Constraint::JsonObject)),
        outputs.regex.as_deref().map(regex),
        outputs.grammar.as_deref().map(grammar),
        outputs.choice.as_deref().map(choice),
    ]
}

fn check_options(outputs: &StructuredOutputs) -> Result<(), JobError> {
    match outputs.other.iter().find(|(_, value)| !value.is_null() && *value != false) {
        Some((name, _)) => {
            let problem = format!(
                "`{name}` is not supported: use one of json, json_object, regex, choice and grammar"
            );
            Err(unsupported("structured_outputs", problem))
        }
        None => Ok(()),
    }
}

fn schema(schema: &JsonSchema) -> Result<Constraint, String> {
    let wrong = "the schema must be an object, or a string holding one";
    let object = match schema {
        JsonSchema::Object(object) => object.clone(),
        JsonSchema::Text(text) => {
            check_bytes(text.len())?;
            serde_json::from_str::<Map<String, Value>>(text)
                .map_err(|it| format!("{wrong}: {it}"))?
        }
        _ => return Err(wrong.to_owned()),
    };
    let text = check_size(&object.into())?;
    Ok(Constraint::JsonSchema(if let JsonSchema::Text(own) = schema { own.clone() } else { text }))
}

fn regex(pattern: &str) -> Result<Constraint, String> {
    match pattern {
        "" => Err("the regular expression must not be empty".to_owned()),
        _ => check_bytes(pattern.len()).map(|()| Constraint::Regex(pattern.to_owned())),
    }
}

fn grammar(rules: &str) -> Result<Constraint, String> {
    match rules.trim() {
        "" => Err("the grammar must not be empty".to_owned()),
        _ => check_bytes(rules.len()).map(|()| Constraint::Grammar(rules.to_owned())),
    }
}

fn choice(choices: &[String]) -> Result<Constraint, String> {
    match choices {
        [] => Err("choice must list at least one string".to_owned()),
        _ => check_bytes(choices.iter().map(|it| it.len() + 1).sum())
            .map(|()| Constraint::Choice(choices.to_vec())),
    }
}
