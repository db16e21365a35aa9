//! The list of tools of a profile to which the proxy adds tools of its own.

use super::{Route, ToolFilter, View};
use crate::catalog::OwnTool;
use crate::wire::{Era, Json, ListKind};

/// Clients cut a tool's description at about two thousand characters.
const SERVERS_DESCRIPTION_CHARS: usize = 1600;
const MAX_SERVERS_DESCRIBED: usize = 40;

impl View {
    /// The array in `tools/list`.
    pub(super) fn listed_tools(&self, era: Era, filter: Option<&ToolFilter>) -> Json {
        let mut definitions = Vec::new();
        for part in self.parts(ListKind::Tools) {
            let listed = part
                .matching(filter)
                .filter(|(_, it)| self.lists_directly(it));
            definitions.extend(listed.map(|(at, _)| part.section.tool_definition(at, era)));
        }
        let describe_servers = || self.describe_servers(filter);
        let own_tools = OwnTool::all_of(&self.profile);
        let own = own_tools.map(|tool| tool.definition(&self.profile, describe_servers));
        let own: Vec<Json> = own.collect();
        definitions.extend(&own);
        Json::array(definitions.iter().copied())
    }

    /// Whether a client is listed the tool, and so can call it by its name.
    pub fn lists_directly(&self, tool: &Route) -> bool {
        let profile = &self.profile;
        !profile.search
            || ((tool.matches(&profile.always_list) || tool.item.app.must_be_listed())
                && OwnTool::named(profile, &tool.item.name).is_none())
    }

    /// Tells a model what there is to find: each server, with as many of its tools' names as fit.
    pub fn describe_servers(&self, filter: Option<&ToolFilter>) -> String {
        let mut servers = Vec::new();
        for part in self.parts(ListKind::Tools) {
            let mut tools: Vec<&Route> = part.matching(filter).map(|(_, it)| it).collect();
            tools.retain(|it| !it.item.app.is_for_pages_only);
            if !tools.is_empty() {
                servers.push((part.section.server.name(), tools));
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
