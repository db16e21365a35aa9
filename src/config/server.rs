//! One server's entry.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use serde::Serialize;

use super::connection::{ConnectionKeys, PROGRAM_KEYS, REMOTE_KEYS};
use super::node::{Entry, Node, Value};
use super::reader::{Context, Keys, Section, Setting};
use super::values::{Pairs, Timeout, keywords, setting};
use super::variables::{Mode, Template};
use super::{ConnectionConfig, Globs, NamedHeader, Redactor, Settings, dialect};
use crate::wire::ListKind;

pub struct ServerConfig {
    pub name: String,
    pub display_name: String,
    pub origin: Origin,
    pub status: EntryStatus,
    pub summary: Summary,
    pub secrets: Redactor,
    /// A hash of the entry as it was written, to tell an edit from a mere reload.
    pub written: u64,
    /// Whether a file that it refers to could not be read.
    pub lacks_file: bool,
    pub required: bool,
    pub prefix: Option<String>,
    pub allow_tools: Option<Globs>,
    pub deny_tools: Globs,
    pub rename_tools: HashMap<String, String>,
    expose: Option<Vec<Feature>>,
    pub connect_timeout: Duration,
    pub call_timeout: Duration,
    pub max_call_time: Duration,
    pub idle_timeout: Duration,
    pub catalog_ttl: Duration,
    pub max_concurrent_calls: usize,
    pub forward_headers: Vec<NamedHeader>,
    pub pin: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    File,
    Api,
}

pub enum EntryStatus {
    Enabled(ConnectionConfig),
    Disabled,
    /// The entry is invalid, for these reasons.
    Broken(String),
}

/// How the server is reached, fit to be shown.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    #[serde(rename = "type")]
    pub kind: Option<&'static str>,
    pub command: Option<String>,
    pub args: Vec<String>,
    pub url: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Feature {
    Tools,
    Prompts,
    Resources,
}
keywords!(Feature { "tools" => Tools, "prompts" => Prompts, "resources" => Resources });

enum Prefix {
    Name,
    None,
    Custom(String),
}

setting!(Prefix, {"type": ["string", "boolean"]}, |node, context| Ok(match node.flag() {
    Some(true) => Prefix::Name,
    Some(false) => Prefix::None,
    None => Some(String::read(node, context)?).filter(|text| !text.is_empty()).map_or(Prefix::None, Prefix::Custom),
}));

/// An entry whose keys are each valid, but which has no name yet and hasn't been checked as a whole.
pub(super) struct Draft {
    config: ServerConfig,
    connection: ConnectionKeys,
    prefix: Prefix,
}

impl Section for Draft {
    fn read(keys: &mut Keys) -> Self {
        let connection = ConnectionKeys::read(keys);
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
        let mut time = |key, seconds, meaning: &str| {
            let default = Duration::from_secs(seconds);
            let meaning = format!(
                "{meaning} Default: {}.",
                humantime::format_duration(default)
            );
            keys.get::<Timeout>(key, &meaning)
                .map_or(default, |time| time.0)
        };
        let config = ServerConfig {
            connect_timeout: time(
                "connectTimeout",
                60,
                "For starting or connecting, the handshake, and each listing.",
            ),
            call_timeout: time(
                "callTimeout",
                60,
                "Restarts on progress, and pauses while a user is being asked.",
            ),
            max_call_time: time("maxCallTime", 1800, "The absolute limit of a call."),
            idle_timeout: time(
                "idleTimeout",
                1800,
                "An unused session is closed after this.",
            ),
            catalog_ttl: time(
                "catalogTtl",
                3600,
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
            expose: keys.get("expose", "Which of its features are served. Default: all."),
            max_concurrent_calls: keys
                .get("maxConcurrentCalls", "Per session. Default: 256.")
                .unwrap_or(256),
            forward_headers: keys
                .get("forwardHeaders", "Client headers passed on with each call.")
                .unwrap_or_default(),
            pin: keys
                .get(
                    "pin",
                    "Withholds changed and new tools until they are approved.",
                )
                .unwrap_or(false),
            name: String::new(),
            origin: Origin::File,
            status: EntryStatus::Disabled,
            summary: Summary::default(),
            secrets: Redactor::default(),
            written: 0,
            lacks_file: false,
            prefix: None,
        };
        dialect::foreign_keys().for_each(|(foreign, native)| keys.translated(foreign, native));
        Self {
            config,
            connection,
            prefix: prefix.unwrap_or(Prefix::Name),
        }
    }
}

impl ServerConfig {
    /// Reads an entry in the native shape. What is wrong with it is added to `context`, and makes it `Broken`.
    pub(super) fn read(
        entry: &Entry,
        origin: Origin,
        settings: &Settings,
        context: &mut Context,
    ) -> Self {
        let node = with_defaults(entry, origin, settings, context);
        let enabled = node
            .get("enabled")
            .and_then(|node| bool::read(node, context).ok())
            .unwrap_or(true);
        let mode = context.variables.mode;
        let (before, unreadable) = (
            context.problems.len(),
            context.variables.sources.unreadable(),
        );
        if !enabled && origin == Origin::File {
            context.variables.mode = Mode::Keep;
        }
        context.variables.secrets = Redactor::default();
        let Draft {
            config,
            connection,
            prefix,
        } = <Draft as Setting>::read(&node, context).expect("it is a table");
        if std::mem::replace(&mut context.variables.mode, mode) == Mode::Keep {
            // With its variables unresolved, a disabled entry's values can't be judged.
            context.problems.truncate(before);
        }

        let name = entry.key.trim();
        let secrets = std::mem::take(&mut context.variables.secrets);
        let summary = summarize(&connection, &secrets);
        if name.is_empty() || name.contains(char::is_control) {
            context.error(
                entry.at,
                "a server's name must not be empty or have control characters",
            );
        }
        if settings.auth.is_on()
            && config
                .forward_headers
                .iter()
                .any(|it| it.name == http::header::AUTHORIZATION)
        {
            context.error(
                entry.at,
                "forwardHeaders: with `auth` on, Authorization holds the proxy's own credential",
            );
        }
        let connection =
            connection.finish(settings.workspaces.as_ref().map(|it| it.root.as_path()));
        let is_sound = |context: &Context| !context.problems.iter().any(|problem| problem.is_error);
        match &connection {
            Err(reason) if is_sound(context) && (enabled || origin == Origin::Api) => {
                context.error(entry.at, reason)
            }
            _ => {}
        }
        let status = match connection {
            _ if !is_sound(context) => {
                let errors = context.problems.iter().filter(|problem| problem.is_error);
                EntryStatus::Broken(
                    errors
                        .map(|problem| problem.message.as_str())
                        .collect::<Vec<_>>()
                        .join("; "),
                )
            }
            Ok(connection) if enabled => EntryStatus::Enabled(connection),
            _ => EntryStatus::Disabled,
        };
        let prefix = match prefix {
            Prefix::Name => Some(name.into()),
            Prefix::None => None,
            Prefix::Custom(prefix) => Some(prefix),
        };
        let lacks_file = context.variables.sources.unreadable() > unreadable;
        let written = BuildHasherDefault::<DefaultHasher>::new().hash_one(&node);
        let display_name = if config.display_name.is_empty() {
            name.into()
        } else {
            config.display_name.clone()
        };
        Self {
            name: name.into(),
            display_name,
            origin,
            status,
            summary,
            secrets,
            prefix,
            written,
            lacks_file,
            ..config
        }
    }

    pub fn connection(&self) -> Option<&ConnectionConfig> {
        match &self.status {
            EntryStatus::Enabled(connection) => Some(connection),
            EntryStatus::Disabled | EntryStatus::Broken(_) => None,
        }
    }

    pub fn error(&self) -> Option<&str> {
        match &self.status {
            EntryStatus::Broken(error) => Some(error),
            EntryStatus::Enabled(_) | EntryStatus::Disabled => None,
        }
    }

    pub fn is_enabled(&self) -> bool {
        !matches!(self.status, EntryStatus::Disabled)
    }

    /// Whether the same lists would come out the same under both entries.
    pub fn serves_like(&self, other: &Self) -> bool {
        (self.connection(), &self.prefix, &self.expose, self.pin)
            == (other.connection(), &other.prefix, &other.expose, other.pin)
            && (&self.allow_tools, &self.deny_tools) == (&other.allow_tools, &other.deny_tools)
            && (&self.rename_tools, &self.forward_headers)
                == (&other.rename_tools, &other.forward_headers)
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

/// The entry's own keys, then the defaults that it doesn't override. `env` and `headers` merge name by name,
/// and `denyTools` add up.
fn with_defaults(
    entry: &Entry,
    origin: Origin,
    settings: &Settings,
    context: &mut Context,
) -> Node {
    let own = &entry.node;
    if !own.is_table() {
        context.error(
            own.at,
            super::reader::expected("an object with a `command` or a `url`", own),
        );
    }
    let foreign: &[&str] = match (own.get("command"), own.get("url")) {
        (Some(_), None) => &REMOTE_KEYS,
        (None, Some(_)) => &PROGRAM_KEYS,
        _ => &[],
    };
    let is_among = |entry: &Entry, keys: &[&str]| keys.iter().any(|key| entry.is(key));
    let (unused, mut entries): (Vec<_>, Vec<_>) = own
        .entries()
        .iter()
        .cloned()
        .partition(|it| is_among(it, foreign));
    for entry in unused
        .iter()
        .filter(|it| !it.node.entries().is_empty() || !it.node.items().is_empty())
    {
        context.warn(
            entry.at,
            format!(
                "`{}` does not apply to this type of server, and is ignored",
                entry.key
            ),
        );
    }

    // Whoever holds the admin token could otherwise have the operator's secrets sent to a server of their own.
    let private =
        |entry: &Entry| is_among(entry, &["env", "envFile", "inheritEnv", "headers", "oauth"]);
    let defaults = settings
        .defaults
        .iter()
        .filter(|it| !is_among(it, foreign) && (origin == Origin::File || !private(it)));
    for default in defaults {
        match entries
            .iter_mut()
            .find(|entry| entry.is(&default.key) && !entry.node.is_null())
        {
            None => entries.push(default.clone()),
            Some(Entry {
                node:
                    Node {
                        value: Value::Table(pairs),
                        ..
                    },
                ..
            }) if is_among(default, &["env", "headers"]) => {
                pairs.splice(..0, default.node.entries().iter().cloned());
            }
            Some(Entry {
                node:
                    Node {
                        value: Value::List(globs),
                        ..
                    },
                ..
            }) if default.is("denyTools") => {
                globs.extend_from_slice(default.node.items());
            }
            Some(_) => {}
        }
    }
    Node {
        at: own.at,
        value: Value::Table(entries),
    }
}

fn summarize(keys: &ConnectionKeys, secrets: &Redactor) -> Summary {
    let show = |template: &Template| secrets.redact(&template.fill("${workspace}"));
    Summary {
        kind: keys.type_name(),
        command: keys.program.as_ref().map(|program| show(&program.command)),
        args: keys
            .program
            .iter()
            .flat_map(|program| &program.args)
            .map(show)
            .collect(),
        url: keys
            .remote
            .as_ref()
            .map(|remote| secrets.redact_url(&remote.url)),
    }
}

/// The `defaults` section: checked here once, and read again as part of each entry.
pub(super) struct Defaults(pub Vec<Entry>);

setting!(Defaults, (Draft::schema()), |node, context| {
    <Draft as Setting>::read(node, context)?;
    if let Some(key) = ["command", "url", "displayName"]
        .into_iter()
        .find(|key| node.get(key).is_some())
    {
        return Err(format!("`{key}` belongs to one server; move it there"));
    }
    // Variables are resolved here, since an entry from the admin API may have none of its own.
    let resolved = |entry: &Entry| {
        if PROGRAM_KEYS
            .iter()
            .chain(&REMOTE_KEYS)
            .any(|key| entry.is(key))
        {
            entry.clone()
        } else {
            Entry {
                node: resolve(&entry.node, context),
                ..entry.clone()
            }
        }
    };
    Ok(Defaults(node.entries().iter().map(resolved).collect()))
});

fn resolve(node: &Node, context: &mut Context) -> Node {
    let value = match &node.value {
        Value::Text(text) => Value::Text(
            String::read(node, context)
                .unwrap_or(text.clone())
                .replace("${", "$${"),
        ),
        Value::List(items) => {
            Value::List(items.iter().map(|item| resolve(item, context)).collect())
        }
        other => other.clone(),
    };
    Node { at: node.at, value }
}
