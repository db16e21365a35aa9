//! Reads which tool a `tools/call` request is for.

use crate::catalog::CALL_TOOL;
use crate::relay::context::RequestContext;
use crate::relay::error::text_param;
use crate::wire::{Json, Object, RpcError};

pub struct ToolCall {
    /// The tool's listed name, with its server's prefix.
    pub name: String,
    pub params: Object,
    pub kind: CallKind,
}

/// A profile with `search` lists only two tools: `search_tools` and `call_tool`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// A call in a profile without `search`.
    Direct,
    /// The call that a `call_tool` call carried in its arguments.
    Wrapped,
    /// Any other call in a profile with `search`. The proxy answers it by itself.
    Search,
}

impl ToolCall {
    pub fn parse(request: &RequestContext, params: Object) -> Result<Self, RpcError> {
        let name = text_param(&params, "name")?;
        let kind = match request.shared_view().profile.search {
            true if name == CALL_TOOL => return Self::unwrap(params),
            true => CallKind::Search,
            false => CallKind::Direct,
        };
        Ok(Self { name, params, kind })
    }

    fn unwrap(mut params: Object) -> Result<Self, RpcError> {
        let wrapped = params.object("arguments").unwrap_or_default().into_owned();
        let name = wrapped
            .str("name")
            .ok_or_else(|| RpcError::invalid_params("call_tool needs a name, as a string."))?;
        let arguments = wrapped
            .get("arguments")
            .filter(|arguments| *arguments != Json::NULL);
        params.set("arguments", arguments.unwrap_or(Json::EMPTY_OBJECT));
        Ok(Self {
            name: name.into(),
            params,
            kind: CallKind::Wrapped,
        })
    }
}
