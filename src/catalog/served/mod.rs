//! What is served of one server's lists after its filters, renames and pins, and what is left out
//! and why.

mod app;
pub mod effect;
pub mod listing;
pub mod names;
pub mod pins;
pub mod signature;
pub mod vectors;

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use rmcp::model::{Tool, ToolAnnotations};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::app::AppRole;
use self::effect::{Effect, is_marked_idempotent};
use self::listing::Listing;
use self::pins::Pins;
use self::signature::Signature;
use self::vectors::VectorSlot;
use super::definition::{self, Checked};
use crate::config::{Globs, Origin, ServerConfig};
use crate::telemetry::call::ToolCounters;
use crate::telemetry::logs::printable;
use crate::wire::headers::ParamHeader;
use crate::wire::{Json, ListKind, Object};

/// How many characters of an item's name, or of a place in its definition, are kept for reports.
const MAX_REPORTED_NAME_CHARS: usize = 200;
const MAX_REPORTED_REMOVALS: usize = 20;

/// One server's items as clients see them, before a profile merges them with other servers' items.
#[derive(Clone, Default)]
pub struct ServedLists {
    pub tools: Vec<Arc<Item>>,
    pub prompts: Vec<Arc<Item>>,
    pub resources: Vec<Arc<Item>>,
    pub templates: Vec<Arc<Item>>,
    pub left_out: Vec<LeftOut>,
    pub mended: Vec<Mended>,
    /// The embeddings of `tools`, once a search has asked for them.
    pub vectors: VectorSlot,
}

/// A tool, prompt, resource or template. A resource or template is named by its URI.
#[derive(Clone, Default)]
pub struct Item {
    /// The name that clients see.
    pub name: String,
    /// The name that the server uses.
    pub own_name: String,
    /// The listed name as it would be if it had not been shortened and hashed.
    pub uncut_name: String,
    /// Set if the item is served under its own name. Filters and hooks still go by this one.
    pub merged_name: Option<String>,
    /// The server's definition, edited to carry the listed name.
    pub definition: Json,
    /// The parameters that the schema marks with `x-mcp-header`.
    pub header_params: Arc<[ParamHeader]>,
    pub counters: OnceLock<Arc<ToolCounters>>,
    /// Whether this is the proxy's own tool for signing in to the server.
    pub is_sign_in: bool,
    /// Whether MCP forbids its name, so that it is served only where its server is alone.
    pub has_odd_name: bool,
    /// Whether it is only a caller's word that the server has it.
    pub is_unlisted: bool,
    pub effect: Effect,
    pub app: AppRole,
    pub signature: Signature,
}

/// An item that a server lists but that clients aren't served.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema)]
pub struct LeftOut {
    pub name: String,
    pub reason: String,
    /// False if the config asks for the item to be left out.
    #[serde(skip)]
    pub is_fault: bool,
}

/// An item that is served without the invalid parts of its definition.
#[derive(Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Mended {
    pub name: String,
    /// The JSON Pointers of the first of those parts.
    pub removed: Vec<String>,
}

impl Mended {
    fn new(name: String, removed: &[String]) -> Self {
        let reported = removed.iter().take(MAX_REPORTED_REMOVALS);
        let removed = reported.map(|place| cut_for_report(place)).collect();
        Self { name, removed }
    }
}

impl LeftOut {
    /// Like [`Self::configured`], it has no name yet.
    fn fault(reason: impl ToString) -> Self {
        Self {
            is_fault: true,
            ..Self::configured(reason)
        }
    }

    fn configured(reason: impl ToString) -> Self {
        Self {
            name: String::new(),
            reason: reason.to_string(),
            is_fault: false,
        }
    }

    pub fn for_odd_name(tool: &Item) -> Self {
        Self {
            name: cut_for_report(&tool.own_name),
            ..Self::fault("MCP does not allow this name; give it another in renameTools")
        }
    }

    pub fn report(&self, server: &str) {
        let name = printable(&self.name);
        tracing::warn!(server, "`{name}` is left out: {}", self.reason);
    }
}

impl Item {
    /// Whether the tool says that running it twice does no harm.
    pub fn is_repeatable(&self) -> bool {
        self.effect == Effect::ReadOnly
            || is_marked_idempotent(&self.definition.object().unwrap_or_default())
    }

    /// Stands for a tool or prompt that the server doesn't list, where that is served alone.
    pub fn unlisted(config: &ServerConfig, name: &str) -> Self {
        let merged_name = names::prefix(config) + renamed(config, name);
        Self {
            name: name.into(),
            own_name: name.into(),
            uncut_name: names::safe(&merged_name),
            merged_name: Some(merged_name),
            definition: Json::of(&json!({"name": name, "annotations": {"destructiveHint": true}})),
            effect: Effect::Destructive,
            is_unlisted: true,
            ..Self::default()
        }
    }

    /// Whether `globs` match the name in the merged list, or that name as it was before it was shortened.
    pub fn matches(&self, globs: &Globs) -> bool {
        self.names().any(|name| globs.matches(name))
    }

    /// The names that filters go by.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let name = self.merged_name.as_deref().unwrap_or(&self.name);
        let uncut = Some(self.uncut_name.as_str()).filter(|uncut| *uncut != name);
        [name].into_iter().chain(uncut)
    }

    /// The item as its server names it, with no prefix and no renaming.
    pub fn under_own_name(self: &Arc<Self>, kind: ListKind) -> Arc<Self> {
        if self.name == self.own_name {
            return self.clone();
        }
        Arc::new(Self {
            merged_name: Some(self.name.clone()),
            ..self.renamed(kind, self.own_name.clone())
        })
    }

    /// A copy of the item with another listed name, in its definition too.
    pub fn renamed(&self, kind: ListKind, name: String) -> Self {
        let definition = self.definition.object().unwrap_or_default();
        Self {
            definition: definition.with(kind.name_key(), name.as_str()).to_json(),
            name,
            ..self.clone()
        }
    }
}

impl ServedLists {
    pub fn new(config: &ServerConfig, listing: &Listing, pins: Option<&Pins>) -> Self {
        let mut served = Self::default();
        let [tools, prompts, resources, templates] =
            ListKind::ALL.map(|kind| served.admit_items(config, listing, pins, kind));
        let tools = make_names_safe(tools, &config.name, config.max_name_length);
        let [tools, prompts, resources, templates] = [tools, prompts, resources, templates]
            .map(|items| items.into_iter().map(Arc::new).collect());
        Self {
            tools,
            prompts,
            resources,
            templates,
            ..served
        }
    }

    /// These lists with one more tool, with which a user signs in to the server.
    pub fn with_sign_in(mut self, config: &ServerConfig) -> Self {
        let name = names::sign_in_tool(config);
        let server = &config.display_name;
        let description = format!(
            "Signs the user in to {server}, after which its tools are listed. Call it with no arguments to get a \
             link for the user. When the user has opened the link and tells you the code that it showed, call it \
             with that code."
        );
        let schema = rmcp::object!({"type": "object", "properties": {
            "code": {"type": "string", "description": "The code that the user was shown after signing in."},
        }});
        let definition = Tool::new(name.clone(), description, schema)
            .with_title(format!("Sign in to {server}"))
            .annotate(ToolAnnotations::new().destructive(false));
        self.tools.push(Arc::new(Item {
            uncut_name: name.clone(),
            name,
            own_name: names::SIGN_IN.into(),
            definition: Json::of(&definition),
            is_sign_in: true,
            effect: Effect::Additive,
            ..Item::default()
        }));
        self
    }

    /// Returns the items of one list that are served, and notes those that are mended or left out.
    fn admit_items(
        &mut self,
        config: &ServerConfig,
        listing: &Listing,
        pins: Option<&Pins>,
        kind: ListKind,
    ) -> Vec<Item> {
        let mut items = Vec::new();
        if !config.exposes(kind) {
            return items;
        }
        let mut seen = HashSet::new();
        for definition in listing.of(kind) {
            let object = definition.object().unwrap_or_default();
            let own_name = object.get(kind.name_key());
            let own_name = own_name
                .and_then(|it| it.to_lossy_string())
                .unwrap_or_default();
            let shown_name = || cut_for_report(&own_name);
            match admit_item(config, pins, kind, &own_name, definition, &mut seen) {
                Ok((item, removed)) => {
                    items.push(item);
                    if !removed.is_empty() {
                        self.mended.push(Mended::new(shown_name(), &removed));
                    }
                }
                Err(why) => self.left_out.push(LeftOut {
                    name: shown_name(),
                    ..why
                }),
            }
        }
        items
    }

    /// A page may call any tool of its server.
    pub fn has_page(&self) -> bool {
        self.tools.iter().any(|tool| tool.app.has_page)
    }

    pub fn of(&self, kind: ListKind) -> &[Arc<Item>] {
        match kind {
            ListKind::Tools => &self.tools,
            ListKind::Prompts => &self.prompts,
            ListKind::Resources => &self.resources,
            ListKind::Templates => &self.templates,
        }
    }
}

/// Returns an item as it is served, and the places of what was removed from its definition.
fn admit_item(
    config: &ServerConfig,
    pins: Option<&Pins>,
    kind: ListKind,
    own_name: &str,
    listed: &Json,
    seen: &mut HashSet<String>,
) -> Result<(Item, Vec<String>), LeftOut> {
    let malformed = |reason| LeftOut::fault(format!("its definition is malformed: {reason}"));
    let Checked {
        mut definition,
        removed,
    } = match config.origin {
        // Its client would have got it as it is, and no other server's items are in that list.
        Origin::Window => definition::check_name(kind, listed),
        Origin::File | Origin::Api => definition::check(kind, listed),
    }
    .map_err(malformed)?;
    if !seen.insert(own_name.into()) {
        return Err(LeftOut::fault("the server lists it twice"));
    }
    let mut object = definition.object().unwrap_or_default();
    // A pin holds the definition as the server lists it, and not as it is mended.
    let (mut name, header_params) = match kind {
        ListKind::Tools => admit_tool(config, pins, own_name, listed, &object)?,
        _ => (own_name.into(), Vec::new()),
    };
    let has_odd_name = kind == ListKind::Tools && !names::is_allowed(&name);
    if matches!(kind, ListKind::Tools | ListKind::Prompts) {
        name.insert_str(0, &names::prefix(config));
    }
    let corrections = config.override_tools.get(own_name);
    let corrections = corrections.filter(|_| kind == ListKind::Tools);
    if let Some(corrections) = corrections {
        corrections.apply(&mut object);
    }
    let effect = Effect::of(&object);
    let app = AppRole::of(&object);
    let signature = Signature::new(&config.name, own_name, &object);
    if name != own_name || corrections.is_some() {
        definition = object.with(kind.name_key(), name.as_str()).to_json();
    }
    let item = Item {
        uncut_name: name.clone(),
        name,
        own_name: own_name.into(),
        definition,
        header_params: header_params.into(),
        has_odd_name,
        effect,
        app,
        signature,
        ..Item::default()
    };
    Ok((item, removed))
}

/// Applies a server's filters, renames and pins to one tool. Returns the name that follows the
/// prefix, and the parameters that are marked with `x-mcp-header`.
fn admit_tool(
    config: &ServerConfig,
    pins: Option<&Pins>,
    own_name: &str,
    definition: &Json,
    object: &Object,
) -> Result<(String, Vec<ParamHeader>), LeftOut> {
    if config.deny_tools.matches(own_name) {
        return Err(LeftOut::configured("it matches denyTools"));
    }
    if let Some(allowed) = &config.allow_tools
        && !allowed.matches(own_name)
    {
        return Err(LeftOut::configured("it is not in allowTools"));
    }
    let name = renamed(config, own_name);
    pins::check(config, pins, own_name, definition).map_err(LeftOut::fault)?;
    let schema = object.get("inputSchema").unwrap_or(Json::NULL);
    let header_params = match ParamHeader::find_all(&schema) {
        Ok(header_params) => header_params,
        // An invalid mark matters only for a server that is reached by URL and so gets headers.
        Err(error) if config.summary.url.is_some() => {
            return Err(LeftOut::fault(error));
        }
        Err(_) => Vec::new(),
    };
    Ok((name.into(), header_params))
}

/// Gives each tool a unique name that every model provider accepts. A tool whose name needs no
/// change keeps that name, even if an earlier tool's name would be changed into it.
fn make_names_safe(tools: Vec<Item>, server: &str, max_length: usize) -> Vec<Item> {
    let is_verbatim = |tool: &Item| !tool.name.contains('.') && tool.name.ends_with(&tool.own_name);
    let mut taken: HashSet<String> = tools
        .iter()
        .filter(|tool| is_verbatim(tool))
        .map(|tool| tool.name.clone())
        .collect();
    let make_safe = |tool: Item| {
        let safe = names::safe(&tool.name);
        if tool.has_odd_name {
            return Item {
                uncut_name: safe,
                ..tool
            };
        }
        let is_free = is_verbatim(&tool) || taken.insert(safe.clone());
        let name = if is_free && safe.len() <= max_length {
            safe.clone()
        } else {
            names::hashed(&safe, server, &tool.own_name, max_length)
        };
        if name == tool.name {
            tool
        } else {
            Item {
                uncut_name: safe,
                ..tool.renamed(ListKind::Tools, name)
            }
        }
    };
    tools.into_iter().map(make_safe).collect()
}

fn renamed<'a>(config: &'a ServerConfig, own_name: &'a str) -> &'a str {
    let other = config.rename_tools.get(own_name);
    other.map_or(own_name, String::as_str)
}

fn cut_for_report(text: &str) -> String {
    text.chars().take(MAX_REPORTED_NAME_CHARS).collect()
}
