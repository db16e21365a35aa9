//! The life of a profile that is added through the admin API: it is stored, started by its first
//! request, changed, stopped when idle, and removed.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;

use super::profile_slot::{ProfileSlot, Running};
use super::{Catalog, SavedLists, Server, View};
use crate::config::{AddedProfile, ServerConfig};
use crate::store::StoreError;
use crate::telemetry::metrics::Eviction;

/// This is the stored format. The tenant is repeated, so that it is known without reading the keys.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredProfile {
    pub tenant: Option<Arc<str>>,
    pub keys: Arc<Value>,
}

#[derive(Debug, thiserror::Error)]
pub enum ProfileRefusal {
    #[error("there is no such profile")]
    Unknown,
    #[error("the profile is not for this tenant")]
    Forbidden,
}

impl Catalog {
    /// Makes a profile ready for a request from this tenant, and returns its name.
    ///
    /// A profile of the config with no tenant opens to all. An added one opens only to callers who
    /// have no tenant either.
    pub async fn open_profile(
        self: &Arc<Self>,
        name: &str,
        tenant: Option<&Arc<str>>,
    ) -> Result<Arc<str>, ProfileRefusal> {
        if let Some((name, profile)) = self.current.load().settings.profiles.get_key_value(name) {
            let is_open = profile.tenant.is_none() || profile.tenant.as_ref() == tenant;
            return is_open
                .then(|| name.clone())
                .ok_or(ProfileRefusal::Forbidden);
        }
        let slot = self
            .added_profiles
            .slot(name)
            .ok_or(ProfileRefusal::Unknown)?;
        if slot.tenant.as_ref() != tenant {
            return Err(ProfileRefusal::Forbidden);
        }
        if !slot.touch() {
            Box::pin(self.start(&slot)).await;
        }
        Ok(slot.name.clone())
    }

    /// One of an added profile's own servers. The profile is started if need be.
    pub async fn server_of_profile(
        self: &Arc<Self>,
        profile: &str,
        name: &str,
    ) -> Option<Arc<Server>> {
        let slot = self.added_profiles.slot(profile)?;
        if !slot.touch() {
            self.start(&slot).await;
        }
        slot.servers()
            .into_iter()
            .find(|server| server.name() == name)
    }

    /// An added profile, and its view if it is running.
    pub fn added_profile(&self, name: &str) -> Option<(StoredProfile, Option<Arc<View>>)> {
        let slot = self.added_profiles.slot(name)?;
        let stored = StoredProfile {
            tenant: slot.tenant.clone(),
            keys: slot.keys(),
        };
        Some((stored, slot.view(&self.snapshot())))
    }

    /// The name and the tenant of each added profile.
    pub fn added_profile_names(&self) -> Vec<(Arc<str>, Option<Arc<str>>)> {
        let slots = self.added_profiles.slots();
        slots
            .iter()
            .map(|slot| (slot.name.clone(), slot.tenant.clone()))
            .collect()
    }

    /// Fires when an added profile's own servers change, and closes when it is removed.
    pub fn profile_changes(&self, name: &str) -> Option<watch::Receiver<()>> {
        let is_hidden = self.current.load().settings.profiles.contains_key(name);
        let slot = self.added_profiles.slot(name).filter(|_| !is_hidden)?;
        Some(slot.changed.subscribe())
    }

    /// Stores and applies a profile. Returns whether it is a new one.
    pub async fn put_profile(
        self: &Arc<Self>,
        name: &str,
        profile: StoredProfile,
    ) -> Result<bool, StoreError> {
        let _changing = self.added_profiles.changing.lock().await;
        let old = self.added_profiles.slot(name);
        let is_new = old.is_none();
        let mut old_configs = Vec::new();
        match old {
            Some(old) if old.tenant == profile.tenant => old_configs = self.server_configs(&old),
            // Nothing that was stored for one tenant's servers may pass to another's.
            Some(old) => self.discard(&old).await?,
            None => {}
        }
        let replace = |_: Option<Value>| Ok::<_, ()>(serde_json::json!(profile));
        let _ = self.services.store.profiles.update(name, replace).await?;
        self.apply_profile(name, profile).await;
        if let Some(slot) = self.added_profiles.slot(name) {
            self.forget_obsolete_state(&old_configs, &self.server_configs(&slot))
                .await;
        }
        Ok(is_new)
    }

    /// Returns whether there was such a profile.
    pub async fn remove_profile(&self, name: &str) -> Result<bool, StoreError> {
        let _changing = self.added_profiles.changing.lock().await;
        match self.added_profiles.slot(name) {
            Some(slot) => self.discard(&slot).await.map(|()| true),
            None => self.services.store.profiles.remove(name).await,
        }
    }

    async fn discard(&self, slot: &ProfileSlot) -> Result<(), StoreError> {
        self.services.store.profiles.remove(&slot.name).await?;
        self.close(slot).await;
        self.forget_obsolete_state(&self.server_configs(slot), &[])
            .await;
        Ok(())
    }

    /// Brings the added profiles in line with the store.
    pub async fn load_profiles(self: &Arc<Self>) -> Result<(), StoreError> {
        let _changing = self.added_profiles.changing.lock().await;
        let stored: Vec<(String, StoredProfile)> = self.services.store.profiles.all().await?;
        let names: HashSet<&str> = stored.iter().map(|(name, _)| name.as_str()).collect();
        for slot in self.added_profiles.slots() {
            if !names.contains(&*slot.name) {
                self.close(&slot).await;
            }
        }
        for (name, profile) in stored {
            self.apply_profile(&name, profile).await;
        }
        Ok(())
    }

    /// Like [`Self::load_profiles`], for just one.
    pub async fn load_profile(self: &Arc<Self>, name: &str) -> Result<(), StoreError> {
        let _changing = self.added_profiles.changing.lock().await;
        match (
            self.services.store.profiles.get(name).await?,
            self.added_profiles.slot(name),
        ) {
            (Some(profile), _) => self.apply_profile(name, profile).await,
            (None, Some(slot)) => self.close(&slot).await,
            (None, None) => {}
        }
        Ok(())
    }

    /// Reads the running profiles again, under settings that a reload has changed.
    pub async fn reconfigure_profiles(self: &Arc<Self>) {
        for slot in self.added_profiles.slots() {
            if self.warn_if_hidden(&slot.name) {
                let _reconciling = slot.reconciling.lock().await;
                self.stop(&slot);
            } else {
                self.restart_if_running(&slot).await;
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    pub fn stop_idle_profiles(&self) {
        for slot in self.added_profiles.slots() {
            if slot.is_idle()
                && let Ok(_reconciling) = slot.reconciling.try_lock()
            {
                self.stop(&slot);
            }
        }
    }

    async fn apply_profile(self: &Arc<Self>, name: &str, profile: StoredProfile) {
        match self.added_profiles.slot(name) {
            Some(slot) if slot.tenant == profile.tenant => {
                if slot.keys() != profile.keys {
                    slot.set_keys(profile.keys);
                    self.restart_if_running(&slot).await;
                }
            }
            old => {
                if let Some(old) = old {
                    self.close(&old).await;
                }
                self.warn_if_hidden(name);
                self.added_profiles
                    .insert(name, profile.tenant, profile.keys);
            }
        }
    }

    fn warn_if_hidden(&self, name: &str) -> bool {
        let is_hidden = self.settings().profiles.contains_key(name);
        if is_hidden {
            tracing::warn!(
                profile = name,
                "the config file's profile hides the one from the admin API"
            );
        }
        is_hidden
    }

    fn server_configs(&self, slot: &ProfileSlot) -> Vec<Arc<ServerConfig>> {
        AddedProfile::from_api(&slot.name, &slot.keys(), &self.settings())
            .0
            .servers
    }

    async fn start(self: &Arc<Self>, slot: &Arc<ProfileSlot>) {
        let _reconciling = slot.reconciling.lock().await;
        let is_current = self
            .added_profiles
            .slot(&slot.name)
            .is_some_and(|current| Arc::ptr_eq(&current, slot));
        if is_current && !slot.touch() {
            self.reconcile_profile(slot).await;
        }
    }

    async fn restart_if_running(self: &Arc<Self>, slot: &ProfileSlot) {
        let _reconciling = slot.reconciling.lock().await;
        if slot.running().is_some() {
            self.reconcile_profile(slot).await;
        }
    }

    /// Runs the servers that the profile's keys name. One whose connection is unchanged runs on.
    async fn reconcile_profile(self: &Arc<Self>, slot: &ProfileSlot) {
        let settings = self.settings();
        let (added, error) = AddedProfile::from_api(&slot.name, &slot.keys(), &settings);
        if let Some(error) = error {
            tracing::error!(
                profile = &*slot.name,
                "this added profile is invalid now: {error}"
            );
        }
        let stored = self
            .load_stored(&slot.servers(), &added.servers, SavedLists::Use)
            .await;

        let _writing = self.writing.lock();
        let old_servers = slot.servers();
        let old_settings = slot.running().map_or(settings.clone(), |old| old.settings);
        let servers = self.successors(
            &old_servers,
            &old_settings,
            &added.servers,
            &settings,
            stored,
        );
        slot.set_running(Some(Running {
            settings,
            profile: added.profile,
            servers: servers.clone(),
        }));
        self.hand_over(&old_servers, &servers);
    }

    fn stop(&self, slot: &ProfileSlot) {
        let _writing = self.writing.lock();
        if let Some(old) = slot.set_running(None) {
            self.hand_over(&old.servers, &[]);
        }
    }

    /// Ends everything of a profile's, its sessions to the proxy's own servers included.
    async fn close(&self, slot: &ProfileSlot) {
        let _reconciling = slot.reconciling.lock().await;
        self.added_profiles.remove(&slot.name);
        self.pool.evict(Eviction::Requested, |session| {
            session
                .scope
                .as_ref()
                .is_some_and(|scope| scope.profile() == &*slot.name)
        });
        self.stop(slot);
    }
}
