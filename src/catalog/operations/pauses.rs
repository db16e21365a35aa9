//! Keeps the servers paused that the store says are.

use std::collections::HashSet;

use crate::catalog::{Catalog, Entry};
use crate::store::StoreError;

impl Catalog {
    /// This takes effect with the next [`Self::load_pauses`].
    pub async fn store_pause(&self, entry: &Entry, is_paused: bool) -> Result<(), StoreError> {
        let (table, name) = (&self.store().pauses, entry.config.state_name());
        match is_paused {
            true => table.put(&name, &true).await,
            false => table.remove(&name).await.map(drop),
        }
    }

    /// Calls must not overlap.
    pub async fn load_pauses(&self) -> Result<(), StoreError> {
        let paused = HashSet::from_iter(self.store().pauses.names().await?);
        // First, so that an entry which is made meanwhile is paused from its start.
        self.context.paused.lock().clone_from(&paused);
        for entry in self.all_entries() {
            match paused.contains(&entry.config.state_name()) {
                true => entry.controls.pause.pause(),
                false => self.resume(&entry),
            }
        }
        Ok(())
    }

    /// What has failed while the server was away must not fail the calls that waited.
    fn resume(&self, entry: &Entry) {
        if !entry.controls.pause.is_paused() {
            return;
        }
        for instance in self.instances_of(&entry.controls) {
            match instance.failure() {
                Some(_) => instance.refresh(),
                None => instance.lift_cool_offs(),
            }
        }
        entry.controls.pause.resume();
    }
}
