//! The one table of instances.
//!
//! An instance lives while an entry or a session has it. Those that callers have made are also kept
//! for a while after that, within a bound, so that their lists outlast their sessions.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::Instance;
use crate::caller::{Owner, Users};
use crate::config::Secret;
use crate::fairness::FairCache;

const MAX_KEPT: usize = 20_000;

/// All that sets an instance apart.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct InstanceKey {
    /// For a base instance, a digest of its entry's connection and surroundings. Any other has the
    /// id of its upstream here.
    pub entry: u128,
    /// Set if one window has it to itself. Such instances with equal `entry` share their saved lists.
    pub window: Option<u128>,
    /// Whom it counts against. `None` for a base instance.
    pub owner: Option<Owner>,
    /// Set if it runs in the workspace of one of its owner's threads.
    pub thread: Option<Arc<str>>,
    pub values: Vec<Secret>,
}

pub struct Instances(Mutex<Table>);

struct Table {
    all: HashMap<InstanceKey, Weak<Instance>>,
    /// By their ids.
    kept: FairCache<u64, Arc<Instance>>,
}

impl Instances {
    pub fn new() -> Self {
        Self(Mutex::new(Table {
            all: HashMap::default(),
            kept: FairCache::new(MAX_KEPT),
        }))
    }

    /// Counts as a use of the instance.
    pub fn get(&self, key: &InstanceKey) -> Option<Arc<Instance>> {
        let mut table = self.0.lock();
        let instance = table.all.get(key)?.upgrade()?;
        table.keep(&instance);
        Some(instance)
    }

    /// Returns the instance that has the key now. That is an earlier one if `is_fit` accepts it.
    pub fn insert(&self, new: Arc<Instance>, is_fit: impl Fn(&Instance) -> bool) -> Arc<Instance> {
        let mut table = self.0.lock();
        let earlier = table.all.get(&new.key).and_then(Weak::upgrade);
        if let Some(earlier) = earlier.filter(|earlier| is_fit(earlier)) {
            return earlier;
        }
        table.all.insert(new.key.clone(), Arc::downgrade(&new));
        table.keep(&new);
        new
    }

    pub fn all(&self) -> Vec<Arc<Instance>> {
        let table = self.0.lock();
        table.all.values().filter_map(Weak::upgrade).collect()
    }

    /// Drops some users' instances, with their values and their lists.
    pub fn forget(&self, users: &Users) {
        let Table { all, kept } = &mut *self.0.lock();
        for instance in kept.forget(users) {
            all.remove(&instance.key);
        }
    }

    pub fn sweep(&self) {
        let Table { all, kept } = &mut *self.0.lock();
        kept.retain(|_, instance| {
            let is_recent = instance.created.elapsed() < instance.config().catalog_ttl;
            // A caller's values must not linger, but a workspace's own lists have no stand-in.
            let is_lasting = instance.key.values.is_empty() && instance.known.lock().is_distinct;
            (is_recent || is_lasting) && !instance.upstream.retired.is_cancelled()
        });
        all.retain(|_, instance| instance.strong_count() > 0);
    }
}

impl Table {
    fn keep(&mut self, instance: &Arc<Instance>) {
        if let Some(owner) = &instance.key.owner
            && self.kept.get(owner, &instance.id).is_none()
        {
            self.kept.insert(owner, instance.id, instance.clone(), 1);
        }
    }
}
