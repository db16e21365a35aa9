//! Slows down a server that announces changes without end.

use std::time::Duration;

use tokio::time::Instant;

/// This many turns can be taken at once, so that ordinary changes are never delayed.
const BURST: u32 = 10;

/// One turn is earned back in this time.
const INTERVAL: Duration = Duration::from_secs(2);

/// A token bucket that hands out times instead of refusals.
#[derive(Default)]
pub struct Pacer {
    /// When the bucket will be full again.
    full_at: Option<Instant>,
}

impl Pacer {
    /// Takes a turn if there is one without waiting.
    pub fn try_take_turn(&mut self) -> bool {
        self.full_at <= Some(Instant::now() + INTERVAL * (BURST - 1)) && self.take_turn().is_zero()
    }

    /// Takes the next turn, and returns how long to wait for it.
    pub fn take_turn(&mut self) -> Duration {
        let now = Instant::now();
        let full_at = self.full_at.unwrap_or(now).max(now) + INTERVAL;
        self.full_at = Some(full_at);
        (full_at - now).saturating_sub(INTERVAL * BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_free_and_any_steady_stream_is_slowed() {
        let mut pacer = Pacer::default();
        let began = Instant::now();
        for turn in 0..BURST + 30 {
            let wait = pacer.take_turn();
            assert!(turn >= BURST || wait.is_zero());
            tokio::time::sleep(wait.max(INTERVAL / 10)).await;
        }
        assert_eq!(began.elapsed(), INTERVAL * 30);
    }
}
