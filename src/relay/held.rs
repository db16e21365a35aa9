//! A legacy server's question to a modern client. The call is held open at the server while the client gets
//! `input_required`, and the client's retry resumes that same call.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rmcp::model::SealOptions;
use tokio_util::task::AbortOnDropHandle;

use super::response::Flight;
use super::{Caller, Relay, caller, fingerprint};
use crate::backend::ServerRequest;
use crate::wire::era::{
    INPUT_REQUESTS, INPUT_REQUIRED, INPUT_RESPONSES, REQUEST_STATE, RESULT_TYPE,
};
use crate::wire::{Era, Method, Object, Reply};

const MAX_HELD: usize = 1024;
const LIFE: Duration = Duration::from_secs(600);
/// Tells the proxy's own `requestState` from a modern server's, which passes through.
const PREFIX: &str = "mcp-sidecar.";
/// Put before a server's state that has that prefix too, as when the server is another mcp-sidecar.
const ESCAPE: &str = "mcp-sidecar.server.";
const QUESTION_KEY: &str = "question";

#[derive(Default)]
pub(super) struct HeldCalls(Mutex<HashMap<[u8; 16], Held>>);

struct Held {
    flight: Flight,
    question: ServerRequest,
    _expiry: AbortOnDropHandle<()>,
}

pub(super) struct Resumed {
    pub flight: Flight,
    pub unanswered: Option<ServerRequest>,
}

pub(super) fn is_retry(caller: &Caller, params: &Object) -> bool {
    let is_own = |state: &str| state.starts_with(PREFIX) && !state.starts_with(ESCAPE);
    caller.era() == Era::Modern
        && params
            .str(REQUEST_STATE)
            .is_some_and(|state| is_own(&state))
}

pub(super) fn escape_state(result: &mut Object) {
    if let Some(state) = result
        .str(REQUEST_STATE)
        .filter(|state| state.starts_with(PREFIX))
    {
        result.set(REQUEST_STATE, format!("{ESCAPE}{state}").as_str());
    }
}

pub(super) fn unescape_state(params: &mut Object) {
    if let Some(state) = params
        .str(REQUEST_STATE)
        .and_then(|state| state.strip_prefix(ESCAPE).map(String::from))
    {
        params.set(REQUEST_STATE, state.as_str());
    }
}

pub(super) fn bad_state() -> Reply {
    Reply::invalid_params(
        "The requestState is not valid: it has expired or been used, or is for another caller or request.",
    )
}

fn binding(caller: &Caller, method: &Method, params: &Object) -> Vec<u8> {
    let subject = method
        .subject_key()
        .and_then(|key| params.str(key))
        .unwrap_or_default();
    [
        caller::binding(&caller.id, method.as_ref()).as_bytes(),
        &fingerprint::of_call(&subject, params),
    ]
    .concat()
}

impl HeldCalls {
    pub fn has_room(&self) -> bool {
        self.0.lock().len() < MAX_HELD
    }

    /// Returns the `input_required` result for the client.
    pub fn hold(
        &self,
        relay: &Arc<Relay>,
        caller: &Caller,
        method: &Method,
        params: &Object,
        mut flight: Flight,
        question: ServerRequest,
    ) -> Reply {
        let nonce = crate::platform::random();
        let state = relay.sealer.seal_with(
            &nonce,
            &SealOptions::new().associated_data(&binding(caller, method, params)),
        );
        let mut asked = question.params.clone();
        asked.remove("elicitationId");
        let request = Object::default()
            .with("method", question.method.as_ref())
            .with("params", asked);

        flight.detach();
        let relay = relay.clone();
        let _expiry = AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(LIFE).await;
            relay.held.0.lock().remove(&nonce);
        }));
        self.0.lock().insert(
            nonce,
            Held {
                flight,
                question,
                _expiry,
            },
        );
        let result = Object::default().with(RESULT_TYPE, INPUT_REQUIRED);
        let result = result.with(
            INPUT_REQUESTS,
            Object::default().with(QUESTION_KEY, request),
        );
        Reply::Result(result.with(REQUEST_STATE, format!("{PREFIX}{state}").as_str()))
    }

    pub fn resume(
        &self,
        relay: &Relay,
        caller: &Caller,
        method: &Method,
        params: &Object,
    ) -> Resumed {
        let take = || {
            let state = params.str(REQUEST_STATE)?;
            let nonce = relay
                .sealer
                .open_with(
                    state.strip_prefix(PREFIX)?,
                    &binding(caller, method, params),
                )
                .ok()?;
            self.0.lock().remove(nonce.as_slice())
        };
        let Some(Held {
            flight, question, ..
        }) = take()
        else {
            return Resumed {
                flight: Flight::finished(bad_state()),
                unanswered: None,
            };
        };
        let Some(answer) = params
            .object(INPUT_RESPONSES)
            .and_then(|answers| answers.get(QUESTION_KEY)?.object())
        else {
            return Resumed {
                flight,
                unanswered: Some(question).filter(ServerRequest::is_wanted),
            };
        };
        question.answer(Reply::Result(answer));
        Resumed {
            flight,
            unanswered: None,
        }
    }
}
