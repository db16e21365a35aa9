//! A limit on things that can't be taken back from their owner, such as requests and keys.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::caller::Owner;

/// Counts each owner's permits. It has no fixed size, so that a reload can change the limit.
#[derive(Clone, Default)]
pub struct Quota(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    total: usize,
    by_owner: HashMap<Owner, usize>,
}

/// Counts against its owner until it is dropped.
pub struct Permit {
    quota: Quota,
    owner: Owner,
}

impl Quota {
    /// At `limit`, the owner who holds the most is refused. The others may use a quarter more, so
    /// that one owner can't shut them out.
    pub fn try_acquire(&self, owner: Owner, limit: usize) -> Option<Permit> {
        let mut counts = self.0.lock();
        if counts.total >= limit && !counts.may_use_reserve(&owner, limit) {
            return None;
        }
        counts.total += 1;
        *counts.by_owner.entry(owner.clone()).or_default() += 1;
        Some(Permit {
            quota: self.clone(),
            owner,
        })
    }
}

impl Counts {
    fn may_use_reserve(&self, owner: &Owner, limit: usize) -> bool {
        let wanted = self.by_owner.get(owner).unwrap_or(&0) + 1;
        let is_reserve_left = self.total < limit + limit.div_ceil(4);
        is_reserve_left && self.by_owner.values().any(|&held| held > wanted)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = self.quota.0.lock();
        counts.total -= 1;
        match counts.by_owner.get_mut(&self.owner) {
            Some(held) if *held > 1 => *held -= 1,
            _ => drop(counts.by_owner.remove(&self.owner)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_holder_is_refused_first_and_the_reserve_has_an_end() {
        let quota = Quota::default();
        let take_all = |user: &str| -> Vec<Permit> {
            std::iter::from_fn(|| quota.try_acquire(Owner::user(user), 8)).collect()
        };
        let permits = ["noisy", "quiet", "late"].map(take_all);
        assert_eq!(permits.each_ref().map(Vec::len), [8, 2, 0]);
        drop(permits);
        assert_eq!(quota.0.lock().total, 0);
        assert!(quota.0.lock().by_owner.is_empty());
    }

    #[test]
    fn among_equals_the_limit_is_exact() {
        let quota = Quota::default();
        let permits = ["a", "b", "c"].map(|user| quota.try_acquire(Owner::user(user), 2));
        assert_eq!(permits.map(|permit| permit.is_some()), [true, true, false]);
    }
}
