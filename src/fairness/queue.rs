//! A queue in which tenants take turns, and each tenant's users take its turns in turn.

use std::collections::VecDeque;
use std::sync::Arc;

use hashlink::LinkedHashMap;

use crate::caller::{Owner, Tenant};

/// Each owner's items leave in the order in which they came, one for each of that owner's turns.
pub struct FairQueue<T> {
    /// Whoever's turn it is comes first. No tenant or user has an empty entry.
    tenants: LinkedHashMap<Tenant, LinkedHashMap<Arc<str>, VecDeque<T>>>,
    len: usize,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self {
            tenants: LinkedHashMap::new(),
            len: 0,
        }
    }
}

impl<T> FairQueue<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn push(&mut self, Owner { tenant, user }: Owner, item: T) {
        // `entry` would move an existing line to the back.
        if !self.tenants.contains_key(&tenant) {
            self.tenants.insert(tenant.clone(), LinkedHashMap::new());
        }
        let lines = &mut self.tenants[&tenant];
        match lines.get_mut(&user) {
            Some(line) => line.push_back(item),
            None => drop(lines.insert(user, VecDeque::from([item]))),
        }
        self.len += 1;
    }

    fn lines(&self) -> impl Iterator<Item = (&Tenant, &Arc<str>, &VecDeque<T>)> {
        let tenants = self.tenants.iter();
        tenants
            .flat_map(|(tenant, lines)| lines.iter().map(move |(user, line)| (tenant, user, line)))
    }

    /// The item whose turn it is, once the first `skipped` owners have been passed over.
    pub fn peek(&self, skipped: usize) -> Option<&T> {
        let (_, _, line) = self.lines().nth(skipped)?;
        line.front()
    }

    pub fn pop(&mut self) -> Option<T> {
        self.pop_after(0)
    }

    /// Takes the item that `peek` shows. The owners who are passed over keep their turn.
    pub fn pop_after(&mut self, skipped: usize) -> Option<T> {
        let (tenant, user, _) = self.lines().nth(skipped)?;
        let owner = Owner {
            tenant: tenant.clone(),
            user: user.clone(),
        };
        self.tenants.to_back(&owner.tenant)?.to_back(&owner.user);
        self.remove(&owner, |_| true)
    }

    /// Takes out every item that `is_wanted`.
    pub fn extract(&mut self, is_wanted: impl Fn(&T) -> bool) -> Vec<T> {
        let mut extracted = Vec::new();
        self.tenants.retain_with_order(|_, lines| {
            lines.retain_with_order(|_, line| {
                let (wanted, kept): (VecDeque<T>, _) = line.drain(..).partition(&is_wanted);
                extracted.extend(wanted);
                *line = kept;
                !line.is_empty()
            });
            !lines.is_empty()
        });
        self.len -= extracted.len();
        extracted
    }

    /// Takes out the first of an owner's items that `is_wanted`. Nobody's turn changes.
    pub fn remove(&mut self, owner: &Owner, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let lines = self.tenants.get_mut(&owner.tenant)?;
        let line = lines.get_mut(&owner.user)?;
        let item = line.remove(line.iter().position(is_wanted)?);
        if line.is_empty() {
            lines.remove(&owner.user);
        }
        if lines.is_empty() {
            self.tenants.remove(&owner.tenant);
        }
        self.len -= 1;
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owners_take_turns_and_keep_their_own_order() {
        let mut queue = FairQueue::default();
        for item in ["a1", "a2", "a3", "b1", "c1", "b2"] {
            queue.push(Owner::user(&item[..1]), item);
        }
        assert_eq!(queue.remove(&Owner::user("c"), |_| true), Some("c1"));
        let order: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert_eq!(order, ["a1", "b1", "a2", "b2", "a3"]);
    }

    #[test]
    fn a_tenant_gets_no_more_turns_for_having_more_users() {
        let mut queue = FairQueue::default();
        for owner in ["a/1", "a/1", "a/2", "a/3", "b/1", "b/1"] {
            queue.push(Owner::user(owner), owner);
        }
        let order: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert_eq!(order, ["a/1", "b/1", "a/2", "b/1", "a/3", "a/1"]);
    }
}
