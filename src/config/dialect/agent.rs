//! The agent files of Amazon Q and Kiro, which choose tools at the top level, as `@server/tool`.

use std::path::Path;

use crate::config::read::node::{Entry, Node, Value};
use crate::config::read::reader::{Context, expected};

/// Top-level keys that only these files have.
const OWN_KEYS: [&str; 3] = ["toolAliases", "toolsSettings", "useLegacyMcpJson"];

pub fn is_agent(path: &Path, root: &Node) -> bool {
    let is_in_own_folder = path
        .iter()
        .any(|name| name == ".amazonq" || name == "amazonq" || name == ".kiro");
    let names_a_server = |key| {
        let mut names = root
            .get(key)
            .into_iter()
            .flat_map(Node::items)
            .filter_map(Node::text);
        names.any(|name| name.starts_with('@'))
    };
    let schema = root.get("$schema").and_then(Node::text).unwrap_or_default();
    let has_both_lists = root.get("tools").is_some() && root.get("allowedTools").is_some();
    // These folders also hold a plain `mcp.json`, which has no `name`.
    (is_in_own_folder && (root.get("name").is_some() || root.get("tools").is_some()))
        || OWN_KEYS.iter().any(|key| root.get(key).is_some())
        || schema.contains("amazon-q")
        || has_both_lists
        || names_a_server("tools")
        || names_a_server("excludedTools")
}

/// The native keys that an agent's lists of tools imply for one server.
pub fn restrictions(server: &str, root: &Node, context: &mut Context) -> Vec<Entry> {
    let mut entries = Vec::new();
    for (key, native) in [("tools", "allowTools"), ("excludedTools", "denyTools")] {
        let Some(list) = root.get(key) else { continue };
        if !matches!(list.value, Value::List(_)) {
            context.error(
                list.at,
                format!("{key}: {}", expected("a list of tool names", list)),
            );
        }
        let to_glob = |name: &Node| {
            let glob = tools_of(server, name.text()?)?;
            Some(Node {
                at: name.at,
                value: Value::Text(glob.into()),
            })
        };
        let globs = list.items().iter().filter_map(to_glob).collect();
        entries.push(Entry::new(native, list.at, Value::List(globs)));
    }
    if root.get("tools").is_none() {
        context.warn(
            root.at,
            "the agent has no `tools`, so its own client would give it none; all are served",
        );
    }
    if let Some(rules) = root.get_nested(&["permissions", "rules"]) {
        let globs = rules
            .items()
            .iter()
            .flat_map(|rule| denied_by(server, rule));
        entries.push(Entry::new(
            "denyTools",
            rules.at,
            Value::List(globs.collect()),
        ));
    }
    entries
}

/// The globs that one of Kiro's rules denies. It matches `server/tool`, or else everything. What it
/// excludes is denied too, because `denyTools` has no exceptions.
fn denied_by(server: &str, rule: &Node) -> Vec<Node> {
    let texts = |key| -> Vec<&str> {
        let values = rule.get(key).into_iter();
        let values = values.flat_map(|value| value.items().iter().chain([value]));
        values.filter_map(Node::text).collect()
    };
    let is_for_mcp = texts("capability")
        .iter()
        .any(|it| matches!(*it, "mcp" | "all"));
    if !is_for_mcp || texts("effect") != ["deny"] {
        return Vec::new();
    }
    let mut patterns = texts("match");
    if patterns.is_empty() {
        patterns.push("*");
    }
    let to_glob = |pattern: &str| {
        let name = format!("@{}", pattern.trim_start_matches('@'));
        Some(Node {
            at: rule.at,
            value: Value::Text(tools_of(server, &name)?.into()),
        })
    };
    patterns.into_iter().filter_map(to_glob).collect()
}

/// The glob over a server's own tool names that an agent's entry stands for, if any.
fn tools_of<'a>(server: &str, name: &'a str) -> Option<&'a str> {
    if matches!(name, "*" | "@mcp") {
        return Some("*");
    }
    // A name without an `@` is one of the client's own tools.
    let name = name.strip_prefix('@')?;
    let (servers, tools) = name.split_once('/').unwrap_or((name, "*"));
    let matches = |glob: globset::Glob| glob.compile_matcher().is_match(server);
    (servers == server || globset::Glob::new(servers).is_ok_and(matches)).then_some(tools)
}
