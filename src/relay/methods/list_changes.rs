//! Tells a client that one of its lists has changed, but only when what it sees of the list has.

use futures_util::future::OptionFuture;

use crate::catalog::{DigestMemo, PrivateChange, Server};
use crate::relay::Relay;
use crate::relay::client::{Caller, ListDigests};
use crate::wire::{ListKind, Message, Method, Object};

/// The lists that have a notification of their own.
const ANNOUNCED_LISTS: [ListKind; 3] = [ListKind::Tools, ListKind::Prompts, ListKind::Resources];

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
        let view = self.relay.catalog.view(&self.caller.id);
        let filter = self.caller.tool_filter.as_deref();
        ListKind::ALL.map(|kind| view.digest(kind, filter, &mut self.memo))
    }

    /// Calls `announce` with the notification for each change, until the proxy drains or the
    /// caller's profile is removed.
    pub async fn follow(mut self, announce: impl Fn(Method, ListDigests)) {
        let mut shared_changes = self.relay.change_feed.listen();
        let mut private_changes = self
            .relay
            .catalog
            .private_changes
            .subscribe(self.caller.id.owner());
        let mut profile_changes = self.relay.catalog.profile_changes(&self.caller.id.profile);
        shared_changes.mark_changed();
        loop {
            tokio::select! {
                () = self.relay.services.draining.cancelled() => return,
                () = shared_changes.changed() => {
                    let current = self.digests();
                    for method in notifications_for(&self.known, &current) {
                        announce(method, current);
                    }
                    self.known = current;
                }
                Some(change) = OptionFuture::from(profile_changes.as_mut().map(|changes| changes.changed())) => {
                    if change.is_err() {
                        return;
                    }
                    shared_changes.mark_changed();
                }
                change = private_changes.recv() => {
                    // A change that was missed may have been to any list.
                    let kinds = change.map_or(ANNOUNCED_LISTS.into(), |change| self.lists_changed_by(&change));
                    for kind in kinds {
                        announce(kind.changed(), self.known);
                    }
                }
            }
        }
    }

    fn lists_changed_by(&self, change: &PrivateChange) -> Vec<ListKind> {
        let has_server = |is_affected: &dyn Fn(&Server) -> bool| {
            let view = self.relay.catalog.view(&self.caller.id);
            view.servers.iter().any(|server| is_affected(server))
        };
        match change {
            PrivateChange::Session(key, kind)
                if has_server(&|server| {
                    server.is_listed_from(key, self.caller.session_request(), *kind)
                }) =>
            {
                vec![*kind]
            }
            PrivateChange::Credentials(_) if has_server(&|server| server.is_per_caller) => {
                ANNOUNCED_LISTS.into()
            }
            _ => Vec::new(),
        }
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
