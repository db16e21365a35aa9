//! Tells a client that one of its lists has changed, but only when what it sees of the list has.

use crate::catalog::DigestMemo;
use crate::pool::SessionKey;
use crate::relay::Relay;
use crate::relay::client::{Caller, ListDigests};
use crate::wire::{ListKind, Message, Method, Object};

/// The client also hears of what changed while it had no standing stream.
pub async fn send_to_legacy_client(relay: &Relay, caller: &Caller) {
    let Some(client) = &caller.client else { return };
    let mut watcher = ListWatcher::new(relay, caller);
    watcher.known = client
        .swap_known_lists(watcher.known)
        .unwrap_or(watcher.known);
    let announce = |method, current| {
        client.swap_known_lists(current);
        client.send(Message::Notification {
            method,
            params: Object::default(),
        });
    };
    watcher.follow(announce).await;
}

/// Follows the lists that one caller sees.
pub struct ListWatcher<'a> {
    relay: &'a Relay,
    caller: &'a Caller,
    known: ListDigests,
    memo: DigestMemo,
}

impl<'a> ListWatcher<'a> {
    /// Changes count from this moment on.
    pub fn new(relay: &'a Relay, caller: &'a Caller) -> Self {
        let mut watcher = Self {
            relay,
            caller,
            known: ListDigests::default(),
            memo: DigestMemo::default(),
        };
        watcher.known = watcher.digests();
        watcher
    }

    fn digests(&mut self) -> ListDigests {
        let view = self.relay.catalog.snapshot().view(&self.caller.id.profile);
        let filter = self.caller.tool_filter.as_deref();
        ListKind::ALL.map(|kind| view.digest(kind, filter, &mut self.memo))
    }

    /// Calls `announce` with the notification for each change, until the proxy drains.
    pub async fn follow(mut self, announce: impl Fn(Method, ListDigests)) {
        let mut shared_changes = self.relay.catalog.changes();
        let mut private_changes = self.relay.private_changes.subscribe();
        shared_changes.mark_changed();
        loop {
            tokio::select! {
                () = self.relay.services.draining.cancelled() => return,
                _ = shared_changes.changed() => {
                    let current = self.digests();
                    for method in notifications_for(&self.known, &current) {
                        announce(method, current);
                    }
                    self.known = current;
                }
                change = private_changes.recv() => {
                    if let Ok((session_key, kind)) = change
                        && self.is_listed_from(&session_key, kind)
                    {
                        announce(kind.changed(), self.known);
                    }
                }
            }
        }
    }

    /// Whether the caller's private list of this kind comes from that session.
    fn is_listed_from(&self, key: &SessionKey, kind: ListKind) -> bool {
        if !key.scope.includes(&self.caller.id.owner()) {
            return false;
        }
        let view = self.relay.catalog.snapshot().view(&self.caller.id.profile);
        let requester = self.caller.as_requester();
        let mut servers = view.servers.iter();
        servers.any(|server| server.private_session_key(requester, kind).as_ref() == Some(key))
    }
}

fn notifications_for(known: &ListDigests, current: &ListDigests) -> Vec<Method> {
    let mut methods: Vec<Method> = ListKind::ALL
        .into_iter()
        .filter(|&kind| known[kind as usize] != current[kind as usize])
        .map(ListKind::changed)
        .collect();
    // Resources and templates share one notification.
    methods.dedup();
    methods
}
