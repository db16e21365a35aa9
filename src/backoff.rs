//! Exponential backoff, for everything that the proxy tries again.

use std::time::Duration;

/// A delay that is zero at first, and grows with each failure up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    factor: u32,
    delay: Duration,
}

impl Backoff {
    /// A delay that doubles from `first` to `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            factor: 2,
            delay: Duration::ZERO,
        }
    }

    pub const fn with_factor(self, factor: u32) -> Self {
        Self { factor, ..self }
    }

    pub fn delay(&self) -> Duration {
        self.delay
    }

    /// Counts one more failure, and returns the new delay.
    pub fn increase(&mut self) -> Duration {
        self.delay = (self.delay * self.factor).clamp(self.first, self.longest);
        self.delay
    }

    /// Lengthens the delay to what a peer has asked for, but not past the limit.
    pub fn raise_to(&mut self, requested: Duration) {
        self.delay = self.delay.max(requested.min(self.longest));
    }

    pub fn reset(&mut self) {
        self.delay = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_grows_to_its_limit_and_starts_over_after_a_reset() {
        let seconds = Duration::from_secs;
        let mut backoff = Backoff::new(seconds(1), seconds(20)).with_factor(4);
        let delays = [(); 4].map(|()| backoff.increase());
        assert_eq!(delays, [1, 4, 16, 20].map(seconds));

        backoff.reset();
        assert_eq!(backoff.delay(), Duration::ZERO);
        backoff.raise_to(seconds(3));
        assert_eq!(backoff.increase(), seconds(12));
    }
}
