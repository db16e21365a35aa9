//! A step of a wrapped call: if it has failed, say how its arguments differ from the tool's schema.
//!
//! Behind `call_tool`, no client holds a model to that schema. The server still judges the call,
//! since many accept more than their schemas say.

use serde_json::Number;

use crate::relay::error::clipped;
use crate::relay::task_origins::OriginatingCall;
use crate::wire::notice::Notices;
use crate::wire::{ErrorCode, Json, Object, Reply, era};

const MAX_PROBLEMS: usize = 10;

pub fn explain(origin: &OriginatingCall, reply: &mut Reply) {
    let is_invalid_params = reply.error_code() == Some(ErrorCode::INVALID_PARAMS);
    match reply {
        Reply::Result(result) if result.get("isError") == Some(Json::TRUE) => {
            let Some(explanation) = explanation(origin) else {
                return;
            };
            // The notices stay last.
            let notices = Notices::take_from(result);
            if let Some(mut blocks) = result.get("content").and_then(|it| it.elements()) {
                blocks.push(era::text_block(&explanation).to_json());
                result.set("content", Json::array(&blocks));
            }
            if let Some(notices) = notices {
                notices.append_to(result);
            }
        }
        Reply::Error(error) if is_invalid_params => {
            if let Some(explanation) = explanation(origin) {
                let message = format!(
                    "{}\n{explanation}",
                    error.str("message").unwrap_or_default()
                );
                error.set("message", message.as_str());
            }
        }
        _ => {}
    }
}

/// `None` if nothing is plainly wrong with the arguments.
fn explanation(origin: &OriginatingCall) -> Option<String> {
    let schema = origin.tool.definition.object()?.get("inputSchema")?;
    let mut problems = problems(&schema.object()?, &origin.arguments.object()?);
    problems.truncate(MAX_PROBLEMS);
    (!problems.is_empty()).then(|| {
        let problems = problems.join("; ");
        format!(
            "The arguments don't fit the tool: {problems}. Its inputSchema is {}",
            schema.text()
        )
    })
}

fn problems(schema: &Object, arguments: &Object) -> Vec<String> {
    let required: Vec<String> = schema.decode("required").unwrap_or_default();
    let missing = required.iter().filter(|name| !arguments.has(name));
    let mut problems: Vec<_> = missing.map(|name| format!("{name:?} is missing")).collect();

    let properties = schema.object("properties").unwrap_or_default();
    let is_closed = schema.decode("additionalProperties") == Some(false);
    for (name, value) in arguments.entries() {
        match properties.object(name) {
            Some(property) => {
                if let Some(expected) = property
                    .str("type")
                    .filter(|expected| !has_type(&value, expected))
                {
                    problems.push(format!("{name:?} must be of type {expected}"));
                }
            }
            None if is_closed && !properties.has(name) => {
                problems.push(format!("{:?} is not a parameter", clipped(name)));
            }
            None => {}
        }
    }
    problems
}

fn has_type(value: &Json, expected: &str) -> bool {
    match expected {
        "string" => value.is_string(),
        "array" => value.is_array(),
        "object" => value.is_object(),
        "boolean" => value.decode::<bool>().is_some(),
        "number" | "integer" => value.decode::<Number>().is_some(),
        _ => true,
    }
}
