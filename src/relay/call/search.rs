//! `search_tools`, which the proxy answers by itself in a profile with `search`.

use super::tool_call::ToolCall;
use crate::catalog::{CALL_TOOL, SEARCH_TOOL};
use crate::relay::context::RequestContext;
use crate::relay::error::{CallError, clipped};
use crate::wire::{Json, ListKind, Object, Reply, RpcError, era};

const DEFAULT_LIMIT: usize = 5;
const MAX_LIMIT: f64 = 50.0;

pub async fn answer(request: &RequestContext, call: &ToolCall) -> Result<Reply, CallError> {
    if call.name != SEARCH_TOOL {
        let name = clipped(&call.name);
        let message = format!("Unknown tool: {name}. This profile runs tools through {CALL_TOOL}.");
        return Err(RpcError::invalid_params(message).into());
    }
    let arguments = call.params.object("arguments").unwrap_or_default();
    let query = arguments
        .str("query")
        .ok_or_else(|| RpcError::invalid_params("search_tools needs a query, as a string."))?;
    let limit = match arguments.decode::<f64>("limit") {
        Some(limit) => limit.clamp(1.0, MAX_LIMIT) as usize,
        None => DEFAULT_LIMIT,
    };

    let view = request.view_for_listing(ListKind::Tools, None).await;
    let definitions = view
        .search(&query)
        .filter(|route| request.caller.may_see_tool(route))
        .take(limit)
        .map(|route| &route.item.definition);
    let found = Object::default()
        .with("tools", Json::array(definitions))
        .to_json();
    let as_text = era::text_block(found.text()).to_json();
    let result = Object::default()
        .with("content", Json::array([&as_text]))
        .with("structuredContent", found);
    Ok(Reply::Result(result))
}
