//! Rate limits, with a token bucket for each pair of profile and user.

use std::sync::Arc;
use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::caller::Owner;
use crate::config::RateLimit;
use crate::wire::{Failure, FailureCode};

/// The most buckets that are kept. Beyond this number, the user who has been idle longest is
/// forgotten, and starts again with a full bucket.
const MAX_BUCKETS: usize = 100_000;
/// The wait to report when the real one is too long for a `Duration`.
const FALLBACK_WAIT: Duration = Duration::from_secs(u32::MAX as u64);

/// The token buckets, keyed by profile and user.
pub struct RateLimiter(Mutex<LruCache<(Arc<str>, Owner), Bucket>>);

/// One user's recent calls in one profile.
struct Bucket {
    /// The tokens that were used and not yet refilled, as of `updated`.
    spent: f64,
    updated: Instant,
}

impl Default for RateLimiter {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_BUCKETS)))
    }
}

impl RateLimiter {
    /// Takes one token from the user's bucket, or fails with the time until a token is available.
    /// The limit is passed with each call, so a reload can change the limit without refilling
    /// anyone's bucket.
    pub fn admit(&self, profile: &Arc<str>, user: Owner, limit: RateLimit) -> Result<(), Failure> {
        let mut buckets = self.0.lock();
        let key = (profile.clone(), user);
        let now = Instant::now();
        let burst = limit.burst as f64;
        let already_spent = match buckets.get(&key) {
            Some(bucket) => {
                let refilled = (now - bucket.updated).as_secs_f64() * limit.per_second;
                (bucket.spent - refilled).clamp(0.0, burst)
            }
            None => 0.0,
        };
        let spent = already_spent + 1.0;
        let excess = spent - burst;
        if excess > 0.0 {
            let wait =
                Duration::try_from_secs_f64(excess / limit.per_second).unwrap_or(FALLBACK_WAIT);
            let cause = format!(
                "the profile allows each user {} calls a second",
                limit.per_second
            );
            return Err(Failure::not_sent(FailureCode::RateLimited, cause).retry_after(wait));
        }
        buckets.insert(
            key,
            Bucket {
                spent,
                updated: now,
            },
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_refused_call_is_told_exactly_when_to_come_back() {
        let limiter = RateLimiter::default();
        let limit = RateLimit {
            per_second: 0.5,
            burst: 2,
        };
        let admit = |user: &str| {
            limiter
                .admit(&"p".into(), Owner::user(user), limit)
                .err()
                .and_then(|failure| failure.retry_after)
        };
        assert_eq!(
            ["a", "a", "a", "b"].map(admit),
            [None, None, Some(Duration::from_secs(2)), None]
        );
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert_eq!(["a", "a"].map(admit), [None, Some(Duration::from_secs(2))]);
    }
}
