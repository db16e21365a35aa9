//! What is served of one server's lists after its filters, renames and pins, and what is left out
//! and why.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use serde::Serialize;

use super::listing::Listing;
use super::names;
use super::pins::Pins;
use crate::config::ServerConfig;
use crate::telemetry::call::ToolCounters;
use crate::telemetry::logs::printable;
use crate::wire::headers::ParamHeader;
use crate::wire::{Json, ListKind, Object};

/// How many characters of a left-out item's name are kept for reports.
const MAX_LEFT_OUT_NAME_CHARS: usize = 200;

/// One server's items as clients see them, before a profile merges them with other servers' items.
#[derive(Default)]
pub struct Offer {
    pub tools: Vec<Arc<Item>>,
    pub prompts: Vec<Arc<Item>>,
    pub resources: Vec<Arc<Item>>,
    pub templates: Vec<Arc<Item>>,
    pub left_out: Vec<LeftOut>,
}

/// A tool, prompt, resource or template. A resource or template is named by its URI.
#[derive(Clone)]
pub struct Item {
    /// The name that clients see.
    pub name: String,
    /// The name that the server uses.
    pub own_name: String,
    /// The listed name as it would be if it had not been shortened and hashed.
    pub uncut_name: String,
    /// The server's definition, edited to carry the listed name.
    pub definition: Json,
    /// The parameters that the schema marks with `x-mcp-header`.
    pub header_params: Arc<[ParamHeader]>,
    pub counters: OnceLock<Arc<ToolCounters>>,
}

/// An item that a server lists but that clients aren't served.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct LeftOut {
    pub name: String,
    pub reason: String,
    /// False if the config asks for the item to be left out.
    #[serde(skip)]
    pub is_fault: bool,
}

/// Why an item isn't served. It becomes a [`LeftOut`] once the item's name is added.
struct Exclusion {
    reason: String,
    is_fault: bool,
}

impl Exclusion {
    fn fault(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            is_fault: true,
        }
    }

    fn configured(reason: &str) -> Self {
        Self {
            reason: reason.into(),
            is_fault: false,
        }
    }
}

impl LeftOut {
    pub(super) fn report(&self, server: &str) {
        tracing::warn!(
            server,
            "`{}` is left out: {}",
            printable(&self.name),
            self.reason
        );
    }
}

impl Item {
    /// A copy of the item with another listed name, in its definition too.
    pub fn renamed(&self, kind: ListKind, name: String) -> Self {
        let definition = self
            .definition
            .object()
            .unwrap_or_default()
            .with(kind.name_key(), name.as_str())
            .to_json();
        Self {
            name,
            definition,
            ..self.clone()
        }
    }
}

impl Offer {
    pub fn new(
        config: &ServerConfig,
        listing: &Listing,
        pins: Option<&Pins>,
        max_name_length: usize,
    ) -> Self {
        let mut left_out = Vec::new();
        let prefix = names::prefix(config);
        let [tools, prompts, resources, templates] = ListKind::ALL
            .map(|kind| admit_items(config, listing, pins, kind, &prefix, &mut left_out));
        let tools = make_names_safe(tools, &config.name, max_name_length);
        let [tools, prompts, resources, templates] = [tools, prompts, resources, templates]
            .map(|items| items.into_iter().map(Arc::new).collect());
        Self {
            tools,
            prompts,
            resources,
            templates,
            left_out,
        }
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

/// Returns the items of one list that are served, and adds the others to `left_out`.
fn admit_items(
    config: &ServerConfig,
    listing: &Listing,
    pins: Option<&Pins>,
    kind: ListKind,
    prefix: &str,
    left_out: &mut Vec<LeftOut>,
) -> Vec<Item> {
    let mut items = Vec::new();
    if !config.exposes(kind) {
        return items;
    }
    let mut seen = HashSet::new();
    for definition in listing.of(kind) {
        let object = definition.object().unwrap_or_default();
        let own_name = object.str(kind.name_key()).unwrap_or_default().into_owned();
        let admitted = if let Err(reason) = validate(kind, &object) {
            Err(Exclusion::fault(format!(
                "its definition is malformed: {reason}"
            )))
        } else if !seen.insert(own_name.clone()) {
            Err(Exclusion::fault("the server lists it twice"))
        } else if kind == ListKind::Tools {
            admit_tool(config, pins, &own_name, definition, &object)
        } else {
            Ok((own_name.clone(), Vec::new()))
        };
        let (name, header_params) = match admitted {
            Ok(admitted) => admitted,
            Err(Exclusion { reason, is_fault }) => {
                left_out.push(LeftOut {
                    name: own_name.chars().take(MAX_LEFT_OUT_NAME_CHARS).collect(),
                    reason,
                    is_fault,
                });
                continue;
            }
        };
        let name = if matches!(kind, ListKind::Tools | ListKind::Prompts) {
            prefix.to_owned() + name.as_str()
        } else {
            name
        };
        let definition = if name == own_name {
            definition.clone()
        } else {
            object.with("name", name.as_str()).to_json()
        };
        items.push(Item {
            uncut_name: name.clone(),
            name,
            own_name,
            definition,
            header_params: header_params.into(),
            counters: OnceLock::new(),
        });
    }
    items
}

/// Applies a server's filters, renames and pins to one tool. Returns the name that follows the
/// prefix, and the parameters that are marked with `x-mcp-header`.
fn admit_tool(
    config: &ServerConfig,
    pins: Option<&Pins>,
    own_name: &str,
    definition: &Json,
    object: &Object,
) -> Result<(String, Vec<ParamHeader>), Exclusion> {
    if config.deny_tools.matches(own_name) {
        return Err(Exclusion::configured("it matches denyTools"));
    }
    if let Some(allowed) = &config.allow_tools
        && !allowed.matches(own_name)
    {
        return Err(Exclusion::configured("it is not in allowTools"));
    }
    let name = config
        .rename_tools
        .get(own_name)
        .map_or(own_name, String::as_str);
    if !names::is_allowed(name) {
        return Err(Exclusion::fault(
            "MCP does not allow this name; give it another in renameTools",
        ));
    }
    if config.pin {
        let Some(pins) = pins else {
            return Err(Exclusion::fault(
                "it is to be pinned, but the state store is unavailable; see --state-dir",
            ));
        };
        if let Some(reason) = pins.reason_to_withhold(own_name, definition) {
            let remedy = format!(
                "run `mcp-sidecar approve {}`",
                shell_words::quote(&config.name)
            );
            return Err(Exclusion::fault(format!("{reason}; {remedy}")));
        }
    }
    let schema = object.get("inputSchema").unwrap_or(Json::NULL);
    let header_params = match ParamHeader::find_all(&schema) {
        Ok(header_params) => header_params,
        // An invalid mark matters only for a server that is reached by URL and so gets headers.
        Err(error) if config.summary.url.is_some() => {
            return Err(Exclusion::fault(error.to_string()));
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

/// Checks the shape of a definition, because the SDKs reject a whole list for one malformed item.
fn validate(kind: ListKind, item: &Object) -> Result<(), &'static str> {
    if item.str(kind.name_key()).is_none() || item.str("name").is_none() {
        return Err("it has no name or URI");
    }
    if item.ambiguous_key().is_some() {
        return Err("it has a key twice");
    }
    if !have_type(item, &["title", "description", "mimeType"], STRING) {
        return Err("a text field is no string");
    }
    if !have_type(item, &["annotations", "_meta"], OBJECT) {
        return Err("annotations or _meta is no object");
    }
    if !have_type(item, &["icons", "arguments"], ARRAY) {
        return Err("icons or arguments is no list");
    }
    if kind != ListKind::Tools {
        return Ok(());
    }
    let schema = item
        .object("inputSchema")
        .filter(|schema| schema.str("type").as_deref() == Some("object"));
    let schema = schema.ok_or("inputSchema is missing or not of type object")?;
    if !have_type(&schema, &["properties"], OBJECT) || !have_type(&schema, &["required"], ARRAY) {
        return Err("inputSchema is invalid");
    }
    let hints = [
        "readOnlyHint",
        "destructiveHint",
        "idempotentHint",
        "openWorldHint",
    ];
    if let Some(annotations) = item.object("annotations")
        && !have_type(&annotations, &hints, BOOLEAN)
    {
        return Err("a hint in annotations is no boolean");
    }
    Ok(())
}

/// A JSON type, given as the characters that its values can start with.
type JsonType = &'static [char];

const STRING: JsonType = &['"'];
const OBJECT: JsonType = &['{'];
const ARRAY: JsonType = &['['];
const BOOLEAN: JsonType = &['t', 'f'];

/// Whether each of `keys` is either absent from `object` or has a value of the expected type.
fn have_type(object: &Object, keys: &[&str], expected: JsonType) -> bool {
    keys.iter().all(|&key| {
        object
            .get(key)
            .is_none_or(|value| value.text().starts_with(expected))
    })
}
