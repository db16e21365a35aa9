//! What the pool is given to find a session, or to open it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Dial;
use crate::scope::SessionKey;

pub struct SessionRequest<D: Dial> {
    pub server: Arc<D>,
    pub key: SessionKey,
    pub launch: D::Launch,
    /// The session ends with the first of these to go, and isn't opened after that.
    pub holders: Vec<Holder>,
    /// Of a stateless server's processes, the one that has the task in question.
    pub task_home: Option<u64>,
}

/// Something that has sessions to itself, such as a client or a profile.
///
/// It leaves first, and evicts its sessions then. A request that was still on its way finds it
/// gone, and so can't open a session that nothing would end.
#[derive(Clone, Default)]
pub struct Holder(Arc<AtomicBool>);

impl Holder {
    pub fn leave(&self) {
        self.0.store(true, Ordering::Release);
    }

    pub fn has_left(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

impl<D: Dial> SessionRequest<D> {
    /// Whether a session that was opened for nobody in particular would do.
    pub(super) fn can_use_warm_session(&self) -> bool {
        match self.server.concurrency() {
            Some(_) => self.key.scope.has_callers(),
            None => !self.key.is_for_legacy && !self.server.serves_everyone(&self.key),
        }
    }
}

impl<D: Dial> Clone for SessionRequest<D> {
    fn clone(&self) -> Self {
        Self {
            server: self.server.clone(),
            key: self.key.clone(),
            launch: self.launch.clone(),
            holders: self.holders.clone(),
            task_home: self.task_home,
        }
    }
}
