//! The `sidecar` section.

pub mod auth;
pub mod embeddings;
pub mod hook;
pub mod name_source;
pub mod profile;
pub mod store_url;

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use url::Url;

use super::read::node::{Entry, Node};
use super::read::reader::{Context, Keys, Section, Setting};
use super::read::values::{ByteCount, Pairs, Timeout, setting};
use super::server::defaults::Defaults;
use super::tls::ListenerTls;
use super::workspaces::Workspaces;
use super::{Auth, Embeddings, Globs, Hook, NameSource, Profile, StoreUrl};
use crate::caller::DEFAULT;

const MIB: usize = 1 << 20;
const MAX_WORKERS: usize = 256;
const TOOL_NAME_LENGTHS: RangeInclusive<usize> = 16..=64;

/// The proxy's own settings, as opposed to those of a server.
pub struct Settings {
    pub listen: SocketAddr,
    pub ops_listen: SocketAddr,
    pub tls: Option<ListenerTls>,
    /// Its path ends in a slash.
    pub public_url: Option<Url>,
    pub allowed_hosts: Option<Globs>,
    allowed_origins: Globs,
    pub(super) defaults: Vec<Entry>,
    pub max_sessions: usize,
    pub max_starting: usize,
    pub max_memory_bytes: Option<u64>,
    pub per_user: Allowance,
    pub per_tenant: Allowance,
    pub thread_from: Vec<NameSource>,
    pub store: Option<StoreUrl>,
    pub state_name: Option<String>,
    pub idempotency: Idempotency,
    pub queue_timeout: Duration,
    pub discovery_wait: Duration,
    pub max_message_bytes: usize,
    pub max_tool_name_length: usize,
    pub max_connections: usize,
    pub max_requests: usize,
    pub max_bytes_in_flight: usize,
    pub drain_timeout: Duration,
    pub exit_after: Duration,
    pub capture_calls: bool,
    pub workers: usize,
    pub workspaces: Option<Workspaces>,
    /// Always contains the `default` profile.
    pub profiles: HashMap<Arc<str>, Profile>,
    pub auth: Auth,
    pub hooks: Vec<Hook>,
    pub embeddings: Option<Arc<Embeddings>>,
    /// `stderr`, or an absolute path.
    pub audit_log: Option<PathBuf>,
    pub admin_may_run_commands: bool,
}

impl Section for Settings {
    fn read(keys: &mut Keys) -> Self {
        let local = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let seconds = Duration::from_secs;
        let defaults = keys.get::<Defaults>("defaults", "Server keys for every server.");
        let profiles = read_profiles(keys);
        let audit_log = keys.get::<AuditLogPath>(
            "auditLog",
            "A file, or \"stderr\", that gets a JSON line for each call.",
        );
        let max_message_bytes = keys
            .get(
                "maxMessageBytes",
                "The largest message, in bytes. Default: 33554432.",
            )
            .unwrap_or(32 * MIB);
        let settings = Self {
            listen: keys
                .get("listen", "Where MCP is served. Default: 127.0.0.1:7300.")
                .unwrap_or(local(7300)),
            ops_listen: keys
                .get(
                    "opsListen",
                    "Where operations are served. Default: 127.0.0.1:7301.",
                )
                .unwrap_or(local(7301)),
            tls: keys.get("tls", "Has both listeners speak HTTPS.").flatten(),
            public_url: keys
                .get::<PublicUrl>(
                    "publicUrl",
                    "Where users' browsers reach the MCP listener, to sign in to servers.",
                )
                .map(|url| url.0),
            allowed_hosts: keys
                .get::<Sites>(
                    "allowedHosts",
                    "Globs over the Host header, beside loopback.",
                )
                .map(|sites| sites.0),
            allowed_origins: keys
                .get::<Sites>(
                    "allowedOrigins",
                    "Globs over the Origin header, beside loopback.",
                )
                .map(|sites| sites.0)
                .unwrap_or_default(),
            defaults: defaults.map(|section| section.0).unwrap_or_default(),
            max_sessions: keys
                .get(
                    "maxSessions",
                    "The pool's size over all servers. Default: 256.",
                )
                .unwrap_or(256),
            max_starting: keys
                .get(
                    "maxStarting",
                    "Processes that may be starting at once. Default: 2 for each core.",
                )
                .unwrap_or_else(default_max_starting),
            per_user: keys
                .get("perUser", "Limits for each user. Default: none.")
                .unwrap_or_default(),
            per_tenant: keys
                .get("perTenant", "Limits for each tenant. Default: none.")
                .unwrap_or_default(),
            max_memory_bytes: keys
                .get::<ByteCount>(
                    "maxMemoryBytes",
                    "The memory of the proxy with its servers. Default: 90% of the cgroup's limit, if it has one.",
                )
                .map(|bytes| bytes.0),
            thread_from: keys
                .get(
                    "threadFrom",
                    "Where else a thread's name may come from: headers, or `_meta.KEY`.",
                )
                .unwrap_or_default(),
            store: keys.get(
                "store",
                "A postgres:// URL at which to keep the state. Default: SQLite, in the state folder.",
            ),
            state_name: keys.get(
                "stateName",
                "Proxies with the same name share their state. Default: the config's path.",
            ),
            idempotency: keys
                .get(
                    "idempotency",
                    "How idempotency keys and their results are kept.",
                )
                .unwrap_or_default(),
            queue_timeout: keys
                .get(
                    "queueTimeout",
                    "How long a call waits for room. Default: 5s.",
                )
                .unwrap_or(seconds(5)),
            discovery_wait: keys
                .get(
                    "discoveryWait",
                    "How long a list waits for new servers. Default: 10s.",
                )
                .unwrap_or(seconds(10)),
            max_message_bytes,
            max_tool_name_length: keys
                .get("maxToolNameLength", "From 16 to 64. Default: 64.")
                .unwrap_or(64),
            max_connections: keys
                .get("maxConnections", "Open client connections. Default: 10000.")
                .unwrap_or(10_000),
            max_requests: keys
                .get(
                    "maxRequests",
                    "Requests in flight, and open streams. Default: 8192.",
                )
                .unwrap_or(8192),
            max_bytes_in_flight: keys
                .get(
                    "maxBytesInFlight",
                    "Bytes of messages in flight. Default: 134217728, or maxMessageBytes if that is more.",
                )
                .unwrap_or(max_message_bytes.max(128 * MIB)),
            drain_timeout: keys
                .get(
                    "drainTimeout",
                    "How long calls may finish at shutdown. Default: 25s.",
                )
                .unwrap_or(seconds(25)),
            exit_after: keys
                .get("exitAfter", "How long the background proxy stays with no window. Default: 5m.")
                .unwrap_or(seconds(300)),
            workers: keys
                .get(
                    "workers",
                    "Threads that serve requests, up to 256. Default: 1.",
                )
                .unwrap_or(1),
            workspaces: keys.get("workspaces", "A folder for each user and thread."),
            profiles,
            auth: keys
                .get("auth", "Who may use the proxy.")
                .unwrap_or_default(),
            hooks: read_hooks(keys),
            embeddings: keys
                .get::<Option<Embeddings>>("embeddings", "Has search go by meaning as well as by words.")
                .flatten()
                .map(Arc::new),
            audit_log: audit_log.map(|log| log.0),
            capture_calls: keys
                .get("captureCalls", "Keeps the start of recent calls' arguments and results in memory, for the admin API.")
                .unwrap_or(false),
            admin_may_run_commands: keys
                .get(
                    "adminMayRunCommands",
                    "Lets the admin API add stdio servers.",
                )
                .unwrap_or(false),
        };
        settings.check(keys);
        settings
    }
}

/// Starts that share the cores all end late. With a few at a time, the first ones end early.
fn default_max_starting() -> usize {
    const PER_CORE: usize = 2;
    std::thread::available_parallelism().map_or(1, usize::from) * PER_CORE
}

/// What one user, or one tenant, may hold at a time.
#[derive(Clone, Copy, Default)]
pub struct Allowance {
    pub max_sessions: Option<usize>,
    pub max_calls: Option<usize>,
    pub max_bytes_in_flight: Option<usize>,
}

impl Section for Allowance {
    fn read(keys: &mut Keys) -> Self {
        Self {
            max_sessions: keys.get("maxSessions", "Sessions over all servers."),
            max_calls: keys.get("maxCalls", "Calls at servers, over all servers."),
            max_bytes_in_flight: keys.get("maxBytesInFlight", "Bytes of messages in flight."),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Idempotency {
    pub ttl: Duration,
    pub max_bytes: u64,
}

impl Default for Idempotency {
    fn default() -> Self {
        Self {
            ttl: Duration::from_secs(600),
            max_bytes: 1 << 30,
        }
    }
}

impl Section for Idempotency {
    fn read(keys: &mut Keys) -> Self {
        let default = Self::default();
        let ttl = keys.get::<Timeout>(
            "ttl",
            "How long a key is kept after its call has ended. Default: 10m.",
        );
        let max_bytes = keys.get::<f64>(
            "maxBytes",
            "The room for results in the state. Default: 1073741824.",
        );
        Self {
            ttl: ttl.map_or(default.ttl, |ttl| ttl.0),
            max_bytes: max_bytes.map_or(default.max_bytes, |bytes| bytes as u64),
        }
    }
}

/// Reads `profiles`, and adds an unrestricted `default` profile if the file defines none.
fn read_profiles(keys: &mut Keys) -> HashMap<Arc<str>, Profile> {
    let given =
        keys.get::<Pairs<Profile>>("profiles", "Views for agents, each served at /mcp/<name>.");
    let mut profiles: HashMap<Arc<str>, Profile> = HashMap::default();
    for (name, profile) in given.into_iter().flat_map(|pairs| pairs.0) {
        if profiles.insert(Arc::from(&*name), profile).is_some() {
            keys.error(
                "profiles",
                format!("profiles: {name:?} is given twice; keep one"),
            );
        }
    }
    profiles.entry(Arc::from(DEFAULT)).or_default();
    profiles
}

/// Reads `hooks`. A hook without a valid `url` is reported and left out.
fn read_hooks(keys: &mut Keys) -> Vec<Hook> {
    let hooks: Vec<Option<Hook>> = keys
        .get("hooks", "Services asked about each call or result.")
        .unwrap_or_default();
    hooks.into_iter().flatten().collect()
}

impl Settings {
    pub fn allows_origin(&self, origin: &str) -> bool {
        self.allowed_origins.matches(&origin.to_lowercase())
    }

    pub fn checks_client_certificates(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.checks_clients)
    }

    /// Reports values that are out of range or that contradict each other.
    fn check(&self, keys: &mut Keys) {
        if !TOOL_NAME_LENGTHS.contains(&self.max_tool_name_length) {
            keys.error(
                "maxToolNameLength",
                "`maxToolNameLength` must be from 16 to 64",
            );
        }
        if self.max_bytes_in_flight < self.max_message_bytes {
            keys.error(
                "maxBytesInFlight",
                "`maxBytesInFlight` must be at least `maxMessageBytes`",
            );
        }
        if self.state_name.as_deref() == Some("") {
            keys.error(
                "stateName",
                "`stateName` is empty; remove it to use the config's path",
            );
        }
        if self.workers > MAX_WORKERS {
            keys.error("workers", "`workers` is at most 256");
        }
        for name in self.profiles.keys() {
            if !Profile::is_valid_name(name) {
                keys.error(
                    "profiles",
                    format!("profiles: the name {name:?} may have only letters, digits, _ and -"),
                );
            }
        }
        for key in self.auth.keys.values() {
            for name in key.profiles.as_deref().unwrap_or_default() {
                if !self.profiles.contains_key(name.as_str()) {
                    keys.warn(
                        "auth",
                        format!("auth.keys: there is no profile {name:?}; add it to `profiles`, or through the admin API"),
                    );
                }
            }
        }
    }

    /// Refuses an address beyond loopback unless the config sets up authentication or explicitly
    /// allows anonymous callers, so that the proxy is never exposed by accident.
    pub fn check_exposure(&self, address: SocketAddr) -> Result<(), ExposureError> {
        let checks_clients = self.auth.is_on() || self.checks_client_certificates();
        if address.ip().to_canonical().is_loopback() || checks_clients || self.auth.anonymous {
            return Ok(());
        }
        Err(ExposureError(address))
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{0} can be reached from other machines: set `sidecar.auth.keys` or `sidecar.auth.jwt`, \
     or `sidecar.auth.anonymous: true` to let anyone call its tools"
)]
pub struct ExposureError(SocketAddr);

struct PublicUrl(Url);

setting!(PublicUrl, {"type": "string", "examples": ["https://mcp.example.com"]}, |node, context| {
    let mut url = Url::read(node, context)?;
    if url.query().is_some() || url.fragment().is_some() || !url.username().is_empty() {
        return Err("expected only a scheme, a host and perhaps a path".into());
    }
    let path = format!("{}/", url.path().trim_end_matches('/'));
    url.set_path(&path);
    Ok(PublicUrl(url))
});

/// Where the audit log goes: `stderr`, or an absolute path.
struct AuditLogPath(PathBuf);

setting!(AuditLogPath, {"type": "string"}, |node, context| match String::read(node, context)?.as_str() {
    "true" | "false" | "" => Err("expected a file or \"stderr\"; remove the key to have no audit log".into()),
    "stderr" => Ok(AuditLogPath("stderr".into())),
    path => Ok(AuditLogPath(context.variables.locate(path))),
});

/// Globs over hosts or origins. People copy these from an address bar, so each is normalized for
/// comparison: lower case, with no trailing slash.
struct Sites(Globs);

setting!(Sites, (Globs::schema()), |node, context| {
    let sites = Vec::<String>::read(node, context)?;
    let patterns = sites
        .iter()
        .map(|site| site.trim_end_matches('/').to_lowercase())
        .collect();
    Globs::new(patterns).map(Sites)
});
