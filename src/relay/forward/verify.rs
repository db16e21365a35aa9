//! The last check before a call is sent: that the process has the tool as its caller was shown it.

use std::sync::Arc;

use crate::backend::ServerMessage;
use crate::catalog::{Binding, Item, Lease, Route};
use crate::relay::context::RequestContext;
use crate::wire::{Era, Failure, FailureCode, Method, Object};

#[derive(Clone, Copy)]
pub struct CalledTool<'a> {
    pub route: &'a Route,
    /// The shape of the definition that the caller had been shown when the call came. Calls that
    /// were made together are so refused together.
    pub shown: u64,
}

pub async fn verify(
    request: &RequestContext,
    binding: &Binding,
    lease: &Lease,
    CalledTool { route, shown }: CalledTool<'_>,
) -> Result<(), Failure> {
    if route.item.is_unlisted {
        return Ok(());
    }
    let server = binding.server_in(lease, route).await?;
    let tools = &server.served.tools;
    let actual = match Arc::ptr_eq(&server, &route.server) {
        true => Some(&route.item),
        false => tools.iter().find(|it| it.own_name == route.item.own_name),
    };
    // The call's checks, such as whether to ask a person, went by the effect of the routed tool.
    let is_as_shown = |it: &Item| it.signature.shape == shown && it.effect == route.item.effect;
    match actual {
        Some(actual) if is_as_shown(actual) => Ok(()),
        actual => Err(refuse(request, route, actual.map(Arc::as_ref))),
    }
}

/// The refusal shows the caller the new definition, so the next call is sent.
fn refuse(request: &RequestContext, route: &Route, actual: Option<&Item>) -> Failure {
    let caller = &request.caller;
    // Any other client hears of the change on its standing stream, and this one may have none.
    if caller.era() == Era::Legacy && caller.is_over_http() {
        let change = ServerMessage::Notification(Method::ToolsChanged, Object::default());
        request.post(change);
    }
    let change = match actual {
        Some(actual) => {
            let shown_tools = &request.relay.shown_tools;
            shown_tools.told(&caller.id, std::iter::once(actual));
            let definition = actual.definition.object().unwrap_or_default();
            let definition = definition.with("name", route.item.name.as_str()).to_json();
            format!("its definition is now {}", definition.text())
        }
        None => "is no longer served".into(),
    };
    let cause = format!("this tool has changed since it was listed, and {change}");
    Failure::not_sent(FailureCode::ToolChanged, cause)
}
