//! Wakes one user's listeners when her own lists may have changed, and no other user's.

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::caller::Owner;

/// Each user's channel counts the changes to her secrets and sign-ins.
#[derive(Default)]
pub struct UserChanges(Mutex<HashMap<Owner, watch::Sender<u64>>>);

impl UserChanges {
    pub fn subscribe(&self, owner: Owner) -> watch::Receiver<u64> {
        self.0.lock().entry(owner).or_default().subscribe()
    }

    pub fn lists_changed(&self, owner: &Owner) {
        self.send(owner, 0);
    }

    pub fn credentials_changed(&self, owner: &Owner) {
        self.send(owner, 1);
    }

    fn send(&self, owner: &Owner, credential_changes: u64) {
        if let Some(channel) = self.0.lock().get(owner) {
            channel.send_modify(|count| *count += credential_changes);
        }
    }

    /// Drops the channels that nobody listens to.
    pub fn sweep(&self) {
        self.0
            .lock()
            .retain(|_, channel| channel.receiver_count() > 0);
    }
}
