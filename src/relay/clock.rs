//! A request's two time limits.

use std::time::Duration;

use tokio::time::Instant;

use super::idempotency::IdempotentCall;
use crate::backend::InputState;
use crate::config::ServerConfig;
use crate::wire::{Failure, FailureCode, Outcome};

pub(super) struct Clock<'a> {
    call_timeout: Duration,
    max_call_time: Duration,
    /// When `callTimeout` runs out, unless something happens first.
    patient_until: Instant,
    ends: Instant,
    /// A keyed call outlives `callTimeout`, which only its waiters hear of, and can be cancelled by itself.
    keyed: Option<&'a IdempotentCall>,
}

/// Why a request is given up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    CallTimeout(Duration),
    MaxCallTime(Duration),
    Cancelled,
}

impl<'a> Clock<'a> {
    pub fn start(config: &ServerConfig, keyed: Option<&'a IdempotentCall>) -> Self {
        let (now, call_timeout, max_call_time) =
            (Instant::now(), config.call_timeout, config.max_call_time);
        Self {
            call_timeout,
            max_call_time,
            patient_until: now + call_timeout,
            ends: now + max_call_time,
            keyed,
        }
    }

    /// There was progress, or a person is being asked.
    pub fn restart(&mut self) {
        self.patient_until = Instant::now() + self.call_timeout;
        if let Some(keyed) = self.keyed {
            keyed.set_overdue(false);
        }
    }

    pub fn remaining(&self) -> Duration {
        self.ends.saturating_duration_since(Instant::now())
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.patient_until.min(self.ends)
            || self.keyed.is_some_and(|it| it.cancelled.is_cancelled())
    }

    /// Completes when it is time for a [`Clock::check`].
    pub async fn alarm(&self) {
        let sleep = tokio::time::sleep_until(self.patient_until.min(self.ends));
        match self.keyed {
            Some(keyed) => drop(keyed.cancelled.run_until_cancelled(sleep).await),
            None => sleep.await,
        }
    }

    pub fn check(&mut self, input_state: InputState) -> Result<(), Stop> {
        let now = Instant::now();
        match (input_state, self.keyed) {
            (_, Some(keyed)) if keyed.cancelled.is_cancelled() => return Err(Stop::Cancelled),
            _ if now >= self.ends => return Err(Stop::MaxCallTime(self.max_call_time)),
            (InputState::AwaitingAnswer, _) => self.restart(),
            (InputState::LastAnswered(at), _) if now < at + self.call_timeout => {
                self.patient_until = at + self.call_timeout
            }
            (_, Some(keyed)) => {
                keyed.set_overdue(true);
                self.patient_until = self.ends;
            }
            (_, None) => return Err(Stop::CallTimeout(self.call_timeout)),
        }
        Ok(())
    }

    /// Runs work during which the request's state doesn't change.
    pub async fn limit<T>(
        &mut self,
        input_state: InputState,
        work: impl Future<Output = T>,
    ) -> Result<T, Stop> {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                biased;
                done = &mut work => return Ok(done),
                () = self.alarm() => self.check(input_state)?,
            }
        }
    }
}

impl Stop {
    pub fn failure(self, outcome: Outcome) -> Failure {
        let (limit, key) = match self {
            Self::CallTimeout(limit) => (limit, "callTimeout"),
            Self::MaxCallTime(limit) => (limit, "maxCallTime"),
            Self::Cancelled => {
                return Failure::disconnected(outcome, "the caller cancelled the call");
            }
        };
        Failure::new(
            FailureCode::ToolTimeout,
            outcome,
            format!(
                "no reply within {} ({key})",
                humantime::format_duration(limit)
            ),
        )
    }
}
