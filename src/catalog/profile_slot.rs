//! The added profiles as they are held in memory.
//!
//! Each has a slot of its own beside the snapshot, so that neither a call nor a change costs more
//! for there being thousands of them. A profile that is not in use is only its stored keys.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;

use super::server::find;
use super::{Server, Snapshot, View};
use crate::caller::CallerId;
use crate::config::{Profile, Settings};

/// A profile with no request, session or listener for this long lets go of its servers.
const IDLE_LIMIT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct ProfileSlots {
    slots: RwLock<HashMap<Arc<str>, Arc<ProfileSlot>>>,
    /// Held while the store and the slots are brought in line with each other.
    pub changing: tokio::sync::Mutex<()>,
}

pub struct ProfileSlot {
    pub name: Arc<str>,
    /// A profile that is given to another tenant gets a new slot.
    pub tenant: Option<Arc<str>>,
    /// Held while the profile's servers are being started, changed or stopped.
    pub reconciling: tokio::sync::Mutex<()>,
    /// Closes when the profile is gone.
    pub changed: watch::Sender<()>,
    state: Mutex<State>,
}

struct State {
    keys: Arc<Value>,
    running: Option<Running>,
    /// The view, and the snapshot whose servers are in it.
    view: Option<(Weak<Snapshot>, Arc<View>)>,
    last_used: Instant,
}

/// A profile's keys as they were read under `settings`, with its servers started.
#[derive(Clone)]
pub struct Running {
    pub settings: Arc<Settings>,
    pub profile: Profile,
    pub servers: Vec<Arc<Server>>,
}

impl ProfileSlots {
    pub fn slot(&self, name: &str) -> Option<Arc<ProfileSlot>> {
        self.slots.read().get(name).cloned()
    }

    pub fn slots(&self) -> Vec<Arc<ProfileSlot>> {
        self.slots.read().values().cloned().collect()
    }

    pub fn insert(&self, name: &str, tenant: Option<Arc<str>>, keys: Arc<Value>) {
        let state = State {
            keys,
            running: None,
            view: None,
            last_used: Instant::now(),
        };
        let slot = ProfileSlot {
            name: name.into(),
            tenant,
            reconciling: Default::default(),
            changed: watch::Sender::default(),
            state: Mutex::new(state),
        };
        self.slots.write().insert(slot.name.clone(), Arc::new(slot));
    }

    pub fn remove(&self, name: &str) {
        self.slots.write().remove(name);
    }

    /// The tenant is checked again, because a request may outlast the profile that let it in.
    pub fn view(&self, caller: &CallerId, snapshot: &Arc<Snapshot>) -> Option<Arc<View>> {
        let slot = self
            .slot(&caller.profile)
            .filter(|slot| slot.tenant == caller.tenant)?;
        slot.view(snapshot)
    }
}

impl ProfileSlot {
    pub fn keys(&self) -> Arc<Value> {
        self.state.lock().keys.clone()
    }

    pub fn set_keys(&self, keys: Arc<Value>) {
        self.state.lock().keys = keys;
    }

    pub fn running(&self) -> Option<Running> {
        self.state.lock().running.clone()
    }

    pub fn servers(&self) -> Vec<Arc<Server>> {
        let state = self.state.lock();
        state
            .running
            .iter()
            .flat_map(|running| running.servers.clone())
            .collect()
    }

    /// Notes a request, and returns whether the profile is running.
    pub fn touch(&self) -> bool {
        let mut state = self.state.lock();
        state.last_used = Instant::now();
        state.running.is_some()
    }

    /// Returns what was running before.
    pub fn set_running(&self, running: Option<Running>) -> Option<Running> {
        let mut state = self.state.lock();
        state.view = None;
        self.changed.send_replace(());
        std::mem::replace(&mut state.running, running)
    }

    /// Takes the same servers with other lists.
    pub fn replace_servers(&self, servers: Vec<Arc<Server>>) {
        if let Some(running) = self.running() {
            self.set_running(Some(Running { servers, ..running }));
        }
    }

    /// The profile's own servers come first, and hide any of the proxy's that have their names.
    pub fn view(&self, snapshot: &Arc<Snapshot>) -> Option<Arc<View>> {
        let mut state = self.state.lock();
        if let Some((source, view)) = &state.view
            && source.as_ptr() == Arc::as_ptr(snapshot)
        {
            return Some(view.clone());
        }
        let Running {
            profile,
            servers: own,
            ..
        } = state.running.as_ref()?;
        let shared = snapshot
            .servers
            .iter()
            .filter(|server| find(own, server.name()).is_none());
        let servers: Vec<_> = own.iter().chain(shared).cloned().collect();
        let view = match &state.view {
            Some((_, old))
                if old.can_carry_over(&servers, snapshot.settings.max_tool_name_length) =>
            {
                old.with_servers(&servers)
            }
            _ => View::new(&servers, profile, snapshot.settings.max_tool_name_length),
        };
        state.view = Some((Arc::downgrade(snapshot), view.clone()));
        Some(view)
    }

    pub fn is_idle(&self) -> bool {
        let state = self.state.lock();
        let is_unused =
            |server: &Arc<Server>| server.session_count() == 0 && !server.pause.is_paused();
        state.last_used.elapsed() > IDLE_LIMIT
            && self.changed.receiver_count() == 0
            && state
                .running
                .as_ref()
                .is_some_and(|running| running.servers.iter().all(is_unused))
    }
}
