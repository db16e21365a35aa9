//! A queue in which owners take turns.

use std::collections::VecDeque;

use hashlink::LinkedHashMap;

use crate::caller::Owner;

/// Each owner's items leave in the order in which they came, one for each of that owner's turns.
pub struct FairQueue<T> {
    /// The owner whose turn it is comes first. No owner's line is empty.
    lines: LinkedHashMap<Owner, VecDeque<T>>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self {
            lines: LinkedHashMap::new(),
        }
    }
}

impl<T> FairQueue<T> {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn push(&mut self, owner: Owner, item: T) {
        match self.lines.get_mut(&owner) {
            Some(line) => line.push_back(item),
            None => drop(self.lines.insert(owner, VecDeque::from([item]))),
        }
    }

    /// The item whose turn it is, once the first `skipped` owners have been passed over.
    pub fn peek(&self, skipped: usize) -> Option<&T> {
        self.lines.values().nth(skipped)?.front()
    }

    pub fn pop(&mut self) -> Option<T> {
        self.pop_after(0)
    }

    /// Takes the item that `peek` shows. The owners who are passed over keep their turn.
    pub fn pop_after(&mut self, skipped: usize) -> Option<T> {
        let owner = self.lines.keys().nth(skipped)?.clone();
        let mut line = self.lines.remove(&owner)?;
        let item = line.pop_front();
        if !line.is_empty() {
            self.lines.insert(owner, line);
        }
        item
    }

    /// Takes out every item that `is_wanted`.
    pub fn extract(&mut self, is_wanted: impl Fn(&T) -> bool) -> Vec<T> {
        let mut extracted = Vec::new();
        self.lines.retain_with_order(|_, line| {
            let (wanted, kept): (VecDeque<T>, _) = line.drain(..).partition(&is_wanted);
            extracted.extend(wanted);
            *line = kept;
            !line.is_empty()
        });
        extracted
    }

    /// Takes out the first of an owner's items that `is_wanted`. Nobody's turn changes.
    pub fn remove(&mut self, owner: &Owner, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let line = self.lines.get_mut(owner)?;
        let item = line.remove(line.iter().position(is_wanted)?);
        if line.is_empty() {
            self.lines.remove(owner);
        }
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
}
