//! Loads a whole config file.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::dialect::{self, Dialect, File};
use super::read::node::{Entry, Node};
use super::read::problem::{ConfigError, Problem};
use super::read::reader::Context;
use super::read::syntax;
use super::read::template::Template;
use super::read::variables::{Mode, Variables, own_path};
use super::{
    ConnectionConfig, Origin, SECTION, ServerConfig, Settings, Sources, Wrapped, misplaced,
};
use crate::caller::Window;

/// A loaded config file.
pub struct Config {
    pub settings: Arc<Settings>,
    /// Every server in the file's order, including disabled and broken ones.
    pub servers: Vec<Arc<ServerConfig>>,
    /// The errors that each made a single server unusable, with their places in the file.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
    pub entries: Arc<Entries>,
}

/// The servers' entries as they are written, before any variable is resolved.
pub struct Entries {
    /// This is absolute.
    path: PathBuf,
    root: Node,
    dialect: Dialect,
    servers: Vec<Entry>,
}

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
        let (text, root) = syntax::read(path, bytes)?;
        let absolute = std::path::absolute(path).unwrap_or(path.into());
        let mut context = Context::new(variables_of(&absolute, &root, std::mem::take(sources)));
        let settings = read_settings(&root, &mut context);
        let file = File {
            path: &absolute,
            root: &root,
        };
        let (section, entries) = dialect::find_servers(file, &mut context);
        misplaced::report(&root, &entries, &mut context);
        let dialect = Dialect::detect(file, section, &entries);
        let mut problems = std::mem::take(&mut context.problems);
        // An error so far concerns the whole file. Later errors each affect only one server.
        let is_usable = !problems.iter().any(|problem| problem.is_error);

        let entries = Arc::new(Entries {
            path: absolute,
            root,
            dialect,
            servers: entries,
        });
        context.variables.skips_pipes = context.variables.sources.is_for_windows;
        let servers = entries.read(|_| true, &settings, &mut context, &mut problems);
        *sources = context.variables.sources;

        let (errors, warnings) = render(problems, path, &text);
        if is_usable {
            Ok(Self {
                settings: Arc::new(settings),
                servers,
                errors,
                warnings,
                entries,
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

impl Entries {
    /// The servers that `is_wanted` picks by name, as they are for one window. A command that the
    /// window wraps takes the place of the file's. `sources` gets the files that they name.
    pub fn read_for(
        &self,
        window: &Arc<Window>,
        wrapped: Option<&Wrapped>,
        is_wanted: impl Fn(&str) -> bool,
        settings: &Settings,
        sources: &mut Sources,
    ) -> Vec<Arc<ServerConfig>> {
        let mut variables = variables_of(&self.path, &self.root, std::mem::take(sources));
        variables.window = Some(window.clone());
        let mut context = Context::new(variables);
        let mut servers = match wrapped {
            None => self.read(is_wanted, settings, &mut context, &mut Vec::new()),
            Some(wrapped) if !is_wanted(&wrapped.name) => Vec::new(),
            Some(wrapped) => vec![wrapped.read(window, settings, &mut context).into()],
        };
        *sources = context.variables.sources;
        servers.retain(|server| server.serves_folder(&window.folder));
        servers
    }

    /// Translates and reads each entry. Problems are moved from `context` to `problems` after each,
    /// so that the next starts with none.
    fn read(
        &self,
        is_wanted: impl Fn(&str) -> bool,
        settings: &Settings,
        context: &mut Context,
        problems: &mut Vec<Problem>,
    ) -> Vec<Arc<ServerConfig>> {
        context.variables.mode = match self.dialect.has_inline_variables() {
            true => Mode::ResolveInline,
            false => Mode::Resolve,
        };
        let mut servers = Vec::new();
        for (index, entry) in self.servers.iter().enumerate() {
            let name = entry.key.trim();
            let has_same_name = |other: &Entry| other.key.trim() == name;
            if !is_wanted(name) || self.servers[..index].iter().any(has_same_name) {
                continue;
            }
            let duplicate = self.servers[index + 1..]
                .iter()
                .find(|it| has_same_name(it));
            let server = context.within(&entry.key, |context| {
                if let Some(Entry { at, .. }) = duplicate {
                    context.error(*at, "another server has this name; rename one of them");
                }
                self.read_one(entry, settings, context)
            });
            servers.extend(server.map(Arc::new));
            problems.append(&mut context.problems);
        }
        servers
    }

    fn read_one(
        &self,
        entry: &Entry,
        settings: &Settings,
        context: &mut Context,
    ) -> Option<ServerConfig> {
        let file = File {
            path: &self.path,
            root: &self.root,
        };
        let mut native = self.dialect.translate(entry, file, context)?;
        dialect::scoped_rules::apply(&mut native, &self.root, context);
        let server = ServerConfig::read(&native, Origin::File, settings, context);
        if starts_proxy_on(&server, &self.path) {
            context.warn(
                entry.at,
                "skipped, because it would start this proxy on this same file",
            );
            return None;
        }
        Some(server)
    }
}

/// The config of the background proxy, and of the commands that work with it.
pub fn default_path() -> Option<PathBuf> {
    let from_environment = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let base = from_environment.filter(|path| path.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".config")))?;
    Some(base.join(env!("CARGO_PKG_NAME")).join("config.json"))
}

fn variables_of(path: &Path, root: &Node, sources: Sources) -> Variables {
    let folder = dialect::project_folder(path);
    // Such a file is for every project, and must not give a server the whole home folder.
    let real_path = |path: &Path| path.canonicalize().unwrap_or(path.into());
    let is_global = std::env::home_dir().is_some_and(|home| real_path(&home) == real_path(&folder))
        || default_path().as_deref() == Some(path);
    let workspace_folder = match is_global {
        true => std::env::current_dir().unwrap_or_default(),
        false => folder.clone(),
    };
    Variables {
        folder,
        workspace_folder,
        inputs: dialect::inputs(root),
        sources,
        ..Variables::default()
    }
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
    let settings = settings.or_else(|| context.read(SECTION, &Node::table(Vec::new())));
    settings.expect("an empty section is valid")
}

/// Whether `server` would start this proxy on the file `config`, which would recurse without end.
fn starts_proxy_on(server: &ServerConfig, config: &Path) -> bool {
    let Some(program) = server.connection().and_then(ConnectionConfig::program) else {
        return false;
    };
    let args: Vec<&str> = program.args.iter().filter_map(Template::as_text).collect();
    let from_env = program
        .env
        .get("MCP_SIDECAR_CONFIG")
        .and_then(Template::as_text);
    let default = match args.contains(&"attach") {
        true => default_path().unwrap_or_default(),
        false => "proxy-config.json".into(),
    };
    let file = config_argument(&args)
        .or(from_env)
        .map_or(default, PathBuf::from);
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
    is_same_file && is_proxy && (args.contains(&"serve") || args.contains(&"attach"))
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
    /// Whether any of the server's URLs points at `address`, on which the proxy listens.
    pub fn points_at(&self, address: SocketAddr) -> bool {
        let remote = self.connection().and_then(|connection| connection.remote());
        remote.is_some_and(|remote| remote.urls().any(|url| leads_to(url, address)))
    }
}

fn leads_to(url: &url::Url, address: SocketAddr) -> bool {
    let host = url.host_str().unwrap_or_default();
    let has_same_host = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => ip == address.ip() || (ip.is_loopback() && address.ip().is_unspecified()),
        Err(_) => host == "localhost",
    };
    has_same_host && url.port() == Some(address.port())
}
