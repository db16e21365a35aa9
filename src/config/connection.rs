//! How a server is started or reached. A change to any of it ends the server's sessions.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use http::HeaderMap;
use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use url::Url;

use super::env_file::EnvFile;
use super::node::Node;
use super::reader::{Context, Keys, Section, Setting};
use super::values::{Pairs, keywords, setting};
use super::variables::{Template, expand_home};
use super::{Globs, Secret};

#[derive(Clone, PartialEq)]
pub struct ConnectionConfig {
    pub endpoint: Endpoint,
    pub protocol: Protocol,
    pub isolation: Isolation,
}

#[derive(Clone, PartialEq)]
pub enum Endpoint {
    Program(Program),
    Remote(Box<Remote>),
}

#[derive(Clone, PartialEq)]
pub struct Program {
    pub command: Template,
    pub args: Vec<Template>,
    pub env: BTreeMap<String, Template>,
    pub cwd: Option<Template>,
    pub inherit_env: Globs,
    pub workspace_root: Option<PathBuf>,
}

#[derive(Clone, PartialEq)]
pub struct Remote {
    pub url: Url,
    pub headers: HeaderMap,
    /// `None` tries Streamable HTTP, then HTTP+SSE.
    pub kind: Option<RemoteKind>,
    pub oauth: Option<OAuth>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum RemoteKind {
    Http,
    Sse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Type {
    Stdio,
    Http,
    Sse,
}
keywords!(Type { "stdio" => Stdio, "http" => Http, "sse" => Sse });

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Protocol {
    #[default]
    Auto,
    Legacy,
    Modern,
}
keywords!(Protocol { "auto" => Auto, "legacy" => Legacy, "modern" => Modern });

/// How much of a caller's scope keys a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Isolation {
    Shared,
    User,
    #[default]
    Thread,
    Client,
}
keywords!(Isolation { "shared" => Shared, "user" => User, "thread" => Thread, "client" => Client });

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OAuth {
    pub grant: Grant,
    pub client_id: Option<String>,
    pub client_secret: Option<Secret>,
    pub client_metadata_url: Option<Url>,
    pub redirect_port: Option<u16>,
    pub token_url: Option<Url>,
    pub refresh_token: Option<Secret>,
    pub scope: Option<String>,
    pub audience: Option<String>,
    pub extra_token_params: Vec<(String, Secret)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grant {
    #[default]
    AuthorizationCode,
    ClientCredentials,
    RefreshToken,
}
keywords!(Grant {
    "authorization_code" => AuthorizationCode, "client_credentials" => ClientCredentials, "refresh_token" => RefreshToken
});

impl ConnectionConfig {
    /// Names this connection in the state store, without giving its secrets away.
    pub fn fingerprint(&self) -> String {
        let endpoint = match &self.endpoint {
            Endpoint::Program(it) => {
                let folders = [it.workspace_root.clone(), std::env::current_dir().ok()];
                let folders = folders.map(|folder| folder.map(|path| path.display().to_string()));
                json!([
                    it.command,
                    it.args,
                    it.env,
                    it.cwd,
                    it.inherit_env.patterns(),
                    folders
                ])
            }
            Endpoint::Remote(it) => {
                let headers: Vec<_> = it
                    .headers
                    .iter()
                    .map(|(name, value)| (name.as_str(), value.as_bytes()))
                    .collect();
                json!([
                    it.url.as_str(),
                    headers,
                    it.kind,
                    it.oauth.as_ref().map(OAuth::fingerprint)
                ])
            }
        };
        hex::encode(Sha256::digest(
            json!([endpoint, self.protocol, self.isolation]).to_string(),
        ))
    }

    pub fn remote(&self) -> Option<&Remote> {
        match &self.endpoint {
            Endpoint::Remote(remote) => Some(remote),
            Endpoint::Program(_) => None,
        }
    }

    /// As when a token rotates: the same server, reached with other headers.
    pub fn differs_only_in_headers(&self, other: &Self) -> bool {
        let mut same = self.clone();
        if let (Endpoint::Remote(mine), Some(theirs)) = (&mut same.endpoint, other.remote()) {
            mine.headers.clone_from(&theirs.headers);
        }
        same == *other
    }
}

impl OAuth {
    /// Covers what decides whose tokens these are, so tokens got under other settings aren't used.
    pub fn fingerprint(&self) -> String {
        let (token_url, seed) = (
            self.token_url.as_ref().map(Url::as_str),
            self.refresh_token.as_ref(),
        );
        let terms = json!([
            self.grant,
            self.client_id,
            token_url,
            seed.map(Secret::expose),
            self.scope,
            self.audience
        ]);
        hex::encode(Sha256::digest(terms.to_string()))
    }
}

impl Section for OAuth {
    fn read(keys: &mut Keys) -> Self {
        let port = keys.get::<usize>(
            "redirectPort",
            "A fixed loopback port for the sign-in's redirect.",
        );
        let extra = keys.get::<Pairs<Secret>>(
            "extraTokenParams",
            "More form fields for the token endpoint.",
        );
        let oauth = Self {
            grant: keys
                .get("grant", "How tokens are got. Default: authorization_code.")
                .unwrap_or_default(),
            client_id: keys.get(
                "clientId",
                "A client registered beforehand. Default: the proxy registers itself.",
            ),
            client_secret: keys.get("clientSecret", "That client's secret."),
            client_metadata_url: keys.get(
                "clientMetadataUrl",
                "A client ID metadata document, used where supported.",
            ),
            redirect_port: port.and_then(|port| port.try_into().ok()),
            token_url: keys.get("tokenUrl", "The token endpoint. Default: discovered."),
            refresh_token: keys.get(
                "refreshToken",
                "The first refresh token, for the refresh_token grant.",
            ),
            scope: keys.get(
                "scope",
                "Scopes, separated by spaces. Default: those the server asks for.",
            ),
            audience: keys.get("audience", "The `audience` that some providers need."),
            extra_token_params: extra.map(|pairs| pairs.0).unwrap_or_default(),
        };
        if port.is_some() && oauth.redirect_port.is_none() {
            keys.error("redirectPort", "`redirectPort` is at most 65535");
        }
        match oauth.grant {
            Grant::ClientCredentials if !keys.has("clientId") || !keys.has("clientSecret") => {
                keys.error(
                    "grant",
                    "the client_credentials grant needs `clientId` and `clientSecret`",
                );
            }
            Grant::RefreshToken if !keys.has("refreshToken") => {
                keys.error("grant", "the refresh_token grant needs `refreshToken`");
            }
            _ => {}
        }
        oauth
    }
}

setting!(Option<OAuth>, {"anyOf": [{"type": "boolean"}, (OAuth::schema())]}, |node, context| match node.flag() {
    Some(on) => Ok(on.then(OAuth::default)),
    None => <OAuth as Setting>::read(node, context).map(Some),
});

struct InheritEnv(Globs);

setting!(InheritEnv, {"anyOf": [{"type": "boolean"}, (Globs::schema())]}, |node, context| match node.flag() {
    Some(all) => Globs::new(if all { vec!["*".into()] } else { Vec::new() }).map(InheritEnv),
    None => Globs::read(node, context).map(InheritEnv),
});

/// The connection keys of an entry, before they are checked against each other.
pub(super) struct ConnectionKeys {
    kind: Option<Type>,
    pub program: Option<Program>,
    pub remote: Option<Remote>,
    protocol: Protocol,
    isolation: Isolation,
}

pub(super) const PROGRAM_KEYS: [&str; 5] = ["args", "env", "envFile", "cwd", "inheritEnv"];
pub(super) const REMOTE_KEYS: [&str; 2] = ["headers", "oauth"];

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
            isolation: keys
                .get(
                    "isolation",
                    "How much of a scope keys a session. Default: thread.",
                )
                .unwrap_or_default(),
        }
    }

    pub fn type_name(&self) -> Option<&'static str> {
        match (self.kind, &self.program, &self.remote) {
            (Some(Type::Stdio), ..) | (None, Some(_), _) => Some("stdio"),
            (Some(Type::Sse), ..) => Some("sse"),
            (Some(Type::Http), ..) | (None, _, Some(_)) => Some("http"),
            (None, None, None) => None,
        }
    }

    pub fn finish(self, workspace_root: Option<&Path>) -> Result<ConnectionConfig, &'static str> {
        let endpoint = match (self.kind, self.program, self.remote) {
            (None, Some(_), Some(_)) => return Err("give `command` or `url`, not both"),
            (None | Some(Type::Stdio), Some(program), _) => {
                let program = Program {
                    workspace_root: workspace_root.map(Path::to_owned),
                    ..program
                };
                let mut templates = program
                    .args
                    .iter()
                    .chain(program.env.values())
                    .chain(&program.cwd);
                let needs_workspace =
                    program.command.needs_workspace() || templates.any(Template::needs_workspace);
                if needs_workspace && workspace_root.is_none() {
                    return Err("${workspace} needs `sidecar.workspaces.root`");
                }
                Endpoint::Program(program)
            }
            (Some(Type::Sse), ..) if self.protocol == Protocol::Modern => {
                return Err("`type` sse has no modern era; remove `protocol`");
            }
            (None | Some(Type::Http | Type::Sse), _, Some(remote)) => {
                Endpoint::Remote(Box::new(remote))
            }
            (Some(Type::Stdio), None, _) => return Err("`type` stdio needs a `command`"),
            (Some(_), _, None) => return Err("this `type` needs a `url`"),
            (None, None, None) => return Err("give a `command` to start or a `url` to reach"),
        };
        Ok(ConnectionConfig {
            endpoint,
            protocol: self.protocol,
            isolation: self.isolation,
        })
    }
}

fn read_program(keys: &mut Keys) -> Option<Program> {
    let command: Option<Template> = keys.get("command", "The program of a stdio server.");
    let args: Vec<Template> = keys.get("args", "Its arguments.").unwrap_or_default();
    let from_file =
        keys.get::<EnvFile>("envFile", "A file of NAME=value lines; `env` wins over it.");
    let given = keys.get::<Pairs<Template>>("env", "Its environment variables.");
    let cwd = keys.get::<Template>("cwd", "Its working folder.");
    let inherit = keys.get::<InheritEnv>(
        "inheritEnv",
        "True, or globs: variables of the proxy that it also gets.",
    );

    let env: BTreeMap<_, _> = from_file
        .map(|it| it.0)
        .into_iter()
        .chain(given.map(|it| it.0))
        .flatten()
        .collect();
    if env
        .keys()
        .any(|name| name.is_empty() || name.contains(['=', '\0']))
    {
        keys.error("env", "a name in `env` is empty or has an = in it");
    }
    let variables = &mut keys.context.variables;
    env.iter()
        .filter(|(name, _)| *name != "PATH")
        .for_each(|(_, value)| variables.secrets.add(&value.0));
    let cwd = cwd.map(|cwd| {
        if cwd.needs_workspace() {
            cwd
        } else {
            Template::literal(&variables.locate(&cwd.0).to_string_lossy())
        }
    });

    let command = expand_home(command?.0.trim());
    let is_a_line =
        args.is_empty() && command.contains(char::is_whitespace) && !is_program(&command);
    let words = if is_a_line {
        shell_words::split(&command).unwrap_or_default()
    } else {
        vec![command]
    };
    let mut words = words
        .into_iter()
        .chain(args.into_iter().map(|arg| arg.0))
        .map(|word| Template(expand_home(&word)));
    let Some(command) = words.next().filter(|command| !command.0.is_empty()) else {
        keys.error("command", "`command` is empty or has an unclosed quote");
        return None;
    };
    let args: Vec<Template> = words.collect();
    variables
        .secrets
        .add_arguments(args.iter().map(|arg| arg.0.as_str()));
    let inherit_env = inherit.map(|it| it.0).unwrap_or_default();
    Some(Program {
        command,
        args,
        env,
        cwd,
        inherit_env,
        workspace_root: None,
    })
}

fn is_program(name: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    Path::new(name).is_file()
        || std::env::split_paths(&path).any(|folder| folder.join(name).is_file())
}

fn read_remote(keys: &mut Keys, kind: Option<Type>) -> Option<Remote> {
    let url = keys.get("url", "The address of a remote server.");
    let headers = keys
        .get("headers", "Headers sent with each request to it.")
        .unwrap_or_default();
    let oauth = keys
        .get("oauth", "True, or how to get OAuth tokens for it.")
        .flatten();
    let kind = kind.map(|kind| {
        if kind == Type::Sse {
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
    })
}
