//! A step of a call: tell its caller that it has run on another session than her earlier calls.

use crate::catalog::Binding;
use crate::relay::context::RequestContext;
use crate::wire::notice::{self, NoticeCode};
use crate::wire::{Object, era};

/// A result that only asks for input or announces a task leaves the notice to a later one.
pub fn notify_of_reset(request: &RequestContext, binding: &Binding, result: &mut Object) {
    let look_up = || request.relay.resets.find(&request.caller, binding);
    if era::has_tool_output(result)
        && let Some(history) = request.history.get().cloned().or_else(look_up)
        && let Some(loss) = history.untold(request.informs_caller())
    {
        let server = binding.entry.name();
        let text = format!("server {server:?}: {loss}. This call ran without it.");
        notice::add(result, NoticeCode::SessionReset, &text);
    }
}
