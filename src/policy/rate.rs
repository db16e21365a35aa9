//! A token bucket for each profile and user.

use std::sync::Arc;
use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config::RateLimit;
use crate::wire::{Failure, FailureCode};

/// Beyond this, the user who has been quiet longest starts afresh.
const MAX_USERS: usize = 100_000;

pub struct RateLimiter(Mutex<LruCache<[Arc<str>; 2], Bucket>>);

struct Bucket {
    spent: f64,
    updated: Instant,
}

impl Default for RateLimiter {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_USERS)))
    }
}

impl RateLimiter {
    /// The limit comes with each call, so a reload changes it without refilling anyone's bucket.
    pub fn admit(
        &self,
        profile: &Arc<str>,
        user: &Arc<str>,
        limit: RateLimit,
    ) -> Result<(), Failure> {
        let (mut buckets, key, now) = (
            self.0.lock(),
            [profile.clone(), user.clone()],
            Instant::now(),
        );
        let refilled = |bucket: &Bucket| {
            bucket.spent - (now - bucket.updated).as_secs_f64() * limit.per_second
        };
        let spent = buckets
            .get(&key)
            .map_or(0.0, refilled)
            .clamp(0.0, limit.burst as f64)
            + 1.0;
        let excess = spent - limit.burst as f64;
        if excess > 0.0 {
            let wait = Duration::try_from_secs_f64(excess / limit.per_second)
                .unwrap_or(Duration::from_secs(u32::MAX.into()));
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
        let (limiter, limit) = (
            RateLimiter::default(),
            RateLimit {
                per_second: 0.5,
                burst: 2,
            },
        );
        let admit = |user: &str| {
            limiter
                .admit(&"p".into(), &user.into(), limit)
                .err()
                .and_then(|it| it.retry_after)
        };
        assert_eq!(
            ["a", "a", "a", "b"].map(admit),
            [None, None, Some(Duration::from_secs(2)), None]
        );
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert_eq!(["a", "a"].map(admit), [None, Some(Duration::from_secs(2))]);
    }
}
