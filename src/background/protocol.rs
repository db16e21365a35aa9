//! What is said on the background proxy's socket.
//!
//! A client sends one line of JSON, a [`Greeting`], and gets one back, a [`ControlReply`]. After `attach`,
//! the rest is MCP's stdio transport. A shim gets a socket for orders with that reply.
//!
//! A newer binary replaces an idle proxy through this protocol, so the greeting and the replies to
//! `attach` and `stop` must stay readable across releases.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::config::{Wrapped, own_path};
pub use crate::platform::local_socket::encode_line;
use crate::wire::Json;

/// What a new proxy writes to its stdout once it listens.
pub const READY: &str = "ready\n";

pub const TOO_OLD: &str =
    "The background proxy is too old for this request; run `mcp-sidecar stop`.";

#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub token: String,
    pub build: Build,
    pub request: ControlRequest,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ControlRequest {
    Attach(Attachment),
    /// Asks what the `tools` command shows.
    Tools(Attachment),
    Status,
    /// With a server's name.
    Restart(String),
    /// A restart that updates a locked package too.
    Update(String),
    /// The connection ends when the proxy has.
    Stop,
}

/// A window, or a command that acts as one.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    /// By this, the next background proxy knows it again.
    #[serde(default = "random_id")]
    pub id: u64,
    pub pid: u32,
    pub folder: PathBuf,
    pub environment: BTreeMap<String, String>,
    pub profile: Option<String>,
    pub server: Option<String>,
    #[serde(rename = "isGuest")]
    pub is_command: bool,
    /// If this is set, `server` is not.
    #[serde(default)]
    pub wrapped: Option<Wrapped>,
    #[serde(default)]
    pub is_eager: bool,
    /// Whether it takes orders to start its own servers.
    #[serde(default)]
    pub starts_servers: bool,
    #[serde(default)]
    pub detach_after: Option<Duration>,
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
    /// For each way in which the server is run: how many sessions were replaced, or why none was.
    Restarted(Vec<Result<usize, String>>),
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
    /// For `--open`. It is never printed.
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
    /// The name that its client gives itself.
    pub client: Option<String>,
}

/// How a server fares for one window.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ServerStatus {
    pub name: String,
    pub client: Option<String>,
    pub folder: PathBuf,
    /// `None` if the server could not start, and the window has closed.
    pub window: Option<u32>,
    pub state: String,
    pub tool_count: usize,
    /// The ids of the processes that serve the window.
    pub pids: Vec<u32>,
    pub calls: usize,
    /// How many of its processes have ended unasked.
    pub crashes: u32,
    pub last_error: Option<String>,
    pub version: Option<String>,
    /// How the install of its package is going, or what has gone wrong with it.
    pub install: Option<String>,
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

impl Attachment {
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
            is_command: false,
            wrapped: None,
            is_eager: false,
            starts_servers: false,
            detach_after: None,
        })
    }
}

fn random_id() -> u64 {
    u64::from_le_bytes(crate::platform::random())
}
