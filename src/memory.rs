//! Counts the messages in flight against the users that they are for.
//!
//! While a message is being read, it counts against its sender. Once it is parsed and its user is
//! known, it counts against that user, wherever it waits.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::caller::{Owner, Tenant};
use crate::wire::{
    CountedBytes, Json, LimitExceeded, MemoryBudget, Object, Priority, Reservation,
    SMALL_MESSAGE_BYTES, Share,
};

/// Roughly what a parsed message takes beside its text.
const MESSAGE_OVERHEAD: usize = 512;

/// In a shortage, a tenant may hold this many times what one user may. So its users can't take all
/// the room that is kept free for others.
const USERS_PER_TENANT: usize = 4;

pub struct Memory {
    pub budget: Arc<MemoryBudget>,
    per_user: AtomicUsize,
    per_tenant: AtomicUsize,
    users: Shares,
    /// The bodies that are still being read, by the user that their headers name.
    uploads: Shares,
}

#[derive(Default)]
struct Shares(Mutex<HashMap<Tenant, SharesByUser>>);

type SharesByUser = HashMap<Arc<str>, Arc<Share>>;

impl Shares {
    fn of(&self, owner: &Owner) -> Arc<Share> {
        let mut tenants = self.0.lock();
        let users = tenants.entry(owner.tenant.clone()).or_default();
        users.entry(owner.user.clone()).or_default().clone()
    }

    fn held_by(&self, owner: &Owner) -> usize {
        let tenants = self.0.lock();
        let users = tenants.get(&owner.tenant);
        let share = users.and_then(|users| users.get(&owner.user));
        share.map_or(0, |share| share.held())
    }

    /// Zero for a user outside of any tenant.
    fn held_by_tenant_of(&self, owner: &Owner) -> usize {
        let tenants = self.0.lock();
        let users = owner.tenant.as_ref().and(tenants.get(&owner.tenant));
        users.map_or(0, |users| users.values().map(|share| share.held()).sum())
    }

    fn forget_unused(&self) {
        self.0.lock().retain(|_, users| {
            users.retain(|_, share| Arc::strong_count(share) > 1);
            !users.is_empty()
        });
    }
}

impl Memory {
    /// There is no room until the first [`Memory::resize`].
    pub fn new() -> Self {
        Self {
            budget: MemoryBudget::with_message_limit(0),
            per_user: usize::MAX.into(),
            per_tenant: usize::MAX.into(),
            users: Shares::default(),
            uploads: Shares::default(),
        }
    }

    pub fn resize(&self, per_message: usize, total: usize) {
        self.budget.resize(per_message, total);
    }

    pub fn limit_shares(&self, per_user: Option<usize>, per_tenant: Option<usize>) {
        self.per_user.store(per_user.unwrap_or(usize::MAX), Relaxed);
        self.per_tenant
            .store(per_tenant.unwrap_or(usize::MAX), Relaxed);
    }

    /// Starts a reservation for a request that is about to be read.
    pub fn reserve_upload(&self, sender: &Owner) -> Reservation {
        let reservation = self.budget.reserve(Priority::Request);
        reservation.within(self.uploads.of(sender))
    }

    /// Starts a reservation for a reply whose user is known.
    pub fn reserve_reply(&self, owner: &Owner) -> Reservation {
        let reservation = self.budget.reserve(Priority::Reply);
        reservation.within(self.users.of(owner))
    }

    /// Counts a message that has been read against its user. After an error, drop the message.
    pub fn assign(
        &self,
        message: &CountedBytes,
        owner: &Owner,
        priority: Priority,
    ) -> Result<(), LimitExceeded> {
        if !message.is_counted() {
            return Ok(());
        }
        message.move_to(self.users.of(owner));
        self.check(owner, priority)
    }

    /// Fails if a user or her tenant holds more than messages of this priority may take just now.
    pub fn check(&self, owner: &Owner, priority: Priority) -> Result<(), LimitExceeded> {
        let held = self.users.held_by(owner);
        let held_by_tenant = self.users.held_by_tenant_of(owner);
        let allowed = |limit: &AtomicUsize| match priority {
            Priority::Request => limit.load(Relaxed),
            Priority::Reply => limit.load(Relaxed).saturating_mul(2),
        };
        if held > allowed(&self.per_user) {
            Err(LimitExceeded::PerUser)
        } else if held_by_tenant > allowed(&self.per_tenant) {
            Err(LimitExceeded::PerTenant)
        } else if (self.budget).allows(held.max(held_by_tenant / USERS_PER_TENANT), priority) {
            Ok(())
        } else {
            Err(LimitExceeded::Total)
        }
    }

    /// Fails if a user alone holds more than a limit. What others hold makes no difference.
    pub fn check_own_use(&self, owner: &Owner) -> Result<(), LimitExceeded> {
        let per_user = self.per_user.load(Relaxed);
        let per_tenant = owner
            .tenant
            .as_ref()
            .map_or(usize::MAX, |_| self.per_tenant.load(Relaxed));
        let total = self.budget.total();
        if self.budget.used() <= per_user.min(per_tenant).min(total) {
            return Ok(());
        }
        match self.users.held_by(owner) {
            held if held > per_user => Err(LimitExceeded::PerUser),
            held if held > per_tenant => Err(LimitExceeded::PerTenant),
            held if held > total => Err(LimitExceeded::Total),
            _ => Ok(()),
        }
    }

    /// Counts an encoded message against its user until it has been written. It is never refused,
    /// because the message was let in before it was encoded.
    pub fn hold_encoded(&self, message: Bytes, owner: &Owner) -> Bytes {
        if message.len() <= SMALL_MESSAGE_BYTES {
            return message;
        }
        self.hold(message, owner)
    }

    /// Returns a copy of a notification's or server request's params that counts against its user.
    /// Even a small one is counted, because hundreds may wait for each client that doesn't read.
    pub fn hold_params(&self, params: Object, owner: &Owner) -> Result<Object, LimitExceeded> {
        let text = params.to_json().into_bytes();
        drop(params);
        let counted = self.hold(text, owner);
        self.check(owner, Priority::Request)?;
        let params = Json::parse(counted).ok().and_then(|json| json.object());
        Ok(params.expect("the text of an object is an object"))
    }

    fn hold(&self, message: Bytes, owner: &Owner) -> Bytes {
        let mut reservation = self.reserve_reply(owner);
        reservation.add(message.len() + MESSAGE_OVERHEAD);
        reservation.attach_to(message).into_bytes()
    }

    /// Forgets the users who hold nothing.
    pub fn sweep(&self) {
        self.users.forget_unused();
        self.uploads.forget_unused();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOTAL: usize = 1 << 20;

    /// Queues small notifications for a user until one is refused.
    fn fill(memory: &Memory, user: &str) -> Vec<Object> {
        let params = Object::default().with("data", &*"x".repeat(1000));
        let hold = || memory.hold_params(params.clone(), &Owner::user(user)).ok();
        std::iter::from_fn(hold).collect()
    }

    #[test]
    fn each_greedy_user_leaves_room_for_the_next() {
        let memory = Memory::new();
        memory.resize(TOTAL, TOTAL);
        let held = ["a", "b", "c"].map(|user| fill(&memory, user));
        let sizes = ["a", "b", "c"].map(|user| memory.users.held_by(&Owner::user(user)));
        assert_eq!(sizes.map(|size| (TOTAL + size / 2) / size), [1, 3, 9]);

        drop(held);
        memory.sweep();
        assert!(memory.budget.used() == 0 && memory.users.0.lock().is_empty());
    }

    #[test]
    fn a_tenants_many_users_leave_room_for_another_tenant() {
        for per_tenant in [None, Some(TOTAL / 2)] {
            let memory = Memory::new();
            memory.resize(TOTAL, TOTAL);
            memory.limit_shares(None, per_tenant);
            let _held = Vec::from_iter((0..20).map(|user| fill(&memory, &format!("a/{user}"))));
            assert!(memory.budget.used() <= per_tenant.unwrap_or(usize::MAX));
            let _held = fill(&memory, "b/ann");
            assert!(memory.users.held_by(&Owner::user("b/ann")) > TOTAL / 10);
        }
    }

    #[test]
    fn only_a_users_own_bytes_refuse_her_small_requests() {
        let memory = Memory::new();
        memory.resize(TOTAL, TOTAL);
        memory.limit_shares(Some(TOTAL / 2), None);
        let [noisy, quiet] = ["noisy", "quiet"].map(Owner::user);
        let _unread = memory.hold_encoded(vec![0; 3 * TOTAL].into(), &noisy);
        assert_eq!(memory.check_own_use(&noisy), Err(LimitExceeded::PerUser));
        assert_eq!(memory.check_own_use(&quiet), Ok(()));
        assert!(!fill(&memory, "quiet").is_empty());
    }
}
