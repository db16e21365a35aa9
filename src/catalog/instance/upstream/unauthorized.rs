//! Notices that a server no longer takes its entry's own credentials, in an open session.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU32};

use http::StatusCode;

use crate::wire::Failure;

/// One or two may come of a token that is just being renewed.
const CONVINCING_REFUSALS: u32 = 3;

/// Counts the 401s and 403s since the server last replied.
#[derive(Default)]
pub struct UnauthorizedCount {
    count: AtomicU32,
    last_status: AtomicU16,
}

impl UnauthorizedCount {
    pub fn record(&self, failure: &Failure) {
        if let Some(status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) =
            failure.http_status
        {
            self.last_status.store(status.as_u16(), Relaxed);
            self.count.fetch_add(1, Relaxed);
        }
    }

    /// Returns whether there had been any.
    pub fn clear(&self) -> bool {
        self.count.swap(0, Relaxed) > 0
    }

    /// The latest status, once there have been enough to go by.
    pub fn convincing_status(&self) -> Option<StatusCode> {
        let status = StatusCode::from_u16(self.last_status.load(Relaxed)).ok();
        status.filter(|_| self.count.load(Relaxed) >= CONVINCING_REFUSALS)
    }
}
