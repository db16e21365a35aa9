//! The foreign keys of a server entry, and what each becomes.

use super::Dialect;
use crate::config::node::{Entry, Node, Value, fold};
use crate::config::reader::{Context, expected};

enum Rule {
    Rename(&'static str),
    /// With the native key that says the same.
    Convert(&'static str, fn(&Entry, &mut Translation)),
    /// Says nothing about what may be called, or how the server is reached.
    Ignore,
}
use Rule::{Convert, Ignore, Rename};

const RULES: &[(&str, Rule)] = &[
    ("type", Convert("type", transport)),
    ("transport", Convert("type", transport)),
    ("transportType", Convert("type", transport)),
    ("command", Convert("command", command)),
    ("environment", Rename("env")),
    ("env_vars", Rename("inheritEnv")),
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
    ("oauth", Convert("oauth", oauth)),
    ("disabled", Convert("enabled", disabled)),
    ("isActive", Rename("enabled")),
    ("tools", Convert("allowTools", tools)),
    ("includeTools", Rename("allowTools")),
    ("enabled_tools", Rename("allowTools")),
    ("excludeTools", Rename("denyTools")),
    ("disabledTools", Rename("denyTools")),
    ("tool_name_prefix", Rename("prefix")),
    ("timeout", Convert("callTimeout", timeout)),
    ("startup_timeout_sec", Rename("connectTimeout")),
    ("session_init_timeout", Rename("connectTimeout")),
    ("tool_timeout_sec", Rename("callTimeout")),
    ("tool_call_timeout", Rename("callTimeout")),
    // These only skip a client's prompts. They are not allow-lists.
    ("autoApprove", Ignore),
    ("alwaysAllow", Ignore),
    ("trust", Ignore),
    ("comment", Ignore),
    ("description", Ignore),
    ("dev", Ignore),
    ("gallery", Ignore),
    ("settings", Ignore),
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

struct Translation<'a> {
    dialect: Dialect,
    server: &'a Node,
    context: &'a mut Context,
    entries: Vec<Entry>,
}

impl Translation<'_> {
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

    fn keep(&mut self, key: &str, from: &Entry) {
        self.put(key, from, from.node.value.clone());
    }

    fn refuse(&mut self, entry: &Entry, wanted: &str) {
        self.context.error(
            entry.node.at,
            format!("{}: {}", entry.key, expected(wanted, &entry.node)),
        );
    }
}

pub fn translate(dialect: Dialect, server: &Node, context: &mut Context) -> Vec<Entry> {
    let mut translation = Translation {
        dialect,
        server,
        context,
        entries: Vec::new(),
    };
    for entry in server
        .entries()
        .iter()
        .filter(|entry| !entry.node.is_null())
    {
        match RULES
            .iter()
            .find(|(key, _)| entry.is(key))
            .map(|(_, rule)| rule)
        {
            None => translation.keep(&entry.key, entry),
            Some(Rename(key)) => translation.keep(key, entry),
            Some(Convert(_, convert)) => convert(entry, &mut translation),
            Some(Ignore) => {}
        }
    }
    translation.entries
}

/// Joins entries that came to have the same key, where that loses no restriction. The reader refuses the rest.
pub fn merge(entries: Vec<Entry>) -> Vec<Entry> {
    let mut merged: Vec<Entry> = Vec::new();
    for entry in entries {
        let earlier = merged
            .iter_mut()
            .find(|earlier| earlier.is(&entry.key))
            .map(|earlier| &mut earlier.node.value);
        match (fold(&entry.key).as_str(), earlier, &entry.node.value) {
            ("denytools", Some(Value::List(all)), Value::List(more)) => all.extend_from_slice(more),
            ("allowtools", Some(Value::List(first)), Value::List(second))
                if first.is_empty() || second.is_empty() =>
            {
                first.clear()
            }
            ("headers", Some(Value::Table(all)), Value::Table(more)) => all.extend_from_slice(more),
            ("enabled", Some(on), Value::Bool(false)) => *on = Value::Bool(false),
            ("enabled", Some(_), Value::Bool(true)) => {}
            ("type", Some(Value::Text(first)), Value::Text(second))
                if fold(first) == fold(second) => {}
            _ => merged.push(entry),
        }
    }
    merged
}

fn transport(entry: &Entry, to: &mut Translation) {
    match entry.node.text().map(fold).as_deref() {
        Some("local") => to.put("type", entry, Value::Text("stdio".into())),
        Some("streamablehttp") => to.put("type", entry, Value::Text("http".into())),
        Some("remote") => {}
        _ => to.keep("type", entry),
    }
}

fn command(entry: &Entry, to: &mut Translation) {
    match &entry.node.value {
        Value::List(words) if !words.is_empty() => {
            to.put("command", entry, words[0].value.clone());
            to.put("args", entry, Value::List(words[1..].to_vec()));
        }
        Value::Table(parts) => parts
            .iter()
            .for_each(|it| to.keep(if it.is("path") { "command" } else { &it.key }, it)),
        _ => to.keep("command", entry),
    }
}

fn url(entry: &Entry, to: &mut Translation) {
    if to.server.get("httpUrl").is_none() {
        to.keep("url", entry);
    }
}

fn headers_from_environment(entry: &Entry, to: &mut Translation) {
    let header = |it: &Entry| {
        Some(Entry::new(
            &it.key,
            it.node.at,
            Value::Text(format!("${{{}}}", it.node.text()?)),
        ))
    };
    match entry.node.entries().iter().map(header).collect() {
        Some(headers) if entry.node.is_table() => to.put("headers", entry, Value::Table(headers)),
        _ => to.refuse(entry, "an object of variable names"),
    }
}

fn bearer_from_environment(entry: &Entry, to: &mut Translation) {
    let Some(name) = entry.node.text() else {
        return to.refuse(entry, "a variable's name");
    };
    let header = Entry::new(
        "Authorization",
        entry.node.at,
        Value::Text(format!("Bearer ${{{name}}}")),
    );
    to.put("headers", entry, Value::Table(vec![header]));
}

fn oauth(entry: &Entry, to: &mut Translation) {
    let given = &entry.node;
    if !given.is_table() {
        return to.keep("oauth", entry);
    }
    if given.get("enabled").and_then(Node::flag) == Some(false) {
        return to.put("oauth", entry, Value::Bool(false));
    }
    let native = |it: &Entry| match fold(&it.key).as_str() {
        "granttype" => Entry {
            key: "grant".into(),
            ..it.clone()
        },
        "scopes" => {
            let scopes: Vec<&str> = it
                .node
                .items()
                .iter()
                .chain([&it.node])
                .filter_map(Node::text)
                .collect();
            Entry::new("scope", it.node.at, Value::Text(scopes.join(" ")))
        }
        _ => it.clone(),
    };
    let mut keys: Vec<Entry> = given
        .entries()
        .iter()
        .filter(|it| !it.is("enabled"))
        .map(native)
        .collect();
    // DeerFlow, known by this spelling, has another default.
    if keys.iter().any(|it| it.key == "token_url") && !keys.iter().any(|it| it.is("grant")) {
        keys.push(Entry::new(
            "grant",
            given.at,
            Value::Text("client_credentials".into()),
        ));
    }
    to.put("oauth", entry, Value::Table(keys));
}

fn disabled(entry: &Entry, to: &mut Translation) {
    match entry.node.flag() {
        Some(disabled) => to.put("enabled", entry, Value::Bool(!disabled)),
        None => to.refuse(entry, "true or false"),
    }
}

/// An allow-list only as a list. As a map it holds each tool's settings, of which only a switch matters here.
fn tools(entry: &Entry, to: &mut Translation) {
    let is_off = |Entry { node, .. }: &&Entry| {
        node.get("enabled").unwrap_or(node).flag() == Some(false)
            || node.get("disabled").and_then(Node::flag) == Some(true)
    };
    let is_list = |tool: &Entry| matches!(tool.node.value, Value::List(_));
    let name = |tool: &Entry| Node {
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
        Value::Table(tools) => to.put(
            "denyTools",
            entry,
            Value::List(tools.iter().filter(is_off).map(name).collect()),
        ),
        _ => to.refuse(entry, "a list of tool names"),
    }
}

fn timeout(entry: &Entry, to: &mut Translation) {
    let key = if to.dialect == Dialect::Opencode {
        "connectTimeout"
    } else {
        "callTimeout"
    };
    if to.server.get(key).is_some() {
        return;
    }
    let (Value::Number(text) | Value::Text(text)) = &entry.node.value else {
        return to.keep(key, entry);
    };
    let Ok(number) = text.trim().parse::<f64>() else {
        return to.keep(key, entry);
    };
    let is_in_seconds = match to.dialect {
        Dialect::Seconds => true,
        Dialect::Milliseconds | Dialect::ShellLike | Dialect::Opencode => false,
        Dialect::Unknown => number <= 3600.0,
    };
    let is_doubtful = if to.dialect == Dialect::Unknown {
        number >= 1000.0
    } else {
        !is_in_seconds && number < 1000.0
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
    to.put(
        key,
        entry,
        Value::Number(
            (if is_in_seconds {
                number
            } else {
                number / 1000.0
            })
            .to_string(),
        ),
    );
}
