//! A [`FairCache`] in which anyone can find an entry by its key alone.

use std::hash::Hash;

use foldhash::HashMap;

use super::FairCache;
use crate::caller::{Owner, Users};

/// An entry counts against whoever has put it in.
pub struct SharedCache<K, V> {
    entries: FairCache<K, V>,
    /// May also have the keys of evicted entries, until the next [`Self::retain`].
    owners: HashMap<K, Owner>,
}

impl<K: Hash + Eq + Clone, V> SharedCache<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: FairCache::new(capacity),
            owners: HashMap::default(),
        }
    }

    /// Counts as a use of the entry.
    pub fn get(&mut self, key: &K) -> Option<&V> {
        self.entries.get(self.owners.get(key)?, key)
    }

    /// The least recently used come first.
    pub fn values_of(&self, owner: &Owner) -> impl DoubleEndedIterator<Item = &V> + use<'_, K, V> {
        self.entries.values_of(owner)
    }

    pub fn insert(&mut self, owner: &Owner, key: K, value: V, size: usize) {
        self.remove(&key);
        self.owners.insert(key.clone(), owner.clone());
        self.entries.insert(owner, key, value, size);
    }

    pub fn remove(&mut self, key: &K) {
        if let Some(owner) = self.owners.remove(key) {
            self.entries.remove(&owner, key);
        }
    }

    /// Returns what they had.
    pub fn forget(&mut self, users: &Users) -> Vec<V> {
        self.owners.retain(|_, owner| !users.include(owner));
        self.entries.forget(users)
    }

    /// Call this now and then, even if nothing is to be dropped.
    pub fn retain(&mut self, keep: impl Fn(&V) -> bool) {
        self.entries.retain(|_, value| keep(value));
        self.owners
            .retain(|key, owner| self.entries.contains(owner, key));
    }
}
