//! Translates other clients' config files into the native shape, so that no other module needs to
//! know their formats.

mod agent;
mod keys;
mod oauth;
pub mod scoped_rules;
mod switches;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

pub use keys::foreign_keys;

use super::read::node::{Entry, Node, Value, normalize_key};
use super::read::reader::{Context, closest, expected};
use crate::config::SECTION;

/// Where each client keeps its servers, in the order in which they are looked for.
const SECTIONS: [&[&str]; 5] = [
    &["mcpServers"],
    &["servers"],
    &["context_servers"],
    &["mcp", "servers"],
    &["mcp"],
];

/// The keys that say how to start or reach a server.
const LAUNCH_KEYS: [&str; 5] = ["command", "url", "urls", "serverUrl", "httpUrl"];

/// A family of clients that agree on the keys whose meaning varies from client to client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Claude Code: `timeout` is in milliseconds.
    Milliseconds,
    /// Gemini CLI and Copilot CLI: `timeout` is in milliseconds, and `$NAME` is expanded inside
    /// strings.
    ShellLike,
    /// Cline, Roo Code and Zed: `timeout` is in seconds.
    Seconds,
    /// opencode: `timeout` is in milliseconds, and applies to connecting as well as to calls.
    Opencode,
    /// Crush: `timeout` is in seconds, and applies only to connecting.
    Crush,
    /// Codex: its default redirect for OAuth is made from the server's URL.
    Codex,
    /// An agent of Amazon Q or Kiro: `timeout` is in milliseconds, and `tools` is an allow-list.
    Agent,
    Unknown,
}

/// The file that an entry stands in.
#[derive(Clone, Copy)]
pub struct File<'a> {
    pub path: &'a Path,
    pub root: &'a Node,
}

/// The words that identify each dialect: a part of the file's path, the name of its server
/// section, or a key or `type` of one of its entries.
const MARKERS: [(Dialect, &[&str]); 6] = [
    (Dialect::Crush, &["crush.json", ".crush.json"]),
    (Dialect::Codex, &[".codex"]),
    (
        Dialect::Opencode,
        &["mcp", "opencode.json", "opencode.jsonc"],
    ),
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
    /// Guesses which family of clients a file was written for.
    pub fn detect(file: File, section: &str, servers: &[Entry]) -> Self {
        let File { root, path } = file;
        if agent::is_agent(path, root) {
            return Self::Agent;
        }
        if root
            .entries()
            .iter()
            .any(|entry| entry.key == "mcp_servers")
            && path.ends_with("config.toml")
        {
            return Self::Codex;
        }

        // Only the file's name and that of its folder, such as `.gemini`, are considered.
        let names = path
            .iter()
            .rev()
            .take(2)
            .filter_map(|name| name.to_str())
            .filter(|name| name.contains('.'));
        // A copy of a file keeps the address of its schema.
        let schema = root.get("$schema").and_then(Node::text);
        let names = names.chain(schema.and_then(|url| url.rsplit('/').next()));
        let keys = servers
            .iter()
            .flat_map(|server| server.node.entries())
            .map(|entry| entry.key.as_str());
        let types = servers
            .iter()
            .filter_map(|server| server.node.get("type")?.text());
        // People copy entries between clients, so the file's path and section are better evidence
        // than its entries.
        let evidence: [Vec<&str>; 2] = [
            names.chain([section]).collect(),
            keys.chain(types).collect(),
        ];
        for words in &evidence {
            for (dialect, markers) in MARKERS {
                if markers.iter().any(|marker| words.contains(marker)) {
                    return dialect;
                }
            }
        }
        Self::Unknown
    }

    /// Whether `$NAME` is expanded in the middle of a string.
    pub fn has_inline_variables(self) -> bool {
        self == Self::ShellLike
    }

    /// Translates a server's entry into the native shape. Returns `None` for an editor extension's
    /// entry, which has nothing to launch.
    pub fn translate(self, server: &Entry, file: File, context: &mut Context) -> Option<Entry> {
        let File { root, path } = file;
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
        let mut entries = keys::translate(self, &server.node, root, context);
        entries.extend(switches::for_server(self, server.key.trim(), root, context));
        if starts_in_project(path, root, &server.node) {
            let folder = Value::Text("${workspaceFolder}".into());
            entries.push(Entry::new("cwd", server.at, folder));
        }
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

/// VS Code starts a server in the project's folder. The proxy's own settings for that come first.
fn starts_in_project(path: &Path, root: &Node, server: &Node) -> bool {
    let is_vs_code = path
        .parent()
        .is_some_and(|folder| folder.ends_with(".vscode"));
    let own_settings = [&[SECTION, "workspaces"][..], &[SECTION, "defaults", "cwd"]];
    let has_folder = server.get("cwd").is_some()
        || own_settings
            .iter()
            .any(|keys| root.get_nested(keys).is_some());
    is_vs_code && server.get("command").is_some() && !has_folder
}

/// Whether `node` has a command or a URL.
pub fn is_server(node: &Node) -> bool {
    let has_launch_key = |node: &Node| LAUNCH_KEYS.iter().any(|key| node.get(key).is_some());
    has_launch_key(node) || node.get("transport").is_some_and(has_launch_key)
}

/// Whether `node` is a server, or would be one but for a misspelt key.
fn is_meant_as_server(node: &Node) -> bool {
    let is_misspelt =
        |entry: &Entry| !entry.node.is_table() && closest(&entry.key, &LAUNCH_KEYS).is_some();
    is_server(node) || node.entries().iter().any(is_misspelt)
}

fn holds_servers(node: &Node) -> bool {
    node.entries().iter().any(|entry| is_server(&entry.node))
}

/// Returns the name of the section that holds the servers, and its entries. The name is empty if
/// the servers are at the top level.
pub fn find_servers(file: File, context: &mut Context) -> (&'static str, Vec<Entry>) {
    let File { path, root } = file;
    let mut sections = SECTIONS;
    if is_of_vs_code(path) {
        sections.sort_by_key(|it| *it != ["servers"]);
    }
    let mut candidates = sections.iter().filter_map(|path| {
        let node = root.get_nested(path)?;
        let is_empty = node.is_table() && node.entries().is_empty();
        let has_servers = node
            .entries()
            .iter()
            .any(|entry| is_meant_as_server(&entry.node));
        let is_only_for_servers = ["mcpServers", "context_servers"].contains(&path[0]);
        (is_only_for_servers || has_servers || is_empty).then_some((*path.last()?, node))
    });
    let Some((section, node)) = candidates.next() else {
        return ("", top_level_servers(root, context));
    };
    if !node.is_table() {
        let message = expected("an object of servers by name", node);
        context.error(node.at, format!("{section}: {message}"));
    }
    for (other, node) in candidates.filter(|(_, node)| holds_servers(node)) {
        context.warn(
            node.at,
            format!("the servers under `{other}` are ignored, because there is `{section}`"),
        );
    }
    warn_of_stray_servers(root, section, context);
    warn_of_nested_sections(root, context);

    // A section that was pasted in twice is read as one, so a repeated name is still caught.
    let mut servers = node.entries().to_vec();
    for entry in root.entries() {
        if normalize_key(&entry.key) == normalize_key(section) && entry.node.at != node.at {
            servers.extend_from_slice(entry.node.entries());
        }
    }
    (section, servers)
}

/// A project's file, or that of a user or of one of her profiles.
fn is_of_vs_code(path: &Path) -> bool {
    let user_folders = ["Code/User", "Code - Insiders/User", "VSCodium/User"];
    let is_users = |folder: &Path| user_folders.iter().any(|it| folder.ends_with(it));
    path.ends_with(".vscode/mcp.json")
        || (path.ends_with("mcp.json") && path.ancestors().any(is_users))
}

/// Finds the servers of a file that has no section for them.
fn top_level_servers(root: &Node, context: &mut Context) -> Vec<Entry> {
    warn_of_nested_sections(root, context);
    if !holds_servers(root) && root.get(SECTION).is_none() {
        let looked_for = "`mcpServers`, `servers`, `context_servers`, `mcp` and `mcp_servers`, or at the top level";
        context.error(
            root.at,
            format!("there are no servers here; they are looked for under {looked_for}"),
        );
    }
    root.entries()
        .iter()
        .filter(|entry| is_meant_as_server(&entry.node))
        .cloned()
        .collect()
}

/// Warns of top-level entries that look like servers, and so probably belong in `section`.
fn warn_of_stray_servers(root: &Node, section: &str, context: &mut Context) {
    for entry in root.entries() {
        let node = &entry.node;
        let can_launch =
            node.get("command").is_some() || node.get("url").and_then(Node::text).is_some();
        if can_launch {
            let key = entry.key.escape_debug();
            context.warn(
                entry.at,
                format!("`{key}` is ignored; if it is a server, move it into `{section}`"),
            );
        }
    }
}

/// Warns of sections of servers further down, such as each project's in `~/.claude.json`.
fn warn_of_nested_sections(root: &Node, context: &mut Context) {
    let mut unvisited: Vec<(&Entry, &Node)> =
        root.entries().iter().map(|top| (top, &top.node)).collect();
    while let Some((top, node)) = unvisited.pop() {
        let section = node
            .get("mcpServers")
            .or(node.get_nested(&["mcp", "servers"]));
        match section.filter(|section| holds_servers(section)) {
            Some(section) => {
                let key = top.key.escape_debug();
                context.warn(section.at, format!("the servers under `{key}` are ignored; copy those that you want to the top level"));
            }
            None => unvisited.extend(node.entries().iter().map(|entry| (top, &entry.node))),
        }
    }
}

/// The folder that holds the config file, or its parent if that folder belongs to a client, as
/// `.cursor` does.
pub fn project_folder(config: &Path) -> PathBuf {
    const CLIENT_FOLDERS: [&str; 6] = [".codex", ".cursor", ".gemini", ".roo", ".vscode", ".zed"];
    let folder = config.parent().unwrap_or(config);
    let is_client_folder = CLIENT_FOLDERS.iter().any(|name| folder.ends_with(name));
    match folder.parent() {
        Some(parent) if is_client_folder => parent.into(),
        _ => folder.into(),
    }
}

/// The defaults of VS Code's `inputs`, by id.
pub fn inputs(root: &Node) -> HashMap<String, String> {
    let inputs = root
        .get("inputs")
        .or_else(|| root.get("mcp")?.get("inputs"));
    let id_and_default = |input: &Node| {
        let id = input.get("id")?.text()?;
        let default = input.get("default")?.text()?;
        Some((id.to_owned(), default.to_owned()))
    };
    inputs
        .into_iter()
        .flat_map(Node::items)
        .filter_map(id_and_default)
        .collect()
}
