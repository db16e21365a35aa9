//! Reads which tool a `tools/call` request is for.

use crate::catalog::{OwnTool, Route};
use crate::relay::context::RequestContext;
use crate::relay::error::{clipped, text_param};
use crate::wire::{Json, ListKind, Object, Reply, RpcError, era};

pub struct ToolCall {
    /// The tool's listed name, with its server's prefix.
    pub name: String,
    pub params: Object,
    pub kind: CallKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// A call to a server's tool by its own listed name.
    Direct,
    /// The call that `call_tool` carried in its arguments.
    Wrapped,
    /// The call that `call_read_only_tool` carried.
    WrappedReadOnly,
    Search,
    ReadResult,
    /// A call that a profile with `search` can do nothing with.
    Mistaken(Mistake),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mistake {
    NotWrapped,
    NoName,
    ArgumentsBesideName,
    ArgumentsNotAnObject,
}

impl ToolCall {
    pub async fn parse(request: &RequestContext, params: Object) -> Result<Self, RpcError> {
        let name = text_param(&params, "name")?;
        let profile = &request.snapshot.profile;
        let kind = match OwnTool::named(profile, &name) {
            Some(OwnTool::Search) => CallKind::Search,
            Some(OwnTool::ReadResult) => CallKind::ReadResult,
            Some(OwnTool::Call) => CallKind::Wrapped,
            Some(OwnTool::CallReadOnly) => CallKind::WrappedReadOnly,
            None if profile.search && !may_be_called_directly(request, &name).await => {
                CallKind::Mistaken(Mistake::NotWrapped)
            }
            None => CallKind::Direct,
        };
        let mut call = Self { name, params, kind };
        if call.is_wrapped() {
            call.kind = match call.take_out_wrapped_call() {
                Ok(()) => wrapped_own_tool(request, &call.name)
                    .await
                    .unwrap_or(call.kind),
                Err(mistake) => CallKind::Mistaken(mistake),
            };
        }
        Ok(call)
    }

    pub fn is_wrapped(&self) -> bool {
        matches!(self.kind, CallKind::Wrapped | CallKind::WrappedReadOnly)
    }

    pub fn arguments(&self) -> Object {
        self.params
            .object("arguments")
            .unwrap_or_default()
            .into_owned()
    }

    fn take_out_wrapped_call(&mut self) -> Result<(), Mistake> {
        let wrapper = self.arguments();
        let name = wrapper.str("name").ok_or(Mistake::NoName)?;
        let arguments = match wrapper.get("arguments") {
            // The tool would run with none of the arguments that were meant for it.
            None if wrapper.keys().any(|key| key != "name") => {
                return Err(Mistake::ArgumentsBesideName);
            }
            None => Json::EMPTY_OBJECT,
            Some(given) => as_object(given).ok_or(Mistake::ArgumentsNotAnObject)?,
        };
        self.params.set("arguments", arguments);
        self.name = name.into();
        Ok(())
    }
}

/// A model that runs every tool through the wrapper does so with the proxy's own too.
async fn wrapped_own_tool(request: &RequestContext, name: &str) -> Option<CallKind> {
    let kind = match OwnTool::named(&request.snapshot.profile, name)? {
        OwnTool::Search => CallKind::Search,
        OwnTool::ReadResult => CallKind::ReadResult,
        OwnTool::Call | OwnTool::CallReadOnly => return None,
    };
    known_tool(request, name).await.is_none().then_some(kind)
}

/// The name may be that of a tool that is not known yet.
async fn may_be_called_directly(request: &RequestContext, name: &str) -> bool {
    let always_list = &request.snapshot.profile.always_list;
    always_list.matches(name)
        || known_tool(request, name).await.is_some_and(|it| {
            it.matches(always_list) || it.item.app.must_be_listed() || it.server.served.has_page()
        })
}

async fn known_tool(request: &RequestContext, name: &str) -> Option<Route> {
    let view = Box::pin(request.view()).await;
    view.find(ListKind::Tools, name).cloned()
}

/// Some models can write an object with unknown keys only as a string of JSON.
fn as_object(arguments: Json) -> Option<Json> {
    let arguments = match arguments.as_str() {
        Some(text) if text.trim().is_empty() => Json::NULL,
        Some(text) => Json::parse(text.trim().to_owned()).ok()?,
        None => arguments,
    };
    if arguments == Json::NULL {
        return Some(Json::EMPTY_OBJECT);
    }
    arguments.is_object().then_some(arguments)
}

impl Mistake {
    /// `tool` is the name that the client has called.
    pub fn reply(self, tool: &str) -> Result<Reply, RpcError> {
        const FORM: &str = r#"Nothing has run. Call it as {"name": "the_tool", "arguments": {"parameter": "value"}}."#;
        let tool = clipped(tool);
        let explained = |problem| {
            Ok(Reply::Result(era::error_result(&format!(
                "{tool} {problem}. {FORM}"
            ))))
        };
        match self {
            Self::NotWrapped => Err(RpcError::invalid_params(format!(
                "Unknown tool: {tool}. This profile runs tools through call_tool."
            ))),
            Self::NoName => Err(RpcError::invalid_params(format!(
                "{tool} needs a name, as a string. {FORM}"
            ))),
            Self::ArgumentsBesideName => {
                explained("takes the tool's parameters inside `arguments`, not beside `name`")
            }
            Self::ArgumentsNotAnObject => explained(
                "needs `arguments` to be an object, or a string with the valid JSON of one",
            ),
        }
    }
}
