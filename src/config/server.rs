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

/// One server's entry, with the defaults applied. Disabled and invalid entries have one too.
pub struct ServerConfig {
    pub name: String,
    pub display_name: String,
    pub origin: Origin,
    pub status: EntryStatus,
    pub summary: Summary,
    pub secrets: Redactor,
    /// A hash of the entry as it was written, to tell an edit from a mere reload.
    pub entry_hash: u64,
    /// Whether a file that the entry refers to could not be read.
    pub has_unreadable_file: bool,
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

/// Where an entry came from: the config file or the admin API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    File,
    Api,
}

/// Whether an entry can be used, and if so, how to connect to its server.
pub enum EntryStatus {
    Enabled(ConnectionConfig),
    Disabled,
    /// The entry is invalid, for these reasons.
    Broken(String),
}

/// How the server is reached, with secrets masked so that the summary can be shown.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    #[serde(rename = "type")]
    pub kind: Option<&'static str>,
    pub command: Option<String>,
    pub args: Vec<String>,
    pub url: Option<String>,
}

/// A kind of thing that a server offers, as named in `expose`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Feature {
    Tools,
    Prompts,
    Resources,
}
keywords!(Feature { "tools" => Tools, "prompts" => Prompts, "resources" => Resources });

/// The `prefix` key: the server's own name, no prefix, or a given text.
enum Prefix {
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
    config: ServerConfig,
    connection: ConnectionKeys,
    prefix: Prefix,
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
        let config = ServerConfig {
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
            idle_timeout: read_timeout(
                keys,
                "idleTimeout",
                1800,
                "An unused session is closed after this.",
            ),
            catalog_ttl: read_timeout(
                keys,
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
            // `ServerConfig::read` fills in the remaining fields.
            name: String::new(),
            origin: Origin::File,
            status: EntryStatus::Disabled,
            summary: Summary::default(),
            secrets: Redactor::default(),
            entry_hash: 0,
            has_unreadable_file: false,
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

/// Reads an entry's keys, and leaves only that entry's secrets in `context`. With `skip_variables`,
/// variables stay as written, because a disabled entry needs none of them.
fn read_draft(node: &Node, skip_variables: bool, context: &mut Context) -> Draft {
    let outer_mode = context.variables.mode;
    let problems_before = context.problems.len();
    if skip_variables {
        context.variables.mode = Mode::Keep;
    }
    context.variables.secrets = Redactor::default();
    let draft = <Draft as Setting>::read(node, context).expect("it is a table");
    if context.variables.mode == Mode::Keep {
        // With its variables unresolved, a disabled entry's values can't be judged.
        context.problems.truncate(problems_before);
    }
    context.variables.mode = outer_mode;
    draft
}

/// Reports an invalid server name, and a forwarded header that would leak the proxy's credential.
fn check_entry(entry: &Entry, config: &ServerConfig, settings: &Settings, context: &mut Context) {
    let name = entry.key.trim();
    if name.is_empty() || name.contains(char::is_control) {
        context.error(
            entry.at,
            "a server's name must not be empty or have control characters",
        );
    }
    let forwards_authorization = config
        .forward_headers
        .iter()
        .any(|header| header.name == http::header::AUTHORIZATION);
    if settings.auth.is_on() && forwards_authorization {
        context.error(
            entry.at,
            "forwardHeaders: with `auth` on, Authorization holds the proxy's own credential",
        );
    }
}

/// All the errors in `context` as one message, or `None` if there are no errors.
fn joined_errors(context: &Context) -> Option<String> {
    let errors: Vec<&str> = context
        .problems
        .iter()
        .filter(|problem| problem.is_error)
        .map(|problem| problem.message.as_str())
        .collect();
    (!errors.is_empty()).then(|| errors.join("; "))
}

impl ServerConfig {
    /// Reads an entry in the native shape. Problems are added to `context`, and any error makes the
    /// entry `Broken`.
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
        let unreadable_before = context.variables.sources.unreadable();
        let is_disabled_in_file = !enabled && origin == Origin::File;
        let Draft {
            config,
            connection,
            prefix,
        } = read_draft(&node, is_disabled_in_file, context);

        let name = entry.key.trim();
        let secrets = std::mem::take(&mut context.variables.secrets);
        let summary = summarize(&connection, &secrets);
        check_entry(entry, &config, settings, context);
        let workspaces = settings.workspaces.as_ref();
        let connection = connection.finish(workspaces.map(|workspaces| workspaces.root.as_path()));
        // An invalid key reads as absent, so after another error this reason could mislead.
        if let Err(reason) = &connection
            && !is_disabled_in_file
            && !context.problems.iter().any(|problem| problem.is_error)
        {
            context.error(entry.at, reason);
        }
        let status = match (joined_errors(context), connection) {
            (Some(errors), _) => EntryStatus::Broken(errors),
            (None, Ok(connection)) if enabled => EntryStatus::Enabled(connection),
            (None, _) => EntryStatus::Disabled,
        };
        let prefix = match prefix {
            Prefix::Name => Some(name.into()),
            Prefix::None => None,
            Prefix::Custom(prefix) => Some(prefix),
        };
        let has_unreadable_file = context.variables.sources.unreadable() > unreadable_before;
        let entry_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&node);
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
            entry_hash,
            has_unreadable_file,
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

    /// Whether the entry is not disabled. A broken entry counts as enabled.
    pub fn is_enabled(&self) -> bool {
        !matches!(self.status, EntryStatus::Disabled)
    }

    /// Whether clients would see the same lists under both entries, given the same server lists.
    pub fn serves_same_lists(&self, other: &Self) -> bool {
        self.connection() == other.connection()
            && self.prefix == other.prefix
            && self.expose == other.expose
            && self.pin == other.pin
            && self.allow_tools == other.allow_tools
            && self.deny_tools == other.deny_tools
            && self.rename_tools == other.rename_tools
            && self.forward_headers == other.forward_headers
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

/// The keys of `defaults` that an entry from the admin API does not get. Whoever holds the admin
/// token could otherwise have the operator's secrets sent to a server of their own.
const PRIVATE_DEFAULTS: [&str; 5] = ["env", "envFile", "inheritEnv", "headers", "oauth"];

/// The entry's own keys, followed by the defaults that the entry doesn't override. Keys that belong
/// to the other type of server are left out.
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
    let inapplicable: &[&str] = match (own.get("command"), own.get("url")) {
        (Some(_), None) => &REMOTE_KEYS,
        (None, Some(_)) => &PROGRAM_KEYS,
        _ => &[],
    };
    let mut entries = Vec::new();
    for own_entry in own.entries() {
        if !is_among(own_entry, inapplicable) {
            entries.push(own_entry.clone());
        } else if !own_entry.node.entries().is_empty() || !own_entry.node.items().is_empty() {
            context.warn(
                own_entry.at,
                format!(
                    "`{}` does not apply to this type of server, and is ignored",
                    own_entry.key
                ),
            );
        }
    }
    for default in &settings.defaults {
        let is_withheld = origin == Origin::Api && is_among(default, &PRIVATE_DEFAULTS);
        if !is_withheld && !is_among(default, inapplicable) {
            apply_default(&mut entries, default);
        }
    }
    Node {
        at: own.at,
        value: Value::Table(entries),
    }
}

/// Adds a default unless `entries` overrides it. `env` and `headers` merge name by name, and the
/// lists in `denyTools` are concatenated.
fn apply_default(entries: &mut Vec<Entry>, default: &Entry) {
    let position = entries
        .iter()
        .position(|entry| entry.is(&default.key) && !entry.node.is_null());
    let Some(index) = position else {
        entries.push(default.clone());
        return;
    };
    match &mut entries[index].node.value {
        Value::Table(pairs) if is_among(default, &["env", "headers"]) => {
            // The defaults go first, because the later of two pairs with one name wins.
            pairs.splice(..0, default.node.entries().iter().cloned());
        }
        Value::List(globs) if default.is("denyTools") => {
            globs.extend_from_slice(default.node.items());
        }
        _ => {}
    }
}

fn is_among(entry: &Entry, keys: &[&str]) -> bool {
    keys.iter().any(|key| entry.is(key))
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
        return Err(format!("`{key}` belongs to one server; move it there").into());
    }
    // Variables are resolved here, because they are refused while an entry from the admin API is
    // read. The keys of a program or a remote server are resolved later, with each entry.
    let mut entries = node.entries().to_vec();
    for entry in &mut entries {
        if !is_among(entry, &PROGRAM_KEYS) && !is_among(entry, &REMOTE_KEYS) {
            entry.node = resolve_variables(&entry.node, context);
        }
    }
    Ok(Defaults(entries))
});

/// Resolves the variables in a string or a list. The result is escaped, so that reading it again
/// does not expand a `${` that came from a variable's value.
fn resolve_variables(node: &Node, context: &mut Context) -> Node {
    let value = match &node.value {
        Value::Text(text) => {
            let resolved = String::read(node, context).unwrap_or(text.clone());
            Value::Text(resolved.replace("${", "$${"))
        }
        Value::List(items) => Value::List(
            items
                .iter()
                .map(|item| resolve_variables(item, context))
                .collect(),
        ),
        other => other.clone(),
    };
    Node { at: node.at, value }
}
