//! Server entries as the admin API stores and edits them: JSON objects with the config file's keys.

use serde_json::{Map, Value};
use url::Url;

use crate::config;

pub type Entry = Map<String, Value>;

const SECRET_KEYS: [&str; 6] = ["url", "headers", "oauth", "command", "args", "env"];

/// Gives each key its one spelling, so that a patch finds it.
pub fn normalize(given: Entry) -> Result<Entry, String> {
    let mut entry = Entry::new();
    for (key, value) in given {
        let key = config::native_key(&key).unwrap_or(key);
        if entry.insert(key.clone(), value).is_some() {
            return Err(format!("{key}: given twice"));
        }
    }
    Ok(entry)
}

pub fn without_secrets(mut entry: Entry) -> Value {
    entry.retain(|key, _| !SECRET_KEYS.contains(&key.as_str()));
    entry.into()
}

/// JSON Merge Patch, except that credentials never follow an address to another origin.
pub fn patch(mut entry: Entry, changes: Entry) -> Entry {
    if moves(entry.get("url"), changes.get("url")) {
        entry.retain(|key, _| key != "headers" && key != "oauth");
    }
    let token_url = |entry: &Entry| {
        entry
            .get("oauth")?
            .as_object()?
            .iter()
            .find(|(key, _)| is_same(key, "tokenUrl"))
            .map(|it| it.1.clone())
    };
    if moves(token_url(&entry).as_ref(), token_url(&changes).as_ref())
        && let Some(Value::Object(oauth)) = entry.get_mut("oauth")
    {
        oauth.retain(|key, _| {
            !["clientSecret", "refreshToken", "extraTokenParams"]
                .iter()
                .any(|secret| is_same(key, secret))
        });
    }
    merge(&mut entry, changes, false);
    entry
}

fn moves(from: Option<&Value>, to: Option<&Value>) -> bool {
    let origin = |url: Option<&Value>| {
        Url::parse(url?.as_str()?.trim())
            .ok()
            .map(|url| url.origin())
    };
    to.is_some() && origin(from) != origin(to)
}

fn is_same(key: &str, other: &str) -> bool {
    key.trim()
        .replace('_', "")
        .eq_ignore_ascii_case(&other.trim().replace('_', ""))
}

/// `is_lenient` is for objects whose keys have several spellings.
fn merge(target: &mut Entry, changes: Entry, is_lenient: bool) {
    for (key, change) in changes {
        let existing = target
            .keys()
            .find(|it| **it == key || (is_lenient && is_same(it, &key)))
            .cloned();
        let old = existing.and_then(|key| target.shift_remove(&key));
        let value = match change {
            Value::Null => continue,
            Value::Object(changes) => {
                let mut inner = if let Some(Value::Object(inner)) = old {
                    inner
                } else {
                    Entry::new()
                };
                merge(&mut inner, changes, key == "headers" || key == "oauth");
                inner.into()
            }
            value => value,
        };
        target.insert(key, value);
    }
}
