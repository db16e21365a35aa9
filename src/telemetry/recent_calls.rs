//! The calls in flight, and the last of those that have ended.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::id::CallId;
use super::logs::LogRate;
use super::record::CallRecord;
use crate::caller::{UserData, Users};

const MAX_ENDED_CALLS: usize = 1000;
/// A server that is down fails calls as fast as they come. The records and the metrics have them all.
const FAILURES_LOGGED_PER_SECOND: usize = 20;

pub struct RecentCalls {
    calls: Mutex<Calls>,
    failure_rate: Mutex<LogRate>,
}

#[derive(Default)]
struct Calls {
    /// `maxRequests` and the limit on held calls bound this.
    in_flight: HashMap<CallId, Arc<CallRecord>>,
    /// The oldest comes first.
    ended: VecDeque<Arc<CallRecord>>,
}

impl Default for RecentCalls {
    fn default() -> Self {
        Self {
            calls: Mutex::default(),
            failure_rate: Mutex::new(LogRate::per_second(FAILURES_LOGGED_PER_SECOND)),
        }
    }
}

impl RecentCalls {
    pub fn begin(&self, record: Arc<CallRecord>) {
        self.calls.lock().in_flight.insert(record.id, record);
    }

    pub fn end(&self, id: CallId) {
        let mut calls = self.calls.lock();
        if calls.ended.len() == MAX_ENDED_CALLS {
            calls.ended.pop_front();
        }
        let record = calls.in_flight.remove(&id);
        calls.ended.extend(record);
    }

    pub fn newest_first(&self) -> Vec<Arc<CallRecord>> {
        let calls = self.calls.lock();
        let mut records: Vec<_> = calls
            .in_flight
            .values()
            .chain(&calls.ended)
            .cloned()
            .collect();
        drop(calls);
        records.sort_by_key(|record| std::cmp::Reverse(record.began));
        records
    }

    /// Logs one of the proxy's own failures, unless there have been too many just now.
    pub fn log_failure(&self, record: &CallRecord) {
        if !self
            .failure_rate
            .lock()
            .admit(|| tracing::warn!("too many calls fail for each to be logged"))
        {
            return;
        }
        let call = record.progress().details(record);
        tracing::warn!(
            call = call.id,
            tenant = record.owner.tenant.as_deref(),
            profile = &*call.profile,
            user = &*call.user,
            thread = &*call.thread,
            server = call.server,
            tool = call.tool,
            outcome = call.outcome,
            code = call.code,
            error = call.error,
            sent = call.sent,
            session = call.session,
            duration_ms = call.duration_ms,
            list_ms = call.list_ms,
            hook_ms = call.hook_ms,
            queue_ms = call.queue_ms,
            start_queue_ms = call.start_queue_ms,
            connect_ms = call.connect_ms,
            server_ms = call.server_ms,
            trace_id = call.trace_id,
            "a call has failed"
        );
    }
}

impl UserData for RecentCalls {
    /// A call in flight stays listed, but loses what was captured of it. It is not sent if it
    /// hasn't been yet.
    fn forget(&self, users: &Users) {
        let mut calls = self.calls.lock();
        calls.ended.retain(|record| !users.include(&record.owner));
        let in_flight: Vec<_> = calls.in_flight.values().cloned().collect();
        drop(calls);
        for record in in_flight
            .iter()
            .filter(|record| users.include(&record.owner))
        {
            record.progress().capture = None;
            let _ = record.forgotten.set(());
        }
    }
}
