//! Answers a server's elicitation request by prompting the user at the terminal.

use rmcp::model::{ElicitResult, ElicitationAction};
use serde_json::{Map, Value};

use super::terminal::{confirm, print_stderr, prompt, sanitize};
use crate::wire::Object;

/// Asks the user to open the request's URL or to fill in its form. Returns the result to send back.
pub async fn ask(params: &Object) -> Object {
    let message = sanitize(&params.str("message").unwrap_or_default());
    print_stderr(format!("You are asked: {message}"));
    if let Some(url) = params.str("url") {
        print_stderr(format!("Open {}", sanitize(&url)));
        let has_opened = confirm("Have you done so?").await;
        let action = if has_opened { "accept" } else { "decline" };
        return Object::default().with("action", action);
    }
    let schema: Value = params.decode("requestedSchema").unwrap_or_default();
    let fields = schema["properties"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    let required = schema["required"].as_array().cloned().unwrap_or_default();
    // A form that can be sent back blank asks only for consent, which a mere Enter must not give.
    let has_defaults = fields.values().any(|field| field.get("default").is_some());
    if required.is_empty() && !has_defaults && !confirm("Accept?").await {
        return Object::of(&ElicitResult::new(ElicitationAction::Decline));
    }
    let mut content = Map::new();
    for (name, field) in fields {
        let is_required = required.contains(&name.as_str().into());
        match ask_field(&name, &field, is_required).await {
            Some(Value::Null) => {}
            Some(value) => {
                content.insert(name, value);
            }
            None => return Object::of(&ElicitResult::new(ElicitationAction::Cancel)),
        }
    }
    Object::of(&ElicitResult::new(ElicitationAction::Accept).with_content(content.into()))
}

/// Prompts for one field until the answer is valid. Returns `Value::Null` for an optional field
/// that is left empty, and `None` at the end of input.
async fn ask_field(name: &str, field: &Value, is_required: bool) -> Option<Value> {
    let choices = choices(field.get("items").unwrap_or(field));
    let kind = field["type"].as_str().unwrap_or("string");
    let hint = if !choices.is_empty() {
        let separator = if kind == "array" { ", " } else { "/" };
        choices.join(separator)
    } else if kind == "boolean" {
        "y/n".to_owned()
    } else {
        kind.to_owned()
    };
    let default = field
        .get("default")
        .map(|value| format!(" [{value}]"))
        .unwrap_or_default();
    let label = field["title"]
        .as_str()
        .or(field["description"].as_str())
        .unwrap_or(name);
    let question = sanitize(&format!("  {label} ({hint}){default}:"));
    loop {
        let answer = prompt(&question).await?;
        let value = if answer.is_empty() {
            let omitted = (!is_required).then_some(Value::Null);
            field.get("default").cloned().or(omitted)
        } else {
            parse_answer(&answer, kind, &choices)
        };
        match value {
            Some(value) => return Some(value),
            None => print_stderr(sanitize(&format!("  Expected: {hint}"))),
        }
    }
}

/// Converts an answer to a value of the schema type `kind`. Returns `None` if it doesn't fit.
fn parse_answer(answer: &str, kind: &str, choices: &[&str]) -> Option<Value> {
    let choose = |word: &str| {
        let is_allowed = choices.is_empty() || choices.contains(&word);
        is_allowed.then(|| Value::from(word))
    };
    match kind {
        "boolean" => match answer.to_lowercase().as_str() {
            "y" | "yes" | "true" => Some(true.into()),
            "n" | "no" | "false" => Some(false.into()),
            _ => None,
        },
        "integer" => answer.parse::<i64>().ok().map(Value::from),
        "number" => answer.parse().ok().map(Value::Number),
        "array" => answer.split(',').map(|word| choose(word.trim())).collect(),
        _ => choose(answer),
    }
}

/// The strings that a field's schema allows. The list is empty if the schema names none.
fn choices(field: &Value) -> Vec<&str> {
    let listed = ["enum", "oneOf", "anyOf"]
        .into_iter()
        .filter_map(|key| field[key].as_array())
        .flatten();
    listed
        .filter_map(|choice| choice.get("const").unwrap_or(choice).as_str())
        .collect()
}
