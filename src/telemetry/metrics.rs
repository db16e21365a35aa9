//! Prometheus metrics. The handle of each series is resolved once, so counting a call needs no
//! label lookup.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder,
};
use strum::{IntoStaticStr, VariantNames};

use super::call::{CallFinished, CallOutcome, ToolCounters};

const DURATION_BUCKETS: [f64; 14] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0,
];
/// The values of the `result` label. Counters are indexed in this order.
const RESULTS: &[&str] = &["ok", "error"];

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

/// The `server` label of all the servers of added profiles.
const PROFILES_LABEL: &str = "(profiles)";

/// The registry of all metrics, and the handles of those that are not about one server.
pub struct Metrics {
    registry: Registry,
    families: ServerFamilies,
    servers: Mutex<HashMap<String, Arc<ServerMetrics>>>,
    reloads: Vec<IntCounter>,
    rejections: Vec<IntCounter>,
    hops: Vec<IntCounter>,
    pub replicas: IntGauge,
    pub store_up: IntGauge,
    tasks: IntGauge,
    pub audit_dropped: IntCounter,
    pub client_connections: IntGauge,
    pub requests_in_flight: IntGauge,
    bytes_in_flight: IntGauge,
    last_reload: IntGauge,
}

/// The metric families that have a `server` label.
struct ServerFamilies {
    evictions: IntCounterVec,
    timeouts: IntCounterVec,
    connects: IntCounterVec,
    tool_calls: IntCounterVec,
    duration: HistogramVec,
    queue_wait: HistogramVec,
    queue_length: IntGaugeVec,
    warm_hits: IntCounterVec,
    warm_misses: IntCounterVec,
    calls_in_flight: IntGaugeVec,
    sessions: IntGaugeVec,
    up: IntGaugeVec,
    tools: IntGaugeVec,
}

impl ServerFamilies {
    fn new(registry: &Registry) -> Self {
        let server_gauges = |name: &str, help: &str| {
            register(registry, IntGaugeVec::new(opts(name, help), &["server"]))
        };
        let duration = HistogramOpts::from(opts(
            "tool_call_duration_seconds",
            "How long tool calls took.",
        ));
        let queue_wait = HistogramOpts::from(opts(
            "queue_wait_seconds",
            "How long those who had to wait for room, a start or a resume waited.",
        ));
        Self {
            queue_wait: register(
                registry,
                HistogramVec::new(queue_wait.buckets(DURATION_BUCKETS.into()), &["server"]),
            ),
            queue_length: server_gauges(
                "queue_length",
                "Those who wait for room, a start or a resume.",
            ),
            warm_hits: register_counters(
                registry,
                "warm_hits_total",
                "New scopes that got a warm session.",
                &["server"],
            ),
            warm_misses: register_counters(
                registry,
                "warm_misses_total",
                "New scopes that found no warm session ready.",
                &["server"],
            ),
            evictions: register_counters(
                registry,
                "evictions_total",
                "Sessions closed.",
                &["server", "reason"],
            ),
            timeouts: register_counters(
                registry,
                "timeouts_total",
                "Time limits that ran out.",
                &["server", "phase"],
            ),
            connects: register_counters(
                registry,
                "connects_total",
                "Attempts to open a session.",
                &["server", "result"],
            ),
            tool_calls: register_counters(
                registry,
                "tool_calls_total",
                "Tool calls that ended.",
                &["server", "tool", "outcome"],
            ),
            duration: register(
                registry,
                HistogramVec::new(duration.buckets(DURATION_BUCKETS.into()), &["server"]),
            ),
            calls_in_flight: server_gauges("calls_in_flight", "Tool calls under way."),
            sessions: server_gauges("sessions", "Pooled sessions, open or opening."),
            up: server_gauges(
                "server_up",
                "1 if the server has a list and its last connect did not fail.",
            ),
            tools: server_gauges("tools", "Tools served."),
        }
    }
}

/// The options of a metric in the proxy's namespace.
fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("mcp_sidecar")
}

/// Adds a newly built collector to the registry, and returns a handle to the collector.
fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    collector: prometheus::Result<C>,
) -> C {
    let collector = collector.expect("the metric's name and labels are valid");
    registry
        .register(Box::new(collector.clone()))
        .expect("the metric's name is unique");
    collector
}

fn register_counters(
    registry: &Registry,
    name: &str,
    help: &str,
    labels: &[&str],
) -> IntCounterVec {
    register(registry, IntCounterVec::new(opts(name, help), labels))
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        let families = ServerFamilies::new(&registry);
        let gauge = |opts: Opts| register(&registry, IntGauge::with_opts(opts));
        let reloads = register_counters(
            &registry,
            "config_reloads_total",
            "Reloads of the config.",
            &["result"],
        );
        let rejections = register_counters(
            &registry,
            "rejected_requests_total",
            "Requests that reached no server.",
            &["reason"],
        );
        let hops = register_counters(
            &registry,
            "hops_total",
            "Requests passed to another replica.",
            &["result"],
        );
        let build_info =
            opts("build_info", "Always 1.").const_label("version", env!("CARGO_PKG_VERSION"));
        gauge(build_info).set(1);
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
            hops: RESULTS
                .iter()
                .map(|result| hops.with_label_values(&[result]))
                .collect(),
            replicas: gauge(opts(
                "replicas",
                "The replicas that serve, as this one last saw them. 0 without leases.",
            )),
            store_up: gauge(opts("store_up", "1 while the state store can be used.")),
            tasks: gauge(opts("tasks", "Live tasks of the async runtime.")),
            audit_dropped: register(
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
                "Bytes held by messages above 16 KiB, and by waiting notifications and questions.",
            )),
            registry,
        }
    }

    /// Renders all metrics in Prometheus's text format. `up` yields each enabled server and whether
    /// it is up. A disabled server is left out, because it is neither up nor down.
    pub fn render<'a>(
        &self,
        up: impl Iterator<Item = (&'a str, bool)>,
        bytes_in_flight: usize,
    ) -> String {
        // The lock keeps one scrape from resetting `up` while another is gathering it.
        let _render_lock = self.servers.lock();
        self.families.up.reset();
        for (server, is_up) in up {
            self.families
                .up
                .with_label_values(&[server])
                .set(is_up.into());
        }
        self.bytes_in_flight.set(bytes_in_flight as i64);
        let live_tasks = tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks();
        self.tasks.set(live_tasks as i64);
        TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .unwrap_or_default()
    }

    pub fn reloaded(&self, ok: bool) {
        self.reloads[usize::from(!ok)].inc();
        self.last_reload.set(ok.into());
    }

    pub fn hopped(&self, ok: bool) {
        self.hops[usize::from(!ok)].inc();
    }

    pub fn rejected(&self, reason: Rejection) {
        self.rejections[reason as usize].inc();
    }

    /// Returns one server's metrics, and creates its series on first use.
    pub fn server(&self, name: &str) -> Arc<ServerMetrics> {
        let mut servers = self.servers.lock();
        let create = || {
            Arc::new(self.series_with_label(name, self.families.tools.with_label_values(&[name])))
        };
        servers.entry(name.into()).or_insert_with(create).clone()
    }

    /// The metrics of an added profile's own server. Thousands of those would swamp Prometheus, so
    /// they all count in one set of series, with no tool names.
    pub fn server_of_profile(&self, name: &str) -> Arc<ServerMetrics> {
        let unregistered = IntGauge::new("tools", "Not exported.").expect("the name is valid");
        Arc::new(ServerMetrics {
            name: name.into(),
            is_of_profile: true,
            ..self.series_with_label(PROFILES_LABEL, unregistered)
        })
    }

    fn series_with_label(&self, name: &str, tools: IntGauge) -> ServerMetrics {
        let families = &self.families;
        let series = |family: &IntCounterVec, labels: &[&str]| {
            labels
                .iter()
                .map(|label| family.with_label_values(&[name, label]))
                .collect()
        };
        ServerMetrics {
            name: name.into(),
            is_of_profile: false,
            evictions: series(&families.evictions, Eviction::VARIANTS),
            timeouts: series(&families.timeouts, Phase::VARIANTS),
            connects: series(&families.connects, RESULTS),
            tool_calls: families.tool_calls.clone(),
            called_tools: Mutex::default(),
            is_removed: AtomicBool::new(false),
            failures_in_a_row: AtomicU32::new(0),
            duration: families.duration.with_label_values(&[name]),
            queue_wait: families.queue_wait.with_label_values(&[name]),
            queue_length: families.queue_length.with_label_values(&[name]),
            warm_hits: families.warm_hits.with_label_values(&[name]),
            warm_misses: families.warm_misses.with_label_values(&[name]),
            calls_in_flight: families.calls_in_flight.with_label_values(&[name]),
            sessions: families.sessions.with_label_values(&[name]),
            tools,
        }
    }

    /// Removes the series of every server for which `keep` returns false.
    pub fn retain_servers(&self, keep: impl Fn(&str) -> bool) {
        let families = &self.families;
        for (name, server) in self.servers.lock().extract_if(|name, _| !keep(name)) {
            server.is_removed.store(true, Ordering::Relaxed);
            server.retain_tools(|_| false);
            remove_series(&families.evictions, &[&name], Eviction::VARIANTS);
            remove_series(&families.timeouts, &[&name], Phase::VARIANTS);
            remove_series(&families.connects, &[&name], RESULTS);
            for family in [&families.duration, &families.queue_wait] {
                let _ = family.remove_label_values(&[&name]);
            }
            for family in [&families.warm_hits, &families.warm_misses] {
                let _ = family.remove_label_values(&[&name]);
            }
            for family in [
                &families.calls_in_flight,
                &families.queue_length,
                &families.sessions,
                &families.tools,
            ] {
                let _ = family.remove_label_values(&[&name]);
            }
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
    pub fn record(&self, call: &CallFinished) {
        self.duration.observe(call.duration.as_secs_f64());
        match call.has_server_replied() {
            Some(true) => self.failures_in_a_row.store(0, Ordering::Relaxed),
            Some(false) => drop(self.failures_in_a_row.fetch_add(1, Ordering::Relaxed)),
            None => {}
        }
        match &call.tool {
            Some(tool) => self.count(tool.own_name, tool.counters, call.outcome),
            None => self.count("", &OnceLock::new(), call.outcome),
        }
    }

    /// How many calls have failed since the server last replied to one.
    pub fn failures_in_a_row(&self) -> u32 {
        self.failures_in_a_row.load(Ordering::Relaxed)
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
