//! What is said on the background proxy's socket.
//!
//! A client sends one line of JSON, a [`Greeting`], and gets one back, a [`ControlReply`]. After `attach`,
//! the rest is MCP's stdio transport. A newer binary replaces an idle proxy through this protocol, so
//! the greeting and the replies to `attach` and `stop` must stay readable across releases.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::config::own_path;
use crate::wire::Json;

/// What a new proxy writes to its stdout once it listens.
pub const READY: &str = "ready\n";

#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub token: String,
    pub build: Build,
    pub request: ControlRequest,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ControlRequest {
    Attach(Visitor),
    /// Asks what the `tools` command shows.
    Tools(Visitor),
    Status,
    /// The connection ends when the proxy has.
    Stop,
}

/// A window, or a command that acts as one.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Visitor {
    /// By this, the next background proxy knows it again.
    #[serde(default = "random_id")]
    pub id: u64,
    pub pid: u32,
    pub folder: PathBuf,
    pub environment: BTreeMap<String, String>,
    pub profile: Option<String>,
    pub server: Option<String>,
    pub is_guest: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ControlReply {
    Attached {
        /// Whether the profile lists only the tools that search for and call the others.
        searches: bool,
    },
    Tools(Json),
    Status(Box<Status>),
    Stopping,
    /// The proxy is stopping to make way for the client's newer binary.
    Retiring,
    Refused(String),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub pid: u32,
    pub version: String,
    pub config: PathBuf,
    /// Set while the file is rejected, and the last good config serves.
    pub config_error: Option<String>,
    pub page: String,
    pub admin_token: String,
    pub max_memory_bytes: Option<u64>,
    pub windows: Vec<WindowStatus>,
    pub servers: Vec<ServerStatus>,
    pub sessions: Vec<SessionStatus>,
    /// The latest comes first.
    pub failures: Vec<FailedCall>,
    /// The tool of each call that waits for an operator to agree.
    pub unconfirmed: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FailedCall {
    pub id: String,
    pub started_at: String,
    pub tool: String,
    pub outcome: String,
    pub error: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WindowStatus {
    /// The process id of its `attach`.
    pub pid: u32,
    pub folder: PathBuf,
    pub profile: String,
    pub server: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServerStatus {
    pub name: String,
    pub state: String,
    pub tool_count: usize,
    pub last_error: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionStatus {
    pub server: String,
    /// `None` for a remote server.
    pub pid: Option<u32>,
    /// The process id of the window that owns it, if one does.
    pub window: Option<u32>,
    pub folder: Option<PathBuf>,
    pub calls: usize,
}

/// Which binary a process runs. A newer one compares as greater.
#[derive(Clone, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Build {
    version: Vec<u64>,
    modified: Option<SystemTime>,
}

impl Build {
    pub fn own() -> Self {
        let numbers = env!("CARGO_PKG_VERSION").split('.');
        Self {
            version: numbers.map_while(|number| number.parse().ok()).collect(),
            modified: own_path()
                .ok()
                .and_then(|path| path.metadata().ok()?.modified().ok()),
        }
    }
}

impl Visitor {
    /// This process, in `folder` or else in its working folder.
    pub fn this_process(folder: Option<PathBuf>, profile: Option<String>) -> io::Result<Self> {
        let folder = folder.unwrap_or(".".into());
        let in_folder = |error| io::Error::other(format!("{}: {error}", folder.display()));
        let as_text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        Ok(Self {
            id: random_id(),
            pid: std::process::id(),
            folder: folder.canonicalize().map_err(in_folder)?,
            environment: std::env::vars_os().filter_map(as_text).collect(),
            profile,
            server: None,
            is_guest: false,
        })
    }
}

fn random_id() -> u64 {
    u64::from_le_bytes(crate::platform::random())
}

pub fn encode_line(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
