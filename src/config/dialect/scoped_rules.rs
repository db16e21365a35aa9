//! A client's rules that hold only for one of its agents or projects.
//!
//! They name a server, so behind the proxy's names they no longer match in the client. The proxy
//! can't tell which agent or project is calling either. So a tool that one is denied is denied to
//! all, and a server that one may not use at all is left out.

use super::{keys, switches};
use crate::config::read::node::{Entry, Node, Value};
use crate::config::read::reader::Context;

const ALL_TOOLS: &str = "*";

/// A glob over a server's own tool names, at the place of the rule that denies them.
type Denial = Node;

/// Adds the denials to a server's entry, which is in the native shape.
pub fn apply(server: &mut Entry, root: &Node, context: &mut Context) {
    let name = server.key.trim();
    let mut denials = opencode_denials(name, root);
    denials.extend(zed_denials(name, root));
    denials.extend(claude_code_denial(name, &server.node, root));
    let (Some(first), Value::Table(entries)) = (denials.first(), &mut server.node.value) else {
        return;
    };
    if let Some(rule) = denials.iter().find(|glob| glob.text() == Some(ALL_TOOLS)) {
        return context.error(
            rule.at,
            "this rule keeps one agent or project from the server, and the proxy can't tell which \
             is calling; remove it, or use `mcp-sidecar import`, which leaves it to the client",
        );
    }
    context.warn(
        first.at,
        "the proxy can't tell which agent is calling, so the tools that this rule denies are denied to all",
    );
    entries.push(Entry::new("denyTools", first.at, Value::List(denials)));
    *entries = keys::merge(std::mem::take(entries));
}

fn denial(rule: &Node, glob: &str) -> Denial {
    Node {
        at: rule.at,
        value: Value::Text(glob.into()),
    }
}

fn entries_at<'a>(node: &'a Node, path: &[&str]) -> &'a [Entry] {
    node.get_nested(path).map(Node::entries).unwrap_or_default()
}

/// Each agent, formerly a mode, may have the same `tools` and `permission` as the whole file.
fn opencode_denials(server: &str, root: &Node) -> Vec<Denial> {
    let mut denials = Vec::new();
    let agents = ["agent", "mode"].map(|key| entries_at(root, &[key]));
    for agent in agents.into_iter().flatten() {
        let permissions = agent
            .node
            .get("permission")
            .map(switches::permissions_as_switches);
        for rules in agent.node.get("tools").into_iter().chain(&permissions) {
            // The client still applies a rule for all tools, whatever they are called.
            let by_name = rules.entries().iter().filter(|rule| rule.key != ALL_TOOLS);
            let by_name = Node {
                at: rules.at,
                value: Value::Table(by_name.cloned().collect()),
            };
            for filter in switches::tool_switches(server, &by_name, &mut Context::default()) {
                match filter.is("denyTools") {
                    true => denials.extend_from_slice(filter.node.items()),
                    false => denials.push(denial(rules, ALL_TOOLS)),
                }
            }
        }
    }
    denials
}

/// A profile switches a server's tools off, and a permission denies one as `mcp:server:tool`.
fn zed_denials(server: &str, root: &Node) -> Vec<Denial> {
    let mut denials = Vec::new();
    for profile in entries_at(root, &["agent", "profiles"]) {
        let servers = entries_at(&profile.node, &["context_servers"]);
        for preset in servers.iter().filter(|preset| preset.key == server) {
            let tools = entries_at(&preset.node, &["tools"]).iter();
            let switched_off = tools.filter(|tool| tool.node.flag() == Some(false));
            denials.extend(switched_off.map(|it| denial(&it.node, &globset::escape(&it.key))));
        }
    }
    let prefix = format!("mcp:{server}:");
    for rule in entries_at(root, &["agent", "tool_permissions", "tools"]) {
        let is_denied = rule.node.get("default").and_then(Node::text) == Some("deny");
        if let Some(tool) = rule.key.strip_prefix(&prefix).filter(|_| is_denied) {
            denials.push(denial(&rule.node, &globset::escape(tool)));
        }
    }
    denials
}

/// A project may switch a server off. An entry that has `projects` says by itself where it is served.
fn claude_code_denial(server: &str, entry: &Node, root: &Node) -> Option<Denial> {
    let projects = entries_at(root, &["projects"]).iter();
    let lists = projects.filter_map(|project| project.node.get("disabledMcpServers"));
    let rule = lists
        .flat_map(Node::items)
        .find(|name| name.text() == Some(server))?;
    entry
        .get("projects")
        .is_none()
        .then(|| denial(rule, ALL_TOOLS))
}
