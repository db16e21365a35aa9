//! Gets a client's roots to its legacy server before a call does.
//!
//! Such a server asks right after its handshake. Connected directly, it has the answer long before
//! the first call. Behind the proxy that call may be what opens the session, and a modern client
//! can't be asked at all except during a call.

use std::time::Duration;

use tokio::time::{sleep_until, timeout};

use crate::backend::{Roots, RootsState, ServerConnection};
use crate::relay::context::RequestContext;
use crate::wire::{Era, Method, Object};

/// The bound on each wait, for the server or for the client.
const WAIT: Duration = Duration::from_secs(2);

/// A server doesn't say when it has applied an answer, and it may first look at the disk.
const TIME_TO_APPLY: Duration = Duration::from_millis(250);

/// Returns when the server has the roots, doesn't want them, or can't be given them.
pub async fn settle(request: &RequestContext, connection: &ServerConnection, roots: &Roots) {
    let Ok(_guard) = timeout(WAIT * 2, roots.one_at_a_time.lock()).await else {
        return;
    };

    if roots.state() == RootsState::MayAsk {
        // Messages are handled in order, so a server that wants roots asks before it replies.
        connection.probe(WAIT).await;
    }
    wait_until(roots, |state| state != RootsState::Asking).await;

    if roots.state() == RootsState::Refused
        && let Some(known) = ask_client(request).await
    {
        connection.announce_roots(Some(known));
        wait_until(roots, |state| matches!(state, RootsState::Answered(_))).await;
    }
    if let RootsState::Answered(at) = roots.state() {
        connection.probe(WAIT).await;
        sleep_until(at + TIME_TO_APPLY).await;
    }
    roots.state.send_replace(RootsState::Settled);
}

async fn wait_until(roots: &Roots, is_reached: impl Fn(RootsState) -> bool) {
    let mut states = roots.state.subscribe();
    let _ = timeout(WAIT, states.wait_for(|&state| is_reached(state))).await;
}

async fn ask_client(request: &RequestContext) -> Option<Object> {
    let answer = request.ask_client(Method::ListRoots, Object::default());
    let answer = match request.caller.era() {
        Era::Legacy => timeout(WAIT, answer).await.ok()?,
        // This client has been told that its call is not complete. The call must not go ahead
        // unless the client comes back for it.
        Era::Modern => answer.await,
    };
    answer.into_result().ok()
}
