//! The one table of profiles, from the config file and from the admin API, and the snapshot that
//! each caller gets.
//!
//! A profile's snapshot is made when it is first needed after a change, so neither a call nor a
//! change costs more for there being thousands of profiles. An added profile that is not in use is
//! only its stored keys.

mod added;
mod windows;

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::added::StoredProfile;
use self::windows::Windows;
use super::Catalog;
use super::entry::{Entry, EntryInputs, SavedLists};
use super::snapshot::{Holds, Snapshot};
use crate::caller::CallerId;
use crate::config::{AddedProfile, Profile};
use crate::pool::Holder;

/// An added profile with no request, session or listener for this long lets go of its servers.
const IDLE_LIMIT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Profiles {
    slots: RwLock<HashMap<Arc<str>, Arc<Slot>>>,
    windows: Mutex<Windows>,
    /// Held while the store and the slots are brought in line with each other.
    changing: tokio::sync::Mutex<()>,
}

struct Slot {
    name: Arc<str>,
    /// A profile that is given to another tenant gets a new slot.
    tenant: Option<Arc<str>>,
    /// Set for an added profile, whose sessions end with it.
    holder: Option<Holder>,
    /// Fires when its own servers' lists change, and when it is removed.
    changed: watch::Sender<()>,
    state: Mutex<State>,
}

struct State {
    /// What an added profile is read from when it starts.
    keys: Arc<Value>,
    running: Option<Served>,
    last_used: Instant,
}

/// What a profile or a window is served beside the proxy's own servers.
struct Served {
    profile: Arc<Profile>,
    own: Vec<Arc<Entry>>,
    holds: Holds,
    /// With the id of the proxy's snapshot that it was made from.
    snapshot: Option<(u64, Arc<Snapshot>)>,
}

#[derive(Debug, thiserror::Error)]
pub enum ProfileRefusal {
    #[error("there is no such profile")]
    Unknown,
    #[error("the profile is not for this tenant")]
    Forbidden,
}

impl Served {
    fn new(profile: Profile, own: Vec<Arc<Entry>>, holds: Holds) -> Self {
        Self {
            profile: Arc::new(profile),
            own,
            holds,
            snapshot: None,
        }
    }

    fn snapshot(&mut self, proxys: &Snapshot) -> Arc<Snapshot> {
        self.snapshot.take_if(|(source, _)| *source != proxys.id);
        let (_, snapshot) = self.snapshot.get_or_insert_with(|| {
            let snapshot = proxys.for_profile(self.profile.clone(), &self.own, self.holds.clone());
            (proxys.id, Arc::new(snapshot))
        });
        snapshot.clone()
    }
}

impl Slot {
    fn new(name: &str, tenant: Option<Arc<str>>, keys: Option<Arc<Value>>) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            tenant,
            holder: keys.is_some().then(Holder::default),
            changed: watch::Sender::default(),
            state: Mutex::new(State {
                keys: keys.unwrap_or_default(),
                running: None,
                last_used: Instant::now(),
            }),
        })
    }

    fn is_added(&self) -> bool {
        self.holder.is_some()
    }

    /// A profile of the config with no tenant opens to all. An added one opens only to callers who
    /// have no tenant either.
    fn opens_to(&self, tenant: Option<&Arc<str>>) -> bool {
        self.tenant.as_ref() == tenant || (self.tenant.is_none() && !self.is_added())
    }
}

impl Profiles {
    fn slot(&self, name: &str) -> Option<Arc<Slot>> {
        self.slots.read().get(name).cloned()
    }

    fn slots(&self) -> Vec<Arc<Slot>> {
        self.slots.read().values().cloned().collect()
    }
}

impl Catalog {
    /// Returns the name of a profile, if a request from this tenant may use it.
    pub fn open_profile(
        &self,
        name: &str,
        tenant: Option<&Arc<str>>,
    ) -> Result<Arc<str>, ProfileRefusal> {
        let slots = self.profiles.slots.read();
        let slot = slots.get(name).ok_or(ProfileRefusal::Unknown)?;
        let name = slot.opens_to(tenant).then(|| slot.name.clone());
        name.ok_or(ProfileRefusal::Forbidden)
    }

    /// What a caller is served just now. A profile or a server that has been removed is served nothing.
    pub fn snapshot_for(&self, caller: &CallerId) -> Arc<Snapshot> {
        let snapshot = match &caller.window {
            Some(window) => self.snapshot_of_window(window.id),
            None => {
                // The tenant is checked again, since a stream may outlast the profile that let it in.
                let is_own = |slot: &Arc<Slot>| !slot.is_added() || slot.tenant == caller.tenant;
                let slot = self.profiles.slot(&caller.profile).filter(is_own);
                slot.and_then(|slot| self.snapshot_of(&slot))
            }
        };
        let snapshot = match &caller.only_server {
            Some(name) => snapshot.and_then(|snapshot| snapshot.of_only(name)),
            None => snapshot,
        };
        snapshot.unwrap_or_else(|| Arc::new(self.current.load().with_entries(Vec::new())))
    }

    /// What a profile is served. It is started if need be.
    pub fn snapshot_of_profile(&self, name: &str) -> Option<Arc<Snapshot>> {
        self.snapshot_of(&*self.profiles.slot(name)?)
    }

    fn snapshot_of(&self, slot: &Slot) -> Option<Arc<Snapshot>> {
        let mut state = slot.state.lock();
        if slot.is_added() {
            state.last_used = Instant::now();
        }
        if state.running.is_none() {
            self.run(slot, &mut state);
        }
        Some(state.running.as_mut()?.snapshot(&self.current.load()))
    }

    /// Reads a profile anew, and runs its own servers. One whose connection is unchanged runs on.
    fn run(&self, slot: &Slot, state: &mut State) {
        let settings = self.settings();
        let Some(holder) = &slot.holder else {
            let profile = settings.profiles.get(&slot.name).cloned();
            state.running = profile.map(|it| Served::new(it, Vec::new(), Holds::default()));
            return;
        };
        if holder.has_left() {
            return;
        }
        let (added, error) = AddedProfile::from_api(&slot.name, &state.keys, &settings);
        if let Some(error) = error {
            let profile = &*slot.name;
            tracing::error!(profile, "this added profile is invalid now: {error}");
        }
        let earlier = state.running.take().map(|it| it.own).unwrap_or_default();
        let inputs = EntryInputs {
            context: &self.context,
            earlier: &earlier,
            window: None,
            changed: &slot.changed,
            saved_lists: SavedLists::Use,
        };
        let own = inputs.entries(&added.servers);
        self.hand_over(&earlier, &own);
        let holds = Holds {
            profile: Some(holder.clone()),
            ..Holds::default()
        };
        state.running = Some(Served::new(added.profile, own, holds));
        slot.changed.send_replace(());
    }

    fn rerun(&self, slot: &Slot) {
        let mut state = slot.state.lock();
        if state.running.is_some() {
            self.run(slot, &mut state);
        }
    }

    fn stop(&self, state: &mut State) {
        if let Some(served) = state.running.take().filter(|it| !it.own.is_empty()) {
            self.hand_over(&served.own, &[]);
        }
    }

    /// Ends everything of an added profile's, its sessions to the proxy's own servers included.
    fn close(&self, slot: &Slot) {
        let mut slots = self.profiles.slots.write();
        if slots.get(&slot.name).is_some_and(|it| it.is_added()) {
            slots.remove(&slot.name);
        }
        drop(slots);
        slot.holder.iter().for_each(Holder::leave);
        let pool = &self.context.pool;
        pool.close_scopes(|scope| scope.profile() == &*slot.name);
        self.stop(&mut slot.state.lock());
        slot.changed.send_replace(());
    }

    /// Takes the file's profiles from the settings, and reads the running added ones again under them.
    pub(super) fn reconfigure_profiles(&self) {
        let settings = self.settings();
        let mut hidden = Vec::new();
        {
            let mut slots = self.profiles.slots.write();
            slots.retain(|_, slot| slot.is_added());
            for (name, profile) in &settings.profiles {
                let slot = Slot::new(name, profile.tenant.clone(), None);
                hidden.extend(slots.insert(name.clone(), slot));
            }
        }
        hidden.iter().for_each(|slot| self.close(slot));
        self.profiles.slots().iter().for_each(|it| self.rerun(it));
    }

    pub(super) fn stop_idle_profiles(&self) {
        let is_unused = |it: &Arc<Entry>| it.session_count() == 0;
        for slot in self.profiles.slots() {
            let mut state = slot.state.lock();
            if slot.is_added()
                && state.last_used.elapsed() > IDLE_LIMIT
                && slot.changed.receiver_count() == 0
                && state.running.iter().flat_map(|it| &it.own).all(is_unused)
            {
                self.stop(&mut state);
            }
        }
    }

    /// The proxy's own entries, the windows', and those of the added profiles that are running.
    pub(super) fn all_entries(&self) -> Vec<Arc<Entry>> {
        let mut entries = self.current.load().entries.clone();
        entries.extend_from_slice(&self.profiles.windows.lock().latest);
        for slot in self.profiles.slots() {
            let state = slot.state.lock();
            entries.extend(state.running.iter().flat_map(|it| &it.own).cloned());
        }
        entries
    }

    /// For an added profile: fires when its own servers change, and when its holder has left.
    pub fn profile_changes(&self, name: &str) -> Option<(watch::Receiver<()>, Holder)> {
        let slot = self.profiles.slot(name)?;
        Some((slot.changed.subscribe(), slot.holder.clone()?))
    }
}
