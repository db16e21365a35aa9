//! One server's part of one list, under the names that its items have among their neighbours.
//!
//! It takes as much memory as the list is long, so all the views in which it comes out the same
//! share it. What a profile hides of it is a [`Part`](super::part::Part)'s business.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::Route;
use crate::catalog::Server;
use crate::catalog::search::Index;
use crate::catalog::served::LeftOut;
use crate::wire::{Era, Json, ListKind, era};

pub struct Section {
    pub server: Arc<Server>,
    pub routes: Vec<Route>,
    /// The items that lost their name to another item.
    pub left_out: Vec<LeftOut>,
    /// The names that an item of this server wanted, but found taken.
    pub contested: HashSet<String>,
    /// The URIs of the MCP App pages that are this server's, though no list has them.
    pub apps: HashSet<String>,
    /// The output schemas that have an `$id` in them, by each such id.
    pub schema_ids: HashMap<String, Json>,
    /// Whether a tool names an App's page or has such an id, so that any other server's lists may
    /// bear on it.
    pub depends_on_others: bool,
    /// Each name's position in `routes`.
    names: HashMap<String, usize>,
    /// What all of `names` start with. It rules most sections out without hashing.
    common_prefix: String,
    /// For tools, their definitions as legacy clients get them.
    legacy: OnceLock<Vec<Json>>,
    index: OnceLock<Index>,
}

impl Section {
    pub fn new(server: &Arc<Server>) -> Self {
        Self {
            server: server.clone(),
            routes: Vec::new(),
            left_out: Vec::new(),
            contested: HashSet::new(),
            apps: HashSet::new(),
            schema_ids: HashMap::default(),
            depends_on_others: false,
            names: HashMap::default(),
            common_prefix: String::new(),
            legacy: OnceLock::new(),
            index: OnceLock::new(),
        }
    }

    pub fn add(&mut self, route: Route) {
        let name = &route.item.name;
        if self.names.is_empty() {
            self.common_prefix = name.into();
        }
        while !name.starts_with(&self.common_prefix) {
            self.common_prefix.pop();
        }
        self.names.insert(name.into(), self.routes.len());
        self.routes.push(route);
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        if !name.starts_with(&self.common_prefix) {
            return None;
        }
        self.names.get(name).copied()
    }

    pub fn holds_name(&self, name: &str) -> bool {
        self.position(name).is_some()
    }

    /// The definition of the tool at a position, as a client of `era` is to get it.
    pub fn tool_definition(&self, position: usize, era: Era) -> &Json {
        if era == Era::Modern {
            return &self.routes[position].item.definition;
        }
        let for_legacy = |Route { item, .. }: &Route| {
            era::legacy_tool(&item.definition).unwrap_or_else(|| item.definition.clone())
        };
        &self
            .legacy
            .get_or_init(|| self.routes.iter().map(for_legacy).collect())[position]
    }

    /// Whether the section could come out differently for `server`, now that earlier sections have
    /// taken or given up these names.
    pub fn is_outdated(&self, server: &Server, names: &[String]) -> bool {
        let has_wanted = |name: &String| self.holds_name(name) || self.contested.contains(name);
        self.server.id != server.id || self.depends_on_others || names.iter().any(has_wanted)
    }

    /// The names that this section holds and `other` doesn't.
    pub fn names_beside<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = String> + 'a {
        let names = self.names.keys();
        names.filter(|name| !other.holds_name(name)).cloned()
    }

    /// For a section of the same server and kind. Its items are then the same but for these edits.
    fn is_same_as(&self, other: &Self) -> bool {
        let is_same_item = |(one, other): (&Route, &Route)| {
            let (one, other) = (&one.item, &other.item);
            Arc::ptr_eq(one, other)
                || (&one.name, &one.merged_name, &one.definition)
                    == (&other.name, &other.merged_name, &other.definition)
        };
        self.routes.len() == other.routes.len()
            && self.routes.iter().zip(&other.routes).all(is_same_item)
            && (&self.left_out, &self.contested) == (&other.left_out, &other.contested)
            && (&self.apps, &self.schema_ids) == (&other.apps, &other.schema_ids)
    }

    pub fn is_indexed(&self) -> bool {
        self.index.get().is_some()
    }

    pub fn index(&self) -> &Index {
        let tools = self.routes.iter().map(|route| &*route.item);
        self.index.get_or_init(|| Index::new(tools))
    }
}

/// Finds the section that is equal to a new one, among those that any view has.
#[derive(Default)]
pub struct SharedSections(Mutex<HashMap<ServerAndKind, Vec<Weak<Section>>>>);

type ServerAndKind = (u64, usize);

impl SharedSections {
    pub fn share(&self, kind: ListKind, new: Section) -> Arc<Section> {
        if new.routes.is_empty() {
            return Arc::new(new);
        }
        let mut sections = self.0.lock();
        let known = sections.entry((new.server.id, kind as usize)).or_default();
        // A weak pointer keeps its allocation, and views may come and go by the thousand between sweeps.
        known.retain(|section| section.strong_count() > 0);
        let mut live = known.iter().filter_map(Weak::upgrade);
        live.find(|it| it.is_same_as(&new)).unwrap_or_else(|| {
            let new = Arc::new(new);
            known.push(Arc::downgrade(&new));
            new
        })
    }

    pub fn sweep(&self) {
        let is_live = |section: &Weak<Section>| section.strong_count() > 0;
        self.0.lock().retain(|_, known| known.iter().any(is_live));
    }
}
