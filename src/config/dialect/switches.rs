//! Restrictions that some clients keep at the top of the file, apart from the servers they restrict.

use std::collections::BTreeSet;

use super::Dialect;
use crate::config::node::{Entry, Node, Value};
use crate::config::reader::{Context, expected};

/// Lists of server names, and whether being named is what lets a server run.
const SERVER_LISTS: [(&[&str], bool); 6] = [
    (&["mcp", "allowed"], true),
    (&["mcp", "excluded"], false),
    (&["disabledMcpServers"], false),
    (&["disabledMcpjsonServers"], false),
    (&["allowMCPServers"], true),
    (&["excludeMCPServers"], false),
];

/// The native keys that the top of the file implies for one server.
pub fn for_server<'a>(
    dialect: Dialect,
    server: &str,
    root: &'a Node,
    context: &mut Context,
) -> Vec<Entry> {
    let mut entries = Vec::new();
    for (path, must_be_named) in SERVER_LISTS {
        let Some(list) = root.get_nested(path).filter(|list| !super::is_server(list)) else {
            continue;
        };
        if !matches!(list.value, Value::List(_)) {
            context.error(
                list.at,
                format!(
                    "{}: {}",
                    path.join("."),
                    expected("a list of server names", list)
                ),
            );
        } else if list
            .items()
            .iter()
            .any(|name| name.text().map(str::trim) == Some(server))
            != must_be_named
        {
            entries.push(Entry::new("enabled", list.at, Value::Bool(false)));
        }
    }
    // Gemini CLI names a tool by itself or as `server__tool`.
    for list in [
        root.get("excludeTools"),
        root.get_nested(&["tools", "exclude"]),
    ]
    .into_iter()
    .flatten()
    {
        let own = |name: &'a str| {
            name.strip_prefix(server)
                .and_then(|rest| rest.strip_prefix("__"))
                .unwrap_or(name)
        };
        let glob = |name| Node {
            at: list.at,
            value: Value::Text(globset::escape(own(name))),
        };
        let globs = list
            .items()
            .iter()
            .filter_map(Node::text)
            .map(glob)
            .collect();
        entries.push(Entry::new("denyTools", list.at, Value::List(globs)));
    }
    if let Some(switches) = root.get("tools").filter(|_| dialect == Dialect::Opencode) {
        entries.extend(tool_switches(server, switches, context));
    }
    if let Some(permissions) = root
        .get("permission")
        .filter(|_| dialect == Dialect::Opencode)
    {
        // A rule is a word, or words by pattern, of which only `*` applies to an MCP tool.
        let for_all = |rule: &'a Node| {
            rule.entries()
                .iter()
                .rfind(|it| it.key == "*")
                .map_or(rule, |it| &it.node)
        };
        let switch = |glob, rule: &'a Node| {
            Entry::new(
                glob,
                rule.at,
                Value::Bool(for_all(rule).text() != Some("deny")),
            )
        };
        let rules = permissions
            .entries()
            .iter()
            .map(|it| switch(&it.key, &it.node));
        let rules = if permissions.is_table() {
            rules.collect()
        } else {
            vec![switch("*", permissions)]
        };
        let switches = Node {
            at: permissions.at,
            value: Value::Table(rules),
        };
        entries.extend(tool_switches(server, &switches, context));
    }
    entries
}

/// opencode maps globs over `server_tool` to booleans, and the last match wins.
fn tool_switches(server: &str, switches: &Node, context: &mut Context) -> Vec<Entry> {
    if !switches.is_table() {
        context.error(
            switches.at,
            format!("tools: {}", expected("an object of booleans", switches)),
        );
    }
    let (mut allowed, mut denied) = (None::<Vec<Node>>, Vec::new());
    // A name with odd characters may be written either way.
    let prefixes = [
        server.into(),
        server.replace(|it: char| !it.is_ascii_alphanumeric() && it != '-', "_"),
    ]
    .map(|it: String| it + "_");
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
            Some(on) if matches_all => (allowed, denied) = ((!on).then(Vec::new), Vec::new()),
            Some(false) => denied.extend(globs),
            // A narrower `false` before it stays in force: natively, deny wins.
            Some(true) => allowed
                .iter_mut()
                .for_each(|allowed| allowed.extend(globs.clone())),
            None => context.error(
                switch.node.at,
                format!("tools: {}", expected("true or false", &switch.node)),
            ),
        }
    }
    let denied = Some(denied).filter(|denied| !denied.is_empty());
    let lists = [("allowTools", allowed), ("denyTools", denied)].into_iter();
    lists
        .filter_map(|(key, globs)| Some(Entry::new(key, switches.at, Value::List(globs?))))
        .collect()
}

/// The globs that the rest of a name must match, for `prefix` and that rest to match `glob`.
fn after_prefix<'a>(glob: &'a str, prefix: &str) -> Vec<&'a str> {
    let mut rests = vec![glob];
    for letter in prefix.chars() {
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
