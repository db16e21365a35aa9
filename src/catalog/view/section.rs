//! One server's part of one list in a view. The next view shares it unless it has changed.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use super::Route;
use crate::catalog::Server;
use crate::catalog::offer::{Item, LeftOut};
use crate::catalog::search::Index;
use crate::config::Globs;
use crate::wire::Json;

pub struct Section {
    pub server: Arc<Server>,
    pub routes: Vec<Route>,
    /// The items that the profile hides, or that lost their name to another item.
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
    /// Each name's position in `routes`. A hidden tool has none, but still holds its name.
    names: HashMap<String, Option<usize>>,
    /// What all of `names` start with. It rules most sections out without hashing.
    common_prefix: String,
    digest: OnceLock<Option<u64>>,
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
            digest: OnceLock::new(),
            index: OnceLock::new(),
        }
    }

    pub fn add(&mut self, route: Route) {
        self.take_name(&route.item.name, Some(self.routes.len()));
        self.routes.push(route);
    }

    pub fn add_hidden(&mut self, item: &Item, why: LeftOut) {
        self.take_name(&item.name, None);
        self.left_out.push(why);
    }

    fn take_name(&mut self, name: &str, position: Option<usize>) {
        if self.names.is_empty() {
            self.common_prefix = name.into();
        }
        while !name.starts_with(&self.common_prefix) {
            self.common_prefix.pop();
        }
        self.names.insert(name.into(), position);
    }

    fn entry(&self, name: &str) -> Option<Option<usize>> {
        if !name.starts_with(&self.common_prefix) {
            return None;
        }
        self.names.get(name).copied()
    }

    pub fn holds_name(&self, name: &str) -> bool {
        self.entry(name).is_some()
    }

    pub fn find(&self, name: &str) -> Option<&Route> {
        self.routes.get(self.entry(name)??)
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

    pub fn matching<'a>(&'a self, filter: Option<&'a Globs>) -> impl Iterator<Item = &'a Route> {
        let routes = self.routes.iter();
        routes.filter(move |route| filter.is_none_or(|globs| route.is_allowed_by(globs)))
    }

    /// A hash of the definitions, or `None` if there are none.
    pub fn digest(&self) -> Option<u64> {
        *self.digest.get_or_init(|| self.digest_of_matching(None))
    }

    pub fn digest_of_matching(&self, filter: Option<&Globs>) -> Option<u64> {
        let mut hasher = None;
        for route in self.matching(filter) {
            let hasher = hasher.get_or_insert_with(DefaultHasher::new);
            route.item.definition.hash(hasher);
        }
        hasher.map(|hasher| hasher.finish())
    }

    pub fn is_indexed(&self) -> bool {
        self.index.get().is_some()
    }

    pub fn index(&self) -> &Index {
        let tools = self.routes.iter().map(|route| &*route.item);
        self.index.get_or_init(|| Index::new(tools))
    }
}
