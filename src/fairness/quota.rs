//! A limit on things that can't be taken back from their owner, such as requests and keys.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Tally;
use crate::caller::Owner;

/// Counts each owner's permits. It has no fixed size, so that a reload can change the limit.
#[derive(Clone, Default)]
pub struct Quota(Arc<Mutex<Tally>>);

/// Counts against its owner until it is dropped.
pub struct Permit {
    quota: Quota,
    owner: Owner,
}

impl Quota {
    /// At `limit`, the owner who holds the most is refused. The others may use a quarter more, so
    /// that one owner can't shut them out.
    pub fn try_acquire(&self, owner: Owner, limit: usize) -> Option<Permit> {
        let mut held = self.0.lock();
        if held.total() >= limit && held.total() - limit >= reserve_for(&owner, &held, limit) {
            return None;
        }
        held.add(&owner);
        Some(Permit {
            quota: self.clone(),
            owner,
        })
    }
}

/// How far past the limit an owner may go. A tenant's users leave half of it to other tenants.
fn reserve_for(owner: &Owner, held: &Tally, limit: usize) -> usize {
    let reserve = limit.div_ceil(4);
    if held.of_tenant(&owner.tenant) + 1 < held.of_largest_tenant() {
        reserve
    } else if held.of_user(owner) + 1 >= held.of_largest_user_in(&owner.tenant) {
        0
    } else if owner.tenant.is_some() {
        reserve / 2
    } else {
        reserve
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.quota.0.lock().remove(&self.owner);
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
        assert_eq!(quota.0.lock().total(), 0);
    }

    #[test]
    fn a_tenants_many_users_leave_room_for_another_tenant() {
        let quota = Quota::default();
        let users = ["a/1"; 8].into_iter().chain(["a/2", "a/3", "b/1"]);
        let permits = Vec::from_iter(users.map(|user| quota.try_acquire(Owner::user(user), 8)));
        let granted = Vec::from_iter(permits[8..].iter().map(Option::is_some));
        assert_eq!(granted, [true, false, true]);
    }

    #[test]
    fn among_equals_the_limit_is_exact() {
        let quota = Quota::default();
        let permits = ["a", "b", "c"].map(|user| quota.try_acquire(Owner::user(user), 2));
        assert_eq!(permits.map(|permit| permit.is_some()), [true, true, false]);
    }
}
