//! Tells a client that one of its lists has changed, but only when what it sees of the list has.

use crate::pool::SessionKey;
use crate::relay::Relay;
use crate::relay::client::{Caller, ListDigests};
use crate::wire::{ListKind, Message, Method, Object};

pub fn digests(relay: &Relay, caller: &Caller) -> ListDigests {
    let view = relay.catalog.snapshot().view(&caller.id.profile);
    ListKind::ALL.map(|kind| view.digest(kind, caller.tool_filter.as_deref()))
}

/// The client also hears of what changed while it had no standing stream.
pub async fn send_to_legacy_client(relay: &Relay, caller: &Caller) {
    let Some(client) = &caller.client else { return };
    let current = digests(relay, caller);
    let known = client.swap_known_lists(current).unwrap_or(current);
    let announce = |method| {
        client.swap_known_lists(digests(relay, caller));
        client.send(Message::Notification {
            method,
            params: Object::default(),
        });
    };
    follow(relay, caller, known, announce).await;
}

/// Calls `announce` with the notification for each change from `known`, until the proxy drains.
pub async fn follow(
    relay: &Relay,
    caller: &Caller,
    mut known: ListDigests,
    announce: impl Fn(Method),
) {
    let mut shared_changes = relay.catalog.changes();
    let mut private_changes = relay.private_changes.subscribe();
    loop {
        let current = digests(relay, caller);
        for method in notifications_for(&known, &current) {
            announce(method);
        }
        known = current;
        tokio::select! {
            () = relay.services.draining.cancelled() => return,
            _ = shared_changes.changed() => {}
            change = private_changes.recv() => {
                if let Ok((session_key, kind)) = change
                    && is_listed_from(relay, caller, &session_key, kind)
                {
                    announce(kind.changed());
                }
            }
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

/// Whether the caller's private list of this kind comes from that session.
fn is_listed_from(relay: &Relay, caller: &Caller, key: &SessionKey, kind: ListKind) -> bool {
    let view = relay.catalog.snapshot().view(&caller.id.profile);
    let requester = caller.as_list_requester();
    let mut servers = view.servers.iter();
    servers.any(|server| server.private_session_key(requester, kind).as_ref() == Some(key))
}
