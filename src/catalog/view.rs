//! All that one profile is served: the table that routes its names, and its lists ready to be sent.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use super::offer::{Item, LeftOut};
use super::search::{self, Index};
use super::{Server, names, resources};
use crate::config::{Globs, Profile};
use crate::wire::{Era, Json, ListKind, era};

pub struct View {
    pub profile: Profile,
    /// The profile's servers, the disabled and the broken included.
    pub servers: Vec<Arc<Server>>,
    /// What the profile hides, and what lost its name to another server, by the name of its own server.
    pub left_out: Vec<(String, LeftOut)>,
    pub(super) apps: HashMap<String, Arc<Server>>,
    tables: [Table; 4],
    index: OnceLock<Index>,
}

#[derive(Clone)]
pub struct Route {
    pub server: Arc<Server>,
    pub item: Arc<Item>,
}

#[derive(Default)]
struct Table {
    routes: Vec<Route>,
    by_name: HashMap<String, usize>,
    /// The JSON array, for each era.
    lists: [OnceLock<Json>; 2],
    digest: OnceLock<u64>,
}

impl Route {
    /// Globs also match a name as it was before it was cut.
    pub fn matches(&self, globs: &Globs) -> bool {
        globs.matches(&self.item.name) || globs.matches(&self.item.uncut_name)
    }

    pub fn definition(&self, kind: ListKind, era: Era) -> Json {
        let edited = (kind == ListKind::Tools && era == Era::Legacy)
            .then(|| era::legacy_tool(&self.item.definition));
        edited
            .flatten()
            .unwrap_or_else(|| self.item.definition.clone())
    }
}

impl View {
    pub fn new(servers: &[Arc<Server>], profile: &Profile, max_name_length: usize) -> Arc<Self> {
        let servers: Vec<_> = servers
            .iter()
            .filter(|server| profile.includes(server.name()))
            .cloned()
            .collect();
        let (left_out, apps, tables, index) = Default::default();
        let mut view = Self {
            profile: profile.clone(),
            servers: servers.clone(),
            left_out,
            apps,
            tables,
            index,
        };
        // Resources first: a tool's definition may name one.
        for kind in [
            ListKind::Resources,
            ListKind::Templates,
            ListKind::Prompts,
            ListKind::Tools,
        ] {
            for server in &servers {
                server
                    .offer
                    .of(kind)
                    .iter()
                    .for_each(|item| view.add(kind, server, item, max_name_length));
            }
        }
        let tools = &mut view.tables[ListKind::Tools as usize];
        if profile.allow_tools.is_some() || !profile.deny_tools.patterns().is_empty() {
            let is_allowed = |route: &Route| {
                profile
                    .allow_tools
                    .as_ref()
                    .is_none_or(|allowed| route.matches(allowed))
            };
            for Route { server, item } in tools.routes.extract_if(.., |route| {
                !is_allowed(route) || route.matches(&profile.deny_tools)
            }) {
                let left_out = LeftOut {
                    name: item.own_name.clone(),
                    reason: "the profile hides it".into(),
                    is_fault: false,
                };
                view.left_out.push((server.name().into(), left_out));
            }
            tools.by_name = tools
                .routes
                .iter()
                .enumerate()
                .map(|(at, route)| (route.item.name.clone(), at))
                .collect();
        }
        Arc::new(view)
    }

    fn add(
        &mut self,
        kind: ListKind,
        server: &Arc<Server>,
        item: &Arc<Item>,
        max_name_length: usize,
    ) {
        let mut item = item.clone();
        if let Some(rival) = self.find(kind, &item.name) {
            let name = match kind {
                ListKind::Resources | ListKind::Templates => {
                    resources::alias(server.name(), &item.name)
                }
                _ if server.config.prefix.is_none() && rival.server.config.prefix.is_none() => {
                    item.name.clone()
                }
                _ => names::hashed(&item.name, server.name(), &item.own_name, max_name_length),
            };
            if let Some(rival) = self.find(kind, &name) {
                let reason = format!(
                    "the server {:?} comes first and has the same name; give one a prefix",
                    rival.server.name()
                );
                return self.left_out.push((
                    server.name().into(),
                    LeftOut {
                        name: item.own_name.clone(),
                        reason,
                        is_fault: true,
                    },
                ));
            }
            item = Arc::new(item.renamed(kind, name));
        }
        if let Some(definition) = (kind == ListKind::Tools)
            .then(|| self.add_app(server, &item.definition))
            .flatten()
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
            Json::array(
                &routes
                    .map(|route| route.definition(kind, era))
                    .collect::<Vec<_>>(),
            )
        };
        match (kind, tool_filter) {
            (ListKind::Tools, _) if self.profile.search => search::own_tools(),
            (ListKind::Tools, Some(_)) => join(tool_filter),
            _ => self.tables[kind as usize].lists[era as usize]
                .get_or_init(|| join(None))
                .clone(),
        }
    }

    /// Changes exactly when `list` does.
    pub fn digest(&self, kind: ListKind, tool_filter: Option<&Globs>) -> u64 {
        let digest = |globs: Option<&Globs>| {
            let mut hasher = DefaultHasher::new();
            let routes = self
                .routes(kind)
                .iter()
                .filter(|route| globs.is_none_or(|globs| route.matches(globs)));
            routes.for_each(|route| route.item.definition.hash(&mut hasher));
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
        self.index
            .get_or_init(|| Index::new(tools))
            .rank(query)
            .into_iter()
            .map(|at| &tools[at])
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
