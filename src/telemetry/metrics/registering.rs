//! Adds metrics to a registry, under the proxy's namespace.

use prometheus::core::Collector;
use prometheus::{IntCounterVec, Opts, Registry};

/// The values of the `result` label. Counters are indexed in this order.
pub const RESULTS: &[&str] = &["ok", "error"];

/// The options of a metric in the proxy's namespace.
pub fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("mcp_sidecar")
}

/// Adds a newly built collector to the registry, and returns a handle to the collector.
pub fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    collector: prometheus::Result<C>,
) -> C {
    let collector = collector.expect("the metric's name and labels are valid");
    registry
        .register(Box::new(collector.clone()))
        .expect("the metric's name is unique");
    collector
}

pub fn register_counters(
    registry: &Registry,
    name: &str,
    help: &str,
    labels: &[&str],
) -> IntCounterVec {
    register(registry, IntCounterVec::new(opts(name, help), labels))
}
