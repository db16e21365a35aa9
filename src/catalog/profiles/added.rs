//! Stores, changes and removes the profiles that are added through the admin API.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Slot;
use crate::catalog::{Catalog, Snapshot};
use crate::config::{AddedProfile, ServerConfig};
use crate::store::StoreError;

/// This is the stored format. The tenant is repeated, so that it is known without reading the keys.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredProfile {
    pub tenant: Option<Arc<str>>,
    pub keys: Arc<Value>,
}

impl Catalog {
    fn added_slot(&self, name: &str) -> Option<Arc<Slot>> {
        self.profiles.slot(name).filter(|slot| slot.is_added())
    }

    /// An added profile, and its snapshot if it is running.
    pub fn added_profile(&self, name: &str) -> Option<(StoredProfile, Option<Arc<Snapshot>>)> {
        let slot = self.added_slot(name)?;
        let mut state = slot.state.lock();
        let stored = StoredProfile {
            tenant: slot.tenant.clone(),
            keys: state.keys.clone(),
        };
        let running = state.running.as_mut();
        Some((stored, running.map(|it| it.snapshot(&self.current.load()))))
    }

    /// The name and the tenant of each added profile.
    pub fn added_profile_names(&self) -> Vec<(Arc<str>, Option<Arc<str>>)> {
        let slots = self.profiles.slots.read();
        let added = slots.values().filter(|slot| slot.is_added());
        Vec::from_iter(added.map(|slot| (slot.name.clone(), slot.tenant.clone())))
    }

    /// Stores and applies a profile. Returns whether it is a new one.
    pub async fn put_profile(
        &self,
        name: &str,
        profile: StoredProfile,
    ) -> Result<bool, StoreError> {
        let _changing = self.profiles.changing.lock().await;
        let old = self.added_slot(name);
        let is_new = old.is_none();
        let mut old_configs = Vec::new();
        match old {
            Some(old) if old.tenant == profile.tenant => old_configs = self.server_configs(&old),
            // Nothing that was stored for one tenant's servers may pass to another's.
            Some(old) => self.discard(&old).await?,
            None => {}
        }
        let replace = |_: Option<Value>| Ok::<_, ()>(serde_json::json!(profile));
        let _ = self.store().profiles.update(name, replace).await?;
        self.apply_profile(name, profile);
        if let Some(slot) = self.added_slot(name) {
            self.forget_obsolete_state(&old_configs, &self.server_configs(&slot))
                .await;
        }
        Ok(is_new)
    }

    /// Returns whether there was such a profile.
    pub async fn remove_profile(&self, name: &str) -> Result<bool, StoreError> {
        let _changing = self.profiles.changing.lock().await;
        match self.added_slot(name) {
            Some(slot) => self.discard(&slot).await.map(|()| true),
            None => self.store().profiles.remove(name).await,
        }
    }

    async fn discard(&self, slot: &Slot) -> Result<(), StoreError> {
        self.store().profiles.remove(&slot.name).await?;
        self.close(slot);
        self.forget_obsolete_state(&self.server_configs(slot), &[])
            .await;
        Ok(())
    }

    /// Brings the added profiles in line with the store.
    pub async fn load_profiles(&self) -> Result<(), StoreError> {
        let _changing = self.profiles.changing.lock().await;
        let stored: Vec<(String, StoredProfile)> = self.store().profiles.all().await?;
        let names: HashSet<&str> = stored.iter().map(|(name, _)| name.as_str()).collect();
        for slot in self.profiles.slots() {
            if slot.is_added() && !names.contains(&*slot.name) {
                self.close(&slot);
            }
        }
        for (name, profile) in stored {
            self.apply_profile(&name, profile);
        }
        Ok(())
    }

    /// Like [`Self::load_profiles`], for just one.
    pub async fn load_profile(&self, name: &str) -> Result<(), StoreError> {
        let _changing = self.profiles.changing.lock().await;
        let stored = self.store().profiles.get(name).await?;
        match (stored, self.added_slot(name)) {
            (Some(profile), _) => self.apply_profile(name, profile),
            (None, Some(slot)) => self.close(&slot),
            (None, None) => {}
        }
        Ok(())
    }

    fn apply_profile(&self, name: &str, profile: StoredProfile) {
        match self.profiles.slot(name) {
            Some(slot) if !slot.is_added() => tracing::warn!(
                profile = name,
                "the config file's profile hides the one from the admin API"
            ),
            Some(slot) if slot.tenant == profile.tenant => {
                let old_keys = std::mem::replace(&mut slot.state.lock().keys, profile.keys.clone());
                if old_keys != profile.keys {
                    self.rerun(&slot);
                }
            }
            old => {
                old.inspect(|old| self.close(old));
                let slot = Slot::new(name, profile.tenant, Some(profile.keys));
                let mut slots = self.profiles.slots.write();
                slots.entry(slot.name.clone()).or_insert(slot);
            }
        }
    }

    fn server_configs(&self, slot: &Slot) -> Vec<Arc<ServerConfig>> {
        let keys = slot.state.lock().keys.clone();
        let (added, _) = AddedProfile::from_api(&slot.name, &keys, &self.settings());
        added.servers
    }
}
