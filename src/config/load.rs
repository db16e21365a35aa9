//! Loads a whole file.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use serde_json::json;

use super::dialect::{self, Dialect};
use super::node::{Entry, Node, Value, fold};
use super::problem::Problem;
use super::reader::{Context, Setting};
use super::server::Draft;
use super::settings::SECTION;
use super::variables::{Mode, Variables, own_path};
use super::{Endpoint, Origin, ServerConfig, Settings, Sources, misplaced, syntax};

pub struct Config {
    pub settings: Arc<Settings>,
    /// In the file's order, the disabled and the broken included.
    pub servers: Vec<Arc<ServerConfig>>,
    /// Located reports of what took single servers out.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

/// Why nothing of a file can be used, with everything else that is wrong with it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// Why an entry from the admin API isn't accepted.
#[derive(Debug, thiserror::Error)]
pub enum ApiEntryError {
    #[error("{0}")]
    Invalid(String),
    #[error("command: the admin API may start programs only with `sidecar.adminMayRunCommands`")]
    Command,
}

impl Config {
    /// `sources` is filled even on failure, so that a mended file is noticed.
    pub fn load(path: &Path, sources: &mut Sources) -> Result<Self, ConfigError> {
        let unreadable = |error| {
            ConfigError(format!(
                "{}: can't read the config: {error}",
                path.display()
            ))
        };
        Self::parse(path, &sources.read(path).map_err(unreadable)?, sources)
    }

    pub fn parse(path: &Path, bytes: &[u8], sources: &mut Sources) -> Result<Self, ConfigError> {
        let text = syntax::decode(bytes)
            .map_err(|(text, problem)| ConfigError(problem.render(path, &text)))?;
        let is_toml = path
            .extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("toml"));
        let root = syntax::parse(&text, is_toml)
            .map_err(|problem| ConfigError(problem.render(path, &text)))?;

        let absolute = std::path::absolute(path).unwrap_or(path.into());
        let (folder, inputs) = (dialect::project_folder(&absolute), dialect::inputs(&root));
        let variables = Variables {
            folder,
            inputs,
            sources: std::mem::take(sources),
            ..Variables::default()
        };
        let mut context = Context::new(variables);
        let settings = read_settings(&root, &mut context);
        let (section, entries) = dialect::find_servers(&root, &mut context);
        misplaced::report(&root, &entries, &mut context);
        let dialect = Dialect::detect(&absolute, section, &entries);
        let mut problems = std::mem::take(&mut context.problems);
        let is_usable = !problems.iter().any(|problem| problem.is_error);

        context.variables.mode = if dialect.has_inline_variables() {
            Mode::ResolveInline
        } else {
            Mode::Resolve
        };
        let mut servers: Vec<Arc<ServerConfig>> = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let is_namesake = |other: &&Entry| other.key.trim() == entry.key.trim();
            if entries[..index].iter().any(|other| is_namesake(&other)) {
                continue;
            }
            let server = context.within(&entry.key, |context| {
                if let Some(again) = entries[index + 1..].iter().find(is_namesake) {
                    context.error(again.at, "another server has this name; rename one of them");
                }
                let native = dialect.translate(entry, &root, context)?;
                let server = ServerConfig::read(&native, Origin::File, &settings, context);
                let is_own = starts_proxy_on(&server, &absolute);
                if is_own {
                    context.warn(
                        entry.at,
                        "skipped, because it would start this proxy on this same file",
                    );
                }
                (!is_own).then_some(server)
            });
            servers.extend(server.map(Arc::new));
            problems.append(&mut context.problems);
        }
        *sources = context.variables.sources;

        let (errors, warnings) = render(problems, path, &text);
        if is_usable {
            Ok(Self {
                settings: Arc::new(settings),
                servers,
                errors,
                warnings,
            })
        } else {
            Err(ConfigError(errors.join("\n")))
        }
    }

    /// Leaves out the entries that point at the proxy's own address, as a client's file may have.
    pub fn skip_servers_at(&mut self, address: SocketAddr) {
        for server in self
            .servers
            .extract_if(.., |server| server.points_at(address))
        {
            self.warnings.push(format!(
                "{}: skipped, because its URL is this proxy's own",
                server.name
            ));
        }
    }
}

/// Errors, then warnings, each in the file's order.
fn render(mut problems: Vec<Problem>, path: &Path, text: &str) -> (Vec<String>, Vec<String>) {
    // Rendering one scans the file, and nobody reads more than this.
    const MAX_SHOWN: usize = 200;
    problems.sort_by_key(|problem| problem.at);
    let show = |is_error| {
        let chosen = problems
            .iter()
            .filter(move |problem| problem.is_error == is_error);
        chosen
            .take(MAX_SHOWN)
            .map(|problem| problem.render(path, text))
            .collect()
    };
    (show(true), show(false))
}

fn read_settings(root: &Node, context: &mut Context) -> Settings {
    let mut sections = root.entries().iter();
    let given = sections.find(|entry| entry.is(SECTION) && !entry.node.is_null());
    if let Some(again) = sections.find(|entry| entry.is(SECTION)) {
        context.error(again.at, format!("`{SECTION}` is given twice; merge them"));
    }
    context.strict = true;
    let settings = given.and_then(|entry| context.read(SECTION, &entry.node));
    context.strict = false;
    let empty = Node {
        at: 0,
        value: Value::Table(Vec::new()),
    };
    settings
        .or_else(|| context.read(SECTION, &empty))
        .expect("an empty section is valid")
}

fn starts_proxy_on(server: &ServerConfig, config: &Path) -> bool {
    let Some(Endpoint::Program(program)) = server.connection().map(|it| &it.endpoint) else {
        return false;
    };
    let args: Vec<&str> = program.args.iter().map(|arg| arg.0.as_str()).collect();
    let named =
        args.iter()
            .enumerate()
            .find_map(|(at, arg)| match arg.strip_prefix("--config")? {
                "" => args.get(at + 1).copied(),
                joined => joined.strip_prefix('='),
            });
    let named = named
        .or(program
            .env
            .get("MCP_SIDECAR_CONFIG")
            .map(|it| it.0.as_str()))
        .unwrap_or("proxy-config.json");
    let folder = program.cwd.as_ref().map_or("", |cwd| &cwd.0);
    let is_same = Path::new(folder)
        .join(named)
        .canonicalize()
        .is_ok_and(|it| config.canonicalize().ok() == Some(it));
    let is_proxy = program.command.0.ends_with(env!("CARGO_PKG_NAME"))
        || own_path().is_ok_and(|own| own == *program.command.0);
    is_same && args.contains(&"serve") && is_proxy
}

impl ServerConfig {
    /// Whether it is reached at the address on which the proxy listens.
    pub fn points_at(&self, address: SocketAddr) -> bool {
        let url = self
            .connection()
            .and_then(|connection| connection.remote())
            .map(|remote| &remote.url);
        let host = url
            .filter(|url| url.port() == Some(address.port()))
            .and_then(|url| url.host_str());
        host.is_some_and(
            |host| match host.trim_matches(['[', ']']).parse::<IpAddr>() {
                Ok(ip) => ip == address.ip() || (ip.is_loopback() && address.ip().is_unspecified()),
                Err(_) => host == "localhost",
            },
        )
    }

    /// Reads an entry that came through the admin API. It is `Broken` if it is invalid.
    pub fn from_api(
        name: &str,
        keys: &serde_json::Value,
        settings: &Settings,
    ) -> (Self, Option<ApiEntryError>) {
        let entry = Entry {
            key: name.into(),
            at: 0,
            node: keys.into(),
        };
        let mut context = Context::new(Variables {
            mode: Mode::Refuse,
            ..Variables::default()
        });
        context.strict = true;
        let mut allowed = entry.clone();
        if let Value::Table(entries) = &mut allowed.node.value {
            for entry in entries.extract_if(.., |it| {
                (it.is("envFile") || it.is("inheritEnv")) && !it.node.is_null()
            }) {
                context.error(0, format!("{}: not allowed in the admin API", entry.key));
            }
        }
        let may_not_run = entry.node.get("command").is_some() && !settings.admin_may_run_commands;
        if may_not_run {
            context.error(0, ApiEntryError::Command.to_string());
        }
        let server = Self::read(&allowed, Origin::Api, settings, &mut context);
        let refusal = server.error().map(|why| {
            if may_not_run {
                ApiEntryError::Command
            } else {
                ApiEntryError::Invalid(why.into())
            }
        });
        (server, refusal)
    }
}

/// The spelling that the docs use for a server's key.
pub fn native_key(key: &str) -> Option<String> {
    Draft::schema()["properties"]
        .as_object()?
        .keys()
        .find(|native| fold(native) == fold(key))
        .cloned()
}

/// The JSON Schema of the native shape.
pub fn schema() -> serde_json::Value {
    let mut sidecar = Settings::schema();
    sidecar["properties"]["defaults"] =
        json!({"$ref": "#/$defs/server", "description": "Server keys for every server."});
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "mcp-sidecar configuration",
        "type": "object",
        "allowTrailingCommas": true,
        "allowComments": true,
        "properties": {
            "mcpServers": {"type": "object", "additionalProperties": {"$ref": "#/$defs/server"}},
            "sidecar": sidecar,
        },
        "$defs": {"server": Draft::schema()},
    })
}
