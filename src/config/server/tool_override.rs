//! The values of an entry's `overrideTools`.

use std::time::Duration;

use crate::config::read::reader::{Keys, Section};
use crate::config::read::values::Timeout;
use crate::wire::{Json, Object};

/// The operator's corrections to what a server says of one tool, and its own settings.
#[derive(PartialEq)]
pub struct ToolOverride {
    title: Option<String>,
    description: Option<String>,
    annotations: Annotations,
    pub detach_after: Option<Duration>,
}

#[derive(Default, PartialEq)]
struct Annotations(Vec<(&'static str, Json)>);

impl Section for ToolOverride {
    fn read(keys: &mut Keys) -> Self {
        Self {
            title: keys.get("title", "Replaces its title."),
            description: keys.get("description", "Replaces its description."),
            annotations: keys
                .get(
                    "annotations",
                    "Replaces these annotations, and keeps the others.",
                )
                .unwrap_or_default(),
            detach_after: keys
                .get::<Timeout>("detachAfter", "Replaces its server's.")
                .map(|it| it.0),
        }
    }
}

impl Section for Annotations {
    fn read(keys: &mut Keys) -> Self {
        let mut annotations = Vec::new();
        if let Some(title) = keys.get::<String>("title", "Its name for people.") {
            annotations.push(("title", Json::of(&title)));
        }
        for (key, description) in [
            ("readOnlyHint", "It changes nothing."),
            ("destructiveHint", "It may delete or overwrite."),
            ("idempotentHint", "Repeating it has no further effect."),
            ("openWorldHint", "It reaches outside of its own data."),
        ] {
            if let Some(hint) = keys.get::<bool>(key, description) {
                annotations.push((key, Json::of(&hint)));
            }
        }
        // The specification has `destructiveHint` ignored on a tool that is marked read-only.
        if annotations.contains(&("destructiveHint", Json::TRUE)) && !keys.has("readOnlyHint") {
            annotations.push(("readOnlyHint", Json::of(&false)));
        }
        Self(annotations)
    }
}

impl ToolOverride {
    pub fn apply(&self, definition: &mut Object) {
        if let Some(title) = &self.title {
            definition.set("title", title.as_str());
        }
        if let Some(description) = &self.description {
            definition.set("description", description.as_str());
        }
        for (key, value) in &self.annotations.0 {
            definition
                .object_or_insert("annotations")
                .set(key, value.clone());
        }
    }
}
