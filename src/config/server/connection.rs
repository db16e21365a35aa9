//! How a server is started or reached. Changing any of these settings ends the server's sessions.

use std::path::Path;

use http::HeaderName;
use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use url::Url;

use crate::config::read::node::Node;
use crate::config::read::reader::{Context, Keys, Setting};
use crate::config::read::template::{CallerVariable, Template};
use crate::config::read::values::{keywords, setting};
use crate::config::{InvalidValue, OAuth, Program, Remote, RemoteKind, WorkspaceLayout};
use crate::wire::Json;

/// The part of a server's entry that is needed to open a connection.
#[derive(Clone, PartialEq)]
pub struct ConnectionConfig {
    pub endpoint: Endpoint,
    pub protocol: Protocol,
    /// At least as fine as the entry's variables need, whatever its `isolation` says.
    pub isolation: Isolation,
    /// Whether its sessions keep nothing from one call to the next, so that any may serve any call.
    pub is_stateless: bool,
    pub client_capabilities: Option<Json>,
    /// Each comes after those that its own path needs.
    pub caller_variables: Vec<CallerVariable>,
    /// Whether it needs a caller's own values or tokens. The proxy can't reach it by itself then.
    pub is_template: bool,
}

/// Where a server is: in a program that the proxy starts, or at a URL.
#[derive(Clone, PartialEq)]
pub enum Endpoint {
    Program(Box<Program>),
    Remote(Box<Remote>),
}

/// The value of an entry's `type` key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TransportType {
    Stdio,
    Http,
    Sse,
}
keywords!(TransportType { "stdio" => Stdio, "http" => Http, "sse" => Sse });

impl TransportType {
    fn remote_kind(self) -> RemoteKind {
        match self {
            Self::Sse => RemoteKind::Sse,
            Self::Http | Self::Stdio => RemoteKind::Http,
        }
    }
}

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
    /// Like `User`, which for windows is also by folder.
    Project,
    #[default]
    Thread,
    Client,
}
keywords!(Isolation { "shared" => Shared, "user" => User, "project" => Project, "thread" => Thread, "client" => Client });

impl Isolation {
    /// A session that holds something of a user's is that user's, to be counted and closed with her.
    fn needed_for(variable: &CallerVariable) -> Self {
        match variable {
            CallerVariable::Tenant | CallerVariable::File(_) => Self::Shared,
            CallerVariable::User | CallerVariable::Header(_) | CallerVariable::Secret(_) => {
                Self::User
            }
            CallerVariable::Thread => Self::Thread,
        }
    }
}

impl Endpoint {
    fn caller_variables(&self) -> Vec<CallerVariable> {
        fn collect(template: &Template, found: &mut Vec<CallerVariable>) {
            for variable in template.caller_variables() {
                if let CallerVariable::File(path) = variable {
                    collect(path, found);
                }
                if !found.contains(variable) {
                    found.push(variable.clone());
                }
            }
        }
        let mut found = Vec::new();
        let add = |template| collect(template, &mut found);
        match self {
            Self::Program(program) => program.templates().for_each(add),
            Self::Remote(remote) => remote.templates().for_each(add),
        }
        found
    }
}

impl ConnectionConfig {
    /// The headers of a client's request that the entry's variables read.
    pub fn variable_headers(&self) -> impl Iterator<Item = &HeaderName> {
        self.caller_variables
            .iter()
            .filter_map(|variable| match variable {
                CallerVariable::Header(name) => Some(name),
                _ => None,
            })
    }

    pub fn oauth(&self) -> Option<&OAuth> {
        self.remote()?.oauth.as_ref()
    }

    pub fn program(&self) -> Option<&Program> {
        match &self.endpoint {
            Endpoint::Program(program) => Some(program),
            Endpoint::Remote(_) => None,
        }
    }

    /// Set if each of its sessions runs in a workspace.
    pub fn workspaces(&self) -> Option<&WorkspaceLayout> {
        self.program()?.workspaces.as_ref()
    }

    /// Whether its calls are spread over several processes.
    pub fn is_stateless_program(&self) -> bool {
        self.is_stateless && self.program().is_some()
    }

    pub fn is_sandboxed(&self) -> bool {
        self.program().is_some_and(|it| it.sandbox.is_some())
    }

    /// Whether no two users share a session.
    pub fn is_per_user(&self) -> bool {
        self.isolation >= Isolation::User
    }

    /// A hash of the connection, with the first of the `swapped` folders taken for the second.
    pub(in crate::config) fn fingerprint(&self, swapped: Option<[&Path; 2]>) -> String {
        let endpoint = match &self.endpoint {
            Endpoint::Program(program) => {
                let root = program.workspaces.as_ref().map(|it| it.root.clone());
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
                let headers = remote.headers.iter();
                let headers =
                    Vec::from_iter(headers.map(|(name, it)| (name.as_str(), it.as_bytes())));
                let oauth = remote.oauth.as_ref().map(OAuth::fingerprint);
                let urls = Vec::from_iter(remote.urls().map(Url::as_str));
                json!([urls.join(" "), headers, remote.kind, oauth])
            }
        };
        let declared = self.client_capabilities.as_ref().map(Json::text);
        let mut identity = json!([endpoint, self.protocol, self.isolation, declared]).to_string();
        if let Some(folders) = swapped {
            let [from, to] = folders.map(|folder| json!(folder.to_string_lossy()).to_string());
            identity = identity.replace(from.trim_matches('"'), to.trim_matches('"'));
        }
        hex::encode(Sha256::digest(identity))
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

/// MCP's client capabilities, each of which is an object.
struct Capabilities(Json);

setting!(Capabilities, {"type": "object", "additionalProperties": {"type": "object"}}, |node, _| {
    if !node.is_table() || node.entries().iter().any(|entry| !entry.node.is_table()) {
        return Err(r#"expected an object of objects, such as {"sampling": {"tools": {}}}"#.into());
    }
    Ok(Capabilities(Json::of(&node.to_json())))
});

/// The connection keys of an entry, before they are checked against each other.
pub struct ConnectionKeys {
    kind: Option<TransportType>,
    pub program: Option<Program>,
    pub remote: Option<Remote>,
    protocol: Protocol,
    isolation: Option<Isolation>,
    is_stateless: bool,
    is_for_window: bool,
    client_capabilities: Option<Json>,
}

impl ConnectionKeys {
    pub fn read(keys: &mut Keys) -> Self {
        let kind = keys.get(
            "type",
            "The transport. Default: stdio for `command`; for `url`, http and then sse.",
        );
        Self {
            kind,
            program: Program::read(keys),
            remote: Remote::read(keys, kind.map(TransportType::remote_kind)),
            protocol: keys
                .get("protocol", "Pins the server's era. Default: auto.")
                .unwrap_or_default(),
            client_capabilities: keys
                .get::<Capabilities>(
                    "clientCapabilities",
                    "What a shared session declares. Default: elicitation, sampling and Apps.",
                )
                .map(|capabilities| capabilities.0),
            isolation: keys.get(
                "isolation",
                "How much of a scope keys a session. Default: thread, or shared if it is stateless.",
            ),
            is_stateless: keys
                .get(
                    "stateless",
                    "It keeps nothing between calls, so that a few processes can serve everyone.",
                )
                .unwrap_or(false),
            is_for_window: keys.context.variables.window.is_some(),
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
                if program.templates().any(Template::needs_workspace) && workspaces.is_none() {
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
        let caller_variables = endpoint.caller_variables();
        let has_user_tokens = matches!(&endpoint, Endpoint::Remote(remote) if remote.oauth.as_ref().is_some_and(|oauth| oauth.per_user));
        let needed = caller_variables
            .iter()
            .map(Isolation::needed_for)
            .chain(has_user_tokens.then_some(Isolation::User));
        // A stateless server still works on its workspace, or on its window's folder.
        let has_workspaces = matches!(&endpoint, Endpoint::Program(it) if it.workspaces.is_some());
        let isolation = self.isolation.unwrap_or(match self.is_stateless {
            true if !has_workspaces && self.is_for_window => Isolation::Project,
            true if !has_workspaces => Isolation::Shared,
            _ => Isolation::Thread,
        });
        Ok(ConnectionConfig {
            isolation: needed.fold(isolation, Isolation::max),
            is_stateless: self.is_stateless,
            is_template: has_user_tokens || !caller_variables.is_empty(),
            endpoint,
            caller_variables,
            protocol: self.protocol,
            client_capabilities: self.client_capabilities,
        })
    }
}
