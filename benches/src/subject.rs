//! A proxy under measurement, with its servers.

use std::ffi::c_int;
use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Sidecar,
    Peer,
    Nginx,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Stdio,
    Http,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Sidecar, Self::Peer, Self::Nginx];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sidecar => "mcp-sidecar",
            Self::Peer => "mcp-proxy",
            Self::Nginx => "nginx",
        }
    }

    pub fn path(self) -> &'static str {
        if self == Self::Peer { "/" } else { "/mcp" }
    }

    pub fn tool_name(self, server: usize, tool: &str) -> String {
        match self {
            Self::Sidecar => format!("s{server}__{tool}"),
            Self::Peer => format!("s{server}/{tool}"),
            Self::Nginx => tool.into(),
        }
    }
}

pub struct Subject {
    pub kind: Kind,
    pub port: u16,
    /// The proxy is the last.
    processes: Vec<Child>,
    folder: PathBuf,
}

impl Subject {
    pub fn sidecar(backends: &[Backend], extra_tools: usize) -> Self {
        Self::start(Kind::Sidecar, backends, extra_tools).expect("the proxy starts")
    }

    /// `None` if this proxy isn't installed.
    pub fn start(kind: Kind, backends: &[Backend], extra_tools: usize) -> Option<Self> {
        let port = free_port();
        let mut subject = Self {
            kind,
            port,
            processes: Vec::new(),
            folder: std::env::temp_dir().join(format!("mcp-bench-{port}")),
        };
        fs::create_dir_all(&subject.folder).expect("the temp folder is writable");
        let own = std::env::current_exe().expect("the benchmark has a path");
        let mut servers = Vec::new();
        for backend in backends {
            let port = free_port();
            servers.push(match backend {
                Backend::Stdio => {
                    json!({"command": own, "args": ["--serve-stdio", extra_tools.to_string()]})
                }
                Backend::Http => {
                    subject.spawn(
                        Command::new(&own).args(["--serve-http", &port.to_string()]),
                        port,
                    )?;
                    json!({"url": format!("http://127.0.0.1:{port}/mcp")})
                }
            });
        }
        let mut command = configure(kind, port, &servers, &subject.folder);
        if subject.spawn(&mut command, port).is_none() {
            eprintln!("{} is not on PATH, and is left out", kind.name());
            return None;
        }
        Some(subject)
    }

    fn spawn(&mut self, command: &mut Command, port: u16) -> Option<()> {
        command.stdin(Stdio::null());
        command.stdout(Stdio::null());
        command.stderr(Stdio::null());
        self.processes.push(command.spawn().ok()?);
        for _ in 0..1000 {
            if TcpStream::connect(("127.0.0.1", port)).is_ok() {
                return Some(());
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        panic!("{command:?} does not listen");
    }

    fn proc(&self) -> PathBuf {
        let proxy = self.processes.last().expect("it has been started");
        format!("/proc/{}", proxy.id()).into()
    }

    /// The time that the proxy's threads have run, in the kernel too. Its children's is not included.
    pub fn cpu(&self) -> Duration {
        let threads = fs::read_dir(self.proc().join("task"))
            .expect("the proxy is running")
            .flatten();
        let ran = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("schedstat"))
                .ok()?
                .split(' ')
                .next()?
                .parse::<u64>()
                .ok()
        };
        Duration::from_nanos(threads.filter_map(ran).sum())
    }

    pub fn resident_mib(&self) -> f64 {
        let status = fs::read_to_string(self.proc().join("status")).expect("the proxy is running");
        let kib = crate::http::header(&status, "VmRSS")
            .and_then(|size| size.trim_end_matches(" kB").parse::<f64>().ok());
        kib.expect("the kernel reports resident memory") / 1024.0
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        unsafe extern "C" {
            safe fn kill(pid: u32, signal: c_int) -> c_int;
        }
        const SIGKILL: c_int = 9;
        const SIGTERM: c_int = 15;
        for process in self.processes.iter_mut().rev() {
            // A build that records a profile writes it only if it ends by itself.
            kill(
                process.id(),
                if self.kind == Kind::Sidecar {
                    SIGTERM
                } else {
                    SIGKILL
                },
            );
            let _ = process.wait();
        }
        let _ = fs::remove_dir_all(&self.folder);
    }
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .and_then(|listener| listener.local_addr())
        .expect("a port is free")
        .port()
}

/// Each proxy has its default settings. mcp-sidecar has a tool filter too, and always has metrics and timeouts.
fn configure(kind: Kind, port: u16, servers: &[Value], folder: &Path) -> Command {
    let named = servers
        .iter()
        .enumerate()
        .map(|(at, server)| (format!("s{at}"), server.clone()));
    let file = folder.join("config");
    let mut command = Command::new(kind.name());
    let content = match kind {
        Kind::Sidecar => {
            command = std::env::var_os("MCP_SIDECAR_BIN").map_or(command, Command::new);
            command
                .args(["serve", "--ops-listen", "127.0.0.1:0", "--state-dir"])
                .arg(folder)
                .arg("--config");
            let workers = std::env::var("BENCH_WORKERS").ok();
            let settings = json!({"listen": format!("127.0.0.1:{port}"), "defaults": {"denyTools": ["secret_*"]}, "profiles": {"finder": {"search": true}}, "workers": workers});
            json!({"mcpServers": named.collect::<Value>(), "sidecar": settings}).to_string()
        }
        Kind::Peer => {
            command.arg("--config");
            let backend = |(name, server): (String, Value)| match server.get("url") {
                Some(url) => {
                    format!("[[backends]]\nname = {name:?}\ntransport = \"http\"\nurl = {url}\n")
                }
                None => format!(
                    "[[backends]]\nname = {name:?}\ntransport = \"stdio\"\ncommand = {}\nargs = {}\n",
                    server["command"], server["args"]
                ),
            };
            format!(
                "[proxy]\nname = \"bench\"\n[proxy.listen]\nhost = \"127.0.0.1\"\nport = {port}\n"
            ) + &named.map(backend).collect::<String>()
        }
        Kind::Nginx => {
            command.args(["-e", "stderr", "-p"]).arg(folder).arg("-c");
            let upstream = servers[0]["url"]
                .as_str()
                .and_then(|url| url.split('/').nth(2))
                .expect("nginx needs an HTTP server");
            let temp = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
                .map(|name| format!("{name}_temp_path {name};"))
                .concat();
            format!(
                "daemon off; master_process off; pid nginx.pid; events {{}}
                http {{
                    access_log off; keepalive_requests 1000000; {temp}
                    upstream mcp {{ server {upstream}; keepalive 32; keepalive_requests 1000000; }}
                    server {{
                        listen 127.0.0.1:{port};
                        location / {{ proxy_pass http://mcp; proxy_http_version 1.1; proxy_set_header Connection \"\"; }}
                    }}
                }}"
            )
        }
    };
    fs::write(&file, content).expect("the temp folder is writable");
    command.arg(file);
    command
}
