//! A cache that makes room at the expense of whoever has the most in it.

use std::collections::BTreeSet;
use std::hash::Hash;

use foldhash::HashMap;
use hashlink::LinkedHashMap;

use crate::caller::Owner;

/// When the sizes add up to more than the capacity, the owner with the largest total loses their
/// least recently used entry.
pub struct FairCache<K, V> {
    capacity: usize,
    size: usize,
    holdings: HashMap<Owner, Holding<K, V>>,
    /// Each owner's total, so that the largest is found without a scan.
    ranking: BTreeSet<(usize, Owner)>,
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
            ranking: BTreeSet::new(),
        }
    }

    /// Counts as a use of the entry.
    pub fn get(&mut self, owner: &Owner, key: &K) -> Option<&V> {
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
            && let Some((_, largest)) = self.ranking.last().cloned()
        {
            self.edit(&largest, |holding| {
                let evicted = holding.entries.pop_front();
                holding.size -= evicted.map_or(0, |(_, (_, size))| size);
            });
        }
    }

    pub fn remove(&mut self, owner: &Owner, key: &K) {
        self.edit(owner, |holding| {
            holding.size -= holding.entries.remove(key).map_or(0, |(_, size)| size);
        });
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

    pub fn retain(&mut self, keep: impl Fn(&K, &V) -> bool) {
        let owners: Vec<Owner> = self.holdings.keys().cloned().collect();
        for owner in &owners {
            self.edit(owner, |holding| {
                holding.entries.retain(|key, (value, _)| keep(key, value));
                holding.size = holding.entries.values().map(|(_, size)| size).sum();
            });
        }
    }

    pub fn forget(&mut self, owner: &Owner) {
        self.edit(owner, |holding| holding.entries.clear());
    }

    /// Changes one owner's holding, and brings the totals in line with it.
    fn edit(&mut self, owner: &Owner, change: impl FnOnce(&mut Holding<K, V>)) {
        let mut holding = self.holdings.remove(owner).unwrap_or_else(|| Holding {
            entries: LinkedHashMap::new(),
            size: 0,
        });
        self.ranking.remove(&(holding.size, owner.clone()));
        self.size -= holding.size;
        change(&mut holding);
        if !holding.entries.is_empty() {
            self.size += holding.size;
            self.ranking.insert((holding.size, owner.clone()));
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
        assert!(cache.size == 0 && cache.holdings.is_empty() && cache.ranking.is_empty());
    }
}
