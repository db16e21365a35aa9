//! Tells the pool what it needs to know of a request to choose a session for it.

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;

use super::verify::CalledTool;
use crate::catalog::Binding;
use crate::pool::{Call, Dial};
use crate::relay::context::RequestContext;
use crate::wire::era::REQUEST_STATE;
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
        call.continues = round_of(params);
    }
    call
}

/// Stands for the `requestState` of a result, or of the request that continues it.
pub fn round_of(payload: &Object) -> Option<u64> {
    payload.str(REQUEST_STATE).map(digest)
}

fn digest(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}
