//! What the proxy and a shim say to each other about a process that the shim starts.
//!
//! For each process, the proxy passes four descriptors over the shim's socket: the process's stdin,
//! stdout and stderr, and its *lifeline*. On that, it sends an [`Order`] and then a copy of the
//! process's stderr, and the shim sends [`Report`]s. When the proxy closes it, the process is killed.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub program: PathBuf,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    pub cwd: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Report {
    Started { pid: u32 },
    Failed { errno: Option<i32> },
    Exited { wait_status: i32 },
}
