//! The ids by which operators know calls and sessions.

use std::fmt;

/// It is random, so that replicas and restarts don't repeat one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(u64);

pub type CallId = Id;
pub type SessionId = Id;

impl Id {
    pub fn random() -> Self {
        Self(fastrand::u64(..))
    }

    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().map(Self)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}
