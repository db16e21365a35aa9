//! Timeouts that don't blame a peer for time in which the proxy itself was suspended.
//!
//! When a process resumes, its timers fire before it has read what came in meanwhile.

use std::pin::pin;
use std::time::Duration;

use tokio::time::Instant;
use tokio::time::error::Elapsed;

/// A deadline that is noticed this late has passed while the proxy was not running.
const OVERSLEPT: Duration = Duration::from_millis(100);

/// How long the proxy then gets to read the replies that are waiting.
const CATCH_UP: Duration = Duration::from_secs(1);

/// A later deadline, if the proxy has slept through this one.
pub fn extension(deadline: Instant) -> Option<Instant> {
    (deadline.elapsed() > OVERSLEPT).then(|| Instant::now() + CATCH_UP)
}

pub async fn timeout_at<F: Future>(deadline: Instant, work: F) -> Result<F::Output, Elapsed> {
    let mut work = pin!(work);
    match tokio::time::timeout_at(deadline, &mut work).await {
        Ok(output) => Ok(output),
        Err(elapsed) => tokio::time::timeout_at(extension(deadline).ok_or(elapsed)?, work).await,
    }
}

pub fn timeout<F: Future>(
    limit: Duration,
    work: F,
) -> impl Future<Output = Result<F::Output, Elapsed>> {
    // Boxed, because an async function would hold the work twice.
    timeout_at(Instant::now() + limit, Box::pin(work))
}
