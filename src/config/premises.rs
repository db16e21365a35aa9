//! What an entry has taken from the window that it was read for.
//!
//! The background proxy reads the config again for each window. Windows that give an entry the same
//! values get the same *variant* of its server, and so share its lists.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::Secret;
use crate::caller::Window;

/// The values that reading an entry has depended on.
#[derive(Clone, Default, PartialEq)]
pub struct Premises {
    /// `None` for a variable that was not set.
    variables: BTreeMap<String, Option<Secret>>,
    folder: Option<Arc<Path>>,
}

impl Premises {
    pub(super) fn read_variable(&mut self, window: &Window, name: &str) -> Option<String> {
        let value = window.environment.get(name);
        self.variables.insert(name.into(), value.map(Secret::new));
        value.cloned()
    }

    pub(super) fn read_folder(&mut self, window: &Window) -> Arc<Path> {
        self.folder.insert(window.folder.clone()).clone()
    }

    /// The window's folder, if the entry names it.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Whether reading the entry for this window would give the same.
    pub fn hold_for(&self, window: &Window) -> bool {
        let has_value = |(name, value): (&String, &Option<Secret>)| {
            window.environment.get(name).map(String::as_str) == value.as_ref().map(Secret::expose)
        };
        self.folder
            .as_ref()
            .is_none_or(|folder| *folder == window.folder)
            && self.variables.iter().all(has_value)
    }

    /// A hash of the variables' values. The folder is no part of it.
    pub fn digest(&self) -> [u8; 32] {
        let values: Vec<_> = self
            .variables
            .values()
            .map(|value| value.as_ref().map(Secret::expose))
            .collect();
        Sha256::digest(serde_json::json!(values).to_string()).into()
    }
}
