//! The list of tools of a profile to which the proxy adds tools of its own.

use super::{Route, View};
use crate::catalog::OwnTool;
use crate::config::Globs;
use crate::wire::{Era, Json, ListKind};

/// Clients cut a tool's description at about two thousand characters.
const SERVERS_DESCRIPTION_CHARS: usize = 1600;
const MAX_SERVERS_DESCRIBED: usize = 40;

impl View {
    /// The definitions in `tools/list`.
    pub(super) fn listed_tools(&self, era: Era, filter: Option<&Globs>) -> Vec<Json> {
        let sections = self.sections(ListKind::Tools).iter();
        let routes = sections.flat_map(|section| section.matching(filter));
        let listed = routes.filter(|route| self.lists_directly(route));
        let mut definitions: Vec<Json> = listed
            .map(|route| route.definition(ListKind::Tools, era))
            .collect();
        let describe_servers = || self.describe_servers(filter);
        let own_tools = OwnTool::all_of(&self.profile);
        definitions.extend(own_tools.map(|tool| tool.definition(&self.profile, describe_servers)));
        definitions
    }

    /// Whether a client is listed the tool, and so can call it by its name.
    pub fn lists_directly(&self, tool: &Route) -> bool {
        let profile = &self.profile;
        !profile.search
            || (tool.matches(&profile.always_list)
                && OwnTool::named(profile, &tool.item.name).is_none())
    }

    /// Tells a model what there is to find: each server, with as many of its tools' names as fit.
    pub fn describe_servers(&self, filter: Option<&Globs>) -> String {
        let mut servers = Vec::new();
        for section in self.sections(ListKind::Tools) {
            let tools: Vec<&Route> = section.matching(filter).collect();
            if !tools.is_empty() {
                servers.push((section.server.name(), tools));
            }
        }
        if servers.is_empty() {
            return "No server has any tools just now.".into();
        }
        let undescribed = servers.split_off(servers.len().min(MAX_SERVERS_DESCRIBED));
        let room = SERVERS_DESCRIPTION_CHARS / servers.len();
        let mut lines = vec![String::from("Servers, with the number of their tools:")];
        lines.extend(
            servers
                .iter()
                .map(|(name, tools)| describe_server(name, tools, room)),
        );
        if !undescribed.is_empty() {
            lines.push(format!("…and {} more servers.", undescribed.len()));
        }
        lines.join("\n")
    }
}

fn describe_server(name: &str, tools: &[&Route], room: usize) -> String {
    let mut line = format!("- {name} ({}):", tools.len());
    for tool in tools {
        if line.len() + tool.item.name.len() > room {
            return line + " …";
        }
        line.extend([" ", &tool.item.name]);
    }
    line
}
