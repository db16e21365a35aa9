//! Splits one of a client's entries in two: how the server is reached goes to the proxy, and all
//! else stays with the client, which still sees the server under its own names.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::change::Edit;
use super::clients::{Client, Source};
use super::obstacle::Obstacle;
use super::variables::Variables;
use crate::config::{ClientEntry, Keys, native_key, normalize_key};
use crate::wire::headers::is_loopback;

/// The native keys that say how a server is reached.
const CONNECTION_KEYS: [&str; 8] = [
    "type", "command", "args", "env", "envFile", "cwd", "url", "headers",
];
pub const TIMEOUT_KEYS: [&str; 3] = ["connectTimeout", "callTimeout", "maxCallTime"];

/// The keys that say so in any client.
const CLIENTS_CONNECTION_KEYS: [&str; 13] = [
    "command",
    "args",
    "env",
    "environment",
    "envFile",
    "cwd",
    "url",
    "serverUrl",
    "httpUrl",
    "headers",
    "http_headers",
    "env_http_headers",
    "bearer_token_env_var",
];
const TRANSPORT_KEYS: [&str; 3] = ["type", "transport", "transportType"];

/// The client applies a limit of its own to a call, so the proxy's must not come first.
const CLIENTS_OWN_LIMIT: &str = "1day";

/// The command line that a client's new entries run.
pub struct AttachCommand {
    pub program: PathBuf,
    /// The options that name the config and the state.
    pub options: Vec<String>,
}

impl AttachCommand {
    /// Whether an entry already leads to this program.
    pub fn is_run_by(&self, entry: &ClientEntry) -> bool {
        let Ok(native) = &entry.native else {
            return false;
        };
        let arguments = native
            .get("args")
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        let words: Vec<&str> = native
            .get("command")
            .into_iter()
            .chain(arguments)
            .filter_map(Value::as_str)
            .collect();
        let is_program = |word: &&str| {
            Path::new(word) == self.program || Path::new(word).ends_with(env!("CARGO_PKG_NAME"))
        };
        words.iter().any(is_program) && (words.contains(&"attach") || words.contains(&"--stdio"))
    }
}

/// An entry that can be moved.
pub struct Movable<'a> {
    entry: &'a ClientEntry,
    client: &'a Client,
    /// Its entry in the proxy's config.
    pub for_proxy: Keys,
    pub project: Option<&'a Path>,
    variables: Variables<'a>,
}

impl<'a> Movable<'a> {
    pub fn of(
        entry: &'a ClientEntry,
        source: &'a Source,
        has_inline_variables: bool,
    ) -> Result<Self, Obstacle> {
        let native = entry.native.as_ref().map_err(Clone::clone)?;
        check(entry, native)?;

        let mut for_proxy = Keys::new();
        let mut variables = Variables::new(source.client, has_inline_variables);
        for key in CONNECTION_KEYS {
            let Some(mut value) = native
                .get(key)
                .filter(|value| is_worth_keeping(key, value, entry))
                .cloned()
            else {
                continue;
            };
            // Codex names variables in keys of their own, and translating has put those in `headers`.
            if key != "headers" || header_variables(entry).is_empty() {
                variables.carry_over(&mut value)?;
            }
            for_proxy.insert(key.into(), anchor_in_window(key, value));
        }
        if native.contains_key("command") {
            // The client gives `attach` just the variables that it would have given the server.
            for_proxy.insert("inheritEnv".into(), true.into());
        }
        for_proxy.extend(timeouts(native));
        for_proxy.extend(proxys_own_keys(entry));
        Ok(Self {
            entry,
            client: source.client,
            for_proxy,
            project: entry.project.as_deref().or(source.project.as_deref()),
            variables,
        })
    }

    /// Turns the client's entry into one that attaches to the proxy's server `name`.
    pub fn edit_for_client(&self, name: &str, command: &AttachCommand) -> Edit {
        let written = &self.entry.written;
        let is_remote = self.for_proxy.contains_key("url");
        let mut after = self.launch_keys(name, command);
        if written.get("transport").is_some_and(Value::is_object) {
            // Cline may nest all of the connection's keys.
            after.insert("type".into(), self.client.stdio_type.into());
            after = Keys::from_iter([("transport".into(), after.into())]);
        } else if is_remote {
            let named = TRANSPORT_KEYS
                .into_iter()
                .filter(|key| written.contains_key(*key));
            after.extend(named.map(|key| (key.into(), self.client.stdio_type.into())));
        }
        let header_variables = header_variables(self.entry);
        if !header_variables.is_empty() {
            after.insert("env_vars".into(), header_variables.into());
        }

        let mut before = written.clone();
        before.retain(|key, _| after.contains_key(key) || is_among(key, &CLIENTS_CONNECTION_KEYS));
        Edit {
            location: self.entry.location.clone(),
            before: Some(before),
            after,
        }
    }

    /// `command` and what goes with it, in the form that the client takes.
    fn launch_keys(&self, name: &str, command: &AttachCommand) -> Keys {
        let program = command.program.to_string_lossy().into_owned();
        let mut args = vec!["attach".to_owned(), "--server".into(), name.into()];
        args.extend(command.options.iter().cloned());
        match self.project {
            _ if self.client.starts_in_project => {}
            Some(project) => args.extend(["--folder".into(), project.to_string_lossy().into()]),
            None if self.variables.names_folder => {
                args.extend(["--folder".into(), "${workspaceFolder}".into()])
            }
            None => {}
        }
        let env = Some(&self.variables.to_pass).filter(|variables| !variables.is_empty());

        let written = self.entry.written.get("command");
        let takes_list = self.client.has_command_list || written.is_some_and(Value::is_array);
        let keys = match written {
            _ if takes_list => {
                json!({"command": ([vec![program], args].concat()), "environment": env})
            }
            Some(Value::Object(_)) => {
                json!({"command": {"path": program, "args": args, "env": self.variables.to_pass}})
            }
            _ => json!({"command": program, "args": args, "env": env}),
        };
        let mut keys = keys.as_object().cloned().unwrap_or_default();
        keys.retain(|_, value| !value.is_null());
        keys
    }
}

fn check(entry: &ClientEntry, native: &Keys) -> Result<(), Obstacle> {
    if native
        .get("enabled")
        .is_some_and(|enabled| *enabled == false)
    {
        return Err(Obstacle::Disabled);
    }
    // These would then apply to `attach`, and not to the server.
    let watches_process = |key: &&String| {
        ["dev", "sandboxEnabled"].contains(&key.as_str()) && entry.written[*key] != false
    };
    if let Some(key) = entry.written.keys().find(watches_process) {
        return Err(Obstacle::WatchedByClient { key: key.clone() });
    }
    if native.contains_key("command") {
        return Ok(());
    }

    let url = native
        .get("url")
        .and_then(Value::as_str)
        .ok_or(Obstacle::NoEndpoint)?;
    let kind = native.get("type").and_then(Value::as_str);
    if let Some(kind) = kind.filter(|kind| !["http", "sse"].contains(kind)) {
        return Err(Obstacle::UnknownTransport(kind.into()));
    }
    let is_about_access = |key: &&String| {
        ["auth", "header", "token", "cert"]
            .iter()
            .any(|word| key.to_lowercase().contains(word))
    };
    if let Some(key) = native
        .keys()
        .filter(|key| *key != "headers")
        .find(is_about_access)
    {
        return Err(Obstacle::SignsIn { key: key.clone() });
    }
    let parsed = url::Url::parse(url).ok();
    let needs_no_sign_in =
        parsed.is_some_and(|url| url.query().is_some() || url.host_str().is_some_and(is_loopback));
    let has_headers = native
        .get("headers")
        .and_then(Value::as_object)
        .is_some_and(|headers| !headers.is_empty());
    match has_headers || needs_no_sign_in {
        true => Ok(()),
        false => Err(Obstacle::MayBeSignedIn),
    }
}

/// Leaving out what says nothing lets equal servers be recognised.
fn is_worth_keeping(key: &str, value: &Value, entry: &ClientEntry) -> bool {
    match (key, value) {
        ("type", _) => value == "sse",
        // Translating adds this for VS Code, but a window's servers start in its folder anyway.
        ("cwd", _) if !entry.written.contains_key("cwd") && value == "${workspaceFolder}" => false,
        (_, Value::Array(items)) => !items.is_empty(),
        (_, Value::Object(pairs)) => !pairs.is_empty(),
        _ => true,
    }
}

/// In the proxy's config, a relative path would start from that file's folder.
fn anchor_in_window(key: &str, value: Value) -> Value {
    match (key, value.as_str()) {
        ("cwd" | "envFile", Some(path)) if !path.starts_with(['/', '~', '$', '{']) => {
            format!("${{workspaceFolder}}/{path}").into()
        }
        _ => value,
    }
}

fn timeouts(native: &Keys) -> Keys {
    let mut timeouts = Keys::new();
    timeouts.extend(
        native
            .get("connectTimeout")
            .map(|timeout| ("connectTimeout".into(), timeout.clone())),
    );
    for key in ["callTimeout", "maxCallTime"] {
        timeouts.insert(
            key.into(),
            native.get(key).cloned().unwrap_or(CLIENTS_OWN_LIMIT.into()),
        );
    }
    timeouts
}

/// A file that has been used as the proxy's config may have keys that only the proxy knows.
fn proxys_own_keys(entry: &ClientEntry) -> Keys {
    let is_clients = |key: &str| {
        is_among(key, &CONNECTION_KEYS) || is_among(key, &["enabled", "required", "oauth"])
    };
    let as_native = |(key, value): (&String, &Value)| {
        Some((
            native_key(key).filter(|key| !is_clients(key))?,
            value.clone(),
        ))
    };
    entry.written.iter().filter_map(as_native).collect()
}

/// The variables that Codex takes headers from.
fn header_variables(entry: &ClientEntry) -> Vec<Value> {
    let by_header = entry
        .written
        .get("env_http_headers")
        .and_then(Value::as_object);
    let variables = by_header.into_iter().flat_map(|headers| headers.values());
    variables
        .chain(entry.written.get("bearer_token_env_var"))
        .cloned()
        .collect()
}

fn is_among(key: &str, keys: &[&str]) -> bool {
    keys.iter()
        .any(|known| normalize_key(known) == normalize_key(key))
}
