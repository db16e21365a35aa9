//! Notices that a server no longer takes its entry's own credentials, in an open session.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use http::StatusCode;

use crate::wire::Failure;

/// One or two may come of a token that is just being renewed.
const CONVINCING_REFUSALS: u32 = 3;

/// Counts the 401s since the server last replied.
#[derive(Default)]
pub struct UnauthorizedCount(AtomicU32);

impl UnauthorizedCount {
    pub fn record(&self, failure: &Failure) {
        if failure.http_status == Some(StatusCode::UNAUTHORIZED) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    /// Returns whether there had been any.
    pub fn clear(&self) -> bool {
        self.0.swap(0, Relaxed) > 0
    }

    pub fn are_convincing(&self) -> bool {
        self.0.load(Relaxed) >= CONVINCING_REFUSALS
    }
}
