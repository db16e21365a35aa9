//! Everything that one profile is served: the tables that route its names, and its lists, ready to
//! be sent.

mod merge;
mod resources;
mod route;
mod schema_ids;
mod search;
mod section;
#[cfg(test)]
mod tests;
mod tool_list;

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

pub use self::resources::{APP_SCHEME, alias};
pub use self::route::{CallTarget, Route};
use self::section::Section;
use super::Server;
use super::offer::LeftOut;
use crate::config::{Globs, Profile};
use crate::wire::{Era, Json, ListKind};

/// The merged lists of one profile's servers.
pub struct View {
    pub profile: Arc<Profile>,
    /// The profile's servers, the disabled and the broken included.
    pub servers: Vec<Arc<Server>>,
    /// Whether it has just one server, whose items keep their own names.
    pub has_own_names: bool,
    max_name_length: usize,
    /// One table for each [`ListKind`].
    tables: [Table; 4],
    signatures: OnceLock<Arc<Signatures>>,
}

/// The `shape` of each tool's [`Signature`](super::Signature), by its `tool`.
pub type Signatures = foldhash::HashMap<u64, u64>;

/// One kind of list, and values that are computed from it on first use.
#[derive(Default)]
struct Table {
    /// One for each server.
    sections: Vec<Arc<Section>>,
    /// The JSON array, for each era.
    lists: [OnceLock<Json>; 2],
    digest: OnceLock<u64>,
}

/// What one tool filter made of each section, so that only changed sections are filtered again.
/// Each entry is a section's digest, and then the digest of its tools that match.
#[derive(Default)]
pub struct DigestMemo(Vec<(Option<u64>, Option<u64>)>);

impl View {
    fn sections(&self, kind: ListKind) -> &[Arc<Section>] {
        &self.tables[kind].sections
    }

    fn section(&self, kind: ListKind, server: &str) -> Option<&Arc<Section>> {
        let mut sections = self.sections(kind).iter();
        sections.find(|section| section.server.name() == server)
    }

    pub fn server(&self, name: &str) -> Option<&Arc<Server>> {
        self.servers.iter().find(|server| server.name() == name)
    }

    pub fn find(&self, kind: ListKind, name: &str) -> Option<&Route> {
        self.sections(kind)
            .iter()
            .find_map(|section| section.find(name))
    }

    pub fn routes(&self, kind: ListKind) -> impl Iterator<Item = &Route> + Clone {
        self.sections(kind)
            .iter()
            .flat_map(|section| &section.routes)
    }

    pub fn signatures(&self) -> &Arc<Signatures> {
        self.signatures.get_or_init(|| {
            let signatures = self.routes(ListKind::Tools).map(|it| it.item.signature);
            Arc::new(signatures.map(|it| (it.tool, it.shape)).collect())
        })
    }

    pub fn tools_of(&self, server: &str) -> &[Route] {
        let section = self.section(ListKind::Tools, server);
        section.map_or(&[], |section| &section.routes)
    }

    /// A server's items that the profile hides, or that lost their name to another server's item.
    pub fn left_out_of(&self, server: &str) -> impl Iterator<Item = &LeftOut> {
        let sections = ListKind::ALL.map(|kind| self.section(kind, server));
        sections
            .into_iter()
            .flatten()
            .flat_map(|section| &section.left_out)
    }

    /// The items that this view leaves out and `before` didn't, each with its server's name.
    pub fn left_out_since(&self, before: &Self) -> Vec<(&str, &LeftOut)> {
        let mut items = Vec::new();
        for kind in ListKind::ALL {
            for section in self
                .sections(kind)
                .iter()
                .filter(|section| !section.left_out.is_empty())
            {
                let server = section.server.name();
                let known: HashSet<&LeftOut> = match before.section(kind, server) {
                    Some(old) if Arc::ptr_eq(old, section) => continue,
                    old => old.iter().flat_map(|old| &old.left_out).collect(),
                };
                let new = section.left_out.iter().filter(|item| !known.contains(item));
                items.extend(new.map(|item| (server, item)));
            }
        }
        items
    }

    /// The list as a JSON array. `tool_filter` applies to tools only.
    pub fn list(&self, kind: ListKind, era: Era, tool_filter: Option<&Globs>) -> Json {
        let join = || {
            let definitions = match kind {
                ListKind::Tools => self.listed_tools(era, tool_filter),
                _ => self
                    .routes(kind)
                    .map(|route| route.definition(kind, era))
                    .collect(),
            };
            Json::array(&definitions)
        };
        match (kind, tool_filter) {
            (ListKind::Tools, Some(_)) => join(),
            _ => self.tables[kind].lists[era as usize]
                .get_or_init(join)
                .clone(),
        }
    }

    /// A hash that changes when the result of [`Self::list`] does. `memo` must always come with the
    /// same filter.
    pub fn digest(
        &self,
        kind: ListKind,
        tool_filter: Option<&Globs>,
        memo: &mut DigestMemo,
    ) -> u64 {
        let sections = self.sections(kind);
        let of_items = match (kind, tool_filter) {
            // Such a list is short, and most changes of the tools don't show in it.
            (ListKind::Tools, _) if self.profile.search => {
                hash_of(self.list(kind, Era::Modern, tool_filter))
            }
            (ListKind::Tools, Some(filter)) => {
                memo.update(sections, filter);
                combine(memo.0.iter().map(|&(_, matching)| matching))
            }
            _ => *self.tables[kind]
                .digest
                .get_or_init(|| combine(sections.iter().map(|section| section.digest()))),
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
    fn update(&mut self, sections: &[Arc<Section>], filter: &Globs) {
        let entry_for = |(position, section): (usize, &Arc<Section>)| {
            let digest = section.digest();
            // A section is usually where it was, unless a reload has added or removed a server.
            let mut known = self.0.get(position).into_iter().chain(&self.0);
            match known.find(|(known, _)| *known == digest) {
                Some(&entry) => entry,
                None => (digest, section.digest_of_matching(Some(filter))),
            }
        };
        self.0 = sections.iter().enumerate().map(entry_for).collect();
    }
}

/// Empty sections are skipped, so that a server with nothing to show changes no digest.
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
