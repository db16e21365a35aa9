//! The keys of one server's entry.

pub mod confirmation;
pub mod connection;
pub mod defaults;
pub mod env_file;
pub mod fill;
pub mod oauth;
pub mod pin;
pub mod program;
pub mod remote;
pub mod sandbox;
pub mod tool_override;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use self::confirmation::Confirmation;
use self::connection::ConnectionKeys;
use self::pin::Pin;
use self::tool_override::ToolOverride;
use super::read::node::Node;
use super::read::reader::{Context, Keys, Section, Setting};
use super::read::values::{ByteCount, Count, Pairs, Timeout, keywords, setting};
use super::{ConnectionConfig, Globs, NamedHeader, Redactor, dialect};
use crate::wire::ListKind;

const DAY_SECONDS: u64 = 24 * 3600;

/// One server's entry, with the defaults applied. Disabled and invalid entries have one too.
#[derive(PartialEq)]
pub struct ServerConfig {
    pub name: String,
    pub display_name: String,
    pub origin: Origin,
    /// Set for a server that exists only on one added profile.
    pub profile: Option<OwningProfile>,
    /// If set, only callers in one of these folders are served the server.
    pub projects: Option<Vec<PathBuf>>,
    /// Set if its program takes this folder, the proxy's own, for the client's project.
    pub project_folder: Option<Arc<Path>>,
    pub status: EntryStatus,
    pub summary: Summary,
    pub secrets: Redactor,
    /// A hash of the entry as it was written, to tell an edit from a mere reload.
    pub entry_hash: u64,
    /// Whether a file that the entry refers to could not be read or used.
    pub has_unusable_file: bool,
    pub required: bool,
    pub prefix: Option<String>,
    /// The proxy's `maxToolNameLength`.
    pub max_name_length: usize,
    pub allow_tools: Option<Globs>,
    pub deny_tools: Globs,
    pub rename_tools: HashMap<String, String>,
    pub override_tools: HashMap<String, ToolOverride>,
    pub confirmation: Option<Confirmation>,
    pub(super) expose: Option<Vec<Feature>>,
    pub connect_timeout: Duration,
    pub call_timeout: Duration,
    pub max_call_time: Duration,
    pub detach_after: Option<Duration>,
    pub idle_timeout: Duration,
    pub catalog_ttl: Duration,
    pub max_lifetime: Option<Duration>,
    pub max_concurrent_calls: usize,
    pub max_sessions: Option<usize>,
    pub max_memory_bytes: Option<u64>,
    pub warm: usize,
    pub on_reset: OnReset,
    pub forward_headers: Vec<NamedHeader>,
    pub path_parameters: Globs,
    pub pin: Pin,
}

#[derive(Clone, PartialEq)]
pub struct OwningProfile {
    pub name: Arc<str>,
    pub tenant: Option<Arc<str>>,
}

/// Where an entry came from: the config file, the admin API, or the command line of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    File,
    Api,
    Window,
}

/// Whether an entry can be used, and if so, how to connect to its server.
#[derive(PartialEq)]
pub enum EntryStatus {
    Enabled(Box<ConnectionConfig>),
    Disabled,
    /// The entry is invalid, for these reasons.
    Broken(String),
}

/// How the server is reached, with secrets masked so that the summary can be shown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, schemars::JsonSchema)]
pub struct Summary {
    #[serde(rename = "type")]
    pub kind: Option<&'static str>,
    pub command: Option<String>,
    pub args: Vec<String>,
    /// The first of `urls`.
    pub url: Option<String>,
    pub urls: Vec<String>,
}

/// What becomes of a caller's first call after its session was lost.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum OnReset {
    /// It runs, and its result has a notice, unless the tool is marked as destructive.
    #[default]
    Notice,
    Refuse,
}
keywords!(OnReset { "notice" => Notice, "refuse" => Refuse });

/// A kind of thing that a server offers, as named in `expose`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Feature {
    Tools,
    Prompts,
    Resources,
}
keywords!(Feature { "tools" => Tools, "prompts" => Prompts, "resources" => Resources });

/// The `prefix` key: the server's own name, no prefix, or a given text.
pub(super) enum Prefix {
    Name,
    None,
    Custom(String),
}

setting!(Prefix, {"type": ["string", "boolean"]}, |node, context| match node.flag() {
    Some(true) => Ok(Prefix::Name),
    Some(false) => Ok(Prefix::None),
    None => {
        let text = String::read(node, context)?;
        Ok(if text.is_empty() { Prefix::None } else { Prefix::Custom(text) })
    }
});

/// An entry whose keys have been read one by one. It has no name yet, and has not been checked as a
/// whole.
pub(super) struct Draft {
    pub config: ServerConfig,
    pub connection: ConnectionKeys,
    pub prefix: Prefix,
}

impl Section for Draft {
    fn read(keys: &mut Keys) -> Self {
        let connection = ConnectionKeys::read(keys);
        // `ServerConfig::read` uses the value. This call validates the key and declares it.
        keys.get::<bool>(
            "enabled",
            "False keeps the entry but not the server. Default: true.",
        );
        let prefix = keys.get(
            "prefix",
            "What its names start with, or false for nothing. Default: its name.",
        );
        let renames = keys.get::<Pairs<String>>(
            "renameTools",
            "From a tool's own name to the name after the prefix.",
        );
        let overrides = keys.get::<Pairs<ToolOverride>>(
            "overrideTools",
            "From a tool's own name to corrections of its definition.",
        );
        let projects = keys.get::<Vec<PathBuf>>(
            "projects",
            "Folders: only windows in one of them get it. Default: all.",
        );
        let real_path = |path: PathBuf| path.canonicalize().unwrap_or(path);
        // A window's sessions end with it, and its unused servers are seldom worth starting.
        let is_for_window = keys.context.variables.window.is_some();
        let config = ServerConfig {
            projects: projects.map(|folders| folders.into_iter().map(real_path).collect()),
            connect_timeout: read_timeout(
                keys,
                "connectTimeout",
                60,
                "For starting or connecting, the handshake, and each listing.",
            ),
            call_timeout: read_timeout(
                keys,
                "callTimeout",
                60,
                "Restarts on progress, and pauses while a user is being asked.",
            ),
            max_call_time: read_timeout(keys, "maxCallTime", 1800, "The absolute limit of a call."),
            detach_after: keys.get::<Timeout>("detachAfter", "A call that takes longer goes on, and the same call gets its result. Default: off.").map(|it| it.0),
            idle_timeout: read_timeout(
                keys,
                "idleTimeout",
                if is_for_window { 365 * DAY_SECONDS } else { 1800 },
                "An unused session is closed after this.",
            ),
            catalog_ttl: read_timeout(
                keys,
                "catalogTtl",
                if is_for_window { DAY_SECONDS } else { 3600 },
                "Older lists are refreshed behind the reply.",
            ),
            display_name: keys
                .get("displayName", "Its name for people. Default: its name.")
                .unwrap_or_default(),
            required: keys
                .get(
                    "required",
                    "The proxy is ready only while this server connects.",
                )
                .unwrap_or(false),
            allow_tools: keys.get(
                "allowTools",
                "Globs over its own tool names: only these are served.",
            ),
            deny_tools: keys
                .get("denyTools", "Globs over its own tool names: never served.")
                .unwrap_or_default(),
            rename_tools: renames.into_iter().flat_map(|pairs| pairs.0).collect(),
            override_tools: overrides.into_iter().flat_map(|pairs| pairs.0).collect(),
            confirmation: Confirmation::read(keys),
            expose: keys.get("expose", "Which of its features are served. Default: all."),
            max_concurrent_calls: keys
                .get("maxConcurrentCalls", "Per session. Default: 256.")
                .unwrap_or(256),
            max_sessions: keys.get(
                "maxSessions",
                "This server's sessions. Default: no limit of its own, or if it is stateless 8 for each instance.",
            ),
            max_memory_bytes: keys
                .get::<ByteCount>(
                    "maxMemoryBytes",
                    "A session that outgrows this is replaced between calls. Default: none.",
                )
                .map(|bytes| bytes.0),
            on_reset: keys
                .get(
                    "onReset",
                    "Whether the first call after a lost session runs with a notice, or is refused. Default: notice.",
                )
                .unwrap_or_default(),
            warm: keys
                .get::<Count>(
                    "warm",
                    "Started, unused sessions kept for new scopes, or the fewest that a stateless server has. Default: 0.",
                )
                .map_or(0, |count| count.0),
            max_lifetime: keys
                .get::<Timeout>(
                    "maxLifetime",
                    "An older session is closed when it is next idle. Default: none.",
                )
                .map(|lifetime| lifetime.0),
            forward_headers: keys
                .get("forwardHeaders", "Client headers passed on with each call.")
                .unwrap_or_default(),
            path_parameters: keys
                .get("pathParameters", "Globs over `parameter` or `tool.parameter`: more in which `mountAs` maps a path.")
                .unwrap_or_default(),
            pin: keys
                .get(
                    "pin",
                    "Withholds changed and new tools until they are approved. A list holds the approved tools' hashes.",
                )
                .unwrap_or_default(),
            // `ServerConfig::read` fills in the remaining fields.
            name: String::new(),
            origin: Origin::File,
            profile: None,
            max_name_length: 0,
            project_folder: None,
            status: EntryStatus::Disabled,
            summary: Summary::default(),
            secrets: Redactor::default(),
            entry_hash: 0,
            has_unusable_file: false,
            prefix: None,
        };
        for (foreign, native) in dialect::foreign_keys() {
            keys.translated(foreign, native);
        }
        Self {
            config,
            connection,
            prefix: prefix.unwrap_or(Prefix::Name),
        }
    }
}

/// Reads a timeout, and appends its default to the key's description in the schema.
fn read_timeout(
    keys: &mut Keys,
    key: &'static str,
    default_seconds: u64,
    description: &str,
) -> Duration {
    let default = Duration::from_secs(default_seconds);
    let description = format!(
        "{description} Default: {}.",
        humantime::format_duration(default)
    );
    keys.get::<Timeout>(key, &description)
        .map_or(default, |timeout| timeout.0)
}

impl ServerConfig {
    /// The name under which its lists, pins and tokens are stored. No server's own name has a
    /// control character, so that of a profile's server can't be mistaken for one.
    pub fn state_name(&self) -> String {
        match &self.profile {
            Some(profile) => format!("{}\n{}", profile.name, self.name),
            None => self.name.clone(),
        }
    }

    /// The reverse of [`Self::state_name`]: the added profile, if any, and the server.
    pub fn split_state_name(name: &str) -> (Option<&str>, &str) {
        let (profile, server) = name.split_once('\n').unzip();
        (profile, server.unwrap_or(name))
    }

    pub(super) fn serves_folder(&self, folder: &Path) -> bool {
        self.projects
            .as_ref()
            .is_none_or(|projects| projects.iter().any(|project| folder.starts_with(project)))
    }

    /// Names how the server is reached, without giving its secrets away.
    pub fn fingerprint(&self) -> Option<String> {
        Some(self.connection()?.fingerprint(None))
    }

    /// The fingerprint that the entry had before its project was moved from `old` to `new`.
    pub fn fingerprint_before_move(&self, old: &Path, new: &Path) -> Option<String> {
        Some(self.connection()?.fingerprint(Some([new, old])))
    }

    pub fn connection(&self) -> Option<&ConnectionConfig> {
        match &self.status {
            EntryStatus::Enabled(connection) => Some(connection),
            EntryStatus::Disabled | EntryStatus::Broken(_) => None,
        }
    }

    /// See [`ConnectionConfig::is_template`].
    pub fn is_template(&self) -> bool {
        self.connection().is_some_and(|it| it.is_template)
    }

    pub fn error(&self) -> Option<&str> {
        match &self.status {
            EntryStatus::Broken(error) => Some(error),
            EntryStatus::Enabled(_) | EntryStatus::Disabled => None,
        }
    }

    /// Whether the entry is not disabled. A broken entry counts as enabled.
    pub fn is_enabled(&self) -> bool {
        !matches!(self.status, EntryStatus::Disabled)
    }

    /// Whether any of what it offers may be kept from its callers.
    pub fn is_restricted(&self) -> bool {
        self.allow_tools.is_some()
            || !self.deny_tools.patterns().is_empty()
            || self.pin != Pin::Off
            || !ListKind::ALL.into_iter().all(|kind| self.exposes(kind))
    }

    pub fn exposes(&self, kind: ListKind) -> bool {
        let feature = match kind {
            ListKind::Tools => Feature::Tools,
            ListKind::Prompts => Feature::Prompts,
            ListKind::Resources | ListKind::Templates => Feature::Resources,
        };
        self.expose
            .as_ref()
            .is_none_or(|features| features.contains(&feature))
    }
}
