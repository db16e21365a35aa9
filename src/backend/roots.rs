//! What a server knows of the roots of the client that owns its session.

use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use crate::wire::{Object, Reply};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RootsState {
    /// The server has had a reason to ask, but may not have got round to it.
    #[default]
    MayAsk,
    Asking,
    /// The server has asked while no client could answer.
    Refused,
    Answered(Instant),
    /// Nothing is left to wait for before a call.
    Settled,
}

#[derive(Default)]
pub struct Roots {
    pub state: watch::Sender<RootsState>,
    /// Held by the one call that sees to the roots.
    pub one_at_a_time: Mutex<()>,
    /// The client's result, if the proxy has asked for it. The proxy then answers for the client.
    known: parking_lot::Mutex<Option<Object>>,
}

impl Roots {
    pub(super) fn known(result: Object) -> Self {
        let roots = Self::default();
        roots.set_known(Some(result));
        roots
    }

    pub fn state(&self) -> RootsState {
        *self.state.borrow()
    }

    pub(super) fn set_known(&self, result: Option<Object>) {
        *self.known.lock() = result;
        self.state.send_replace(RootsState::MayAsk);
    }

    /// Notes that the server has asked, and returns the answer if the proxy has it.
    pub(super) fn asked(&self) -> Option<Object> {
        // A server that asks during each call waits for the answer itself.
        if self.state() != RootsState::Settled {
            self.state.send_replace(RootsState::Asking);
        }
        self.known.lock().clone()
    }

    pub(super) fn answered(&self, reply: &Reply) {
        self.state.send_modify(|state| match reply {
            Reply::Error(_) => *state = RootsState::Refused,
            Reply::Result(_) if *state == RootsState::Settled => {}
            Reply::Result(_) => *state = RootsState::Answered(Instant::now()),
        });
    }
}
