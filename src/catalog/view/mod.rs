//! Everything that one profile is served: the tables that route its names, and its lists, ready to
//! be sent.

mod cache;
mod merge;
mod part;
mod resources;
mod route;
mod schema_ids;
mod search;
mod section;
#[cfg(test)]
mod tests;
mod tool_filter;
mod tool_list;

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

pub use self::cache::ViewCache;
use self::part::Part;
pub use self::resources::{APP_SCHEME, alias};
pub use self::route::{CallTarget, Route};
use self::section::Section;
pub use self::tool_filter::ToolFilter;
use super::Server;
use super::served::LeftOut;
use crate::config::Profile;
use crate::wire::{Era, Json, ListKind};

/// The merged lists of one profile's servers, as some callers see them at one moment.
///
/// It answers list requests, and finds the [`Route`] that a listed name leads to. Callers whose
/// servers list the same share a view. One who has lists of her own gets a view that shares the
/// parts of all the other servers.
pub struct View {
    pub profile: Arc<Profile>,
    /// The profile's servers, the disabled and the broken included.
    pub servers: Vec<Arc<Server>>,
    /// Whether it has just one server, whose items keep their own names.
    pub has_own_names: bool,
    keeps_lists: bool,
    max_name_length: usize,
    /// One table for each [`ListKind`].
    tables: [Table; 4],
    /// Whoever remembers having shown them keeps them, within a bound.
    signatures: Mutex<Weak<Signatures>>,
}

/// What a view is made with, beside its servers.
pub struct ViewInputs {
    pub profile: Arc<Profile>,
    pub has_own_names: bool,
    /// Whether it keeps a copy of each list, joined. There may be thousands of added profiles, so
    /// theirs are joined for each request.
    pub keeps_lists: bool,
    pub max_name_length: usize,
}

/// The `shape` of each tool's [`Signature`](super::Signature), by its `tool`.
pub type Signatures = foldhash::HashMap<u64, u64>;

/// One kind of list, and values that are computed from it on first use.
#[derive(Default)]
struct Table {
    /// One for each server.
    parts: Vec<Arc<Part>>,
    /// The JSON array, for each era.
    lists: [OnceLock<Json>; 2],
    digest: OnceLock<u64>,
}

/// What one tool filter made of each part, so that only changed parts are filtered again.
/// Each entry is a part's digest, and then the digest of its tools that match.
#[derive(Default)]
pub struct DigestMemo(Vec<(Option<u64>, Option<u64>)>);

impl View {
    fn parts(&self, kind: ListKind) -> &[Arc<Part>] {
        &self.tables[kind].parts
    }

    fn sections(&self, kind: ListKind) -> impl Iterator<Item = &Section> {
        self.parts(kind).iter().map(|part| &*part.section)
    }

    fn part(&self, kind: ListKind, server: &str) -> Option<&Arc<Part>> {
        let mut parts = self.parts(kind).iter();
        parts.find(|part| part.section.server.name() == server)
    }

    pub fn server(&self, name: &str) -> Option<&Arc<Server>> {
        self.servers.iter().find(|server| server.name() == name)
    }

    pub fn find(&self, kind: ListKind, name: &str) -> Option<&Route> {
        self.parts(kind).iter().find_map(|part| part.find(name))
    }

    pub fn routes(&self, kind: ListKind) -> impl Iterator<Item = &Route> + Clone {
        self.parts(kind).iter().flat_map(|part| part.routes())
    }

    pub fn signatures(&self) -> Arc<Signatures> {
        let mut known = self.signatures.lock();
        known.upgrade().unwrap_or_else(|| {
            let signatures = self.routes(ListKind::Tools).map(|it| it.item.signature);
            let signatures = Arc::new(signatures.map(|it| (it.tool, it.shape)).collect());
            *known = Arc::downgrade(&signatures);
            signatures
        })
    }

    pub fn tools_of(&self, server: &str) -> impl Iterator<Item = &Route> + Clone {
        let part = self.part(ListKind::Tools, server);
        part.into_iter().flat_map(|part| part.routes())
    }

    /// A server's items that the profile hides, or that lost their name to another server's item.
    pub fn left_out_of(&self, server: &str) -> impl Iterator<Item = LeftOut> {
        let parts = ListKind::ALL.map(|kind| self.part(kind, server));
        parts.into_iter().flatten().flat_map(|part| part.left_out())
    }

    /// The items that this view leaves out and `before` didn't, each with its server's name.
    pub fn left_out_since(&self, before: &Self) -> Vec<(&str, LeftOut)> {
        let mut items = Vec::new();
        for kind in ListKind::ALL {
            for (part, old) in self.parts(kind).iter().zip(before.parts(kind)) {
                if !Arc::ptr_eq(part, old) {
                    let known: HashSet<LeftOut> = old.left_out().collect();
                    let new = part.left_out().filter(|item| !known.contains(item));
                    items.extend(new.map(|item| (part.section.server.name(), item)));
                }
            }
        }
        items
    }

    /// The list as a JSON array. `tool_filter` applies to tools only.
    pub fn list(&self, kind: ListKind, era: Era, tool_filter: Option<&ToolFilter>) -> Json {
        let join = || match kind {
            ListKind::Tools => self.listed_tools(era, tool_filter),
            _ => Json::array(self.routes(kind).map(|route| &route.item.definition)),
        };
        if !self.keeps_lists || (kind == ListKind::Tools && tool_filter.is_some()) {
            return join();
        }
        self.tables[kind].lists[era as usize]
            .get_or_init(join)
            .clone()
    }

    /// A hash that changes when the result of [`Self::list`] does. `memo` must always come with the
    /// same filter.
    pub fn digest(
        &self,
        kind: ListKind,
        tool_filter: Option<&ToolFilter>,
        memo: &mut DigestMemo,
    ) -> u64 {
        let parts = self.parts(kind);
        let of_items = match (kind, tool_filter) {
            // Such a list is short, and most changes of the tools don't show in it.
            (ListKind::Tools, _) if self.profile.search => {
                hash_of(self.list(kind, Era::Modern, tool_filter))
            }
            (ListKind::Tools, Some(filter)) => {
                memo.update(parts, filter);
                combine(memo.0.iter().map(|&(_, matching)| matching))
            }
            _ => *self.tables[kind]
                .digest
                .get_or_init(|| combine(parts.iter().map(|part| part.digest()))),
        };
        let has_read_result = kind == ListKind::Tools && self.profile.max_result_chars.is_some();
        hash_of((of_items, has_read_result))
    }

    /// The servers' instructions. If they are merged, each is under its server's name.
    pub fn instructions(&self) -> Option<String> {
        if self.has_own_names {
            return Some(self.servers.first()?.instructions()?.into());
        }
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

impl DigestMemo {
    fn update(&mut self, parts: &[Arc<Part>], filter: &ToolFilter) {
        let entry_for = |(position, part): (usize, &Arc<Part>)| {
            let digest = part.digest();
            // A part is usually where it was, unless a reload has added or removed a server.
            let mut known = self.0.get(position).into_iter().chain(&self.0);
            match known.find(|(known, _)| *known == digest) {
                Some(&entry) => entry,
                None => (digest, part.digest_of_matching(Some(filter))),
            }
        };
        self.0 = parts.iter().enumerate().map(entry_for).collect();
    }
}

/// Empty parts are skipped, so that a server with nothing to show changes no digest.
fn combine(digests: impl Iterator<Item = Option<u64>>) -> u64 {
    let mut hasher = DefaultHasher::new();
    digests
        .flatten()
        .for_each(|digest| digest.hash(&mut hasher));
    hasher.finish()
}

fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
