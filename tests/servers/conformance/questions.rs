//! The tools that ask the client something: with requests in the legacy era, and in rounds in the modern one.

use rmcp::ErrorData;
use rmcp::model::{ErrorCode, InputRequiredResult, InputResponses, ServerRequest};
use serde_json::{Map, Value, json};

use super::{Answer, Context, is_modern, typed};

pub const PROMPT: &str = "test_input_required_result_prompt";
pub const TOOLS: [&str; 13] = [
    "test_sampling",
    "test_elicitation",
    "test_streaming_elicitation",
    "test_elicitation_sep1034_defaults",
    "test_elicitation_sep1330_enums",
    "test_input_required_result_elicitation",
    "test_input_required_result_sampling",
    "test_input_required_result_list_roots",
    "test_input_required_result_request_state",
    "test_input_required_result_multiple_inputs",
    "test_input_required_result_multi_round",
    "test_input_required_result_tampered_state",
    "test_input_required_result_capabilities",
];

/// Each round's questions by key, and whether the rounds carry a `requestState`.
pub struct Rounds(Vec<Value>, bool);

fn form(properties: Value) -> Value {
    json!({"method": "elicitation/create", "params": {"message": "Tell me.", "requestedSchema": {"type": "object", "properties": properties}}})
}

fn field(name: &str) -> Value {
    form(json!({name: {"type": "string"}}))
}

fn declares(context: &Context, capability: &str) -> bool {
    json!(context.client_capabilities())[capability].is_object()
}

pub fn require(context: &Context, capability: &str) -> Answer<()> {
    let data = Some(json!({"requiredCapabilities": {capability: {}}}));
    declares(context, capability)
        .then_some(())
        .ok_or(ErrorData::new(
            ErrorCode::MISSING_REQUIRED_CLIENT_CAPABILITY,
            "Undeclared",
            data,
        ))
}

pub fn rounds(name: &str, context: &Context) -> Option<Rounds> {
    let message = json!({"role": "user", "content": {"type": "text", "text": "Say something."}});
    let sample = json!({"method": "sampling/createMessage", "params": {"messages": [message], "maxTokens": 100}});
    let roots = json!({"method": "roots/list", "params": {}});
    let titled = json!([{"const": "value1", "title": "One"}, {"const": "value2", "title": "Two"}]);
    let plain = json!({"type": "string", "enum": ["option1", "option2", "option3"]});
    let once = |questions| Some(Rounds(vec![questions], false));
    match name.trim_start_matches("test_input_required_result_") {
        "elicitation" | "test_elicitation" | "test_streaming_elicitation" => {
            once(json!({"user_name": field("name")}))
        }
        "sampling" | "test_sampling" => once(json!({"capital_question": sample})),
        "list_roots" => once(json!({"client_roots": roots})),
        "prompt" => once(json!({"user_context": field("context")})),
        "capabilities" if declares(context, "sampling") => once(json!({"sample": sample})),
        "capabilities" => once(json!({"user_name": field("name")})),
        "request_state" | "tampered_state" => Some(Rounds(
            vec![json!({"confirm": form(json!({"ok": {"type": "boolean"}}))})],
            true,
        )),
        "multiple_inputs" => Some(Rounds(
            vec![json!({"user_name": field("name"), "greeting": sample, "client_roots": roots})],
            true,
        )),
        "multi_round" => Some(Rounds(
            vec![
                json!({"step1": field("name")}),
                json!({"step2": field("color")}),
            ],
            true,
        )),
        "test_elicitation_sep1034_defaults" => once(json!({"defaults": form(json!({
            "name": {"type": "string", "default": "John Doe"},
            "age": {"type": "integer", "default": 30},
            "score": {"type": "number", "default": 95.5},
            "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
            "verified": {"type": "boolean", "default": true},
        }))})),
        "test_elicitation_sep1330_enums" => once(json!({"enums": form(json!({
            "untitledSingle": plain,
            "titledSingle": {"type": "string", "oneOf": titled},
            "legacyEnum": {"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
            "untitledMulti": {"type": "array", "items": plain},
            "titledMulti": {"type": "array", "items": {"anyOf": titled}},
        }))})),
        _ => None,
    }
}

/// The answers, or the result that asks for more.
pub async fn ask(
    Rounds(rounds, has_state): Rounds,
    given: Option<InputResponses>,
    state: Option<String>,
    context: &Context,
) -> Answer<Result<Value, InputRequiredResult>> {
    if !is_modern(context) {
        return ask_directly(&rounds, context).await.map(Ok);
    }
    let state_of = |round: usize| has_state.then(|| format!("round-{round}"));
    let round = (0..rounds.len()).find(|&round| state.is_none() || state == state_of(round));
    let mut round = round
        .ok_or_else(|| ErrorData::invalid_params("The requestState was tampered with.", None))?;
    let given = json!(given);
    round += usize::from(
        rounds[round]
            .as_object()
            .into_iter()
            .flatten()
            .all(|(key, _)| given[key].is_object()),
    );
    Ok(match rounds.get(round) {
        Some(questions) => Err(InputRequiredResult::new(
            Some(typed(questions.clone())?),
            state_of(round),
        )),
        None => Ok(given),
    })
}

async fn ask_directly(rounds: &[Value], context: &Context) -> Answer<Value> {
    let mut answers = Map::new();
    for round in rounds.iter().filter_map(Value::as_object) {
        let asked = round.iter().map(async |(key, question)| {
            let answer = context
                .peer
                .send_request(typed::<ServerRequest>(question.clone())?)
                .await;
            answer
                .map(|answer| (key.clone(), json!(answer)))
                .map_err(|error| ErrorData::internal_error(error.to_string(), None))
        });
        answers.extend(futures_util::future::try_join_all(asked).await?);
    }
    Ok(answers.into())
}
