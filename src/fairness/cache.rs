//! A cache that makes room at the expense of whoever has the most in it.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;
use hashlink::LinkedHashMap;

use crate::caller::{Owner, Tenant, Users};

/// When the sizes add up to more than the capacity, the largest user of the largest tenant loses
/// their least recently used entry.
pub struct FairCache<K, V> {
    /// A smaller one takes effect with the next insertion.
    pub capacity: usize,
    size: usize,
    holdings: HashMap<Owner, Holding<K, V>>,
    ranking: Ranking,
}

/// The totals in order, so that the largest is found without a scan.
#[derive(Default)]
struct Ranking {
    tenants: BTreeSet<(usize, Tenant)>,
    users: HashMap<Tenant, TenantRanking>,
}

#[derive(Default)]
struct TenantRanking {
    size: usize,
    users: BTreeSet<(usize, Arc<str>)>,
}

impl Ranking {
    /// Takes note that an owner's total has changed.
    fn update(&mut self, Owner { tenant, user }: &Owner, before: usize, after: usize) {
        let mut own = self.users.remove(tenant).unwrap_or_default();
        self.tenants.remove(&(own.size, tenant.clone()));
        own.users.remove(&(before, user.clone()));
        own.users.extend((after > 0).then(|| (after, user.clone())));
        own.size = own.size + after - before;
        if own.size > 0 {
            self.tenants.insert((own.size, tenant.clone()));
            self.users.insert(tenant.clone(), own);
        }
    }

    fn largest(&self) -> Option<Owner> {
        let (_, tenant) = self.tenants.last()?;
        let (_, user) = self.users.get(tenant)?.users.last()?;
        Some(Owner {
            tenant: tenant.clone(),
            user: user.clone(),
        })
    }
}

/// One owner's entries with their sizes, the least recently used first.
struct Holding<K, V> {
    entries: LinkedHashMap<K, (V, usize)>,
    size: usize,
}

impl<K: Hash + Eq, V> FairCache<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            size: 0,
            holdings: HashMap::default(),
            ranking: Ranking::default(),
        }
    }

    /// Counts as a use of the entry.
    pub fn get<Q: Hash + Eq + ?Sized>(&mut self, owner: &Owner, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let (value, _) = self.holdings.get_mut(owner)?.entries.to_back(key)?;
        Some(value)
    }

    pub fn insert(&mut self, owner: &Owner, key: K, value: V, size: usize) {
        self.edit(owner, |holding| {
            holding.size += size;
            let replaced = holding.entries.insert(key, (value, size));
            holding.size -= replaced.map_or(0, |(_, size)| size);
        });
        while self.size > self.capacity
            && let Some(largest) = self.ranking.largest()
        {
            self.edit(&largest, |holding| {
                let evicted = holding.entries.pop_front();
                holding.size -= evicted.map_or(0, |(_, (_, size))| size);
            });
        }
    }

    pub fn remove(&mut self, owner: &Owner, key: &K) -> Option<V> {
        let mut removed = None;
        self.edit(owner, |holding| {
            if let Some((value, size)) = holding.entries.remove(key) {
                holding.size -= size;
                removed = Some(value);
            }
        });
        removed
    }

    /// The least recently used come first.
    pub fn values_of(&self, owner: &Owner) -> impl DoubleEndedIterator<Item = &V> + use<'_, K, V> {
        let holding = self.holdings.get(owner).into_iter();
        holding
            .flat_map(|holding| holding.entries.values())
            .map(|(value, _)| value)
    }

    pub fn contains(&self, owner: &Owner, key: &K) -> bool {
        self.holdings
            .get(owner)
            .is_some_and(|holding| holding.entries.contains_key(key))
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&K, &V) -> bool) {
        self.holdings.retain(|owner, holding| {
            let before = holding.size;
            holding.entries.retain(|key, (value, size)| {
                let is_kept = keep(key, value);
                holding.size -= if is_kept { 0 } else { *size };
                is_kept
            });
            if holding.size < before {
                self.size -= before - holding.size;
                self.ranking.update(owner, before, holding.size);
            }
            !holding.entries.is_empty()
        });
    }

    /// Returns what they had.
    pub fn forget(&mut self, users: &Users) -> Vec<V> {
        let mut removed = Vec::new();
        for owner in self.owners_among(users) {
            self.edit(&owner, |holding| {
                removed.extend(holding.entries.drain().map(|(_, (value, _))| value));
                holding.size = 0;
            });
        }
        removed
    }

    fn owners_among(&self, users: &Users) -> Vec<Owner> {
        match users {
            Users::One(owner) => vec![owner.clone()],
            _ => Vec::from_iter(self.holdings.keys().filter(|it| users.include(it)).cloned()),
        }
    }

    /// Changes one owner's holding, and brings the totals in line with it.
    fn edit(&mut self, owner: &Owner, change: impl FnOnce(&mut Holding<K, V>)) {
        let mut holding = self.holdings.remove(owner).unwrap_or_else(|| Holding {
            entries: LinkedHashMap::new(),
            size: 0,
        });
        let before = holding.size;
        change(&mut holding);
        self.size = self.size + holding.size - before;
        self.ranking.update(owner, before, holding.size);
        if !holding.entries.is_empty() {
            self.holdings.insert(owner.clone(), holding);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_holder_loses_what_she_has_used_least_recently() {
        let [quiet, noisy] = ["quiet", "noisy"].map(Owner::user);
        let mut cache = FairCache::new(10);
        cache.insert(&quiet, 0, (), 3);
        cache.insert(&noisy, 1, (), 3);
        cache.insert(&noisy, 2, (), 3);
        cache.get(&noisy, &1);
        cache.insert(&noisy, 3, (), 3);
        let kept = [1, 2, 3].map(|key| cache.get(&noisy, &key).is_some());
        assert_eq!(kept, [true, false, true]);
        assert!(cache.get(&quiet, &0).is_some());

        cache.retain(|_, ()| false);
        assert!(cache.size == 0 && cache.holdings.is_empty() && cache.ranking.users.is_empty());
    }

    #[test]
    fn a_tenants_many_small_users_push_out_only_each_other() {
        let mut cache = FairCache::new(10);
        let large = Owner::user("a/large");
        cache.insert(&large, 0, (), 4);
        for user in 0..20 {
            cache.insert(&Owner::user(format!("b/{user}")), 0, (), 1);
        }
        assert!(cache.size == 10 && cache.contains(&large, &0));
    }
}
