//! Prometheus metrics. Handles are resolved once, so counting a call looks up no label.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder,
};
use strum::{EnumCount, IntoStaticStr, VariantNames};

const DURATION_BUCKETS: [f64; 14] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0,
];
const RESULTS: &[&str] = &["ok", "error"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Eviction {
    Capacity,
    Idle,
    Disconnected,
    Unresponsive,
    Config,
    Requested,
}

#[derive(Clone, Copy, Debug, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    Connect,
    List,
    Queue,
    Call,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum CallOutcome {
    Ok,
    ToolError,
    RpcError,
    Cancelled,
    NotSent,
    Unknown,
}

/// Why a request was turned away before it was routed to a server.
#[derive(Clone, Copy, Debug, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Rejection {
    Malformed,
    Headers,
    TooLarge,
    Stalled,
    Origin,
    Host,
    Unauthorized,
    Forbidden,
    UnknownSession,
    UnknownTool,
    Overloaded,
}

pub struct Metrics {
    registry: Registry,
    families: Families,
    servers: Mutex<HashMap<String, Arc<ServerMetrics>>>,
    reloads: Vec<IntCounter>,
    rejections: Vec<IntCounter>,
    tasks: IntGauge,
    pub audit_dropped: IntCounter,
    pub client_connections: IntGauge,
    pub requests_in_flight: IntGauge,
    bytes_in_flight: IntGauge,
    last_reload: IntGauge,
}

/// The families that have a `server` label.
struct Families {
    evictions: IntCounterVec,
    timeouts: IntCounterVec,
    connects: IntCounterVec,
    tool_calls: IntCounterVec,
    duration: HistogramVec,
    calls_in_flight: IntGaugeVec,
    sessions: IntGaugeVec,
    up: IntGaugeVec,
    tools: IntGaugeVec,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<C: Collector + Clone + 'static>(
            registry: &Registry,
            collector: prometheus::Result<C>,
        ) -> C {
            let collector = collector.expect("the metric's name and labels are valid");
            registry
                .register(Box::new(collector.clone()))
                .expect("the metric's name is unique");
            collector
        }
        let registry = Registry::new();
        let opts = |name, help| Opts::new(name, help).namespace("mcp_sidecar");
        let counters = |name, help, labels: &[&str]| {
            add(&registry, IntCounterVec::new(opts(name, help), labels))
        };
        let gauges = |name, help| add(&registry, IntGaugeVec::new(opts(name, help), &["server"]));
        let gauge = |opts| add(&registry, IntGauge::with_opts(opts));

        let duration = HistogramOpts::from(opts(
            "tool_call_duration_seconds",
            "How long tool calls took.",
        ));
        let families = Families {
            evictions: counters("evictions_total", "Sessions closed.", &["server", "reason"]),
            timeouts: counters(
                "timeouts_total",
                "Time limits that ran out.",
                &["server", "phase"],
            ),
            connects: counters(
                "connects_total",
                "Attempts to open a session.",
                &["server", "result"],
            ),
            tool_calls: counters(
                "tool_calls_total",
                "Tool calls that ended.",
                &["server", "tool", "outcome"],
            ),
            duration: add(
                &registry,
                HistogramVec::new(duration.buckets(DURATION_BUCKETS.into()), &["server"]),
            ),
            calls_in_flight: gauges("calls_in_flight", "Tool calls under way."),
            sessions: gauges("sessions", "Pooled sessions, open or opening."),
            up: gauges(
                "server_up",
                "1 if the server has a list and its last connect did not fail.",
            ),
            tools: gauges("tools", "Tools served."),
        };
        let reloads = counters(
            "config_reloads_total",
            "Reloads of the config.",
            &["result"],
        );
        let rejections = counters(
            "rejected_requests_total",
            "Requests that reached no server.",
            &["reason"],
        );
        gauge(opts("build_info", "Always 1.").const_label("version", env!("CARGO_PKG_VERSION")))
            .set(1);
        let last_reload = gauge(opts(
            "config_last_reload_successful",
            "0 while the config file can't be used.",
        ));
        last_reload.set(1);
        #[cfg(target_os = "linux")]
        let _ = registry.register(Box::new(
            prometheus::process_collector::ProcessCollector::for_self(),
        ));
        Self {
            families,
            last_reload,
            servers: Mutex::default(),
            reloads: RESULTS
                .iter()
                .map(|result| reloads.with_label_values(&[result]))
                .collect(),
            rejections: Rejection::VARIANTS
                .iter()
                .map(|reason| rejections.with_label_values(&[reason]))
                .collect(),
            tasks: gauge(opts("tasks", "Live tasks of the async runtime.")),
            audit_dropped: add(
                &registry,
                IntCounter::with_opts(opts("audit_dropped_total", "Audit lines lost.")),
            ),
            client_connections: gauge(opts(
                "client_connections",
                "Open connections to the MCP listener.",
            )),
            requests_in_flight: gauge(opts(
                "requests_in_flight",
                "Client requests under way, and open streams.",
            )),
            bytes_in_flight: gauge(opts(
                "bytes_in_flight",
                "Bytes of messages above 16 KiB that are held.",
            )),
            registry,
        }
    }

    /// `up` has the enabled servers. A disabled one is neither up nor down.
    pub fn render<'a>(
        &self,
        up: impl Iterator<Item = (&'a str, bool)>,
        bytes_in_flight: usize,
    ) -> String {
        let _one_at_a_time = self.servers.lock();
        self.families.up.reset();
        up.for_each(|(server, is_up)| {
            self.families
                .up
                .with_label_values(&[server])
                .set(is_up.into())
        });
        self.bytes_in_flight.set(bytes_in_flight as i64);
        self.tasks.set(
            tokio::runtime::Handle::current()
                .metrics()
                .num_alive_tasks() as i64,
        );
        TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .unwrap_or_default()
    }

    pub fn reloaded(&self, ok: bool) {
        self.reloads[usize::from(!ok)].inc();
        self.last_reload.set(ok.into());
    }

    pub fn rejected(&self, reason: Rejection) {
        self.rejections[reason as usize].inc();
    }

    pub fn server(&self, name: &str) -> Arc<ServerMetrics> {
        let all = &self.families;
        let series = |family: &IntCounterVec, labels: &[&str]| {
            labels
                .iter()
                .map(|label| family.with_label_values(&[name, label]))
                .collect()
        };
        let create = || ServerMetrics {
            name: name.into(),
            evictions: series(&all.evictions, Eviction::VARIANTS),
            timeouts: series(&all.timeouts, Phase::VARIANTS),
            connects: series(&all.connects, RESULTS),
            tool_calls: all.tool_calls.clone(),
            called_tools: Mutex::default(),
            is_removed: AtomicBool::new(false),
            duration: all.duration.with_label_values(&[name]),
            calls_in_flight: all.calls_in_flight.with_label_values(&[name]),
            sessions: all.sessions.with_label_values(&[name]),
            tools: all.tools.with_label_values(&[name]),
        };
        self.servers
            .lock()
            .entry(name.into())
            .or_insert_with(|| Arc::new(create()))
            .clone()
    }

    /// Drops the series of servers that are gone.
    pub fn retain_servers(&self, keep: impl Fn(&str) -> bool) {
        let all = &self.families;
        for (name, server) in self.servers.lock().extract_if(|name, _| !keep(name)) {
            server.is_removed.store(true, Ordering::Relaxed);
            server.retain_tools(|_| false);
            remove_series(&all.evictions, &[&name], Eviction::VARIANTS);
            remove_series(&all.timeouts, &[&name], Phase::VARIANTS);
            remove_series(&all.connects, &[&name], RESULTS);
            let _ = all.duration.remove_label_values(&[&name]);
            for family in [&all.calls_in_flight, &all.sessions, &all.tools] {
                let _ = family.remove_label_values(&[&name]);
            }
        }
    }
}

fn remove_series(family: &IntCounterVec, fixed: &[&str], last: &[&str]) {
    for label in last {
        let _ = family.remove_label_values(&[fixed, &[label]].concat());
    }
}

pub struct ServerMetrics {
    pub name: String,
    evictions: Vec<IntCounter>,
    timeouts: Vec<IntCounter>,
    connects: Vec<IntCounter>,
    tool_calls: IntCounterVec,
    called_tools: Mutex<HashMap<String, Arc<ToolCounters>>>,
    /// A call that outlives its server must not bring a series back.
    is_removed: AtomicBool,
    pub duration: Histogram,
    pub calls_in_flight: IntGauge,
    pub sessions: IntGauge,
    pub tools: IntGauge,
}

/// A series appears with its first call: six for each of thousands of tools would swamp Prometheus.
#[derive(Default)]
pub struct ToolCounters([OnceLock<IntCounter>; CallOutcome::COUNT]);

impl ServerMetrics {
    pub fn evicted(&self, reason: Eviction) {
        self.evictions[reason as usize].inc();
    }

    pub fn timed_out(&self, phase: Phase) {
        self.timeouts[phase as usize].inc();
    }

    pub fn connected(&self, ok: bool) {
        self.connects[usize::from(!ok)].inc();
    }

    /// `handles` caches the counters of `tool`, which must come from a list and never from a client.
    pub fn called(&self, tool: &str, handles: &OnceLock<Arc<ToolCounters>>, outcome: CallOutcome) {
        if self.is_removed.load(Ordering::Relaxed) {
            return;
        }
        let counters = handles.get_or_init(|| {
            self.called_tools
                .lock()
                .entry(tool.into())
                .or_default()
                .clone()
        });
        let resolve = || {
            self.tool_calls
                .with_label_values(&[self.name.as_str(), tool, outcome.into()])
        };
        counters.0[outcome as usize].get_or_init(resolve).inc();
    }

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
