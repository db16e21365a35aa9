//! Asks a server's elicitation at the terminal.

use serde_json::{Map, Value, json};

use super::terminal::{confirm, harmless, prompt, tell};
use crate::wire::Object;

pub async fn ask(params: &Object) -> Object {
    tell(format!(
        "The server asks: {}",
        harmless(&params.str("message").unwrap_or_default())
    ));
    if let Some(url) = params.str("url") {
        tell(format!("Open {}", harmless(&url)));
        return Object::default().with(
            "action",
            if confirm("Have you done so?").await {
                "accept"
            } else {
                "decline"
            },
        );
    }
    let schema: Value = params.decode("requestedSchema").unwrap_or_default();
    let fields = schema["properties"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    if fields.is_empty() && !confirm("Accept?").await {
        return Object::default().with("action", "decline");
    }
    let mut content = Map::new();
    for (name, field) in fields {
        let is_required = schema["required"]
            .as_array()
            .is_some_and(|names| names.contains(&name.as_str().into()));
        match ask_field(&name, &field, is_required).await {
            Some(Value::Null) => {}
            Some(value) => drop(content.insert(name, value)),
            None => return Object::default().with("action", "cancel"),
        }
    }
    Object::of(&json!({"action": "accept", "content": content}))
}

/// Null for an optional field that is left empty, and `None` at the end of input.
async fn ask_field(name: &str, field: &Value, is_required: bool) -> Option<Value> {
    let choices = choices(field.get("items").unwrap_or(field));
    let kind = field["type"].as_str().unwrap_or("string");
    let hint = match kind {
        _ if !choices.is_empty() => choices.join(if kind == "array" { ", " } else { "/" }),
        "boolean" => "y/n".into(),
        _ => kind.into(),
    };
    let default = field
        .get("default")
        .map(|value| format!(" [{value}]"))
        .unwrap_or_default();
    let label = field["title"]
        .as_str()
        .or(field["description"].as_str())
        .unwrap_or(name);
    let question = harmless(&format!("  {label} ({hint}){default}:"));
    loop {
        let answer = prompt(&question).await?;
        let choose = |word: &str| {
            Some(Value::from(word)).filter(|_| choices.is_empty() || choices.contains(&word))
        };
        let value = match (kind, answer.to_lowercase().as_str()) {
            (_, "") => field
                .get("default")
                .cloned()
                .or((!is_required).then_some(Value::Null)),
            ("boolean", "y" | "yes" | "true") => Some(true.into()),
            ("boolean", "n" | "no" | "false") => Some(false.into()),
            ("boolean", _) => None,
            ("integer", _) => answer.parse::<i64>().ok().map(Value::from),
            ("number", _) => answer.parse().ok().map(Value::Number),
            ("array", _) => answer.split(',').map(|word| choose(word.trim())).collect(),
            _ => choose(&answer),
        };
        match value {
            Some(value) => return Some(value),
            None => tell(harmless(&format!("  Expected: {hint}"))),
        }
    }
}

fn choices(field: &Value) -> Vec<&str> {
    let listed = ["enum", "oneOf", "anyOf"]
        .into_iter()
        .filter_map(|key| field[key].as_array())
        .flatten();
    listed
        .filter_map(|choice| choice.get("const").unwrap_or(choice).as_str())
        .collect()
}
