//! The secrets that are stored for each user, with a cache that keeps calls away from the store.

use parking_lot::Mutex;

use crate::caller::{Owner, UserData, Users};
use crate::config::Secret;
use crate::fairness::FairCache;
use crate::store::{StoreError, Table};

const MAX_CACHED_BYTES: usize = 8 << 20;
/// Roughly what a secret takes in the cache beside its name and its text.
const OVERHEAD: usize = 512;

pub struct UserSecrets {
    table: Table,
    cache: Mutex<Cache>,
}

struct Cache {
    /// By name. It also remembers that a user has no such secret.
    secrets: FairCache<String, Option<Secret>>,
    /// Counts the changes, so that what was read before one of them is not cached after it.
    generation: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SecretChange {
    Replaced,
    Removed,
}

impl UserSecrets {
    pub fn new(table: Table) -> Self {
        let cache = Cache {
            secrets: FairCache::new(MAX_CACHED_BYTES),
            generation: 0,
        };
        Self {
            table,
            cache: Mutex::new(cache),
        }
    }

    pub async fn get(&self, owner: &Owner, name: &str) -> Result<Option<Secret>, StoreError> {
        let generation = {
            let mut cache = self.cache.lock();
            if let Some(secret) = cache.secrets.get(owner, name) {
                return Ok(secret.clone());
            }
            cache.generation
        };
        let secret = self.read(owner, name).await?;
        let size = OVERHEAD + name.len() + secret.as_ref().map_or(0, |it| it.expose().len());
        let mut cache = self.cache.lock();
        if cache.generation == generation {
            cache
                .secrets
                .insert(owner, name.into(), secret.clone(), size);
        }
        Ok(secret)
    }

    async fn read(&self, owner: &Owner, name: &str) -> Result<Option<Secret>, StoreError> {
        let stored: Option<String> = self.table.of(owner).get(name).await?;
        Ok(stored.map(Secret::new))
    }

    /// For when a secret's record has been written. `None` if its value is the one in use.
    pub async fn reload(&self, owner: &Owner, name: &str) -> Option<SecretChange> {
        let stored = self.read(owner, name).await;
        let mut cache = self.cache.lock();
        cache.generation += 1;
        if let Ok(stored) = &stored
            && cache.secrets.get(owner, name) == Some(stored)
        {
            return None;
        }
        cache.secrets.remove(owner, &name.into());
        Some(match stored {
            Ok(Some(_)) => SecretChange::Replaced,
            Ok(None) | Err(_) => SecretChange::Removed,
        })
    }

    /// For when it isn't known which secrets have changed.
    pub fn forget_all(&self) {
        let mut cache = self.cache.lock();
        cache.generation += 1;
        cache.secrets = FairCache::new(MAX_CACHED_BYTES);
    }
}

impl UserData for UserSecrets {
    fn forget(&self, users: &Users) {
        let mut cache = self.cache.lock();
        cache.generation += 1;
        cache.secrets.forget(users);
    }
}
