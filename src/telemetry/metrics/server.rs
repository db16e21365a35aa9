//! The metrics that are about one server.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec,
    Registry,
};
use strum::{IntoStaticStr, VariantNames};

use super::registering::{RESULTS, opts, register, register_counters};
use crate::telemetry::call::{CallEnd, CallOutcome, ToolCounters};

const DURATION_BUCKETS: [f64; 14] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0,
];

/// The `server` label of all the servers of added profiles.
const PROFILES_LABEL: &str = "(profiles)";

/// Why a pooled session was closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Eviction {
    Capacity,
    Idle,
    Disconnected,
    Unresponsive,
    Config,
    Requested,
    Lifetime,
    Memory,
    Restart,
}

/// The phase of work in which a timeout ran out.
#[derive(Clone, Copy, Debug, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    Connect,
    List,
    Queue,
    Call,
}

/// The metric families that have a `server` label.
pub(super) struct ServerFamilies {
    evictions: IntCounterVec,
    timeouts: IntCounterVec,
    connects: IntCounterVec,
    tool_calls: IntCounterVec,
    duration: HistogramVec,
    queue_wait: HistogramVec,
    queue_length: IntGaugeVec,
    warm_hits: IntCounterVec,
    warm_misses: IntCounterVec,
    resets: IntCounterVec,
    memory: IntGaugeVec,
    calls_in_flight: IntGaugeVec,
    sessions: IntGaugeVec,
    pub up: IntGaugeVec,
    pub install_failed: IntGaugeVec,
    tools: IntGaugeVec,
}

impl ServerFamilies {
    pub fn new(registry: &Registry) -> Self {
        let gauges =
            |name, help| register(registry, IntGaugeVec::new(opts(name, help), &["server"]));
        let counters = |name, more_labels: &[&str], help| {
            register_counters(registry, name, help, &[&["server"], more_labels].concat())
        };
        let histograms = |name, help| {
            let options = HistogramOpts::from(opts(name, help)).buckets(DURATION_BUCKETS.into());
            register(registry, HistogramVec::new(options, &["server"]))
        };
        Self {
            queue_wait: histograms(
                "queue_wait_seconds",
                "How long those who had to wait for room, a start or a resume waited.",
            ),
            queue_length: gauges(
                "queue_length",
                "Those who wait for room, a start or a resume.",
            ),
            warm_hits: counters(
                "warm_hits_total",
                &[],
                "New scopes that got a warm session.",
            ),
            warm_misses: counters(
                "warm_misses_total",
                &[],
                "New scopes that found no warm session ready.",
            ),
            resets: counters(
                "session_resets_total",
                &[],
                "Callers who came back to find that their session's state was lost.",
            ),
            memory: gauges(
                "server_memory_bytes",
                "The PSS of the server's processes, with all their descendants.",
            ),
            evictions: counters("evictions_total", &["reason"], "Sessions closed."),
            timeouts: counters("timeouts_total", &["phase"], "Time limits that ran out."),
            connects: counters("connects_total", &["result"], "Attempts to open a session."),
            tool_calls: counters(
                "tool_calls_total",
                &["tool", "outcome"],
                "Tool calls that ended.",
            ),
            duration: histograms("tool_call_duration_seconds", "How long tool calls took."),
            calls_in_flight: gauges("calls_in_flight", "Tool calls under way."),
            sessions: gauges("sessions", "Pooled sessions, open or opening."),
            up: gauges(
                "server_up",
                "1 if the server has a list, and neither its last connect nor its last three calls have failed.",
            ),
            install_failed: gauges(
                "server_install_failed",
                "1 if its package's last install or trial has failed.",
            ),
            tools: gauges("tools", "Tools served."),
        }
    }

    pub fn server(&self, name: &str) -> ServerMetrics {
        self.series_with_label(name, self.tools.with_label_values(&[name]))
    }

    pub fn server_of_profile(&self, name: &str) -> ServerMetrics {
        let unregistered = IntGauge::new("tools", "Not exported.").expect("the name is valid");
        ServerMetrics {
            name: name.into(),
            is_of_profile: true,
            ..self.series_with_label(PROFILES_LABEL, unregistered)
        }
    }

    fn series_with_label(&self, name: &str, tools: IntGauge) -> ServerMetrics {
        let series = |family: &IntCounterVec, labels: &[&str]| {
            labels
                .iter()
                .map(|label| family.with_label_values(&[name, label]))
                .collect()
        };
        ServerMetrics {
            name: name.into(),
            is_of_profile: false,
            evictions: series(&self.evictions, Eviction::VARIANTS),
            timeouts: series(&self.timeouts, Phase::VARIANTS),
            connects: series(&self.connects, RESULTS),
            tool_calls: self.tool_calls.clone(),
            called_tools: Mutex::default(),
            is_removed: AtomicBool::new(false),
            failures_in_a_row: AtomicU32::new(0),
            duration: self.duration.with_label_values(&[name]),
            queue_wait: self.queue_wait.with_label_values(&[name]),
            queue_length: self.queue_length.with_label_values(&[name]),
            warm_hits: self.warm_hits.with_label_values(&[name]),
            warm_misses: self.warm_misses.with_label_values(&[name]),
            resets: self.resets.with_label_values(&[name]),
            memory: self.memory.with_label_values(&[name]),
            calls_in_flight: self.calls_in_flight.with_label_values(&[name]),
            sessions: self.sessions.with_label_values(&[name]),
            tools,
        }
    }

    pub fn remove(&self, server: &ServerMetrics) {
        let name = &server.name;
        server.is_removed.store(true, Ordering::Relaxed);
        server.retain_tools(|_| false);
        remove_series(&self.evictions, &[name], Eviction::VARIANTS);
        remove_series(&self.timeouts, &[name], Phase::VARIANTS);
        remove_series(&self.connects, &[name], RESULTS);
        for family in [&self.duration, &self.queue_wait] {
            let _ = family.remove_label_values(&[name]);
        }
        for family in [&self.warm_hits, &self.warm_misses, &self.resets] {
            let _ = family.remove_label_values(&[name]);
        }
        for family in [
            &self.calls_in_flight,
            &self.memory,
            &self.queue_length,
            &self.sessions,
            &self.tools,
        ] {
            let _ = family.remove_label_values(&[name]);
        }
    }
}

/// Removes each series whose labels are `leading_labels` followed by one of `last_labels`.
fn remove_series(family: &IntCounterVec, leading_labels: &[&str], last_labels: &[&str]) {
    for label in last_labels {
        let _ = family.remove_label_values(&[leading_labels, &[label]].concat());
    }
}

/// The handles of one server's series.
pub struct ServerMetrics {
    pub name: String,
    is_of_profile: bool,
    evictions: Vec<IntCounter>,
    timeouts: Vec<IntCounter>,
    connects: Vec<IntCounter>,
    tool_calls: IntCounterVec,
    called_tools: Mutex<HashMap<String, Arc<ToolCounters>>>,
    /// Set when the server is removed, so that a call that outlives the server doesn't bring a
    /// series back.
    is_removed: AtomicBool,
    failures_in_a_row: AtomicU32,
    duration: Histogram,
    queue_wait: Histogram,
    pub queue_length: IntGauge,
    warm_hits: IntCounter,
    warm_misses: IntCounter,
    pub resets: IntCounter,
    pub memory: IntGauge,
    pub calls_in_flight: IntGauge,
    pub sessions: IntGauge,
    pub tools: IntGauge,
}

/// Counts in a server's queue length until it is dropped, and then records how long that was.
pub struct QueueWait<'a> {
    metrics: &'a ServerMetrics,
    began: Instant,
}

impl Drop for QueueWait<'_> {
    fn drop(&mut self) {
        self.metrics.queue_length.dec();
        self.metrics
            .queue_wait
            .observe(self.began.elapsed().as_secs_f64());
    }
}

impl ServerMetrics {
    pub fn enter_queue(&self) -> QueueWait<'_> {
        self.queue_length.inc();
        QueueWait {
            metrics: self,
            began: Instant::now(),
        }
    }

    pub fn used_warm_session(&self, was_ready: bool) {
        if was_ready {
            self.warm_hits.inc();
        } else {
            self.warm_misses.inc();
        }
    }

    pub fn evicted(&self, reason: Eviction) {
        self.evictions[reason as usize].inc();
    }

    pub fn timed_out(&self, phase: Phase) {
        self.timeouts[phase as usize].inc();
    }

    pub fn connected(&self, ok: bool) {
        self.connects[usize::from(!ok)].inc();
    }

    /// Counts a finished call. A tool that is in no list has the empty name, because a label must
    /// never come from a client.
    pub fn record(&self, call: CallEnd, tool: Option<(&str, &OnceLock<Arc<ToolCounters>>)>) {
        self.duration.observe(call.duration.as_secs_f64());
        match call.has_server_replied() {
            Some(true) => self.forget_failures(),
            Some(false) => drop(self.failures_in_a_row.fetch_add(1, Ordering::Relaxed)),
            None => {}
        }
        match tool {
            Some((own_name, counters)) => self.count(own_name, counters, call.outcome),
            None => self.count("", &OnceLock::new(), call.outcome),
        }
    }

    /// How many calls have failed since the server last replied to one.
    pub fn failures_in_a_row(&self) -> u32 {
        self.failures_in_a_row.load(Ordering::Relaxed)
    }

    pub fn forget_failures(&self) {
        self.failures_in_a_row.store(0, Ordering::Relaxed);
    }

    fn count(&self, tool: &str, handles: &OnceLock<Arc<ToolCounters>>, outcome: CallOutcome) {
        if self.is_removed.load(Ordering::Relaxed) {
            return;
        }
        let (server, tool) = match self.is_of_profile {
            true => (PROFILES_LABEL, ""),
            false => (self.name.as_str(), tool),
        };
        let counters = handles.get_or_init(|| {
            self.called_tools
                .lock()
                .entry(tool.into())
                .or_default()
                .clone()
        });
        let resolve = || {
            self.tool_calls
                .with_label_values(&[server, tool, outcome.into()])
        };
        counters.0[outcome as usize].get_or_init(resolve).inc();
    }

    /// Removes the series of every tool for which `keep` returns false.
    pub fn retain_tools(&self, keep: impl Fn(&str) -> bool) {
        for (tool, _) in self.called_tools.lock().extract_if(|tool, _| !keep(tool)) {
            remove_series(
                &self.tool_calls,
                &[&self.name, &tool],
                CallOutcome::VARIANTS,
            );
        }
    }
}
