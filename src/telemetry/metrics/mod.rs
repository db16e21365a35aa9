//! Prometheus metrics. The handle of each series is resolved once, so counting a call needs no
//! label lookup.

mod endpoints;
mod registering;
mod server;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::{Gauge, IntCounter, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};
use strum::VariantNames;

use self::endpoints::EndpointFamilies;
pub use self::endpoints::EndpointReport;
use self::registering::{RESULTS, opts, register, register_counters};
use self::server::ServerFamilies;
pub use self::server::{Eviction, Phase, ServerMetrics};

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

/// The registry of all metrics, and the handles of those that are not about one server.
pub struct Metrics {
    registry: Registry,
    families: ServerFamilies,
    endpoints: EndpointFamilies,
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
    pub memory: IntGauge,
    pub max_memory: IntGauge,
    pub max_sessions: IntGauge,
    pub workspace_used: Gauge,
    pub workspace_free: IntGauge,
    last_reload: IntGauge,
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
            endpoints: EndpointFamilies::new(&registry),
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
            memory: gauge(opts(
                "memory_bytes",
                "The memory of the proxy with its servers, as it is held against the limit.",
            )),
            max_memory: gauge(opts(
                "max_memory_bytes",
                "The limit on memory, or 0 without one.",
            )),
            max_sessions: gauge(opts("max_sessions", "The pool's size over all servers.")),
            workspace_used: register(
                &registry,
                Gauge::with_opts(opts(
                    "workspace_used_ratio",
                    "How full the workspaces' volume is, in bytes or in inodes. 0 without workspaces.",
                )),
            ),
            workspace_free: gauge(opts(
                "workspace_free_bytes",
                "The room that is left on the workspaces' volume.",
            )),
            registry,
        }
    }

    /// Renders all metrics in Prometheus's text format. `up` yields each enabled server and whether
    /// it is up. A disabled server is left out, because it is neither up nor down. `failed_installs`
    /// yields each server that has a package.
    pub fn render<'a>(
        &self,
        up: impl Iterator<Item = (&'a str, bool)>,
        failed_installs: impl Iterator<Item = (&'a str, bool)>,
        endpoints: &[(&str, EndpointReport)],
        bytes_in_flight: usize,
    ) -> String {
        // The lock keeps one scrape from resetting the flags while another is gathering them.
        let _render_lock = self.servers.lock();
        replace_flags(&self.families.up, up);
        replace_flags(&self.families.install_failed, failed_installs);
        self.endpoints.replace(endpoints);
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
        let create = || Arc::new(self.families.server(name));
        servers.entry(name.into()).or_insert_with(create).clone()
    }

    /// The metrics of an added profile's own server. Thousands of those would swamp Prometheus, so
    /// they all count in one set of series, with no tool names.
    pub fn server_of_profile(&self, name: &str) -> Arc<ServerMetrics> {
        Arc::new(self.families.server_of_profile(name))
    }

    /// Removes the series of every server for which `keep` returns false.
    pub fn retain_servers(&self, keep: impl Fn(&str) -> bool) {
        for (_, server) in self.servers.lock().extract_if(|name, _| !keep(name)) {
            self.families.remove(&server);
        }
    }
}

fn replace_flags<'a>(family: &IntGaugeVec, flags: impl Iterator<Item = (&'a str, bool)>) {
    family.reset();
    for (server, flag) in flags {
        family.with_label_values(&[server]).set(flag.into());
    }
}
