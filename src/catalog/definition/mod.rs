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
    name.filter(|name| name.as_str().is_some())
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
    check_name(kind, definition)?;
    let mut walk = Walk::default();
    let definition = shape::mend_item(&mut walk, kind, definition).map_err(Malformed::Required)?;
    Ok(Checked {
        definition: definition.without_lone_surrogates(),
        removed: walk.removed,
    })
}
