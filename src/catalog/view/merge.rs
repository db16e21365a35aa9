//! Builds a view from its servers' lists. Of two items with one name, the earlier server's wins.

use std::sync::Arc;

use super::part::Part;
use super::section::{Section, SharedSections};
use super::{Route, View, ViewInputs, resources};
use crate::catalog::Server;
use crate::catalog::served::{Item, LeftOut, names};
use crate::wire::{Json, ListKind};

/// Resources come first, because a tool's definition may refer to one.
const ORDER: [ListKind; 4] = [
    ListKind::Resources,
    ListKind::Templates,
    ListKind::Prompts,
    ListKind::Tools,
];

impl View {
    pub fn new(servers: &[Arc<Server>], inputs: ViewInputs, shared: &SharedSections) -> Arc<Self> {
        let view = Self {
            servers: Vec::new(),
            profile: inputs.profile,
            has_own_names: inputs.has_own_names,
            keeps_lists: inputs.keeps_lists,
            max_name_length: inputs.max_name_length,
            tables: Default::default(),
            signatures: Default::default(),
        };
        Arc::new(view.with_servers(servers, shared))
    }

    /// Its servers, with others at some positions.
    pub fn servers_with<'a>(
        &self,
        others: impl Iterator<Item = (usize, &'a Arc<Server>)>,
    ) -> Vec<Arc<Server>> {
        let mut servers = self.servers.clone();
        others.for_each(|(position, server)| servers[position] = server.clone());
        servers
    }

    /// This view with other lists for some of its servers. `servers` must have the same names, in
    /// the same order, as those that the view was built from.
    pub fn with_servers(&self, servers: &[Arc<Server>], shared: &SharedSections) -> Self {
        let mut view = Self {
            servers: servers.into(),
            profile: self.profile.clone(),
            tables: Default::default(),
            signatures: Default::default(),
            ..*self
        };
        for kind in ORDER {
            let mut changed_names = Vec::new();
            for (position, server) in servers.iter().enumerate() {
                let part = match self.parts(kind).get(position) {
                    Some(old) if !old.section.is_outdated(server, &changed_names) => old.clone(),
                    old => {
                        let new = view.next_section(kind, server);
                        if let Some(old) = old.map(|it| &it.section) {
                            changed_names.extend(new.names_beside(old));
                            changed_names.extend(old.names_beside(&new));
                        }
                        Part::new(shared.share(kind, new), kind, &self.profile)
                    }
                };
                view.tables[kind].parts.push(part);
            }
        }
        view
    }

    /// Has it join its lists for each request, and keep no copy.
    pub(super) fn keeping_no_lists(mut self) -> Self {
        self.keeps_lists = false;
        self
    }

    /// Builds the section that follows those that the view has so far.
    fn next_section(&self, kind: ListKind, server: &Arc<Server>) -> Section {
        let mut section = Section::new(server);
        for item in server.served.of(kind) {
            let item = match self.has_own_names {
                true => item.under_own_name(kind),
                false if item.has_odd_name => {
                    section.left_out.push(LeftOut::for_odd_name(item));
                    continue;
                }
                false => item.clone(),
            };
            let Some(mut item) = self.with_free_name(kind, &item, &mut section) else {
                continue;
            };
            if kind == ListKind::Tools {
                for fit in [
                    Self::add_app,
                    Self::drop_output_schema,
                    Self::add_schema_ids,
                ] {
                    if let Some(definition) = fit(self, &mut section, &item.definition) {
                        item = Arc::new(Item {
                            definition,
                            ..Item::clone(&item)
                        });
                    }
                }
            }
            let server = server.clone();
            section.add(Route { server, item });
        }
        section
    }

    /// A long result loses its structured content, and clients reject that if they hold a schema for it.
    fn drop_output_schema(&self, _: &mut Section, definition: &Json) -> Option<Json> {
        self.profile.max_result_chars?;
        let mut tool = definition.object()?;
        tool.remove("outputSchema").then(|| tool.to_json())
    }

    /// If an item's name is taken, the item gets an alias or a hashed name. It is left out if that
    /// name is taken too, or if it is a tool or prompt and neither server has a prefix.
    fn with_free_name(
        &self,
        kind: ListKind,
        item: &Arc<Item>,
        section: &mut Section,
    ) -> Option<Arc<Item>> {
        let Some(holder) = self.holder_of(kind, &item.name, section) else {
            return Some(item.clone());
        };
        section.contested.insert(item.name.clone());
        let server = &section.server;
        let name = match kind {
            ListKind::Resources | ListKind::Templates => {
                resources::alias(server.name(), &item.name)
            }
            _ if server.config.prefix.is_none() && holder.config.prefix.is_none() => {
                item.name.clone()
            }
            _ => names::hashed(
                &item.name,
                server.name(),
                &item.own_name,
                self.max_name_length,
            ),
        };
        let Some(holder) = self.holder_of(kind, &name, section) else {
            return Some(Arc::new(item.renamed(kind, name)));
        };
        section.contested.insert(name);
        section.left_out.push(LeftOut {
            name: item.own_name.clone(),
            reason: format!(
                "the server {:?} comes first and has the same name; give one a prefix",
                holder.name()
            ),
            is_fault: true,
        });
        None
    }

    fn holder_of(&self, kind: ListKind, name: &str, newest: &Section) -> Option<Arc<Server>> {
        let earlier = self.sections(kind);
        let holder = earlier
            .chain([newest])
            .find(|section| section.holds_name(name))?;
        Some(holder.server.clone())
    }
}
