//! Fits `maxSessions` and `maxConnections` to the limit on open files. A proxy that ran out of
//! descriptors would fail whoever came next, and not whoever holds the most.

use std::sync::Arc;

use crate::config::Config;
use crate::platform::files;
use crate::platform::process_limit::max_processes;

/// For listeners, the store, logs and the runtime.
const RESERVED: usize = 64;

/// Three pipes, and the handle by which its exit is noticed.
const PER_PROCESS: usize = 4;

/// Requests to remote servers need descriptors too, so the limit is raised at least this far. It is
/// not raised without need, because children inherit it and some loop over all that it allows.
const AMPLE: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Limits {
    sessions: usize,
    connections: usize,
}

impl Limits {
    fn descriptors(self) -> usize {
        RESERVED + max_processes(self.sessions) * PER_PROCESS + self.connections
    }

    /// Sessions and connections each keep what they need of their half, and leave the rest to the
    /// other.
    fn within(self, descriptors: usize) -> Self {
        if self.descriptors() <= descriptors {
            return self;
        }
        let half = descriptors.saturating_sub(RESERVED) / 2;
        let connections = self.connections.min(half);
        let fits = |&sessions: &usize| {
            Self {
                sessions,
                connections,
            }
            .descriptors()
                <= descriptors
        };
        let sessions = (1..=self.sessions).take_while(fits).last().unwrap_or(1);
        let without_connections = Self {
            sessions,
            connections: 0,
        };
        let left = descriptors.saturating_sub(without_connections.descriptors());
        Self {
            sessions,
            connections: left.clamp(1, self.connections),
        }
    }
}

/// Raises the limit on open files. If that is not enough, lowers the settings and says so.
pub fn fit_limits(config: &mut Config) {
    let settings = Arc::get_mut(&mut config.settings).expect("the config has only just been read");
    let wanted = Limits {
        sessions: settings.max_sessions,
        connections: settings.max_connections,
    };
    let needed = wanted.descriptors();
    let limit = files::raise_descriptor_limit((2 * needed).max(AMPLE) as u64);
    let fitted = wanted.within(usize::try_from(limit).unwrap_or(usize::MAX));
    if fitted == wanted {
        return;
    }
    settings.max_sessions = fitted.sessions;
    settings.max_connections = fitted.connections;
    tracing::warn!(
        "the limit on open files is {limit}, so maxSessions is {} and maxConnections is {}; the \
         configured values need {needed} (see ulimit -n)",
        fitted.sessions,
        fitted.connections
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_takes_more_than_its_half_is_lowered() {
        let limits = |sessions, connections| Limits {
            sessions,
            connections,
        };
        assert_eq!(limits(256, 10_000).within(20_000), limits(256, 10_000));
        assert_eq!(limits(256, 10_000).within(4096), limits(256, 2752));
        assert_eq!(limits(256, 10_000).within(1024), limits(96, 480));
        assert_eq!(limits(256, 60).within(1024), limits(180, 60));
        assert_eq!(limits(256, 10_000).within(16), limits(1, 1));
    }
}
