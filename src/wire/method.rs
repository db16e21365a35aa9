//! The methods and lists of MCP, over all revisions.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};
use strum::{AsRefStr, EnumString};

/// The method of a request or notification. `Other` holds any name that the proxy doesn't know.
#[derive(Clone, Debug, PartialEq, Eq, AsRefStr, EnumString)]
pub enum Method {
    #[strum(serialize = "initialize")]
    Initialize,
    #[strum(serialize = "server/discover")]
    Discover,
    #[strum(serialize = "ping")]
    Ping,
    #[strum(serialize = "tools/list")]
    ListTools,
    #[strum(serialize = "tools/call")]
    CallTool,
    #[strum(serialize = "prompts/list")]
    ListPrompts,
    #[strum(serialize = "prompts/get")]
    GetPrompt,
    #[strum(serialize = "resources/list")]
    ListResources,
    #[strum(serialize = "resources/templates/list")]
    ListTemplates,
    #[strum(serialize = "resources/read")]
    ReadResource,
    #[strum(serialize = "resources/subscribe")]
    Subscribe,
    #[strum(serialize = "resources/unsubscribe")]
    Unsubscribe,
    #[strum(serialize = "subscriptions/listen")]
    Listen,
    #[strum(serialize = "completion/complete")]
    Complete,
    #[strum(serialize = "logging/setLevel")]
    SetLogLevel,
    #[strum(serialize = "tasks/get")]
    GetTask,
    #[strum(serialize = "tasks/update")]
    UpdateTask,
    #[strum(serialize = "tasks/cancel")]
    CancelTask,
    #[strum(serialize = "tasks/result")]
    TaskResult,
    #[strum(serialize = "elicitation/create")]
    Elicit,
    #[strum(serialize = "sampling/createMessage")]
    Sample,
    #[strum(serialize = "roots/list")]
    ListRoots,
    #[strum(serialize = "notifications/initialized")]
    Initialized,
    #[strum(serialize = "notifications/cancelled")]
    Cancelled,
    #[strum(serialize = "notifications/progress")]
    Progress,
    #[strum(serialize = "notifications/message")]
    Log,
    #[strum(serialize = "notifications/tools/list_changed")]
    ToolsChanged,
    #[strum(serialize = "notifications/prompts/list_changed")]
    PromptsChanged,
    #[strum(serialize = "notifications/resources/list_changed")]
    ResourcesChanged,
    #[strum(serialize = "notifications/roots/list_changed")]
    RootsChanged,
    #[strum(serialize = "notifications/resources/updated")]
    ResourceUpdated,
    #[strum(serialize = "notifications/tasks")]
    TaskUpdated,
    #[strum(serialize = "notifications/elicitation/complete")]
    ElicitationComplete,
    #[strum(serialize = "notifications/subscriptions/acknowledged")]
    Acknowledged,
    #[strum(default, transparent)]
    Other(String),
}

impl Method {
    /// The parameter that says what the request is about, which the `Mcp-Name` header mirrors.
    pub fn subject_key(&self) -> Option<&'static str> {
        match self {
            Self::CallTool | Self::GetPrompt => Some("name"),
            Self::ReadResource => Some("uri"),
            Self::GetTask | Self::UpdateTask | Self::CancelTask => Some("taskId"),
            _ => None,
        }
    }

    /// Whether the modern era lets this request be answered with `input_required`.
    pub fn allows_input_required(&self) -> bool {
        matches!(self, Self::CallTool | Self::GetPrompt | Self::ReadResource)
    }
}

/// One of the lists that a server offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ListKind {
    Tools,
    Prompts,
    Resources,
    Templates,
}

/// An array of four is a table with a value for each kind, in the order of [`ListKind::ALL`].
impl<T> Index<ListKind> for [T; 4] {
    type Output = T;

    fn index(&self, kind: ListKind) -> &T {
        &self[kind as usize]
    }
}

impl<T> IndexMut<ListKind> for [T; 4] {
    fn index_mut(&mut self, kind: ListKind) -> &mut T {
        &mut self[kind as usize]
    }
}

impl ListKind {
    pub const ALL: [Self; 4] = [Self::Tools, Self::Prompts, Self::Resources, Self::Templates];
    /// The lists that have a notification of their own.
    pub const ANNOUNCED: [Self; 3] = [Self::Tools, Self::Prompts, Self::Resources];

    /// The list that a request with this method asks for.
    pub fn listed_by(method: &Method) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.method() == *method)
    }

    /// The list that a notification with this method reports as changed. Resources and templates
    /// share a notification, for which `Resources` is returned.
    pub fn changed_by(method: &Method) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.changed() == *method)
    }

    /// The key whose value identifies an item of the list.
    pub fn name_key(self) -> &'static str {
        match self {
            Self::Tools | Self::Prompts => "name",
            Self::Resources => "uri",
            Self::Templates => "uriTemplate",
        }
    }

    /// The method that requests the list.
    pub fn method(self) -> Method {
        match self {
            Self::Tools => Method::ListTools,
            Self::Prompts => Method::ListPrompts,
            Self::Resources => Method::ListResources,
            Self::Templates => Method::ListTemplates,
        }
    }

    /// The member of the result that holds the list.
    pub fn key(self) -> &'static str {
        match self {
            Self::Tools => "tools",
            Self::Prompts => "prompts",
            Self::Resources => "resources",
            Self::Templates => "resourceTemplates",
        }
    }

    /// The notification that reports a change to the list.
    pub fn changed(self) -> Method {
        match self {
            Self::Tools => Method::ToolsChanged,
            Self::Prompts => Method::PromptsChanged,
            Self::Resources | Self::Templates => Method::ResourcesChanged,
        }
    }
}
