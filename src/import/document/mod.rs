//! Edits the keys of one entry in JSON or TOML, and keeps all else, comments included.

mod json;
mod toml;

use serde_json::Value;

use crate::config::Keys;

pub struct KeyChange<'a> {
    /// The keys that lead to the entry. What is missing of them is made.
    pub location: &'a [String],
    pub remove: Vec<&'a String>,
    /// `None` removes the whole entry.
    pub set: Option<&'a Keys>,
}

impl KeyChange<'_> {
    /// Makes the change to a file's content, as opposed to its text.
    pub fn apply_to(&self, content: &mut Value) -> Option<()> {
        let (name, section) = self.location.split_last()?;
        let mut parent = content.as_object_mut()?;
        for key in section {
            parent = parent
                .entry(key)
                .or_insert(Keys::new().into())
                .as_object_mut()?;
        }
        let Some(set) = self.set else {
            return parent.shift_remove(name).map(drop);
        };
        let entry = parent
            .entry(name)
            .or_insert(Keys::new().into())
            .as_object_mut()?;
        entry.retain(|key, _| !self.remove.contains(&key));
        entry.extend(set.clone());
        Some(())
    }
}

pub fn blank(is_toml: bool) -> &'static str {
    if is_toml { "" } else { "{}\n" }
}

/// `None` if the text doesn't have the shape that the change needs.
pub fn edit(text: &str, is_toml: bool, change: &KeyChange) -> Option<String> {
    match is_toml {
        true => toml::edit(text, change),
        false => json::edit(text, change),
    }
}

/// The comments of `before` that `after` lacks. They stood at keys that are gone.
fn lost<'a>(mut before: Vec<&'a str>, after: Vec<&str>) -> Vec<&'a str> {
    for kept in after {
        if let Some(position) = before.iter().position(|comment| *comment == kept) {
            before.remove(position);
        }
    }
    before
}
