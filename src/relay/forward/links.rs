//! A legacy server's demand that a link be opened first, for a modern client.
//!
//! The legacy era has an error for that, and the modern era a question. In both, the request has not
//! run, and it is the client that sends it again.

use crate::relay::client::Caller;
use crate::wire::era::{self, INPUT_REQUESTS, INPUT_REQUIRED, INPUT_RESPONSES, RESULT_TYPE};
use crate::wire::{Failure, Method, Object, Reply, meta};

/// What the keys of such questions start with.
const KEY_PREFIX: &str = "mcp-sidecar/link-";

/// `None` unless `reply` is that error, and the caller can open all of its links.
pub fn as_question(reply: &Reply, caller: &Caller) -> Option<Reply> {
    if reply.error_code() != Some(era::URL_ELICITATION_REQUIRED) {
        return None;
    }
    let links = reply.payload().object("data")?.get("elicitations")?;
    let mut questions = Object::default();
    for (number, link) in links.elements()?.iter().enumerate() {
        let mut params = link.object()?.with("mode", "url");
        params.remove("elicitationId");
        meta::can_answer(&caller.capabilities, &Method::Elicit, &params).then_some(())?;
        let question = Object::default().with("method", Method::Elicit.as_ref());
        questions.push(
            &format!("{KEY_PREFIX}{number}"),
            question.with("params", params),
        );
    }
    let result = Object::default().with(RESULT_TYPE, INPUT_REQUIRED);
    (!questions.is_empty()).then(|| Reply::Result(result.with(INPUT_REQUESTS, questions)))
}

/// Fails if the user has declined a link, since the server would only ask for it again.
pub fn check_answers(params: &Object) -> Result<(), Failure> {
    let Some(answers) = params.object(INPUT_RESPONSES) else {
        return Ok(());
    };
    let is_accepted = |answer: Object| answer.str("action").as_deref() == Some("accept");
    let mut to_links = answers
        .entries()
        .filter(|(key, _)| key.starts_with(KEY_PREFIX));
    match to_links.all(|(_, answer)| answer.object().is_some_and(is_accepted)) {
        true => Ok(()),
        false => Err(Failure::denied(
            "the user has not opened the link that it needs",
        )),
    }
}
