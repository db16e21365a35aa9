//! The `sidecar.defaults` section, and how it is merged into each entry.

use std::path::PathBuf;

use super::Draft;
use super::program::PROGRAM_KEYS;
use super::remote::REMOTE_KEYS;
use crate::config::Origin;
use crate::config::read::node::{Entry, Node, Value};
use crate::config::read::reader::{Context, Setting};
use crate::config::read::values::setting;

/// The `defaults` section: checked here once, and read again as part of each entry.
pub struct Defaults(pub Vec<Entry>);

setting!(Defaults, (Draft::schema()), |node, context| {
    <Draft as Setting>::read(node, context)?;
    if let Some(key) = ["command", "url", "urls", "displayName"]
        .into_iter()
        .find(|key| node.get(key).is_some())
    {
        return Err(format!("`{key}` belongs to one server; move it there").into());
    }
    // Variables are resolved here, because they are refused while an entry from the admin API is
    // read. The other keys of a program or a remote server are resolved with each entry.
    let mut entries = node.entries().to_vec();
    for entry in &mut entries {
        if entry.is("sandbox") {
            locate_sandbox_paths(&mut entry.node, context);
        }
        if entry.is("sandbox") || !(is_among(entry, &PROGRAM_KEYS) || is_among(entry, &REMOTE_KEYS))
        {
            entry.node = resolve_variables(&entry.node, context);
        }
    }
    Ok(Defaults(entries))
});

/// Makes the paths absolute, since an entry from the admin API has no folder to start from.
fn locate_sandbox_paths(sandbox: &mut Node, context: &mut Context) {
    let Value::Table(entries) = &mut sandbox.value else {
        return;
    };
    for entry in entries
        .iter_mut()
        .filter(|entry| is_among(entry, &["read", "write"]))
    {
        let Value::List(paths) = &mut entry.node.value else {
            continue;
        };
        for path in paths {
            if let Ok(absolute) = PathBuf::read(path, context) {
                path.value = Value::Text(absolute.to_string_lossy().replace("${", "$${"));
            }
        }
    }
}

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

/// The keys of `defaults` that an entry from the admin API does not get. Whoever holds the admin
/// token could otherwise have the operator's secrets sent to a server of their own.
const PRIVATE_DEFAULTS: [&str; 6] = ["env", "envFile", "inheritEnv", "headers", "oauth", "tls"];

/// The entry's own keys, followed by the defaults that the entry doesn't override. Keys that belong
/// to the other type of server are left out.
pub fn with_defaults(
    entry: &Entry,
    origin: Origin,
    defaults: &[Entry],
    context: &mut Context,
) -> Node {
    let own = &entry.node;
    if !own.is_table() {
        context.error(
            own.at,
            crate::config::read::reader::expected("an object with a `command` or a `url`", own),
        );
    }
    let inapplicable: &[&str] = match (own.get("command"), own.get("url").or(own.get("urls"))) {
        (Some(_), None) => &REMOTE_KEYS,
        (None, Some(_)) => &PROGRAM_KEYS,
        _ => &[],
    };
    let mut entries = Vec::new();
    for own_entry in own.entries() {
        if !is_among(own_entry, inapplicable) {
            entries.push(own_entry.clone());
        } else if !own_entry.node.entries().is_empty()
            || !own_entry.node.items().is_empty()
            || (own_entry.is("sandbox") && own_entry.node.flag() == Some(true))
        {
            context.warn(
                own_entry.at,
                format!(
                    "`{}` does not apply to this type of server, and is ignored",
                    own_entry.key
                ),
            );
        }
    }
    for default in defaults {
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
