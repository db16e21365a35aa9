//! Reports settings of the proxy that were written outside their section. Ignoring them silently
//! could leave the proxy unprotected.

use serde_json::Value as Schema;

use super::read::node::{Entry, Node, Value};
use super::read::reader::{Context, Setting, closest};
use super::{SECTION, Settings, dialect};

/// Settings that restrict access. Misplacing one is an error rather than a warning.
const SECURITY_KEYS: [&str; 4] = ["auth", "defaults", "hooks", "profiles"];

/// Reports misplaced settings at the top level of the file and among its `servers`.
pub fn report(root: &Node, servers: &[Entry], context: &mut Context) {
    let schema = Settings::schema();
    let holds_settings = |node: &Node| {
        !dialect::is_server(node)
            && node
                .entries()
                .iter()
                .any(|entry| property(&schema, entry).is_some())
    };

    for entry in root.entries() {
        if entry.is(SECTION) || dialect::is_server(&entry.node) {
            continue;
        }
        let key = entry.key.escape_debug();
        let node = &entry.node;
        let hint = format!("the proxy's own settings go under `{SECTION}`");
        // Other programs also have top-level keys such as `hooks` and `profiles`, so a key counts
        // only if its value has the shape that the proxy expects.
        let is_ours =
            property(&schema, entry).is_some_and(|schema| fits(node, schema)) && !is_blank(node);
        if closest(&entry.key, &[SECTION]).is_some() && holds_settings(node) {
            context.error(
                entry.at,
                format!("unknown key `{key}`; did you mean `{SECTION}`?"),
            );
        } else if is_ours && SECURITY_KEYS.iter().any(|key| entry.is(key)) {
            context.error(entry.at, format!("`{key}` would do nothing here; {hint}"));
        } else if is_ours || entry.is("allowTools") || entry.is("denyTools") {
            context.warn(entry.at, format!("`{key}` is ignored here; {hint}"));
        } else if entry.is("mcpInterceptors") && !is_blank(node) {
            let advice = format!(
                "the proxy runs no Python; to check or change calls, use `{SECTION}.hooks`"
            );
            context.warn(entry.at, format!("`{key}` is ignored: {advice}"));
        }
    }
    for entry in servers {
        if entry.is(SECTION) && holds_settings(&entry.node) {
            context.error(
                entry.at,
                format!("`{SECTION}` is among the servers; move it to the top level"),
            );
        }
    }
}

/// The schema for the value of `entry`, if the object that `schema` describes allows its key.
fn property<'a>(schema: &'a Schema, entry: &Entry) -> Option<&'a Schema> {
    let named = schema["properties"]
        .as_object()
        .and_then(|properties| properties.iter().find(|(key, _)| entry.is(key)));
    if let Some((_, property)) = named {
        return Some(property);
    }
    let additional = &schema["additionalProperties"];
    additional.is_object().then_some(additional)
}

/// Whether `node` has objects and lists where `schema` has them, and has no unknown key.
fn fits(node: &Node, schema: &Schema) -> bool {
    match (schema["type"].as_str(), &node.value) {
        (Some("object"), Value::Table(entries)) => entries
            .iter()
            .all(|entry| property(schema, entry).is_some_and(|schema| fits(&entry.node, schema))),
        (Some("array"), Value::List(items)) => {
            items.iter().all(|item| fits(item, &schema["items"]))
        }
        (Some("object" | "array"), _) | (Some(_), Value::Table(_) | Value::List(_)) => false,
        _ => true,
    }
}

/// Whether `node` holds nothing but nulls, empty lists and tables of those.
fn is_blank(node: &Node) -> bool {
    match &node.value {
        Value::Table(entries) => entries.iter().all(|entry| is_blank(&entry.node)),
        Value::List(items) => items.is_empty(),
        _ => node.is_null(),
    }
}
