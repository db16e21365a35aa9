//! Restrictions that some clients keep at the top level of the file, outside the entries of the
//! servers that they restrict.

use std::collections::BTreeSet;

use super::{Dialect, agent};
use crate::config::read::node::{Entry, Node, Value};
use crate::config::read::reader::{Context, expected};

/// The path of each list of server names, with `true` for an allow-list and `false` for a
/// deny-list.
const SERVER_LISTS: [(&[&str], bool); 7] = [
    (&["mcp", "allowed"], true),
    (&["mcp", "excluded"], false),
    (&["disabledMcpServers"], false),
    (&["disabledMcpjsonServers"], false),
    (&["deniedMcpServers"], false),
    (&["allowMCPServers"], true),
    (&["excludeMCPServers"], false),
];

/// The native keys that the file's top-level restrictions imply for one server.
pub fn for_server(
    dialect: Dialect,
    server: &str,
    root: &Node,
    context: &mut Context,
) -> Vec<Entry> {
    let mut entries = server_switches(server, root, context);
    entries.extend(excluded_tools(server, root));
    entries.extend(denied_tools(server, root));
    if dialect == Dialect::Agent {
        entries.extend(agent::restrictions(server, root, context));
    }
    if dialect == Dialect::Opencode {
        if let Some(switches) = root.get("tools") {
            entries.extend(tool_switches(server, switches, context));
        }
        if let Some(permissions) = root.get("permission") {
            let switches = permissions_as_switches(permissions);
            entries.extend(tool_switches(server, &switches, context));
        }
    }
    entries
}

/// Returns `enabled: false` for each of the [`SERVER_LISTS`] that rules the server out.
fn server_switches(server: &str, root: &Node, context: &mut Context) -> Vec<Entry> {
    let mut entries = Vec::new();
    for (path, must_be_named) in SERVER_LISTS {
        let Some(list) = root.get_nested(path).filter(|list| !super::is_server(list)) else {
            continue;
        };
        let Value::List(names) = &list.value else {
            let message = expected("a list of server names", list);
            context.error(list.at, format!("{}: {message}", path.join(".")));
            continue;
        };
        // Gemini CLI ignores letter case, and takes an empty allow-list for none.
        let is_named = names
            .iter()
            .filter_map(|name| name.get("serverName").unwrap_or(name).text())
            .any(|name| name.trim().eq_ignore_ascii_case(server));
        if is_named != must_be_named && !names.is_empty() {
            entries.push(Entry::new("enabled", list.at, Value::Bool(false)));
        }
    }
    entries
}

/// Turns Gemini CLI's lists of excluded tools into `denyTools`. Those lists name a tool alone, as
/// `server__tool` or as `mcp_server_tool`, and `*` may stand for either part.
fn excluded_tools(server: &str, root: &Node) -> Vec<Entry> {
    let lists = [
        root.get("excludeTools"),
        root.get_nested(&["tools", "exclude"]),
    ];
    let mut entries = Vec::new();
    for list in lists.into_iter().flatten() {
        let mut globs = Vec::new();
        for name in list.items().iter().chain([list]).filter_map(Node::text) {
            globs.extend(excluded_globs(server, name).into_iter().map(|glob| Node {
                at: list.at,
                value: Value::Text(glob),
            }));
        }
        entries.push(Entry::new("denyTools", list.at, Value::List(globs)));
    }
    entries
}

/// The globs over a server's own tool names that one of Gemini CLI's names stands for.
fn excluded_globs(server: &str, name: &str) -> Vec<String> {
    let is_kept = |letter: char| letter.is_ascii_alphanumeric() || "_.:-".contains(letter);
    let sanitized = server.replace(|letter| !is_kept(letter), "_");
    let prefixes = [
        String::new(),
        format!("{server}__"),
        format!(
            "mcp_{}_",
            sanitized.strip_prefix("mcp_").unwrap_or(&sanitized)
        ),
        "mcp_*_".into(),
    ];
    if name == "mcp_*" {
        return vec!["*".into()];
    }

    // A long name is known there only with `...` in place of its middle.
    let name = name.replace("...", "*");
    let mut globs: BTreeSet<&str> = prefixes
        .iter()
        .filter_map(|prefix| name.strip_prefix(prefix))
        .collect();
    if !name.starts_with("mcp_*_") {
        globs.extend(
            after_prefix(&name, &prefixes[2])
                .into_iter()
                .filter(|_| name.starts_with("mcp_")),
        );
    }
    let escape = |glob: &str| {
        glob.split('*')
            .map(globset::escape)
            .collect::<Vec<_>>()
            .join("*")
    };
    globs.into_iter().map(escape).collect()
}

/// Turns Claude Code's rules `mcp__server` and `mcp__server__tool` into `denyTools`.
fn denied_tools(server: &str, root: &Node) -> Option<Entry> {
    let rules = root.get_nested(&["permissions", "deny"])?;
    let prefix = format!("mcp__{}__", sanitize(server));
    let mut globs = Vec::new();
    for rule in rules.items().iter().filter_map(Node::text) {
        if prefix.strip_suffix("__") == Some(rule) {
            globs.push("*");
        } else {
            globs.extend(after_prefix(rule, &prefix));
        }
    }
    let to_node = |glob: &str| Node {
        at: rules.at,
        value: Value::Text(glob.into()),
    };
    let globs = globs.into_iter().map(to_node).collect();
    Some(Entry::new("denyTools", rules.at, Value::List(globs)))
}

/// A server's name as Claude Code and opencode write it in a tool's name.
fn sanitize(server: &str) -> String {
    server.replace(
        |letter: char| !letter.is_ascii_alphanumeric() && letter != '-',
        "_",
    )
}

/// Rewrites opencode's `permission` in the shape of its `tools`: a table of globs and booleans.
pub fn permissions_as_switches(permissions: &Node) -> Node {
    let switches = if permissions.is_table() {
        permissions
            .entries()
            .iter()
            .map(|rule| permission_as_switch(&rule.key, &rule.node))
            .collect()
    } else {
        vec![permission_as_switch("*", permissions)]
    };
    Node {
        at: permissions.at,
        value: Value::Table(switches),
    }
}

/// Turns one rule into a boolean. A rule is either an action, such as "deny", or a table of actions
/// by pattern, in which only the pattern `*` applies to an MCP tool.
fn permission_as_switch(glob: &str, rule: &Node) -> Entry {
    let wildcard = rule.entries().iter().rfind(|pattern| pattern.key == "*");
    let action = wildcard.map_or(rule, |pattern| &pattern.node);
    let is_allowed = action.text() != Some("deny");
    Entry::new(glob, rule.at, Value::Bool(is_allowed))
}

/// Turns opencode's tool switches into `allowTools` and `denyTools`. opencode maps globs over
/// `server_tool` names to booleans, and the last match wins.
pub fn tool_switches(server: &str, switches: &Node, context: &mut Context) -> Vec<Entry> {
    if !switches.is_table() {
        context.error(
            switches.at,
            format!("tools: {}", expected("an object of booleans", switches)),
        );
    }
    // `None` means that there is no allow-list, so every tool is allowed.
    let mut allowed: Option<Vec<Node>> = None;
    let mut denied: Vec<Node> = Vec::new();
    // Special characters in the server's name may be written as they are or as underscores.
    let sanitized = sanitize(server);
    let prefixes = [format!("{server}_"), format!("{sanitized}_")];
    for switch in switches.entries() {
        let globs: BTreeSet<&str> = prefixes
            .iter()
            .flat_map(|prefix| after_prefix(&switch.key, prefix))
            .collect();
        let matches_all = globs.contains("*");
        let globs = globs.iter().map(|&glob| Node {
            at: switch.at,
            value: Value::Text(glob.into()),
        });
        match switch.node.flag() {
            Some(is_on) if matches_all => {
                allowed = if is_on { None } else { Some(Vec::new()) };
                denied.clear();
            }
            Some(false) => denied.extend(globs),
            // An earlier, narrower `false` stays in force, because `denyTools` overrides
            // `allowTools`.
            Some(true) => {
                if let Some(allowed) = &mut allowed {
                    allowed.extend(globs);
                }
            }
            None => context.error(
                switch.node.at,
                format!("tools: {}", expected("true or false", &switch.node)),
            ),
        }
    }
    let mut entries = Vec::new();
    if let Some(allowed) = allowed {
        entries.push(Entry::new("allowTools", switches.at, Value::List(allowed)));
    }
    if !denied.is_empty() {
        entries.push(Entry::new("denyTools", switches.at, Value::List(denied)));
    }
    entries
}

/// Matches `prefix` against the start of `glob`, and returns each remainder that the glob can have.
/// A name that starts with `prefix` matches `glob` if the rest of the name matches a remainder.
fn after_prefix<'a>(glob: &'a str, prefix: &str) -> Vec<&'a str> {
    let mut rests = vec![glob];
    for letter in prefix.chars() {
        // The letter is consumed either by a leading `*` or by what follows the stars.
        let step = |rest: &'a str| {
            let past_stars = rest.trim_start_matches('*');
            [
                rest.starts_with('*').then_some(rest),
                past_stars.strip_prefix([letter, '?']),
            ]
        };
        rests = rests.into_iter().flat_map(step).flatten().collect();
        rests.sort_unstable();
        rests.dedup();
    }
    rests.retain(|rest| !rest.is_empty());
    rests
}
