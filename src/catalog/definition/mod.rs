//! Checks the definitions that servers list, and mends them by removing what is invalid.
//!
//! An SDK rejects a whole list for one bad value, and behind the proxy that list holds every
//! server's items. So a bad optional part is removed, and an item with a bad required part is left
//! out. A valid definition keeps its bytes.

mod keywords;
mod pattern;
mod references;
mod schema;
mod shape;
#[cfg(test)]
mod tests;
mod walk;

use std::sync::LazyLock;

use regex_automata::meta::Regex;

use self::walk::Walk;
use crate::wire::{Json, ListKind, Object};

/// A definition that clients accept.
pub struct Checked {
    pub definition: Json,
    /// The JSON Pointer of each part that was removed.
    pub removed: Vec<String>,
}

/// Why a definition can't be mended.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("it is not an object")]
    NoObject,
    #[error("it has a key twice")]
    RepeatedKey,
    #[error("its {0} is missing or invalid")]
    Required(&'static str),
}

/// Checks only what the proxy itself relies on, and mends nothing.
pub fn check_name(kind: ListKind, definition: &Json) -> Result<Checked, Malformed> {
    let name = unambiguous(definition)?.get(kind.name_key());
    name.filter(Json::is_string)
        .ok_or(Malformed::Required(kind.name_key()))?;
    Ok(Checked {
        definition: definition.clone(),
        removed: Vec::new(),
    })
}

fn unambiguous(definition: &Json) -> Result<Object, Malformed> {
    let object = definition.object().ok_or(Malformed::NoObject)?;
    match object.ambiguous_key() {
        Some(_) => Err(Malformed::RepeatedKey),
        None => Ok(object),
    }
}

pub fn check(kind: ListKind, definition: &Json) -> Result<Checked, Malformed> {
    unambiguous(definition)?;
    let mut walk = Walk::default();
    let definition = shape::mend_item(&mut walk, kind, definition).map_err(Malformed::Required)?;
    Ok(Checked {
        definition: without_lone_surrogates(definition),
        removed: walk.removed,
    })
}

/// Text that was cut by its UTF-16 length may end in half of an emoji, which the Python SDK can't parse.
fn without_lone_surrogates(definition: Json) -> Json {
    // Other escapes are matched too, so that an escaped backslash begins none.
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        let (high, low) = (r"\\u[dD][89abAB]..", r"\\u[dD][c-fC-F]..");
        Regex::new(&format!(r"{high}{low}|{high}|{low}|\\.")).expect("the pattern is valid")
    });
    const REPLACEMENT: &str = r"\ufffd";

    let text = definition.text();
    if !text.contains(r"\ud") && !text.contains(r"\uD") {
        return definition;
    }
    let mut mended = text.to_owned();
    for lone in ESCAPE
        .find_iter(text)
        .filter(|it| it.len() == REPLACEMENT.len())
    {
        mended.replace_range(lone.range(), REPLACEMENT);
    }
    Json::parse(mended).unwrap_or(definition)
}
