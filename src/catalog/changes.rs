//! Wakes one user's listeners when her own lists may have changed, and no other user's.

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::caller::{Owner, Users};

/// Each user's channel counts the changes to her secrets and sign-ins.
#[derive(Default)]
pub struct UserChanges(Mutex<HashMap<Owner, watch::Sender<u64>>>);

impl UserChanges {
    pub fn subscribe(&self, owner: Owner) -> watch::Receiver<u64> {
        self.0.lock().entry(owner).or_default().subscribe()
    }

    pub fn lists_changed(&self, owner: &Owner) {
        if let Some(channel) = self.0.lock().get(owner) {
            channel.send_modify(|_| ());
        }
    }

    pub fn credentials_changed(&self, users: &Users) {
        let channels = self.0.lock();
        let count = |channel: &watch::Sender<u64>| channel.send_modify(|count| *count += 1);
        match users {
            Users::One(owner) => channels.get(owner).into_iter().for_each(count),
            Users::OfTenant(_) => (channels.iter().filter(|(owner, _)| users.include(owner)))
                .for_each(|(_, channel)| count(channel)),
        }
    }

    /// Drops the channels that nobody listens to.
    pub fn sweep(&self) {
        self.0
            .lock()
            .retain(|_, channel| channel.receiver_count() > 0);
    }
}
