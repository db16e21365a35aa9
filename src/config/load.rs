//! Loads a whole config file.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use serde_json::json;

use super::SECTION;
use super::dialect::{self, Dialect, File};
use super::node::{Entry, Node, Value, normalize_key};
use super::problem::Problem;
use super::reader::{Context, Setting};
use super::server::Draft;
use super::template::Template;
use super::variables::{Mode, Variables, own_path};
use super::{Endpoint, Origin, ServerConfig, Settings, Sources, misplaced, syntax};

/// A loaded config file.
pub struct Config {
    pub settings: Arc<Settings>,
    /// Every server in the file's order, including disabled and broken ones.
    pub servers: Vec<Arc<ServerConfig>>,
    /// The errors that each made a single server unusable, with their places in the file.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

/// The reason that a whole file is unusable. The message also lists the file's other errors.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl Config {
    /// Reads and parses the file at `path`. `sources` is filled even on failure, so that a later
    /// fix to the file is noticed.
    pub fn load(path: &Path, sources: &mut Sources) -> Result<Self, ConfigError> {
        let unreadable = |error| {
            ConfigError(format!(
                "{}: can't read the config: {error}",
                path.display()
            ))
        };
        let bytes = sources.read(path).map_err(unreadable)?;
        Self::parse(path, &bytes, sources)
    }

    /// Parses `bytes` as the content of `path`. Files that the config refers to are added to
    /// `sources`.
    pub fn parse(path: &Path, bytes: &[u8], sources: &mut Sources) -> Result<Self, ConfigError> {
        let text = syntax::decode(bytes)
            .map_err(|(text, problem)| ConfigError(problem.render(path, &text)))?;
        let is_toml = path
            .extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("toml"));
        let root = syntax::parse(&text, is_toml)
            .map_err(|problem| ConfigError(problem.render(path, &text)))?;

        let absolute = std::path::absolute(path).unwrap_or(path.into());
        let variables = Variables {
            folder: dialect::project_folder(&absolute),
            inputs: dialect::inputs(&root),
            sources: std::mem::take(sources),
            ..Variables::default()
        };
        let mut context = Context::new(variables);
        let settings = read_settings(&root, &mut context);
        let (section, entries) = dialect::find_servers(&root, &mut context);
        misplaced::report(&root, &entries, &mut context);
        let file = File {
            path: &absolute,
            root: &root,
        };
        let dialect = Dialect::detect(file, section, &entries);
        let mut problems = std::mem::take(&mut context.problems);
        // An error so far concerns the whole file. Later errors each affect only one server.
        let is_usable = !problems.iter().any(|problem| problem.is_error);

        context.variables.mode = if dialect.has_inline_variables() {
            Mode::ResolveInline
        } else {
            Mode::Resolve
        };
        let servers = read_servers(
            &entries,
            dialect,
            file,
            &settings,
            &mut context,
            &mut problems,
        );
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

    /// Removes the servers that point at the proxy's own address. A file that is shared with a
    /// client may have such an entry.
    pub fn skip_servers_at(&mut self, address: SocketAddr) {
        let skipped = self
            .servers
            .extract_if(.., |server| server.points_at(address));
        for server in skipped {
            self.warnings.push(format!(
                "{}: skipped, because its URL is this proxy's own",
                server.name
            ));
        }
    }
}

/// Translates and reads each server's entry. Problems are moved from `context` to `problems` after
/// each entry, so that the next entry starts with none.
fn read_servers(
    entries: &[Entry],
    dialect: Dialect,
    file: File,
    settings: &Settings,
    context: &mut Context,
    problems: &mut Vec<Problem>,
) -> Vec<Arc<ServerConfig>> {
    let mut servers = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let has_same_name = |other: &&Entry| other.key.trim() == entry.key.trim();
        if entries[..index].iter().any(|other| has_same_name(&other)) {
            continue;
        }
        let server = context.within(&entry.key, |context| {
            if let Some(duplicate) = entries[index + 1..].iter().find(has_same_name) {
                context.error(
                    duplicate.at,
                    "another server has this name; rename one of them",
                );
            }
            let native = dialect.translate(entry, file, context)?;
            let server = ServerConfig::read(&native, Origin::File, settings, context);
            if starts_proxy_on(&server, file.path) {
                context.warn(
                    entry.at,
                    "skipped, because it would start this proxy on this same file",
                );
                return None;
            }
            Some(server)
        });
        if let Some(server) = server {
            servers.push(Arc::new(server));
        }
        problems.append(&mut context.problems);
    }
    servers
}

/// Returns the rendered errors and the rendered warnings, each in the file's order.
fn render(mut problems: Vec<Problem>, path: &Path, text: &str) -> (Vec<String>, Vec<String>) {
    // Rendering a problem scans the file, and nobody reads more than this many.
    const MAX_SHOWN: usize = 200;
    problems.sort_by_key(|problem| problem.at);
    let mut errors: Vec<String> = Vec::new();
    let mut warnings: Vec<String> = Vec::new();
    for problem in &problems {
        let shown = if problem.is_error {
            &mut errors
        } else {
            &mut warnings
        };
        if shown.len() < MAX_SHOWN {
            shown.push(problem.render(path, text));
        }
    }
    (errors, warnings)
}

/// Reads the proxy's own section, or returns the defaults if the file has none that is readable.
fn read_settings(root: &Node, context: &mut Context) -> Settings {
    let mut sections = root.entries().iter();
    let given = sections.find(|entry| entry.is(SECTION) && !entry.node.is_null());
    if let Some(duplicate) = sections.find(|entry| entry.is(SECTION)) {
        context.error(
            duplicate.at,
            format!("`{SECTION}` is given twice; merge them"),
        );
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

/// Whether `server` would start this proxy on the file `config`, which would recurse without end.
fn starts_proxy_on(server: &ServerConfig, config: &Path) -> bool {
    let endpoint = server.connection().map(|connection| &connection.endpoint);
    let Some(Endpoint::Program(program)) = endpoint else {
        return false;
    };
    let args: Vec<&str> = program.args.iter().filter_map(Template::as_text).collect();
    let from_env = program
        .env
        .get("MCP_SIDECAR_CONFIG")
        .and_then(Template::as_text);
    let file = config_argument(&args)
        .or(from_env)
        .unwrap_or("proxy-config.json");
    let folder = program
        .cwd
        .as_ref()
        .and_then(Template::as_text)
        .unwrap_or_default();
    let is_same_file = Path::new(folder)
        .join(file)
        .canonicalize()
        .is_ok_and(|path| config.canonicalize().ok() == Some(path));
    let command = program.command.to_string();
    let is_proxy =
        command.ends_with(env!("CARGO_PKG_NAME")) || own_path().is_ok_and(|own| own == *command);
    is_same_file && args.contains(&"serve") && is_proxy
}

/// The value of `--config FILE` or `--config=FILE`.
fn config_argument<'a>(args: &[&'a str]) -> Option<&'a str> {
    for (index, &arg) in args.iter().enumerate() {
        if arg == "--config" {
            return args.get(index + 1).copied();
        }
        if let Some(file) = arg.strip_prefix("--config=") {
            return Some(file);
        }
    }
    None
}

impl ServerConfig {
    /// Whether the server's URL points at `address`, on which the proxy listens.
    pub fn points_at(&self, address: SocketAddr) -> bool {
        let Some(remote) = self.connection().and_then(|connection| connection.remote()) else {
            return false;
        };
        if remote.url.port() != Some(address.port()) {
            return false;
        }
        let Some(host) = remote.url.host_str() else {
            return false;
        };
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => ip == address.ip() || (ip.is_loopback() && address.ip().is_unspecified()),
            Err(_) => host == "localhost",
        }
    }
}

/// The spelling that the docs use for a server's key.
pub fn native_key(key: &str) -> Option<String> {
    Draft::schema()["properties"]
        .as_object()?
        .keys()
        .find(|native| normalize_key(native) == normalize_key(key))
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
