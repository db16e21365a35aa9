//! Learns whether a process is blocked in its calls, by pinging it while they run.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::pool::table::Table;
use crate::pool::{Concurrency, Dial, Pool, Poolable, Session};
use crate::telemetry::id::Id;

/// A server may answer one ping before it has begun the call, or just after it has ended it. It
/// can't do that with several, each of which is sent after the answer to the last.
const PINGS: usize = 4;
/// A process that takes longer to answer a ping is blocked, or has more than it can do.
const SLOW_PING: Duration = Duration::from_millis(100);
/// How often a process that is given calls beside others must show that it still answers.
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);

impl<D: Dial> Table<D> {
    /// For a process that calls are waiting for.
    pub(super) fn find_out_if_blocked(&self, process: &Arc<Session<D>>, concurrency: &Concurrency) {
        let is_unknown = |(_, tool)| !concurrency.of(tool).answers_pings;
        if process.workload.lock().running().any(is_unknown) {
            self.ping(process);
        }
    }

    /// For a process that is given another call. A tool may block only with some arguments.
    pub(super) fn check_still_answers(&self, process: &Arc<Session<D>>) {
        let workload = process.workload.lock();
        let is_due = workload
            .last_pinged
            .is_none_or(|at| at.elapsed() > RECHECK_INTERVAL);
        let is_busy = workload.running().next().is_some();
        drop(workload);
        if is_due && is_busy {
            self.ping(process);
        }
    }

    fn ping(&self, process: &Arc<Session<D>>) {
        let mut workload = process.workload.lock();
        if let Some(pool) = self.pool.upgrade()
            && !std::mem::replace(&mut workload.is_being_pinged, true)
        {
            workload.last_pinged = Some(Instant::now());
            tokio::spawn(pool.learn_from_pings(process.clone(), workload.running().collect()));
        }
    }
}

impl<D: Dial> Pool<D> {
    async fn learn_from_pings(self: Arc<Self>, process: Arc<Session<D>>, calls: Vec<(Id, u64)>) {
        if let Some(concurrency) = process.server.concurrency() {
            for tool in ping_during(&process, concurrency, calls).await {
                concurrency.learn(tool, |tool| tool.answers_pings = true);
            }
        }
        process.workload.lock().is_being_pinged = false;
        self.change(|table| table.queues.recheck_processes(&process));
    }
}

/// Returns the tools of those `calls` during which the process has answered every ping.
async fn ping_during<D: Dial>(
    process: &Session<D>,
    concurrency: &Concurrency,
    mut calls: Vec<(Id, u64)>,
) -> Vec<u64> {
    for _ in 0..PINGS {
        let Some(connection) = process.live_connection() else {
            return Vec::new();
        };
        let mut ping = pin!(connection.probe(process.server.limits().connect_timeout));
        if timeout(SLOW_PING, &mut ping).await.is_err() {
            distrust_running_tools(process, concurrency);
            ping.await;
            return Vec::new();
        }
        let running: Vec<_> = process.workload.lock().running().collect();
        calls.retain(|call @ (_, tool)| {
            !concurrency.of(*tool).answers_pings && running.contains(call)
        });
        if calls.is_empty() || connection.is_lost() {
            return Vec::new();
        }
    }
    calls.into_iter().map(|(_, tool)| tool).collect()
}

/// If one of them is not known to overlap, that explains the silence and the others are spared.
fn distrust_running_tools<D: Dial>(process: &Session<D>, concurrency: &Concurrency) {
    let workload = process.workload.lock();
    let is_trusted = |(_, tool)| concurrency.of(tool).answers_pings;
    if workload.running().all(is_trusted) {
        for (_, tool) in workload.running() {
            concurrency.learn(tool, |tool| tool.answers_pings = false);
        }
    }
}
