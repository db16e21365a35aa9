//! Edits the keys of one entry in JSON or TOML, and keeps all else, comments included.

mod json;
mod toml;

use serde_json::Value;

use crate::config::Keys;

pub struct KeyChange {
    /// The keys that lead to the entry.
    pub location: Vec<String>,
    pub remove: Vec<String>,
    /// `None` removes the whole entry.
    pub set: Option<Keys>,
}

impl KeyChange {
    /// Makes the change to a file's content, as opposed to its text.
    pub fn apply_to(&self, content: &mut Value) -> Option<()> {
        let (name, section) = self.location.split_last()?;
        let parent = section.iter().try_fold(content, Value::get_mut)?;
        let Some(set) = &self.set else {
            return parent.as_object_mut()?.shift_remove(name).map(drop);
        };
        let entry = parent.get_mut(name)?.as_object_mut()?;
        entry.retain(|key, _| !self.remove.contains(key));
        entry.extend(set.clone());
        Some(())
    }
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

/// How many items at the end of two lists are the same. Those keep their spelling and their comments.
fn common_end<T>(old: &[T], new: &[Value], is_same: impl Fn(&T, &Value) -> bool) -> usize {
    let pairs = old.iter().rev().zip(new.iter().rev());
    pairs.take_while(|(old, new)| is_same(old, new)).count()
}
