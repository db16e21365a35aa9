//! Tells listening callers of changes to their private lists.
//!
//! Each user has a queue of her own, so that her changes neither wake the other users' streams nor
//! crowd out their changes.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::broadcast;

use crate::caller::Owner;
use crate::pool::SessionKey;
use crate::wire::ListKind;

/// A listener that falls further behind is told that it has lagged.
const QUEUE_SIZE: usize = 16;

/// Something that bears on some callers' private lists.
pub enum PrivateChange {
    /// This session has another list of this kind.
    Session(SessionKey, ListKind),
    /// This user's secrets or sign-ins have changed.
    Credentials(Owner),
}

impl PrivateChange {
    fn concerns(&self, owner: &Owner) -> bool {
        match self {
            Self::Session(key, _) => key.scope.includes(owner),
            Self::Credentials(user) => user == owner,
        }
    }
}

#[derive(Default)]
pub struct PrivateChanges {
    queues: Mutex<HashMap<Owner, broadcast::Sender<Arc<PrivateChange>>>>,
}

impl PrivateChanges {
    pub fn subscribe(&self, owner: Owner) -> broadcast::Receiver<Arc<PrivateChange>> {
        let mut queues = self.queues.lock();
        let new_queue = || broadcast::Sender::new(QUEUE_SIZE);
        queues.entry(owner).or_insert_with(new_queue).subscribe()
    }

    pub(super) fn send(&self, change: PrivateChange) {
        let change = Arc::new(change);
        for (owner, queue) in self.queues.lock().iter() {
            if change.concerns(owner) {
                let _ = queue.send(change.clone());
            }
        }
    }

    /// Drops the queues that nobody listens to.
    pub(super) fn sweep(&self) {
        self.queues
            .lock()
            .retain(|_, queue| queue.receiver_count() > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_users_changes_costs_another_nothing() {
        let changes = PrivateChanges::default();
        let mut alices = changes.subscribe(Owner::user("alice"));
        let mut bobs = changes.subscribe(Owner::user("bob"));
        changes.send(PrivateChange::Credentials(Owner::user("alice")));
        for _ in 0..=QUEUE_SIZE {
            changes.send(PrivateChange::Credentials(Owner::user("bob")));
        }
        assert!(alices.try_recv().is_ok() && alices.is_empty());
        assert!(matches!(
            bobs.try_recv(),
            Err(broadcast::error::TryRecvError::Lagged(1))
        ));

        drop(bobs);
        changes.sweep();
        assert_eq!(changes.queues.lock().len(), 1);
    }
}
