//! What is served of one server's lists, after its filters, renames and pins, and what is left out and why.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use serde::Serialize;

use super::listing::Listing;
use super::names;
use super::pins::Pins;
use crate::config::ServerConfig;
use crate::telemetry::logs::printable;
use crate::telemetry::metrics::ToolCounters;
use crate::wire::headers::ParamHeader;
use crate::wire::{Json, ListKind, Object};

#[derive(Default)]
pub struct Offer {
    pub tools: Vec<Arc<Item>>,
    pub prompts: Vec<Arc<Item>>,
    pub resources: Vec<Arc<Item>>,
    pub templates: Vec<Arc<Item>>,
    pub left_out: Vec<LeftOut>,
}

/// A tool, prompt, resource or template. The name of the last two is their URI.
#[derive(Clone)]
pub struct Item {
    pub name: String,
    pub own_name: String,
    /// The name as it would be without the cut and the hash.
    pub uncut_name: String,
    /// With the listed name in it.
    pub definition: Json,
    pub marked_params: Arc<[ParamHeader]>,
    pub counters: OnceLock<Arc<ToolCounters>>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LeftOut {
    pub name: String,
    pub reason: String,
    /// False if the config asked for it.
    #[serde(skip)]
    pub is_fault: bool,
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
        let [tools, prompts, resources, templates] = ListKind::ALL.map(|kind| {
            let mut seen = HashSet::new();
            let definitions = listing.of(kind).iter().filter(|_| config.exposes(kind));
            let items = definitions.filter_map(|definition| {
                let object = definition.object().unwrap_or_default();
                let own_name = object.str(kind.name_key()).unwrap_or_default().into_owned();
                let admitted = match check(kind, &object) {
                    Err(reason) => Err((format!("its definition is malformed: {reason}"), true)),
                    Ok(()) if !seen.insert(own_name.clone()) => {
                        Err(("the server lists it twice".into(), true))
                    }
                    Ok(()) if kind == ListKind::Tools => {
                        admit_tool(config, pins, &own_name, definition, &object)
                    }
                    Ok(()) => Ok((own_name.clone(), Vec::new())),
                };
                let note = |(reason, is_fault)| {
                    left_out.push(LeftOut {
                        name: own_name.chars().take(200).collect(),
                        reason,
                        is_fault,
                    })
                };
                let (name, marked) = admitted.map_err(note).ok()?;
                let name = if matches!(kind, ListKind::Tools | ListKind::Prompts) {
                    prefix.clone() + &name
                } else {
                    name
                };
                let definition = if name == own_name {
                    definition.clone()
                } else {
                    object.with("name", name.as_str()).to_json()
                };
                Some(Item {
                    uncut_name: name.clone(),
                    name,
                    own_name,
                    definition,
                    marked_params: marked.into(),
                    counters: OnceLock::new(),
                })
            });
            items.collect::<Vec<Item>>()
        });
        let tools = make_safe(tools, &config.name, max_name_length);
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

/// The name that follows the prefix and the marked parameters; or the reason, and whether it is a fault.
fn admit_tool(
    config: &ServerConfig,
    pins: Option<&Pins>,
    own_name: &str,
    definition: &Json,
    object: &Object,
) -> Result<(String, Vec<ParamHeader>), (String, bool)> {
    if config.deny_tools.matches(own_name) {
        return Err(("it matches denyTools".into(), false));
    }
    if config
        .allow_tools
        .as_ref()
        .is_some_and(|allowed| !allowed.matches(own_name))
    {
        return Err(("it is not in allowTools".into(), false));
    }
    let name = config
        .rename_tools
        .get(own_name)
        .map_or(own_name, String::as_str);
    if !names::is_allowed(name) {
        return Err((
            "MCP does not allow this name; give it another in renameTools".into(),
            true,
        ));
    }
    if config.pin {
        let unpinned = || {
            (
                "it is to be pinned, but the state store is unavailable; see --state-dir".into(),
                true,
            )
        };
        if let Some(reason) = pins.ok_or_else(unpinned)?.objection(own_name, definition) {
            let mend = format!(
                "run `mcp-sidecar approve {}`",
                shell_words::quote(&config.name)
            );
            return Err((format!("{reason}; {mend}"), true));
        }
    }
    let marked = match ParamHeader::find_all(&object.get("inputSchema").unwrap_or(Json::NULL)) {
        Err(reason) if config.summary.url.is_some() => return Err((reason.into(), true)),
        marked => marked.unwrap_or_default(),
    };
    Ok((name.into(), marked))
}

/// A name that needs no change keeps it, wherever it stands in the list.
fn make_safe(tools: Vec<Item>, server: &str, max_length: usize) -> Vec<Item> {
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

/// The SDKs reject a whole list for one item that fails these checks.
fn check(kind: ListKind, item: &Object) -> Result<(), &'static str> {
    let fits = |object: &Object, key, start: &[char]| {
        object
            .get(key)
            .is_none_or(|value| value.text().starts_with(start))
    };
    let require = |holds: bool, reason| if holds { Ok(()) } else { Err(reason) };
    require(
        item.str(kind.name_key()).is_some() && item.str("name").is_some(),
        "it has no name or URI",
    )?;
    require(item.ambiguous_key().is_none(), "it has a key twice")?;
    require(
        ["title", "description", "mimeType"]
            .iter()
            .all(|key| fits(item, key, &['"'])),
        "a text field is no string",
    )?;
    require(
        ["annotations", "_meta"]
            .iter()
            .all(|key| fits(item, key, &['{'])),
        "annotations or _meta is no object",
    )?;
    require(
        ["icons", "arguments"]
            .iter()
            .all(|key| fits(item, key, &['['])),
        "icons or arguments is no list",
    )?;
    if kind != ListKind::Tools {
        return Ok(());
    }
    let schema = item
        .object("inputSchema")
        .filter(|schema| schema.str("type").as_deref() == Some("object"));
    let schema = schema.ok_or("inputSchema is missing or not of type object")?;
    require(
        fits(&schema, "properties", &['{']) && fits(&schema, "required", &['[']),
        "inputSchema is invalid",
    )?;
    let hints = [
        "readOnlyHint",
        "destructiveHint",
        "idempotentHint",
        "openWorldHint",
    ];
    let are_flags = item
        .object("annotations")
        .is_none_or(|it| hints.iter().all(|hint| fits(&it, hint, &['t', 'f'])));
    require(are_flags, "a hint in annotations is no boolean")
}
