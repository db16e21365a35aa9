//! The relay's background tasks. They pass on what sessions say between calls, and drop what has
//! expired.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;

use super::Relay;
use crate::catalog::SessionEvent;
use crate::platform::{self, files};
use crate::services::Services;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

pub async fn run(relay: Arc<Relay>, mut events: mpsc::Receiver<SessionEvent>) {
    let mut sweeps = tokio::time::interval(SWEEP_INTERVAL);
    loop {
        tokio::select! {
            Some(event) = events.recv() => pass_on(&relay, event),
            _ = sweeps.tick() => {
                for holder in relay.user_data() {
                    holder.sweep();
                }
                relay.clients.sweep();
                relay.services.memory.sweep();
                platform::release_free_memory();
            }
        }
    }
}

/// This is a task of its own, because it waits for the store.
pub async fn sweep_keys(relay: Arc<Relay>) {
    let calls = &relay.services.store.calls;
    calls.maintain(|| relay.settings().idempotency).await;
}

/// This is a task of its own, because a network volume can hang.
pub async fn watch_workspace_volume(relay: Arc<Relay>) {
    loop {
        let settings = relay.settings();
        let root = settings
            .workspaces
            .as_ref()
            .map(|it| it.layout.root.clone());
        let mut used = None;
        if let Some(root) = root {
            let measuring = tokio::task::spawn_blocking(move || files::volume_use(&root));
            used = measuring.await.ok().flatten();
        }
        let Services {
            metrics,
            workspace_volume,
            ..
        } = &*relay.services;
        metrics.workspace_used.set(used.map_or(0.0, |it| it.ratio));
        metrics
            .workspace_free
            .set(used.map_or(0, |it| it.free_bytes as i64));
        *workspace_volume.lock() = used;
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

pub fn feed_changes(relay: Arc<Relay>) -> impl Future<Output = ()> {
    let catalog_changes = relay.catalog.changes();
    async move { relay.change_feed.run(catalog_changes).await }
}

/// A message that belongs to no call reaches only the client that it is known to concern, or else
/// the client that has the session to itself.
fn pass_on(relay: &Relay, mut event: SessionEvent) {
    let (client_id, owner) = match &event.concerns {
        Some(caller) => (caller.client, caller.account()),
        None => (event.scope.client, event.account),
    };
    let Some(client) = relay.clients.find(client_id) else {
        return;
    };
    if let Some(caller) = &event.concerns {
        let seal = relay
            .task_ids
            .seal_for(&event.server, event.task_home, caller);
        seal.rewrite_message(&mut event.message);
    }
    if let Some(message) = event.message.count_against(&owner, &relay.services.memory) {
        client.send_unsolicited(message);
    }
}
