//! Other clients' config files, translated into the native shape. Nothing past this module knows of them.

mod keys;
mod switches;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

pub use keys::foreign_keys;

use super::node::{Entry, Node, Value, fold};
use super::reader::{Context, closest, expected};

/// Where each client keeps its servers, in the order in which they are looked for.
const SECTIONS: [&[&str]; 5] = [
    &["mcpServers"],
    &["servers"],
    &["context_servers"],
    &["mcp", "servers"],
    &["mcp"],
];

const LAUNCH_KEYS: [&str; 4] = ["command", "url", "serverUrl", "httpUrl"];

/// The ways in which the same key means different things.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Claude Code: `timeout` in milliseconds.
    Milliseconds,
    /// Gemini CLI and Copilot CLI: the same, and `$NAME` counts inside strings.
    ShellLike,
    /// Cline, Roo Code and Zed: `timeout` in seconds.
    Seconds,
    /// opencode: `timeout` in milliseconds, for listing.
    Opencode,
    Unknown,
}

/// What gives a dialect away: a part of the file's path, its section, or a key or `type` of one of its entries.
const SIGNS: [(Dialect, &[&str]); 4] = [
    (Dialect::Opencode, &["mcp"]),
    (
        Dialect::ShellLike,
        &[
            ".gemini",
            ".copilot",
            "httpUrl",
            "includeTools",
            "excludeTools",
            "trust",
            "local",
        ],
    ),
    (
        Dialect::Seconds,
        &[
            "context_servers",
            ".roo",
            "cline_mcp_settings.json",
            "transportType",
            "streamableHttp",
        ],
    ),
    (Dialect::Milliseconds, &[".mcp.json", ".claude.json"]),
];

impl Dialect {
    pub fn detect(path: &Path, section: &str, servers: &[Entry]) -> Self {
        let names = path
            .iter()
            .rev()
            .take(2)
            .filter_map(|name| name.to_str())
            .filter(|name| name.contains('.'));
        let keys = servers
            .iter()
            .flat_map(|server| server.node.entries())
            .map(|entry| entry.key.as_str());
        let types = servers
            .iter()
            .filter_map(|server| server.node.get("type")?.text());
        // People copy entries between clients, so the file itself says more than they do.
        let evidence: [Vec<&str>; 2] = [
            names.chain([section]).collect(),
            keys.chain(types).collect(),
        ];
        let fitting = |signs: &Vec<&str>| {
            SIGNS
                .iter()
                .find(|(_, known)| known.iter().any(|it| signs.contains(it)))
        };
        let shown = evidence.iter().find_map(fitting);
        shown.map_or(Self::Unknown, |&(dialect, _)| dialect)
    }

    pub fn has_inline_variables(self) -> bool {
        self == Self::ShellLike
    }

    /// `None` for an entry that has nothing to launch.
    pub fn translate(self, server: &Entry, root: &Node, context: &mut Context) -> Option<Entry> {
        if !server.node.is_table() {
            return Some(server.clone());
        }
        if server.node.get("settings").is_some() && !is_server(&server.node) {
            context.warn(
                server.at,
                "skipped, because it belongs to an editor extension and has nothing to launch",
            );
            return None;
        }
        let mut entries = keys::translate(self, &server.node, context);
        entries.extend(switches::for_server(self, server.key.trim(), root, context));
        let node = Node {
            at: server.node.at,
            value: Value::Table(keys::merge(entries)),
        };
        Some(Entry {
            node,
            ..server.clone()
        })
    }
}

pub fn is_server(node: &Node) -> bool {
    LAUNCH_KEYS.iter().any(|key| node.get(key).is_some())
}

fn is_meant_as_server(entry: &&Entry) -> bool {
    let is_misspelt =
        |key: &Entry| !key.node.is_table() && closest(&key.key, &LAUNCH_KEYS).is_some();
    is_server(&entry.node) || entry.node.entries().iter().any(is_misspelt)
}

/// The name of the section that holds the servers, and its entries.
pub fn find_servers(root: &Node, context: &mut Context) -> (&'static str, Vec<Entry>) {
    let holds_servers = |node: &Node| node.entries().iter().any(|entry| is_server(&entry.node));
    let mut found = SECTIONS.iter().filter_map(|path| {
        let node = root.get_nested(path)?;
        let is_empty = node.is_table() && node.entries().is_empty();
        let is_meant = node
            .entries()
            .iter()
            .any(|entry| is_meant_as_server(&entry));
        (path[0] == "mcpServers" || is_meant || is_empty).then_some((*path.last()?, node))
    });
    let Some((section, node)) = found.next() else {
        if !holds_servers(root) {
            let looked_for = "`mcpServers`, `servers`, `context_servers`, `mcp` and `mcp_servers`, or at the top level";
            context.error(
                root.at,
                format!("there are no servers here; they are looked for under {looked_for}"),
            );
        }
        return (
            "",
            root.entries()
                .iter()
                .filter(is_meant_as_server)
                .cloned()
                .collect(),
        );
    };
    if !node.is_table() {
        context.error(
            node.at,
            format!(
                "{section}: {}",
                expected("an object of servers by name", node)
            ),
        );
    }
    for (other, node) in found.filter(|(_, node)| holds_servers(node)) {
        context.warn(
            node.at,
            format!("the servers under `{other}` are ignored, because there is `{section}`"),
        );
    }
    let can_launch = |node: &Node| {
        node.get("command").is_some() || node.get("url").and_then(Node::text).is_some()
    };
    for stray in root
        .entries()
        .iter()
        .filter(|entry| can_launch(&entry.node))
    {
        let key = stray.key.escape_debug();
        context.warn(
            stray.at,
            format!("`{key}` is ignored; if it is a server, move it into `{section}`"),
        );
    }
    // A section that was pasted in twice is read as one, so a repeated name is still caught.
    let again = root
        .entries()
        .iter()
        .filter(|entry| fold(&entry.key) == fold(section) && entry.node.at != node.at);
    (
        section,
        node.entries()
            .iter()
            .chain(again.flat_map(|entry| entry.node.entries()))
            .cloned()
            .collect(),
    )
}

/// The folder of the file, or the one above if the file is in a client's own, such as `.cursor`.
pub fn project_folder(config: &Path) -> PathBuf {
    const OWN_FOLDERS: [&str; 6] = [".codex", ".cursor", ".gemini", ".roo", ".vscode", ".zed"];
    let folder = config.parent().unwrap_or(config);
    folder
        .parent()
        .filter(|_| OWN_FOLDERS.iter().any(|name| folder.ends_with(name)))
        .unwrap_or(folder)
        .into()
}

/// The defaults of VS Code's `inputs`, by id.
pub fn inputs(root: &Node) -> HashMap<String, String> {
    let inputs = root
        .get("inputs")
        .or_else(|| root.get("mcp")?.get("inputs"));
    let pair = |input: &Node| {
        Some((
            input.get("id")?.text()?.into(),
            input.get("default")?.text()?.into(),
        ))
    };
    inputs
        .into_iter()
        .flat_map(Node::items)
        .filter_map(pair)
        .collect()
}
