//! The keys that other clients use in a server entry, and the native keys that they become.

use super::{Dialect, oauth};
use crate::config::read::node::{Entry, Node, Value, normalize_key};
use crate::config::read::reader::{Context, expected};

/// A `timeout` up to this number is read as seconds if the dialect is unknown.
const MAX_GUESSED_SECONDS: f64 = 3600.0;

const MILLIS_PER_SECOND: f64 = 1000.0;

/// How one key is translated.
enum Rule {
    /// Keeps the value under the given native key.
    Rename(&'static str),
    /// Rewrites the entry with a function. The string is the native key with the same meaning.
    Convert(&'static str, fn(&Entry, &mut Translation)),
    /// Drops a key that affects neither what may be called nor how the server is reached.
    Ignore,
}
use Rule::{Convert, Ignore, Rename};

const RULES: &[(&str, Rule)] = &[
    ("type", Convert("type", transport)),
    ("transport", Convert("type", transport)),
    ("transportType", Convert("type", transport)),
    ("command", Convert("command", command)),
    ("environment", Rename("env")),
    ("env_vars", Convert("inheritEnv", inherited_variables)),
    ("url", Convert("url", url)),
    ("serverUrl", Rename("url")),
    ("httpUrl", Rename("url")),
    ("http_headers", Rename("headers")),
    (
        "env_http_headers",
        Convert("headers", headers_from_environment),
    ),
    (
        "bearer_token_env_var",
        Convert("headers", bearer_from_environment),
    ),
    ("disabled", Convert("enabled", disabled)),
    ("isActive", Rename("enabled")),
    ("tools", Convert("allowTools", tools)),
    ("includeTools", Convert("allowTools", included_tools)),
    ("enabled_tools", Convert("allowTools", enabled_tools)),
    ("excludeTools", Rename("denyTools")),
    ("disabledTools", Rename("denyTools")),
    ("tool_name_prefix", Rename("prefix")),
    ("timeout", Convert("callTimeout", timeout)),
    ("startup_timeout_sec", Rename("connectTimeout")),
    (
        "startup_timeout_ms",
        Convert("connectTimeout", startup_millis),
    ),
    ("requestTimeout", Convert("callTimeout", request_millis)),
    ("session_init_timeout", Rename("connectTimeout")),
    ("tool_timeout_sec", Rename("callTimeout")),
    ("tool_call_timeout", Rename("callTimeout")),
    // The next four keys only skip a client's confirmation prompts. They are not allow-lists.
    ("autoApprove", Ignore),
    ("alwaysAllow", Ignore),
    ("trust", Ignore),
    ("default_tools_approval_mode", Ignore),
    ("comment", Ignore),
    ("description", Ignore),
    ("dev", Ignore),
    ("gallery", Ignore),
    ("metadata", Ignore),
    ("remoteConfigured", Ignore),
    ("settings", Ignore),
    ("supports_parallel_tool_calls", Ignore),
    ("source", Ignore),
    ("version", Ignore),
];

/// Each key that only other clients have, and its native counterpart.
pub fn foreign_keys() -> impl Iterator<Item = (&'static str, &'static str)> {
    RULES.iter().filter_map(|(key, rule)| match rule {
        Rename(native) | Convert(native, _) if key != native => Some((*key, *native)),
        _ => None,
    })
}

/// The translation of one server's entry, with the native keys produced so far.
struct Translation<'a> {
    dialect: Dialect,
    server: &'a Node,
    context: &'a mut Context,
    entries: Vec<Entry>,
}

impl Translation<'_> {
    /// Adds a native key, located at `from` so that problems point at what the user wrote.
    fn put(&mut self, key: &str, from: &Entry, value: Value) {
        self.entries.push(Entry {
            key: key.into(),
            at: from.at,
            node: Node {
                at: from.node.at,
                value,
            },
        });
    }

    /// Adds the unchanged value of `from` under `key`.
    fn keep(&mut self, key: &str, from: &Entry) {
        self.put(key, from, from.node.value.clone());
    }

    fn apply_rule(&mut self, entry: &Entry) {
        if entry.node.is_null() {
            return;
        }
        match RULES
            .iter()
            .find(|(key, _)| entry.is(key))
            .map(|(_, rule)| rule)
        {
            None => self.keep(&entry.key, entry),
            Some(Rename(key)) => self.keep(key, entry),
            Some(Convert(_, convert)) => convert(entry, self),
            Some(Ignore) => {}
        }
    }

    /// Reports that the value of `entry` has the wrong type.
    fn refuse(&mut self, entry: &Entry, wanted: &str) {
        self.context.error(
            entry.node.at,
            format!("{}: {}", entry.key, expected(wanted, &entry.node)),
        );
    }
}

/// Translates each key of `server`. A key without a rule is kept, and a null is dropped.
pub fn translate(
    dialect: Dialect,
    server: &Node,
    root: &Node,
    context: &mut Context,
) -> Vec<Entry> {
    let mut translation = Translation {
        dialect,
        server,
        context,
        entries: Vec::new(),
    };
    for entry in server.entries() {
        if !oauth::is_about_oauth(entry) {
            translation.apply_rule(entry);
        }
    }
    translation
        .entries
        .extend(oauth::translate(dialect, server, root));
    translation.entries
}

/// Merges entries that have the same key after translation, if merging loses no restriction.
/// Other duplicates are left for the reader to refuse.
pub fn merge(entries: Vec<Entry>) -> Vec<Entry> {
    let mut merged: Vec<Entry> = Vec::new();
    for entry in entries {
        let earlier = merged
            .iter_mut()
            .find(|earlier| earlier.is(&entry.key))
            .map(|earlier| &mut earlier.node.value);
        match (
            normalize_key(&entry.key).as_str(),
            earlier,
            &entry.node.value,
        ) {
            ("denytools", Some(Value::List(all)), Value::List(more)) => all.extend_from_slice(more),
            ("allowtools", Some(Value::List(first)), Value::List(second))
                if is_within(first, second) => {}
            ("allowtools", Some(Value::List(first)), Value::List(second))
                if is_within(second, first) =>
            {
                first.clone_from(second)
            }
            ("headers", Some(Value::Table(all)), Value::Table(more)) => all.extend_from_slice(more),
            ("enabled", Some(enabled), Value::Bool(false)) => *enabled = Value::Bool(false),
            ("enabled", Some(_), Value::Bool(true)) => {}
            ("type", Some(Value::Text(first)), Value::Text(second))
                if normalize_key(first) == normalize_key(second) => {}
            _ => merged.push(entry),
        }
    }
    merged
}

/// Whether the globs in `outer` plainly allow all that those in `inner` do.
fn is_within(inner: &[Node], outer: &[Node]) -> bool {
    let has = |glob: &str| outer.iter().any(|other| other.text() == Some(glob));
    has("*") || inner.iter().all(|glob| glob.text().is_some_and(has))
}

fn transport(entry: &Entry, to: &mut Translation) {
    // Cline nests the connection's keys here.
    if entry.node.is_table() && entry.is("transport") {
        for nested in entry.node.entries() {
            to.apply_rule(nested);
        }
        return;
    }
    // In VS Code, `"type": "http"` stands for any remote server, and `transport` says which kind.
    let says = |key, word| to.server.get(key).and_then(Node::text) == Some(word);
    if entry.is("type") && says("type", "http") && says("transport", "sse") {
        return;
    }
    match entry.node.text().map(normalize_key).as_deref() {
        Some("local") => to.put("type", entry, Value::Text("stdio".into())),
        Some("streamablehttp") => to.put("type", entry, Value::Text("http".into())),
        Some("remote") => {}
        _ => to.keep("type", entry),
    }
}

/// Accepts a string, a list of the program and its arguments, or a table with a `path`.
fn command(entry: &Entry, to: &mut Translation) {
    match &entry.node.value {
        Value::List(words) if !words.is_empty() => {
            to.put("command", entry, words[0].value.clone());
            to.put("args", entry, Value::List(words[1..].to_vec()));
        }
        Value::Table(parts) => {
            for part in parts {
                let key = if part.is("path") {
                    "command"
                } else {
                    &part.key
                };
                to.keep(key, part);
            }
        }
        _ => to.keep("command", entry),
    }
}

/// Keeps `url` unless the entry also has `httpUrl`, which takes precedence.
fn url(entry: &Entry, to: &mut Translation) {
    if to.server.get("httpUrl").is_none() {
        to.keep("url", entry);
    }
}

/// Turns a table of header names and variable names into headers with `${NAME}` values.
fn headers_from_environment(entry: &Entry, to: &mut Translation) {
    let to_header = |header: &Entry| {
        let variable = header.node.text()?;
        let value = Value::Text(format!("${{{variable}}}"));
        Some(Entry::new(&header.key, header.node.at, value))
    };
    let headers: Option<Vec<Entry>> = entry.node.entries().iter().map(to_header).collect();
    match headers {
        Some(headers) if entry.node.is_table() => to.put("headers", entry, Value::Table(headers)),
        _ => to.refuse(entry, "an object of variable names"),
    }
}

fn bearer_from_environment(entry: &Entry, to: &mut Translation) {
    let Some(name) = entry.node.text() else {
        to.refuse(entry, "a variable's name");
        return;
    };
    let header = Entry::new(
        "Authorization",
        entry.node.at,
        Value::Text(format!("Bearer ${{{name}}}")),
    );
    to.put("headers", entry, Value::Table(vec![header]));
}

/// Each variable is a name, or a table that has a `name`.
fn inherited_variables(entry: &Entry, to: &mut Translation) {
    let Value::List(variables) = &entry.node.value else {
        return to.keep("inheritEnv", entry);
    };
    let names = variables
        .iter()
        .map(|variable| variable.get("name").unwrap_or(variable).clone());
    to.put("inheritEnv", entry, Value::List(names.collect()));
}

/// Gemini CLI also takes a name that is followed by arguments, as in `echo(text)`.
fn included_tools(entry: &Entry, to: &mut Translation) {
    let mut tools = entry.node.value.clone();
    if let Value::List(names) = &mut tools {
        for name in names {
            if let Some((bare, _)) = name.text().and_then(|text| text.split_once('(')) {
                name.value = Value::Text(bare.into());
            }
        }
    }
    to.put("allowTools", entry, tools);
}

/// In Crush, an empty list allows every tool.
fn enabled_tools(entry: &Entry, to: &mut Translation) {
    let is_empty = matches!(&entry.node.value, Value::List(tools) if tools.is_empty());
    if !(is_empty && to.dialect == Dialect::Crush) {
        to.keep("allowTools", entry);
    }
}

fn startup_millis(entry: &Entry, to: &mut Translation) {
    if to.server.get("startup_timeout_sec").is_none() {
        put_millis("connectTimeout", entry, to);
    }
}

fn request_millis(entry: &Entry, to: &mut Translation) {
    put_millis("callTimeout", entry, to);
}

/// A native key takes precedence.
fn put_millis(key: &str, entry: &Entry, to: &mut Translation) {
    match &entry.node.value {
        _ if to.server.get(key).is_some() => {}
        Value::Number(millis) => to.put(key, entry, Value::Text(format!("{millis}ms"))),
        _ => to.keep(key, entry),
    }
}

fn disabled(entry: &Entry, to: &mut Translation) {
    match entry.node.flag() {
        Some(disabled) => to.put("enabled", entry, Value::Bool(!disabled)),
        None => to.refuse(entry, "true or false"),
    }
}

/// Translates `tools`. A list is an allow-list. A table holds each tool's settings, of which only
/// the on/off switch matters here.
fn tools(entry: &Entry, to: &mut Translation) {
    let is_off = |Entry { node, .. }: &&Entry| {
        node.get("enabled").unwrap_or(node).flag() == Some(false)
            || node.get("disabled").and_then(Node::flag) == Some(true)
    };
    let is_list = |tool: &Entry| matches!(tool.node.value, Value::List(_));
    let to_glob = |tool: &Entry| Node {
        at: tool.at,
        value: Value::Text(globset::escape(&tool.key)),
    };
    match &entry.node.value {
        Value::List(_) => to.keep("allowTools", entry),
        Value::Text(text) if text == "*" => {}
        Value::Table(tools) if tools.iter().any(is_list) => {
            to.context.error(
                entry.at,
                "tools: filter tools with `allowTools` or `denyTools`",
            );
        }
        Value::Table(tools) if !tools.iter().any(|tool| is_off(&tool)) => {}
        Value::Table(tools) => {
            let denied = tools.iter().filter(is_off).map(to_glob).collect();
            to.put("denyTools", entry, Value::List(denied));
        }
        _ => to.refuse(entry, "a list of tool names"),
    }
}

/// Translates `timeout`, whose unit and meaning depend on the dialect. A native key takes
/// precedence, and a value that is not a plain number is passed on unchanged.
fn timeout(entry: &Entry, to: &mut Translation) {
    let keys: &[&str] = match to.dialect {
        Dialect::Crush => &["connectTimeout"],
        Dialect::Agent if to.server.get("requestTimeout").is_some() => &["connectTimeout"],
        Dialect::Opencode | Dialect::Agent => &["connectTimeout", "callTimeout"],
        _ => &["callTimeout"],
    };
    let mut keys = keys.to_vec();
    keys.retain(|key| to.server.get(key).is_none());
    if keys.is_empty() {
        return;
    }
    let value = in_seconds(entry, to).unwrap_or(entry.node.value.clone());
    for key in keys {
        to.put(key, entry, value.clone());
    }
}

/// Converts a `timeout` that is a plain number.
fn in_seconds(entry: &Entry, to: &mut Translation) -> Option<Value> {
    let (Value::Number(text) | Value::Text(text)) = &entry.node.value else {
        return None;
    };
    let number: f64 = text.trim().parse().ok()?;
    let is_in_seconds = match to.dialect {
        Dialect::Seconds | Dialect::Crush => true,
        Dialect::Milliseconds | Dialect::ShellLike | Dialect::Opencode | Dialect::Agent => false,
        Dialect::Unknown | Dialect::Codex => number <= MAX_GUESSED_SECONDS,
    };
    // Warn if the unit had to be guessed for a large number, or if the result is under a second.
    let is_doubtful = if matches!(to.dialect, Dialect::Unknown | Dialect::Codex) {
        number >= MILLIS_PER_SECOND
    } else {
        !is_in_seconds && number < MILLIS_PER_SECOND
    };
    if is_doubtful {
        let unit = if is_in_seconds {
            "seconds"
        } else {
            "milliseconds"
        };
        to.context.warn(
            entry.node.at,
            format!("timeout: {number} is read as {unit}; `callTimeout` takes a unit"),
        );
    }
    let seconds = if is_in_seconds {
        number
    } else {
        number / MILLIS_PER_SECOND
    };
    Some(Value::Number(seconds.to_string()))
}
