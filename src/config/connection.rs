//! How a server is started or reached. Changing any of these settings ends the server's sessions.

use std::collections::BTreeMap;
use std::path::Path;

use http::HeaderMap;
use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use url::Url;

use super::InvalidValue;
use super::env_file::EnvFile;
use super::node::Node;
use super::reader::{Context, Keys, Setting};
use super::values::{Pairs, keywords, setting};
use super::variables::{Template, expand_home};
use super::{ClientTls, Globs, OAuth, WorkspaceLayout};
use crate::wire::Json;

/// The part of a server's entry that is needed to open a connection.
#[derive(Clone, PartialEq)]
pub struct ConnectionConfig {
    pub endpoint: Endpoint,
    pub protocol: Protocol,
    pub isolation: Isolation,
    pub client_capabilities: Option<Json>,
}

/// Where a server is: in a program that the proxy starts, or at a URL.
#[derive(Clone, PartialEq)]
pub enum Endpoint {
    Program(Box<Program>),
    Remote(Box<Remote>),
}

/// A server that runs as a child process and speaks over stdio.
#[derive(Clone, PartialEq)]
pub struct Program {
    pub command: Template,
    pub args: Vec<Template>,
    pub env: BTreeMap<String, Template>,
    pub cwd: Option<Template>,
    pub inherit_env: Globs,
    pub workspaces: Option<WorkspaceLayout>,
}

/// A server that is reached over HTTP.
#[derive(Clone, PartialEq)]
pub struct Remote {
    pub url: Url,
    pub headers: HeaderMap,
    /// `None` tries Streamable HTTP, then HTTP+SSE.
    pub kind: Option<RemoteKind>,
    pub oauth: Option<OAuth>,
    pub tls: Option<ClientTls>,
}

/// The transport of a remote server: Streamable HTTP or HTTP+SSE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum RemoteKind {
    Http,
    Sse,
}

/// The value of an entry's `type` key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TransportType {
    Stdio,
    Http,
    Sse,
}
keywords!(TransportType { "stdio" => Stdio, "http" => Http, "sse" => Sse });

/// The protocol era to speak with a server. `Auto` detects the era.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Protocol {
    #[default]
    Auto,
    Legacy,
    Modern,
}
keywords!(Protocol { "auto" => Auto, "legacy" => Legacy, "modern" => Modern });

/// How much of a caller's scope goes into the session key, and so which callers share a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Isolation {
    Shared,
    User,
    #[default]
    Thread,
    Client,
}
keywords!(Isolation { "shared" => Shared, "user" => User, "thread" => Thread, "client" => Client });

impl ConnectionConfig {
    /// Names this connection in the state store, without giving its secrets away.
    pub fn fingerprint(&self) -> String {
        let endpoint = match &self.endpoint {
            Endpoint::Program(program) => {
                let root = program
                    .workspaces
                    .as_ref()
                    .map(|layout| layout.root.clone());
                let folders = [root, std::env::current_dir().ok()];
                let folders = folders.map(|folder| folder.map(|path| path.display().to_string()));
                json!([
                    program.command,
                    program.args,
                    program.env,
                    program.cwd,
                    program.inherit_env.patterns(),
                    folders
                ])
            }
            Endpoint::Remote(remote) => {
                let headers: Vec<_> = remote
                    .headers
                    .iter()
                    .map(|(name, value)| (name.as_str(), value.as_bytes()))
                    .collect();
                json!([
                    remote.url.as_str(),
                    headers,
                    remote.kind,
                    remote.oauth.as_ref().map(OAuth::fingerprint)
                ])
            }
        };
        let mut identity = vec![endpoint, json!(self.protocol), json!(self.isolation)];
        // Absent, it adds nothing, so that lists saved by any release stay valid.
        identity.extend(
            self.client_capabilities
                .iter()
                .map(|declared| json!(declared.text())),
        );
        hex::encode(Sha256::digest(json!(identity).to_string()))
    }

    pub fn remote(&self) -> Option<&Remote> {
        match &self.endpoint {
            Endpoint::Remote(remote) => Some(remote),
            Endpoint::Program(_) => None,
        }
    }

    /// Whether both connections are equal apart from their headers and certificates, as after
    /// a token is rotated.
    pub fn differs_only_in_credentials(&self, other: &Self) -> bool {
        let mut adjusted = self.clone();
        if let (Endpoint::Remote(mine), Some(theirs)) = (&mut adjusted.endpoint, other.remote()) {
            mine.headers.clone_from(&theirs.headers);
            mine.tls.clone_from(&theirs.tls);
        }
        adjusted == *other
    }
}

/// Which of the proxy's environment variables a program inherits: all, none, or those that match.
struct InheritEnv(Globs);

setting!(InheritEnv, {"anyOf": [{"type": "boolean"}, (Globs::schema())]}, |node, context| match node.flag() {
    Some(true) => Globs::new(vec!["*".into()]).map(InheritEnv),
    Some(false) => Globs::new(Vec::new()).map(InheritEnv),
    None => Globs::read(node, context).map(InheritEnv),
});

/// MCP's client capabilities, each of which is an object.
struct Capabilities(Json);

setting!(Capabilities, {"type": "object", "additionalProperties": {"type": "object"}}, |node, _| {
    if !node.is_table() || node.entries().iter().any(|entry| !entry.node.is_table()) {
        return Err(r#"expected an object of objects, such as {"sampling": {"tools": {}}}"#.into());
    }
    Ok(Capabilities(Json::of(&node.to_json())))
});

/// The connection keys of an entry, before they are checked against each other.
pub(super) struct ConnectionKeys {
    kind: Option<TransportType>,
    pub program: Option<Program>,
    pub remote: Option<Remote>,
    protocol: Protocol,
    isolation: Isolation,
    client_capabilities: Option<Json>,
}

/// The keys that apply only to an entry with a `command`.
pub(super) const PROGRAM_KEYS: [&str; 5] = ["args", "env", "envFile", "cwd", "inheritEnv"];
/// The keys that apply only to an entry with a `url`.
pub(super) const REMOTE_KEYS: [&str; 3] = ["headers", "oauth", "tls"];

impl ConnectionKeys {
    pub fn read(keys: &mut Keys) -> Self {
        let kind = keys.get(
            "type",
            "The transport. Default: stdio for `command`; for `url`, http and then sse.",
        );
        Self {
            kind,
            program: read_program(keys),
            remote: read_remote(keys, kind),
            protocol: keys
                .get("protocol", "Pins the server's era. Default: auto.")
                .unwrap_or_default(),
            client_capabilities: keys
                .get::<Capabilities>(
                    "clientCapabilities",
                    "What a shared session declares. Default: elicitation, sampling and Apps.",
                )
                .map(|capabilities| capabilities.0),
            isolation: keys
                .get(
                    "isolation",
                    "How much of a scope keys a session. Default: thread.",
                )
                .unwrap_or_default(),
        }
    }

    /// The entry's `type`, as given or as implied by its other keys.
    pub fn type_name(&self) -> Option<&'static str> {
        match (self.kind, &self.program, &self.remote) {
            (Some(TransportType::Stdio), ..) | (None, Some(_), _) => Some("stdio"),
            (Some(TransportType::Sse), ..) => Some("sse"),
            (Some(TransportType::Http), ..) | (None, _, Some(_)) => Some("http"),
            (None, None, None) => None,
        }
    }

    /// Checks the keys against each other and builds the connection that they describe.
    pub fn finish(
        self,
        workspaces: Option<&WorkspaceLayout>,
    ) -> Result<ConnectionConfig, InvalidValue> {
        let endpoint = match (self.kind, self.program, self.remote) {
            (None, Some(_), Some(_)) => return Err("give `command` or `url`, not both".into()),
            (None | Some(TransportType::Stdio), Some(program), _) => {
                let program = Program {
                    workspaces: workspaces.cloned(),
                    ..program
                };
                if needs_workspace(&program) && workspaces.is_none() {
                    return Err("${workspace} needs `sidecar.workspaces.root`".into());
                }
                Endpoint::Program(Box::new(program))
            }
            (Some(TransportType::Sse), ..) if self.protocol == Protocol::Modern => {
                return Err("`type` sse has no modern era; remove `protocol`".into());
            }
            (None | Some(TransportType::Http | TransportType::Sse), _, Some(remote)) => {
                Endpoint::Remote(Box::new(remote))
            }
            (Some(TransportType::Stdio), None, _) => {
                return Err("`type` stdio needs a `command`".into());
            }
            (Some(_), _, None) => return Err("this `type` needs a `url`".into()),
            (None, None, None) => {
                return Err("give a `command` to start or a `url` to reach".into());
            }
        };
        Ok(ConnectionConfig {
            endpoint,
            protocol: self.protocol,
            isolation: self.isolation,
            client_capabilities: self.client_capabilities,
        })
    }
}

/// Whether any part of the program uses `${workspace}`.
fn needs_workspace(program: &Program) -> bool {
    program.command.needs_workspace()
        || program.args.iter().any(Template::needs_workspace)
        || program.env.values().any(Template::needs_workspace)
        || program.cwd.as_ref().is_some_and(Template::needs_workspace)
}

/// Reads the keys of a stdio server. Returns `None` if the entry has no usable `command`.
fn read_program(keys: &mut Keys) -> Option<Program> {
    let command: Option<Template> = keys.get("command", "The program of a stdio server.");
    let args: Vec<Template> = keys.get("args", "Its arguments.").unwrap_or_default();
    let env_file =
        keys.get::<EnvFile>("envFile", "A file of NAME=value lines; `env` wins over it.");
    let env_pairs = keys.get::<Pairs<Template>>("env", "Its environment variables.");
    let cwd = keys.get::<Template>("cwd", "Its working folder.");
    let inherit = keys.get::<InheritEnv>(
        "inheritEnv",
        "True, or globs: variables of the proxy that it also gets.",
    );

    let env = merge_env(env_file, env_pairs, keys);
    let variables = &mut keys.context.variables;
    let cwd = cwd.map(|cwd| {
        if cwd.needs_workspace() {
            cwd
        } else {
            Template::literal(&variables.locate(&cwd.0).to_string_lossy())
        }
    });

    let mut words = command_words(command?.0.trim(), args).into_iter();
    let Some(command) = words.next().filter(|command| !command.0.is_empty()) else {
        keys.error("command", "`command` is empty or has an unclosed quote");
        return None;
    };
    let args: Vec<Template> = words.collect();
    variables
        .secrets
        .add_arguments(args.iter().map(|arg| arg.0.as_str()));
    let inherit_env = inherit.map(|globs| globs.0).unwrap_or_default();
    Some(Program {
        command,
        args,
        env,
        cwd,
        inherit_env,
        workspaces: None,
    })
}

/// Merges `env` over `envFile`, checks the names, and records every value but `PATH` as a secret.
fn merge_env(
    env_file: Option<EnvFile>,
    env_pairs: Option<Pairs<Template>>,
    keys: &mut Keys,
) -> BTreeMap<String, Template> {
    let mut env: BTreeMap<String, Template> = BTreeMap::new();
    if let Some(file) = env_file {
        env.extend(file.0);
    }
    if let Some(pairs) = env_pairs {
        env.extend(pairs.0);
    }
    let has_invalid_name = env
        .keys()
        .any(|name| name.is_empty() || name.contains(['=', '\0']));
    if has_invalid_name {
        keys.error("env", "a name in `env` is empty or has an = in it");
    }
    for (name, value) in &env {
        if name != "PATH" {
            keys.context.variables.secrets.add(&value.0);
        }
    }
    env
}

/// The program followed by its arguments, with `~/` expanded. If there are no `args`, `command` may
/// be a whole command line, which is split as a shell would. An unclosed quote yields no words.
fn command_words(command: &str, args: Vec<Template>) -> Vec<Template> {
    let command = expand_home(command);
    let is_command_line =
        args.is_empty() && command.contains(char::is_whitespace) && !is_program(&command);
    let mut words = if is_command_line {
        shell_words::split(&command).unwrap_or_default()
    } else {
        vec![command]
    };
    words.extend(args.into_iter().map(|arg| arg.0));
    words
        .iter()
        .map(|word| Template(expand_home(word)))
        .collect()
}

/// Whether `name` is a file, either as a path or in a folder of `PATH`.
fn is_program(name: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    Path::new(name).is_file()
        || std::env::split_paths(&path).any(|folder| folder.join(name).is_file())
}

/// Reads the keys of a remote server. Returns `None` if the entry has no usable `url`.
fn read_remote(keys: &mut Keys, kind: Option<TransportType>) -> Option<Remote> {
    let url = keys.get("url", "The address of a remote server.");
    let headers = keys
        .get("headers", "Headers sent with each request to it.")
        .unwrap_or_default();
    let oauth = keys
        .get("oauth", "True, or how to get OAuth tokens for it.")
        .flatten();
    let tls = keys.get(
        "tls",
        "Its authority, and the certificate that the proxy shows it.",
    );
    let kind = kind.map(|kind| {
        if kind == TransportType::Sse {
            RemoteKind::Sse
        } else {
            RemoteKind::Http
        }
    });
    Some(Remote {
        url: url?,
        headers,
        kind,
        oauth,
        tls,
    })
}
