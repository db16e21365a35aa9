//! Everything that one profile is served: the tables that route its names, and its lists, ready to
//! be sent.

mod resources;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use super::offer::{Item, LeftOut};
use super::search::{self, Index};
use super::{Server, names};
use crate::config::{Globs, Profile};
use crate::telemetry::metrics::ServerMetrics;
use crate::wire::{Era, Json, ListKind, era};

/// The merged lists of one profile's servers.
pub struct View {
    pub profile: Profile,
    /// The profile's servers, the disabled and the broken included.
    pub servers: Vec<Arc<Server>>,
    /// The items that the profile hides or that lost their name to another server's item, each with
    /// the name of its own server.
    pub left_out: Vec<(String, LeftOut)>,
    /// The server that owns each MCP App page that no list accounts for, by URI.
    apps: HashMap<String, Arc<Server>>,
    /// One table for each [`ListKind`].
    tables: [Table; 4],
    index: OnceLock<Index>,
}

/// A listed item and the server that it comes from.
#[derive(Clone)]
pub struct Route {
    pub server: Arc<Server>,
    pub item: Arc<Item>,
}

/// What a call is counted against. Unlike a [`Route`], it doesn't keep the server's lists alive.
#[derive(Clone)]
pub struct CallTarget {
    pub server: Arc<ServerMetrics>,
    pub tool: Arc<Item>,
}

/// The routes of one kind of list, and values that are computed from them on first use.
#[derive(Default)]
struct Table {
    routes: Vec<Route>,
    by_name: HashMap<String, usize>,
    /// The JSON array, for each era.
    lists: [OnceLock<Json>; 2],
    digest: OnceLock<u64>,
}

impl Route {
    pub fn target(&self) -> CallTarget {
        CallTarget {
            server: self.server.metrics.clone(),
            tool: self.item.clone(),
        }
    }

    /// Whether `globs` match the listed name, or the name as it was before it was shortened.
    pub fn matches(&self, globs: &Globs) -> bool {
        globs.matches(&self.item.name) || globs.matches(&self.item.uncut_name)
    }

    /// The item's definition as a client of `era` is to get it.
    pub fn definition(&self, kind: ListKind, era: Era) -> Json {
        if kind == ListKind::Tools
            && era == Era::Legacy
            && let Some(edited) = era::legacy_tool(&self.item.definition)
        {
            return edited;
        }
        self.item.definition.clone()
    }
}

impl View {
    pub fn new(servers: &[Arc<Server>], profile: &Profile, max_name_length: usize) -> Arc<Self> {
        let servers: Vec<_> = servers
            .iter()
            .filter(|server| profile.includes(server.name()))
            .cloned()
            .collect();
        let mut view = Self {
            profile: profile.clone(),
            servers: servers.clone(),
            left_out: Vec::new(),
            apps: HashMap::new(),
            tables: Default::default(),
            index: OnceLock::new(),
        };
        // Resources are added first, because a tool's definition may refer to one.
        for kind in [
            ListKind::Resources,
            ListKind::Templates,
            ListKind::Prompts,
            ListKind::Tools,
        ] {
            for server in &servers {
                for item in server.offer.of(kind) {
                    view.add(kind, server, item, max_name_length);
                }
            }
        }
        if profile.allow_tools.is_some() || !profile.deny_tools.patterns().is_empty() {
            view.hide_tools(profile);
        }
        Arc::new(view)
    }

    /// Moves the tools that the profile doesn't allow from the table to `left_out`.
    fn hide_tools(&mut self, profile: &Profile) {
        let is_allowed = |route: &Route| {
            profile
                .allow_tools
                .as_ref()
                .is_none_or(|allowed| route.matches(allowed))
        };
        let tools = &mut self.tables[ListKind::Tools as usize];
        let hidden = tools.routes.extract_if(.., |route| {
            !is_allowed(route) || route.matches(&profile.deny_tools)
        });
        for Route { server, item } in hidden {
            let left_out = LeftOut {
                name: item.own_name.clone(),
                reason: "the profile hides it".into(),
                is_fault: false,
            };
            self.left_out.push((server.name().into(), left_out));
        }
        tools.by_name = tools
            .routes
            .iter()
            .enumerate()
            .map(|(position, route)| (route.item.name.clone(), position))
            .collect();
    }

    /// Adds an item to its table. If its name is taken, the item gets an alias or a hashed name.
    /// It is left out if that name is taken too, or if it is a tool or prompt and neither server
    /// has a prefix.
    fn add(
        &mut self,
        kind: ListKind,
        server: &Arc<Server>,
        item: &Arc<Item>,
        max_name_length: usize,
    ) {
        let mut item = item.clone();
        if let Some(existing) = self.find(kind, &item.name) {
            let name = match kind {
                ListKind::Resources | ListKind::Templates => {
                    resources::alias(server.name(), &item.name)
                }
                _ if server.config.prefix.is_none() && existing.server.config.prefix.is_none() => {
                    item.name.clone()
                }
                _ => names::hashed(&item.name, server.name(), &item.own_name, max_name_length),
            };
            if let Some(existing) = self.find(kind, &name) {
                let reason = format!(
                    "the server {:?} comes first and has the same name; give one a prefix",
                    existing.server.name()
                );
                let left_out = LeftOut {
                    name: item.own_name.clone(),
                    reason,
                    is_fault: true,
                };
                self.left_out.push((server.name().into(), left_out));
                return;
            }
            item = Arc::new(item.renamed(kind, name));
        }
        if kind == ListKind::Tools
            && let Some(definition) = self.add_app(server, &item.definition)
        {
            item = Arc::new(Item {
                definition,
                ..Item::clone(&item)
            });
        }
        let table = &mut self.tables[kind as usize];
        table.by_name.insert(item.name.clone(), table.routes.len());
        table.routes.push(Route {
            server: server.clone(),
            item,
        });
    }

    pub fn server(&self, name: &str) -> Option<&Arc<Server>> {
        self.servers.iter().find(|server| server.name() == name)
    }

    pub fn find(&self, kind: ListKind, name: &str) -> Option<&Route> {
        let table = &self.tables[kind as usize];
        table.routes.get(*table.by_name.get(name)?)
    }

    pub fn routes(&self, kind: ListKind) -> &[Route] {
        &self.tables[kind as usize].routes
    }

    /// The list as a JSON array. `tool_filter` applies to tools only.
    pub fn list(&self, kind: ListKind, era: Era, tool_filter: Option<&Globs>) -> Json {
        let join = |globs: Option<&Globs>| {
            let routes = self
                .routes(kind)
                .iter()
                .filter(|route| globs.is_none_or(|globs| route.matches(globs)));
            let definitions: Vec<Json> = routes.map(|route| route.definition(kind, era)).collect();
            Json::array(&definitions)
        };
        match (kind, tool_filter) {
            (ListKind::Tools, _) if self.profile.search => search::own_tools(),
            (ListKind::Tools, Some(_)) => join(tool_filter),
            _ => self.tables[kind as usize].lists[era as usize]
                .get_or_init(|| join(None))
                .clone(),
        }
    }

    /// A hash that changes exactly when the result of [`Self::list`] does.
    pub fn digest(&self, kind: ListKind, tool_filter: Option<&Globs>) -> u64 {
        let digest = |globs: Option<&Globs>| {
            let mut hasher = DefaultHasher::new();
            let routes = self
                .routes(kind)
                .iter()
                .filter(|route| globs.is_none_or(|globs| route.matches(globs)));
            for route in routes {
                route.item.definition.hash(&mut hasher);
            }
            hasher.finish()
        };
        match (kind, tool_filter) {
            (ListKind::Tools, _) if self.profile.search => 0,
            (ListKind::Tools, Some(_)) => digest(tool_filter),
            _ => *self.tables[kind as usize]
                .digest
                .get_or_init(|| digest(None)),
        }
    }

    /// The tools that match a query, best first.
    pub fn search(&self, query: &str) -> impl Iterator<Item = &Route> + use<'_> {
        let tools = self.routes(ListKind::Tools);
        let index = self
            .index
            .get_or_init(|| Index::new(tools.iter().map(|route| &*route.item)));
        index
            .rank(query)
            .into_iter()
            .map(|position| &tools[position])
    }

    /// The servers' instructions, each under its name.
    pub fn instructions(&self) -> Option<String> {
        let section = |server: &Arc<Server>| {
            Some(format!(
                "# {}\n\n{}",
                server.name(),
                server.instructions()?.trim()
            ))
        };
        let sections: Vec<String> = self.servers.iter().filter_map(section).collect();
        (!sections.is_empty()).then(|| sections.join("\n\n"))
    }
}
