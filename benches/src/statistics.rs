//! How many rounds are taken, and how they become one figure.

use std::time::Duration;

pub fn rounds() -> usize {
    let rounds = number_from_env("BENCH_ROUNDS", 9);
    assert!(rounds > 0, "BENCH_ROUNDS must be at least 1");
    rounds as usize
}

pub fn number_from_env(name: &str, default: u64) -> u64 {
    let Ok(text) = std::env::var(name) else {
        return default;
    };
    text.parse()
        .unwrap_or_else(|_| panic!("{name} must be a whole number"))
}

pub fn median(values: impl Iterator<Item = Duration>) -> Duration {
    Latencies::new(values.collect()).percentile(50)
}

/// How long each of some calls took, from the fastest to the slowest.
pub struct Latencies(Vec<Duration>);

impl Latencies {
    pub fn new(mut times: Vec<Duration>) -> Self {
        times.sort();
        Self(times)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn percentile(&self, percent: usize) -> Duration {
        self.0[self.count() * percent / 100]
    }

    pub fn slowest(&self) -> Duration {
        self.0[self.count() - 1]
    }
}
