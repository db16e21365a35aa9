//! A step of a call: hold it until a person agrees, if its server's `confirmTools` say so.
//!
//! It comes after the hooks, so the arguments that the person sees are those that are sent.

use humantime::format_duration;
use rmcp::model::{ElicitRequestParams, ElicitationSchema};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, timeout_at};

use super::authorize::BoundCall;
use crate::backend::ServerMessage;
use crate::config::{Confirmation, Confirmer};
use crate::relay::confirmations::{ConfirmationRequest, Decision, NotAsked};
use crate::relay::context::RequestContext;
use crate::relay::error::{CallError, clipped};
use crate::relay::fingerprint::{self, Fingerprint};
use crate::relay::route;
use crate::telemetry::record::{Consent, Stage};
use crate::wire::era::{self, REQUEST_STATE};
use crate::wire::{Failure, Method, Object};

/// The most of a call's arguments that a client is asked to show.
const MAX_FORM_BYTES: usize = 1 << 20;

/// A person's yes to one call.
pub struct Confirmed {
    consent: Consent,
    /// Stands for the caller, the tool and the arguments.
    call: Sha256,
}

/// `None` if the call needs no confirmation.
pub async fn confirm(
    request: &RequestContext,
    call: &mut BoundCall,
) -> Result<Option<Box<Confirmed>>, CallError> {
    match call.route.confirmation() {
        Some(_) => Box::pin(obtain(request, call))
            .await
            .map(|confirmed| Some(Box::new(confirmed))),
        None => Ok(None),
    }
}

async fn obtain(request: &RequestContext, call: &mut BoundCall) -> Result<Confirmed, CallError> {
    let caller = &request.caller.id;
    let fingerprint = fingerprint::of_call(&call.route.item.own_name, &call.params);
    let digest = Sha256::new_with_prefix(caller.binding(call.route.server.name()));
    let digest = digest.chain_update(fingerprint);

    // A client could make any call look like a later round, so only a round that is expected counts.
    let is_later_round = era::is_later_round(&call.params);
    let confirmations = &request.relay.confirmations;
    let earlier = is_later_round
        .then(|| confirmations.take_next_round(&caller.owner(), &round(&digest, &call.params)));
    let consent = match earlier.flatten() {
        Some(consent) => consent,
        None => {
            let consent = ask(request, call).await?;
            let changed =
                "the tool or its server was changed while the call waited to be confirmed";
            let successor = route::find_successor(request, &call.route).await;
            (call.route, call.binding) = successor.ok_or_else(|| Failure::denied(changed))?;
            consent
        }
    };
    if let Some(record) = request.record.get() {
        record.progress().consent = Some(Box::new(consent.clone()));
        if let Some(log) = &*request.relay.audit.load() {
            log.record_consent(record, &consent);
        }
    }
    Ok(Confirmed {
        consent,
        call: digest,
    })
}

impl Confirmed {
    /// If the server has asked for input, the yes also holds for the round that brings it.
    pub fn pass_to_next_round(self, request: &RequestContext, result: &Object) {
        if era::is_input_required(result) {
            let confirmations = &request.relay.confirmations;
            let next_round = round(&self.call, result);
            confirmations.allow_next_round(&request.owner(), next_round, self.consent);
        }
    }
}

/// `holder` is the result that asks for a round, or that round's params.
fn round(call: &Sha256, holder: &Object) -> Fingerprint {
    let state = holder.str(REQUEST_STATE).unwrap_or_default();
    call.clone().chain_update(&*state).finalize().into()
}

async fn ask(request: &RequestContext, call: &BoundCall) -> Result<Consent, CallError> {
    let (Some(confirmation), Some(record)) = (call.route.confirmation(), request.record.get())
    else {
        return Err(Failure::denied("nobody can be asked to confirm it").into());
    };
    let expires = Instant::now() + confirmation.timeout;
    let question = ConfirmationRequest {
        record: record.clone(),
        server: call.route.server.name().into(),
        tool: call.route.item.name.clone(),
        arguments: call.arguments(),
        expires,
    };
    request.enter_stage(Some(Stage::Confirm));
    let deciding = timeout_at(expires, decide(request, confirmation, question));
    let draining = &request.relay.services.draining;
    let decided = draining.run_until_cancelled(deciding).await;
    request.enter_stage(None);

    let stopped = "the proxy began to shut down before anybody confirmed this call";
    let cause = match decided.ok_or_else(|| Failure::unavailable(stopped))? {
        Ok(Ok(Decision::Yes(consent))) => return Ok(consent),
        Ok(Ok(Decision::No(reason))) => {
            let reason = reason.map(|it| format!(" ({it})")).unwrap_or_default();
            let cause = format!(
                "a person has declined this call{reason}. Don't try it again unless you are asked to"
            );
            return Err(CallError::Declined(Failure::denied(cause)));
        }
        Ok(Err(why @ NotAsked::Unanswered)) => {
            format!("this call needs a person's consent, but {why}")
        }
        Ok(Err(why)) if confirmation.by == Confirmer::Client => format!(
            "this call needs a person's consent, but the client can't ask for it, and {why}"
        ),
        Ok(Err(why)) => format!("this call needs an operator's consent, but {why}"),
        Err(_) => {
            let timeout = format_duration(confirmation.timeout);
            format!("nobody confirmed this call within {timeout} (confirmTimeout)")
        }
    };
    Err(Failure::denied(cause).into())
}

async fn decide(
    request: &RequestContext,
    confirmation: &Confirmation,
    question: ConfirmationRequest,
) -> Result<Decision, NotAsked> {
    if confirmation.by == Confirmer::Client
        && let Some(form) = form(&question)
        && let Some(answer) = request.elicit(&form).await
    {
        return read_answer(&answer);
    }
    let notice = format!(
        "{} waits for an operator to confirm it on mcp-sidecar's status page.",
        question.tool
    );
    let mut asked = request.relay.confirmations.ask_operator(question)?;
    tracing::info!("{notice}");
    let log = Object::of(&json!({"level": "notice", "logger": "mcp-sidecar", "data": notice}));
    request.post(ServerMessage::Notification(Method::Log, log));
    (&mut asked.decision).await.or(Err(NotAsked::NoOperator))
}

/// Some clients accept every form without showing it. They can't fill in a required field.
///
/// `None` if the arguments are too long for a form, which must never show just a part of them.
fn form(question: &ConfirmationRequest) -> Option<ElicitRequestParams> {
    let ConfirmationRequest { server, tool, .. } = question;
    let (arguments, is_cut) = question.shown_arguments(MAX_FORM_BYTES);
    if is_cut {
        return None;
    }
    Some(ElicitRequestParams::FormElicitationParams {
        meta: None,
        message: format!(
            "Allow the tool {tool} of the server {server} to run with these arguments?\n\n{arguments}"
        ),
        requested_schema: ElicitationSchema::builder()
            .required_bool_with("allow", |field| field.title("Allow this call"))
            .optional_string_with("name", |field| {
                field.title("Your name, for the record (optional)")
            })
            .build_unchecked(),
    })
}

fn read_answer(answer: &Object) -> Result<Decision, NotAsked> {
    match answer.str("action").as_deref() {
        Some("accept") => {}
        Some("decline") => return Ok(Decision::No(None)),
        _ => return Err(NotAsked::Unanswered),
    }
    let content = answer.object("content").unwrap_or_default();
    if !content
        .decode::<bool>("allow")
        .ok_or(NotAsked::Unanswered)?
    {
        return Ok(Decision::No(None));
    }
    let name = content.str("name").filter(|name| !name.is_empty());
    Ok(Decision::Yes(Consent {
        confirmed_by: Confirmer::Client,
        confirmer_name: name.map(|name| clipped(&name).into()),
    }))
}
