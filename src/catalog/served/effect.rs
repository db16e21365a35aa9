//! What a tool says that it does to the world.

use crate::wire::{Json, Object};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Effect {
    ReadOnly,
    Additive,
    #[default]
    Destructive,
}

impl Effect {
    /// By the specification's defaults, a tool that says nothing is destructive.
    pub fn of(definition: &Object) -> Self {
        let annotations = definition.object("annotations").unwrap_or_default();
        if annotations.get("readOnlyHint") == Some(Json::TRUE) {
            Self::ReadOnly
        } else if annotations.decode("destructiveHint") == Some(false) {
            Self::Additive
        } else {
            Self::Destructive
        }
    }
}

/// Whether a tool says in so many words that it is destructive, and doesn't merely say nothing.
pub fn is_marked_destructive(definition: &Object) -> bool {
    let annotations = definition.object("annotations").unwrap_or_default();
    Effect::of(definition) == Effect::Destructive
        && annotations.get("destructiveHint") == Some(Json::TRUE)
}

pub fn is_marked_idempotent(definition: &Object) -> bool {
    let annotations = definition.object("annotations").unwrap_or_default();
    annotations.get("idempotentHint") == Some(Json::TRUE)
}
