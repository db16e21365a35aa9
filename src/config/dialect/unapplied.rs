//! Restrictions that hold only for one of a client's agents or projects. The proxy can't tell which
//! of those is calling, so it says that it doesn't apply them.

use crate::config::node::{Entry, Node};
use crate::config::reader::Context;

/// The top-level keys of opencode's and Zed's agents, and of Claude Code's projects.
const PARENTS: [&str; 2] = ["agent", "projects"];

const RESTRICTIONS: [&str; 6] = [
    "tools",
    "permission",
    "tool_permissions",
    "context_servers",
    "disabledMcpServers",
    "disabledMcpjsonServers",
];

/// Warns of the first such restriction that mentions `server`.
pub fn warn(server: &str, root: &Node, context: &mut Context) {
    let mut parents = PARENTS.iter().filter_map(|key| root.get(key));
    if let Some(rule) = parents.find_map(|parent| find_restriction(server, parent)) {
        let key = rule.key.escape_debug();
        context.warn(
            rule.at,
            format!("`{key}` is for one agent or project, and is not applied; restate it in `denyTools` or `enabled`"),
        );
    }
}

fn find_restriction<'a>(server: &str, node: &'a Node) -> Option<&'a Entry> {
    node.entries().iter().find_map(|entry| {
        let is_restriction = RESTRICTIONS.iter().any(|key| entry.is(key));
        if is_restriction && entry.node.to_json().to_string().contains(server) {
            return Some(entry);
        }
        find_restriction(server, &entry.node)
    })
}
