//! A folder, the proxy, servers to put behind it and clients to put in front.

mod authority;
mod client;
pub mod fleet;
mod odd;
#[path = "../../support/postgres.rs"]
mod postgres;
mod provider;
mod puppet;
mod service;
mod window;

use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::{Duration, Instant};

pub use authority::Authority;
pub use client::{Client, ERAS, Era, Era::*, Reply, next_event, open_sse, web};
pub use odd::{OddResponse, OddServer, OddTransport, Seen, acceptor, event_stream, respond};
pub use postgres::TestPostgres;
pub use provider::{Browser, Provider};
pub use puppet::{Puppet, example, question, tool};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use service::service;
use tokio::process::{Child, Command};
pub use window::{Laptop, Window};

pub const ADMIN_TOKEN: &str = "admin-token-0123456789";

/// Waits for a condition. The limit is only there to end a test that has failed.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition().await {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(15)).await;
    }
}

pub fn is_alive(pid: &Value) -> bool {
    let state = std::process::Command::new("ps")
        .args(["-o", "stat=", "-p", &pid.to_string()])
        .output()
        .map(|output| output.stdout);
    let stat = || {
        std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
    };
    state.map_or_else(
        |_| stat(),
        |state| {
            state
                .trim_ascii()
                .first()
                .is_some_and(|&letter| letter != b'Z')
        },
    )
}

pub async fn until_gone(pid: &Value) {
    until("a process to end", async || !is_alive(pid)).await;
}

pub fn signal(pid: &Value, signal: Signal) {
    let _ = rustix::process::kill_process(
        rustix::process::Pid::from_raw(pid.as_i64().unwrap() as i32).unwrap(),
        signal,
    );
}

/// A shallow merge.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    base
}

/// An `auth` section with a key for each of `acme` and `globex`, and one for `nobody`, which has no tenant.
pub fn tenant_keys() -> Value {
    json!({"keys": [
        {"key": "key-of-acme", "tenant": "acme"},
        {"key": "key-of-globex", "tenant": "globex"},
        {"key": "key-of-nobody"},
    ]})
}

pub struct Rig {
    pub folder: PathBuf,
    pub env: Vec<(&'static str, String)>,
    _folder: tempfile::TempDir,
}

impl Rig {
    pub fn new() -> Self {
        let temp = tempfile::tempdir().unwrap();
        Self {
            folder: temp.path().canonicalize().unwrap(),
            env: Vec::new(),
            _folder: temp,
        }
    }

    /// Replaces a file in one step, so that no reader sees half of it.
    pub fn write(&self, name: impl AsRef<Path>, content: impl ToString) {
        replace(&self.folder.join(name), content);
    }

    /// `TEST_WORKERS` gives the proxy that many workers, since some races need several.
    pub fn configure(&self, servers: Value, mut sidecar: Value) {
        if let Ok(workers) = std::env::var("TEST_WORKERS")
            && sidecar.get("workers").is_none()
        {
            sidecar["workers"] = workers.parse().unwrap();
        }
        self.write(
            "proxy-config.json",
            json!({"mcpServers": servers, "sidecar": sidecar}),
        );
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_mcp-sidecar"));
        command
            .args(args)
            .current_dir(&self.folder)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        command
            .env("HOME", &self.folder)
            .env("MCP_SIDECAR_RUNTIME_DIR", self.folder.join("run"))
            .env("MCP_SIDECAR_STATE_DIR", "state")
            .env("MCP_SIDECAR_ADMIN_TOKEN", ADMIN_TOKEN);
        command
            .envs(self.env.clone())
            .stdin(Stdio::null())
            .kill_on_drop(true);
        command
    }

    /// The exit status, and stdout followed by stderr.
    pub async fn run(&self, args: &[&str]) -> (i32, String) {
        let Output {
            status,
            stdout,
            stderr,
        } = self.command(args).output().await.unwrap();
        (
            status.code().unwrap(),
            String::from_utf8([stdout, stderr].concat()).unwrap(),
        )
    }

    pub async fn serve(&self, servers: Value, sidecar: Value) -> Proxy {
        self.configure(servers, sidecar);
        self.start().await
    }

    pub async fn start(&self) -> Proxy {
        let log = self.folder.join(format!("{}.log", fastrand::u64(..)));
        let mut command = self.command(&[
            "serve",
            "--listen=127.0.0.1:0",
            "--ops-listen=127.0.0.1:0",
            "--log-format=json",
        ]);
        let process = command
            .stderr(std::fs::File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let mut proxy = Proxy {
            process,
            log,
            url: String::new(),
            ops: String::new(),
        };
        until("the proxy to listen", async || {
            assert!(
                proxy.process.try_wait().unwrap().is_none(),
                "{}",
                proxy.log()
            );
            let line = proxy
                .log()
                .lines()
                .filter_map(|line| serde_json::from_str::<Value>(line).ok())
                .find(|line| line["ops"].is_string());
            line.map(|line| {
                [proxy.url, proxy.ops] =
                    ["mcp", "ops"].map(|key| line[key].as_str().unwrap().into())
            })
            .is_some()
        })
        .await;
        proxy
    }
}

fn replace(path: &Path, content: impl ToString) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path.with_extension("staged"), content.to_string()).unwrap();
    std::fs::rename(path.with_extension("staged"), path).unwrap();
}

pub struct Proxy {
    pub url: String,
    /// With a trailing slash.
    pub ops: String,
    process: Child,
    log: PathBuf,
}

impl Proxy {
    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    #[cfg(target_os = "linux")]
    pub fn pid(&self) -> u32 {
        self.process.id().unwrap()
    }

    pub fn signal(&self, which: Signal) {
        signal(&self.process.id().into(), which);
    }

    pub async fn stop(mut self, which: Signal) -> Option<i32> {
        self.signal(which);
        self.process.wait().await.unwrap().code()
    }

    /// A modern client of the default scope.
    pub fn client(&self) -> Client {
        Client::new(&self.url)
    }

    pub fn thread(&self, name: &str) -> Client {
        self.client().header("x-mcp-thread", name)
    }

    pub fn user(&self, name: &str) -> Client {
        self.client().header("x-mcp-user", name)
    }

    /// A user of one of the tenants that `tenant_keys` gives keys to.
    pub fn member(&self, tenant: &str, user: &str) -> Client {
        self.user(user)
            .header("authorization", &format!("Bearer key-of-{tenant}"))
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        let response = web()
            .get(format!("{}{path}", self.ops))
            .send()
            .await
            .unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    pub async fn admin(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let request = web()
            .request(method.parse().unwrap(), format!("{}api/v1{path}", self.ops))
            .bearer_auth(ADMIN_TOKEN);
        let response = request
            .body(if body.is_null() {
                String::new()
            } else {
                body.to_string()
            })
            .send()
            .await
            .unwrap();
        (
            response.status().as_u16(),
            serde_json::from_str(&response.text().await.unwrap()).unwrap_or_default(),
        )
    }

    /// `user` may end in a query, such as `?tenant=acme`.
    pub async fn put_secret(&self, user: &str, name: &str, value: &str) {
        let (user, query) = user.split_at(user.find('?').unwrap_or(user.len()));
        let path = format!("/users/{user}/secrets/{name}{query}");
        assert_eq!(
            self.admin("PUT", &path, json!({"value": value})).await,
            (204, Value::Null)
        );
    }

    pub async fn reload(&self) {
        assert_eq!(
            self.admin("POST", "/reload", Value::Null).await,
            (200, json!({"ok": true}))
        );
    }

    pub async fn until_metric(&self, name: &str, value: f64) {
        until(&format!("{name} to be {value}"), async || {
            self.metric(name, "").await == value
        })
        .await;
    }

    /// The sum of a metric's series that have `label` among their labels.
    pub async fn metric(&self, name: &str, label: &str) -> f64 {
        let text = self.get("metrics").await.1;
        let series = text.lines().filter_map(|line| {
            line.strip_prefix("mcp_sidecar_")?
                .strip_prefix(name)?
                .rsplit_once(' ')
        });
        let chosen = series.filter(|(labels, _)| {
            (labels.is_empty() || labels.starts_with('{')) && labels.contains(label)
        });
        chosen.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
    }
}
