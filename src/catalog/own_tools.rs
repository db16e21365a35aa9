//! The tools that the proxy itself adds to a profile.

use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use rmcp::object;
use strum::{IntoStaticStr, VariantArray};

use crate::config::Profile;
use crate::wire::{Json, Object};

#[derive(Clone, Copy, PartialEq, Eq, IntoStaticStr, VariantArray)]
pub enum OwnTool {
    #[strum(serialize = "search_tools")]
    Search,
    #[strum(serialize = "call_tool")]
    Call,
    #[strum(serialize = "call_read_only_tool")]
    CallReadOnly,
    #[strum(serialize = "read_result")]
    ReadResult,
}

impl OwnTool {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn all_of(profile: &Profile) -> impl Iterator<Item = Self> {
        Self::VARIANTS.iter().copied().filter(|tool| match tool {
            Self::Search | Self::Call => profile.search,
            Self::CallReadOnly => profile.search && profile.read_only_calls,
            Self::ReadResult => profile.max_result_chars.is_some(),
        })
    }

    pub fn named(profile: &Profile, name: &str) -> Option<Self> {
        Self::all_of(profile).find(|tool| tool.name() == name)
    }

    pub fn is_name(name: &str) -> bool {
        Self::VARIANTS.iter().any(|tool| tool.name() == name)
    }

    /// The params with which a profile that has `search` is asked for the call in `params`.
    pub fn wrap_call(params: Object) -> Object {
        Object::default()
            .with("name", Self::Call.name())
            .with("arguments", params)
    }

    /// `describe_servers` is called only for `search_tools`.
    pub(super) fn definition(
        self,
        profile: &Profile,
        describe_servers: impl FnOnce() -> String,
    ) -> Json {
        let (description, schema) = match self {
            Self::Search => (
                format!(
                    "Finds tools by keywords and returns their full definitions. Run one with call_tool. \
                     With a server and no query, it lists that server's tools.\n\n{}",
                    describe_servers()
                ),
                search_schema(),
            ),
            Self::Call => ("Calls a tool that search_tools found.".into(), call_schema()),
            Self::CallReadOnly => (
                "Calls a tool that search_tools found, if its annotations have readOnlyHint. Prefer this to \
                 call_tool for such tools."
                    .into(),
                call_schema(),
            ),
            Self::ReadResult => (
                "Reads more of a tool result that was cut short: its next page, or its lines that match a pattern."
                    .into(),
                read_result_schema(),
            ),
        };
        let mut tool = Tool::new(self.name(), description, schema);
        if self != Self::Call || profile.read_only {
            tool = tool.annotate(ToolAnnotations::new().read_only(true));
        }
        Json::of(&tool)
    }
}

fn search_schema() -> JsonObject {
    object!({"type": "object", "properties": {
        "query": {"type": "string", "description": "What you want to do, in a few words."},
        "server": {"type": "string", "description": "Only this server's tools."},
        "limit": {"type": "integer", "minimum": 1, "maximum": 50, "description": "Default: 5, or 50 with no query."},
        "offset": {"type": "integer", "minimum": 0, "description": "How many tools to skip."},
    }})
}

fn call_schema() -> JsonObject {
    object!({"type": "object", "required": ["name"], "properties": {
        "name": {"type": "string", "description": "The tool's name, exactly as it was found."},
        "arguments": {"type": "object", "description": "As its inputSchema describes."},
    }})
}

fn read_result_schema() -> JsonObject {
    object!({"type": "object", "required": ["cursor"], "properties": {
        "cursor": {"type": "string", "description": "The cursor that came with the page before."},
        "pattern": {"type": "string", "description": "A regular expression. Gives the matching lines of the whole result."},
    }})
}
