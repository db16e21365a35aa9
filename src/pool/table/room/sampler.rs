//! Measures the memory of the proxy and its servers, on a thread that no call waits for.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until};

use super::memory::{Sample, threshold};
use crate::platform::cgroup::Cgroup;
use crate::platform::usage::{self, ProcessTable};
use crate::pool::{Dial, Pool, Session};
use crate::telemetry::metrics::Metrics;

/// The shortest pauses between measurements: when memory is short, when anything has a limit, and
/// otherwise. The cgroup's own figures cost next to nothing, and are read at the first pace.
const WHEN_SHORT: Duration = Duration::from_millis(200);
const WITH_LIMITS: Duration = Duration::from_secs(1);
const WITHOUT_LIMITS: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A process takes a while to hand its pages back, and meanwhile no other must die for them.
const AFTER_A_KILL: Duration = Duration::from_secs(1);

/// The rest of a cgroup's limit is for what grows between two measurements.
fn share_of(cgroup_limit: u64) -> u64 {
    cgroup_limit / 10 * 9
}

impl<D: Dial> Pool<D> {
    /// Measures again and again, and holds the pool to its limits on memory.
    pub async fn watch_memory(self: Arc<Self>, metrics: Arc<Metrics>) {
        let own_cgroup = spawn_blocking(Cgroup::own).await.ok().flatten();
        let own_cgroup = own_cgroup.map(Arc::new);
        loop {
            let configured = self.table.lock().limits.max_memory;
            let cgroup = own_cgroup.clone().filter(|_| configured.is_none());
            let sessions: Vec<_> = self.table.lock().processes().cloned().collect();
            let has_limits = configured.is_some()
                || cgroup.is_some()
                || sessions
                    .iter()
                    .any(|it| it.server.limits().max_memory.is_some());

            let began = Instant::now();
            let measured = cgroup.clone();
            let measuring =
                spawn_blocking(move || measure(sessions, configured, measured.as_deref()));
            if let Ok(Some(sample)) = measuring.await {
                metrics.memory.set(sample.used as i64);
                metrics.max_memory.set(sample.limit.unwrap_or(0) as i64);
                let has_killed = self.change(|table| table.take_sample(sample));
                if has_killed {
                    sleep(AFTER_A_KILL).await;
                    continue;
                }
            }
            // Measuring takes a hundredth of a core at most, or a fifth when memory is short.
            let cost = began.elapsed();
            let least = if has_limits {
                WITH_LIMITS
            } else {
                WITHOUT_LIMITS
            };
            let due = Instant::now() + (cost * 100).clamp(least, LONGEST_PAUSE);
            sleep((cost * 4).min(LONGEST_PAUSE)).await;
            match has_limits {
                true => self.wait_for_shortage(cgroup, due).await,
                false => sleep_until(due).await,
            }
        }
    }

    /// Returns at `due` at the latest.
    async fn wait_for_shortage(&self, cgroup: Option<Arc<Cgroup>>, due: Instant) {
        while Instant::now() < due {
            sleep(WHEN_SHORT).await;
            if self.table.lock().is_short_of_memory() {
                return;
            }
            if let Some(cgroup) = cgroup.clone()
                && let Ok(Some(memory)) = spawn_blocking(move || cgroup.memory()).await
                && memory.used > threshold(share_of(memory.limit))
            {
                return;
            }
        }
    }
}

/// `None` on a system that tells nothing.
fn measure<D: Dial>(
    sessions: Vec<Arc<Session<D>>>,
    configured_limit: Option<u64>,
    cgroup: Option<&Cgroup>,
) -> Option<Sample<D>> {
    let proxy = std::process::id();
    let mut sample = Sample {
        used: 0,
        reclaimable: 0,
        limit: configured_limit,
        sessions: Vec::new(),
    };
    if sessions.is_empty() {
        sample.used = usage::of_process(proxy)?;
    } else {
        let mut processes = ProcessTable::read();
        sample.used = processes.tree(proxy)?.bytes;
        for session in sessions {
            let tree = session.pid().and_then(|pid| processes.tree(pid));
            sample.sessions.extend(tree.map(|tree| (session, tree)));
        }
    }
    if let Some(memory) = cgroup.and_then(Cgroup::memory) {
        sample.used = memory.used;
        sample.reclaimable = memory.reclaimable;
        sample.limit = Some(share_of(memory.limit));
    }
    Some(sample)
}
