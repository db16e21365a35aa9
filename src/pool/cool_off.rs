//! Keeps a failing server from being hammered.

use std::time::Duration;

use tokio::time::Instant;

use crate::wire::{Failure, FailureCode};

const FIRST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(60);
/// Only a person can mend this, and a sign-in lifts it at once.
const UNTIL_SIGN_IN: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct CoolOff {
    failures: u32,
    until: Option<Instant>,
    cause: Option<Failure>,
}

impl CoolOff {
    /// Attempts that fail together count as one. Returns the failure with its `retry_after`.
    pub fn fail(&mut self, failure: Failure) -> Failure {
        if self.remaining().is_none() {
            let delay = match failure.code {
                FailureCode::AuthRequired => UNTIL_SIGN_IN,
                _ => FIRST
                    .saturating_mul(2u32.saturating_pow(self.failures))
                    .min(LONGEST),
            };
            let asked_for = failure.retry_after.unwrap_or_default().min(LONGEST);
            self.until =
                Some(Instant::now() + delay.mul_f64(0.8 + 0.4 * fastrand::f64()).max(asked_for));
            self.failures += 1;
        }
        self.cause = Some(failure.clone());
        Failure {
            retry_after: self.remaining(),
            ..failure
        }
    }

    /// Allows the next attempt at once. The cause stands until one succeeds.
    pub fn lift(&mut self) {
        (self.failures, self.until) = (0, None);
    }

    pub fn remaining(&self) -> Option<Duration> {
        self.until?
            .checked_duration_since(Instant::now())
            .filter(|left| !left.is_zero())
    }

    /// The last attempt's failure, if it failed, with the time until the next.
    pub fn cause(&self) -> Option<Failure> {
        Some(
            self.cause
                .clone()?
                .retry_after(self.remaining().unwrap_or(FIRST)),
        )
    }
}
