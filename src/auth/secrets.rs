//! The secrets that are stored for each user, with a cache that keeps calls away from the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::caller::Owner;
use crate::config::Secret;
use crate::fairness::FairCache;
use crate::store::{StoreError, Table};

const MAX_CACHED_BYTES: usize = 8 << 20;
/// Roughly what a user takes in the cache beside the text of her secrets.
const USER_OVERHEAD: usize = 512;

/// One user's secrets by name.
pub type Secrets = Arc<BTreeMap<String, Secret>>;

pub struct UserSecrets {
    table: Table,
    cache: Mutex<Cache>,
}

struct Cache {
    users: FairCache<(), Secrets>,
    /// Counts the changes, so that what was read before one of them is not cached after it.
    generation: u64,
}

impl UserSecrets {
    pub fn new(table: Table) -> Self {
        let cache = Cache {
            users: FairCache::new(MAX_CACHED_BYTES),
            generation: 0,
        };
        Self {
            table,
            cache: Mutex::new(cache),
        }
    }

    pub async fn of(&self, owner: &Owner) -> Result<Secrets, StoreError> {
        let generation = {
            let mut cache = self.cache.lock();
            if let Some(secrets) = cache.users.get(owner, &()) {
                return Ok(secrets.clone());
            }
            cache.generation
        };
        let stored: Vec<(String, String)> = self.table.of(owner).all().await?;
        let size: usize = stored
            .iter()
            .map(|(name, value)| name.len() + value.len())
            .sum();
        let secrets = stored
            .into_iter()
            .map(|(name, value)| (name, Secret::new(value)));
        let secrets = Secrets::new(secrets.collect());
        let mut cache = self.cache.lock();
        if cache.generation == generation {
            cache
                .users
                .insert(owner, (), secrets.clone(), size + USER_OVERHEAD);
        }
        Ok(secrets)
    }

    /// Returns whether the value is a new one.
    pub async fn put(&self, owner: &Owner, name: &str, value: &str) -> Result<bool, StoreError> {
        let table = self.table.of(owner);
        if table
            .get::<String>(name)
            .await
            .is_ok_and(|old| old.as_deref() == Some(value))
        {
            return Ok(false);
        }
        table.put(name, &value).await?;
        self.forget_cached(owner);
        Ok(true)
    }

    /// Returns whether there was such a secret.
    pub async fn remove(&self, owner: &Owner, name: &str) -> Result<bool, StoreError> {
        let was_there = self.table.of(owner).remove(name).await?;
        self.forget_cached(owner);
        Ok(was_there)
    }

    pub async fn remove_all(&self, owner: &Owner) -> Result<(), StoreError> {
        self.table.of(owner).remove_all().await?;
        self.forget_cached(owner);
        Ok(())
    }

    fn forget_cached(&self, owner: &Owner) {
        let mut cache = self.cache.lock();
        cache.generation += 1;
        cache.users.remove(owner, &());
    }

    /// For when another process has written to the store.
    pub fn forget_all_cached(&self) {
        let mut cache = self.cache.lock();
        cache.generation += 1;
        cache.users = FairCache::new(MAX_CACHED_BYTES);
    }
}
