//! What has changed in a pinned server's tools, and how an operator accepts it.

use std::sync::Arc;

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::catalog::served::pins::{self, Pins};
use crate::catalog::{Catalog, Entry, Instance};
use crate::config::{Pin, ToolHash};
use crate::store::StoreError;
use crate::wire::Json;

/// A tool that is new, that is gone, or that differs from its approved definition.
#[derive(Serialize, schemars::JsonSchema)]
pub struct Change {
    pub tool: String,
    pub before: Option<Json>,
    pub after: Option<Json>,
}

/// What an approval would change, at one moment.
#[derive(Default)]
pub struct Review {
    pub changes: Vec<Change>,
    /// The pins with these changes.
    pins: Option<Pins>,
}

impl Review {
    /// Names just these changes, so that an approval can say which it is for.
    pub fn version(&self) -> String {
        hex::encode(&Sha256::digest(Json::of(&self.changes).text())[..16])
    }

    /// The tools that are withheld until they are approved.
    pub fn withheld_tools(&self) -> Vec<String> {
        let offered = self.changes.iter().filter(|change| change.after.is_some());
        offered.map(|change| change.tool.clone()).collect()
    }
}

impl Entry {
    fn listed_tools(&self) -> Option<Pins> {
        Some(Pins::of(&self.instance()?.own_lists()?.listing))
    }

    /// The hashes that would approve the tools as they are listed now, in the order of their names.
    pub fn tool_hashes(&self) -> Vec<ToolHash> {
        let listed = self.listed_tools().unwrap_or_default();
        listed.0.values().map(ToolHash::of).collect()
    }

    pub fn review(&self) -> Review {
        let approved = self.controls.pins.load();
        let Some(approved) = Option::as_ref(&approved).filter(|_| self.config.pin == Pin::Stored)
        else {
            return Review::default();
        };
        // Without lists that are everyone's, a tool that one caller lacks may be there for another.
        let listed = self.listed_tools();
        let is_everyones = listed.is_some() && !self.upstream().is_some_and(|it| it.is_for_windows);
        let mut pins = match is_everyones {
            true => Pins::default(),
            false => approved.clone(),
        };
        pins.add(listed.unwrap_or_default());
        let unapproved = self.controls.unapproved.lock().clone();
        pins.add(unapproved.as_deref().map(Pins::of).unwrap_or_default());

        let change = |key: &str, after: Option<&Json>| {
            let tool = pins::tool_name(key);
            Change {
                tool: tool.into(),
                before: approved.0.get(tool).cloned(),
                after: after.cloned(),
            }
        };
        let is_withheld = |(key, definition): &(&String, &Json)| {
            approved
                .reason_to_withhold(pins::tool_name(key), definition)
                .is_some()
        };
        let withheld = pins.0.iter().filter(is_withheld);
        let is_removed = |key: &&String| *key == pins::tool_name(key) && !pins.0.contains_key(*key);
        let removed = approved.0.keys().filter(is_removed);
        let changes = withheld.map(|(key, definition)| change(key, Some(definition)));
        Review {
            changes: changes
                .chain(removed.map(|key| change(key, None)))
                .collect(),
            pins: Some(pins),
        }
    }
}

impl Catalog {
    /// Accepts exactly the tools that were reviewed, and not any that the server has listed since.
    pub async fn approve(&self, entry: &Entry, review: &Review) -> Result<(), StoreError> {
        if let (Some(instance), Some(pins)) = (entry.instance(), &review.pins) {
            let table = &self.store().pins;
            table.put(&entry.config.state_name(), pins).await?;
            instance.use_pins(Some(pins.clone())).await;
        }
        Ok(())
    }

    /// Takes up the pins that another process has approved, for the server of one state name or for all.
    pub async fn reload_pins(&self, name: Option<&str>) {
        let table = &self.store().pins;
        for instance in self.base_instances() {
            let config = instance.upstream.config.load_full();
            let known = instance.upstream.controls.pins.load_full();
            if config.pin == Pin::Stored
                && name.is_none_or(|name| name == config.state_name())
                && let Ok(stored) = table.get::<Pins>(&config.state_name()).await
                && (known.is_none() || *known != stored)
            {
                instance.use_pins(stored).await;
                // That process may have approved newer lists than this one has.
                if known.is_some() {
                    self.begin_refresh(&instance.upstream.controls);
                }
            }
        }
    }
}

impl Instance {
    async fn use_pins(self: &Arc<Self>, pins: Option<Pins>) {
        let controls = &self.upstream.controls;
        controls.pins.store(Arc::new(pins));
        self.clone().check_again().await;
        controls.changed.send_replace(());
    }
}
