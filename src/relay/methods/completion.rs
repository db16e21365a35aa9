//! `completion/complete`, which goes to the server of the prompt or resource that it refers to.

use rmcp::model::CompletionInfo;

use super::{prompts, resources};
use crate::relay::context::RequestContext;
use crate::relay::error::{RequestError, text_param};
use crate::relay::forward;
use crate::wire::{ErrorCode, Json, Object, Reply, RpcError};

pub async fn complete(request: &RequestContext, mut params: Object) -> Result<Reply, RequestError> {
    let reference = params
        .object_mut("ref")
        .filter(|reference| reference.ambiguous_key().is_none())
        .ok_or_else(|| RpcError::invalid_params("params.ref must be an object."))?;
    let binding = match reference.str("type").as_deref() {
        Some("ref/prompt") => {
            let (route, binding) = prompts::find(request, &text_param(reference, "name")?).await?;
            reference.set("name", route.item.own_name.as_str());
            binding
        }
        Some("ref/resource") => {
            let uri = text_param(reference, "uri")?;
            let found = resources::locate(request, &uri).await?;
            reference.set("uri", found.own_uri.as_str());
            found.binding
        }
        _ => {
            let message = "params.ref.type must be ref/prompt or ref/resource.";
            return Err(RpcError::invalid_params(message).into());
        }
    };
    let reply = forward::send_plain(request, &binding, params).await?;
    // The proxy declares completion for every server, so one without it has nothing to suggest.
    if reply.error_code() == Some(ErrorCode::METHOD_NOT_FOUND) {
        let nothing = Json::of(&CompletionInfo::default());
        return Ok(Reply::Result(Object::default().with("completion", nothing)));
    }
    Ok(reply)
}
