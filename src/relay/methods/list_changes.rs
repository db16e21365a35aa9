//! Tells a client that one of its lists has changed, but only when what it sees of the list has.

use futures_util::future::OptionFuture;

use crate::catalog::DigestMemo;
use crate::pool::Holder;
use crate::relay::Relay;
use crate::relay::client::{Caller, ListDigests};
use crate::wire::{ListKind, Message, Method};

/// The client also hears of what changed while it had no standing stream.
pub async fn send_to_legacy_client(relay: &Relay, caller: &Caller) {
    let Some(client) = &caller.client else { return };
    // Its first list request waits for these lists, so their coming is no news to it.
    if caller.waits_for_its_server() {
        let snapshot = relay.catalog.snapshot_for(&caller.id);
        let bindings = Box::pin(snapshot.bind_all(caller.requester())).await;
        let _ = Box::pin(bindings.await_startup()).await;
    }
    let mut watcher = ListWatcher::new(relay, caller).await;
    watcher.known = client
        .swap_known_lists(watcher.known)
        .unwrap_or(watcher.known);
    let announce = |method, current| {
        client.swap_known_lists(current);
        client.send(Message::signal(method));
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
    pub async fn new(relay: &'a Relay, caller: &'a Caller) -> Self {
        let mut watcher = Self {
            relay,
            caller,
            known: ListDigests::default(),
            memo: DigestMemo::default(),
        };
        watcher.known = watcher.digests().await;
        watcher
    }

    async fn digests(&mut self) -> ListDigests {
        let snapshot = self.relay.catalog.snapshot_for(&self.caller.id);
        let bindings = Box::pin(snapshot.bind_all(self.caller.requester())).await;
        let view = Box::pin(bindings.view()).await;
        let filter = self.caller.tool_filter.as_deref();
        ListKind::ALL.map(|kind| view.digest(kind, filter, &mut self.memo))
    }

    /// Calls `announce` with the notification for each change, until the proxy drains or the
    /// caller's profile is removed.
    pub async fn follow(mut self, announce: impl Fn(Method, ListDigests)) {
        let catalog = &self.relay.catalog;
        let mut shared_changes = self.relay.change_feed.listen();
        let mut own_changes = catalog.changes_for(self.caller.id.owner());
        let mut credential_changes = *own_changes.borrow();
        let (mut profile_changes, profile) =
            catalog.profile_changes(&self.caller.id.profile).unzip();
        while !profile.as_ref().is_some_and(Holder::has_left) {
            let count = *own_changes.borrow_and_update();
            let current = self.digests().await;
            // The lists that new credentials bring aren't known until the client asks for them.
            let methods = match std::mem::replace(&mut credential_changes, count) != count
                && self.has_template()
            {
                true => ListKind::ANNOUNCED.map(ListKind::changed).into(),
                false => notifications_for(&self.known, &current),
            };
            methods
                .into_iter()
                .for_each(|method| announce(method, current));
            self.known = current;
            tokio::select! {
                () = self.relay.services.draining.cancelled() => return,
                () = shared_changes.changed() => {}
                _ = own_changes.changed() => {}
                Some(_) = OptionFuture::from(profile_changes.as_mut().map(|it| it.changed())) => {}
            }
        }
    }

    fn has_template(&self) -> bool {
        let snapshot = self.relay.catalog.snapshot_for(&self.caller.id);
        snapshot.entries.iter().any(|it| it.config.is_template())
    }
}

fn notifications_for(known: &ListDigests, current: &ListDigests) -> Vec<Method> {
    let mut methods: Vec<Method> = ListKind::ALL
        .into_iter()
        .filter(|&kind| known[kind] != current[kind])
        .map(ListKind::changed)
        .collect();
    // Resources and templates share one notification.
    methods.dedup();
    methods
}
