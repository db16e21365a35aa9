//! Tells the pool what it needs to know of a request to choose a session for it.

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;

use super::verify::CalledTool;
use crate::catalog::Binding;
use crate::pool::{Call, Dial};
use crate::relay::context::RequestContext;
use crate::relay::fingerprint;
use crate::wire::era::{self, REQUEST_STATE};
use crate::wire::{Era, Object, meta};

pub fn describe_call(
    request: &RequestContext,
    binding: &Binding,
    tool: Option<CalledTool>,
    params: &Object,
) -> Call {
    let mut call = Call::new(request.owner());
    call.scope = binding.own_scope.clone();
    // The rest matters only where there are processes to choose from.
    if binding.instance().concurrency().is_some() {
        let caller = &request.caller;
        let of_method = || digest(request.method.as_ref());
        call.tool = tool.map_or_else(of_method, |tool| tool.route.item.signature.tool);
        call.caller = digest(&caller.id);
        call.may_be_asked = binding.entry.era() != Some(Era::Modern)
            && tool.is_some()
            && meta::takes_questions(&caller.capabilities);
        call.continues = era::is_later_round(params).then(|| round_of(request, params, params));
    }
    call
}

/// Stands for one round of the call with these `params`. `holder` is the result that asks for the
/// round, or that round's own params. Two processes may well issue the same `requestState`.
pub fn round_of(request: &RequestContext, params: &Object, holder: &Object) -> u64 {
    let subject = request.method.subject_key().and_then(|key| params.str(key));
    let call = fingerprint::of_call(&subject.unwrap_or_default(), params);
    digest((&request.caller.id, call, holder.str(REQUEST_STATE)))
}

fn digest(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}
