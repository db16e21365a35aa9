//! A stdio server's `sandbox` section.

use std::path::PathBuf;

use crate::config::read::node::Node;
use crate::config::read::reader::{Context, Keys, Section, Setting};
use crate::config::read::values::setting;

/// What a sandboxed process may reach beyond what every one may.
#[derive(Clone, Default, PartialEq)]
pub struct Sandbox {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// The only TCP ports that it may connect to. `None` leaves the network open.
    pub ports: Option<Vec<u16>>,
    pub max_memory_bytes: Option<u64>,
}

impl Section for Sandbox {
    fn read(keys: &mut Keys) -> Self {
        Self {
            read: keys
                .get("read", "More files and folders that it may read and run.")
                .unwrap_or_default(),
            write: keys
                .get(
                    "write",
                    "More files and folders that it may read and write.",
                )
                .unwrap_or_default(),
            ports: keys
                .get::<Network>(
                    "network",
                    "True, false, or the TCP ports that it may connect to. Default: true.",
                )
                .and_then(|network| network.0),
            max_memory_bytes: keys
                .get::<f64>(
                    "maxMemoryBytes",
                    "For each of its processes. Default: no limit.",
                )
                .map(|bytes| bytes as u64),
        }
    }
}

setting!(Option<Sandbox>, {"anyOf": [{"type": "boolean"}, (Sandbox::schema())]}, |node, context| match node.is_table() {
    true => <Sandbox as Setting>::read(node, context).map(Some),
    false => Ok(bool::read(node, context)?.then(Sandbox::default)),
});

struct Port(u16);

setting!(Port, {"type": "integer", "minimum": 1, "maximum": 65535}, |node, context| {
    let port = String::read(node, context)?.parse().ok().filter(|&port| port > 0);
    port.map(Port).ok_or("expected a port from 1 to 65535; the kernel can't tell hosts apart".into())
});

struct Network(Option<Vec<u16>>);

setting!(Network, {"anyOf": [{"type": "boolean"}, (Vec::<Port>::schema())]}, |node, context| match node.flag() {
    Some(true) => Ok(Network(None)),
    Some(false) => Ok(Network(Some(Vec::new()))),
    None => Ok(Network(Some(Vec::<Port>::read(node, context)?.iter().map(|port| port.0).collect()))),
});
