//! The proxy's own settings, written outside their section. Ignoring them could leave it unprotected.

use serde_json::Value as Schema;

use super::node::{Entry, Node, Value};
use super::reader::{Context, Setting, closest};
use super::settings::SECTION;
use super::{Settings, dialect};

const PROTECTIONS: [&str; 4] = ["auth", "defaults", "hooks", "profiles"];

pub fn report(root: &Node, servers: &[Entry], context: &mut Context) {
    let schema = Settings::schema();
    let holds_settings = |node: &Node| {
        !dialect::is_server(node)
            && node
                .entries()
                .iter()
                .any(|it| property(&schema, it).is_some())
    };

    for entry in root
        .entries()
        .iter()
        .filter(|entry| !entry.is(SECTION) && !dialect::is_server(&entry.node))
    {
        let (key, node) = (entry.key.escape_debug(), &entry.node);
        let mend = format!("the proxy's own settings go under `{SECTION}`");
        // Other programs have top-level keys of the same names, such as `hooks` and `profiles`, but in other shapes.
        let is_ours =
            property(&schema, entry).is_some_and(|schema| fits(node, schema)) && !is_blank(node);
        if closest(&entry.key, &[SECTION]).is_some() && holds_settings(node) {
            context.error(
                entry.at,
                format!("unknown key `{key}`; did you mean `{SECTION}`?"),
            );
        } else if is_ours && PROTECTIONS.iter().any(|key| entry.is(key)) {
            context.error(entry.at, format!("`{key}` would do nothing here; {mend}"));
        } else if is_ours || entry.is("allowTools") || entry.is("denyTools") {
            context.warn(entry.at, format!("`{key}` is ignored here; {mend}"));
        }
    }
    for entry in servers
        .iter()
        .filter(|entry| entry.is(SECTION) && holds_settings(&entry.node))
    {
        context.error(
            entry.at,
            format!("`{SECTION}` is among the servers; move it to the top level"),
        );
    }
}

fn property<'a>(schema: &'a Schema, entry: &Entry) -> Option<&'a Schema> {
    let named = schema["properties"]
        .as_object()
        .and_then(|all| all.iter().find(|(key, _)| entry.is(key)));
    named
        .map(|(_, schema)| schema)
        .or(Some(&schema["additionalProperties"]).filter(|other| other.is_object()))
}

/// Whether its objects and lists are where the schema has them, with no unknown key.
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

fn is_blank(node: &Node) -> bool {
    match &node.value {
        Value::Table(entries) => entries.iter().all(|entry| is_blank(&entry.node)),
        Value::List(items) => items.is_empty(),
        _ => node.is_null(),
    }
}
