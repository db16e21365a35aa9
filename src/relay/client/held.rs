//! A legacy server's request to a modern client.
//!
//! A modern client can't be sent a request. So the call is *held* open at the server, and the
//! client gets `input_required`. When the client sends the call again with its answer, that
//! *continuation* resumes the held call instead of starting a new one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rmcp::model::SealOptions;
use tokio_util::task::AbortOnDropHandle;

use super::caller::Caller;
use super::in_flight::InFlight;
use crate::backend::ServerRequest;
use crate::caller::{Owner, UserData, Users};
use crate::fairness::{Permit, Quota};
use crate::relay::fingerprint;
use crate::relay::sealer::Sealer;
use crate::wire::era::{
    INPUT_REQUESTS, INPUT_REQUIRED, INPUT_RESPONSES, REQUEST_STATE, RESULT_TYPE,
};
use crate::wire::{Era, Json, Method, Object, Reply, RpcError};

const MAX_HELD: usize = 1024;
const HOLD_LIMIT: Duration = Duration::from_secs(600);
/// Tells the proxy's own `requestState` from a modern server's, which passes through.
const PREFIX: &str = "mcp-sidecar.";
/// Put before a server's state that also starts with `PREFIX`, as another mcp-sidecar's does.
const ESCAPE: &str = "mcp-sidecar.server.";
/// The key of the one entry in `inputRequests` and `inputResponses`.
const INPUT_KEY: &str = "question";

/// The random id of a held call. Signed, it is the `requestState`.
type HoldId = [u8; 16];

pub struct HeldCalls {
    sealer: Arc<Sealer>,
    calls: Arc<Mutex<HashMap<HoldId, HeldCall>>>,
    quota: Quota,
}

struct HeldCall {
    owner: Owner,
    in_flight: InFlight,
    request: ServerRequest,
    _expiry_timer: AbortOnDropHandle<()>,
    _permit: Permit,
}

/// Whether a server request could make the proxy hold this request.
pub fn is_holdable(caller: &Caller, method: &Method) -> bool {
    caller.era() == Era::Modern
        && method.allows_input_required()
        && caller.capabilities != Json::EMPTY_OBJECT
}

/// Whether a request has a `requestState` of the proxy's own.
pub fn is_continuation(caller: &Caller, params: &Object) -> bool {
    let is_own = |state: &str| state.starts_with(PREFIX) && !state.starts_with(ESCAPE);
    caller.era() == Era::Modern
        && params
            .str(REQUEST_STATE)
            .is_some_and(|state| is_own(&state))
}

/// Keeps a server's `requestState` from being taken for the proxy's own when it comes back.
pub fn escape_state(reply: &mut Reply) {
    if let Reply::Result(result) = reply
        && let Some(state) = result.str(REQUEST_STATE)
        && state.starts_with(PREFIX)
    {
        let escaped = format!("{ESCAPE}{state}");
        result.set(REQUEST_STATE, escaped.as_str());
    }
}

pub fn unescape_state(params: &mut Object) {
    if let Some(state) = params.str(REQUEST_STATE)
        && let Some(unescaped) = state.strip_prefix(ESCAPE).map(String::from)
    {
        params.set(REQUEST_STATE, unescaped.as_str());
    }
}

pub fn invalid_state() -> RpcError {
    RpcError::invalid_params(
        "The requestState is not valid: it has expired or been used, or is for another caller or \
         request.",
    )
}

impl HeldCalls {
    pub fn new(sealer: Arc<Sealer>) -> Self {
        Self {
            sealer,
            calls: Arc::default(),
            quota: Quota::default(),
        }
    }

    /// Returns a place for one more held call, if the caller may have one.
    pub fn admit(&self, caller: &Caller) -> Option<Permit> {
        self.quota.try_acquire(caller.id.owner(), MAX_HELD)
    }

    /// Holds a call, and returns the `input_required` result that puts `request` to the client.
    pub fn hold(
        &self,
        caller: &Caller,
        method: &Method,
        params: &Object,
        mut in_flight: InFlight,
        request: ServerRequest,
        permit: Permit,
    ) -> Reply {
        let id: HoldId = crate::platform::random();
        let binding = binding(caller, method, params);
        let options = SealOptions::new().associated_data(&binding);
        let state = format!("{PREFIX}{}", self.sealer.seal(&id, &options));
        let reply = input_required(&request, &state);

        in_flight.detach();
        let calls = self.calls.clone();
        let expiry_timer = tokio::spawn(async move {
            tokio::time::sleep(HOLD_LIMIT).await;
            calls.lock().remove(&id);
        });
        let call = HeldCall {
            owner: caller.id.owner(),
            in_flight,
            request,
            _expiry_timer: AbortOnDropHandle::new(expiry_timer),
            _permit: permit,
        };
        self.calls.lock().insert(id, call);
        reply
    }

    /// Gives the server a continuation's answer, and returns the call that was held. A client that
    /// has brought no answer is asked again. `None` if no such call is held.
    pub fn resume(&self, caller: &Caller, method: &Method, params: &Object) -> Option<InFlight> {
        let id = self.id_in(caller, method, params)?;
        let mut call = self.calls.lock().remove(id.as_slice())?;
        let answers = params.object(INPUT_RESPONSES);
        match answers.and_then(|answers| answers.get(INPUT_KEY)?.object()) {
            Some(answer) => call.request.answer(Reply::Result(answer)),
            None if call.request.is_wanted() => call.in_flight.repeat(call.request),
            None => {}
        }
        Some(call.in_flight)
    }

    pub fn has(&self, caller: &Caller, method: &Method, params: &Object) -> bool {
        let id = self.id_in(caller, method, params);
        id.is_some_and(|id| self.calls.lock().contains_key(id.as_slice()))
    }

    fn id_in(&self, caller: &Caller, method: &Method, params: &Object) -> Option<Vec<u8>> {
        let state = params.str(REQUEST_STATE)?;
        let sealed = state.strip_prefix(PREFIX)?;
        let binding = binding(caller, method, params);
        self.sealer.open(sealed, &binding)
    }
}

impl UserData for HeldCalls {
    fn forget(&self, users: &Users) {
        self.calls
            .lock()
            .retain(|_, call| !users.include(&call.owner));
    }
}

fn input_required(request: &ServerRequest, state: &str) -> Reply {
    let mut params = request.params.clone();
    // The modern era has no ids for elicitations.
    params.remove("elicitationId");
    let input_request = Object::default()
        .with("method", request.method.as_ref())
        .with("params", params);
    let input_requests = Object::default().with(INPUT_KEY, input_request);
    let result = Object::default()
        .with(RESULT_TYPE, INPUT_REQUIRED)
        .with(INPUT_REQUESTS, input_requests)
        .with(REQUEST_STATE, state);
    Reply::Result(result)
}

/// Makes a `requestState` open only for the same caller asking for the same thing.
fn binding(caller: &Caller, method: &Method, params: &Object) -> Vec<u8> {
    let subject = method.subject_key().and_then(|key| params.str(key));
    let fingerprint = fingerprint::of_call(&subject.unwrap_or_default(), params);
    [caller.id.binding(method.as_ref()).as_bytes(), &fingerprint].concat()
}
