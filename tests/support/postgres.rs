//! A real PostgreSQL server of a test's own. The unit tests and the proxy's tests both use this file.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

/// The server stops when this is dropped.
pub struct TestPostgres {
    programs: PathBuf,
    folder: tempfile::TempDir,
    port: u16,
}

impl TestPostgres {
    /// `None` if PostgreSQL is not installed, unless `REQUIRE_POSTGRES` is set.
    pub fn start() -> Option<Self> {
        let Some(programs) = find_programs() else {
            assert!(
                std::env::var_os("REQUIRE_POSTGRES").is_none(),
                "PostgreSQL is not installed"
            );
            eprintln!("skipped: PostgreSQL is not installed");
            return None;
        };
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
        let server = Self {
            programs,
            folder,
            port: free_port(),
        };
        assert!(server.run(
            "initdb",
            &[
                "--username=test",
                "--auth=trust",
                "--no-sync",
                "--no-locale",
                "--encoding=UTF8"
            ]
        ));
        server.configure(&format!(
            "listen_addresses = '127.0.0.1'\nport = {}\nunix_socket_directories = ''\nfsync = off\nshared_buffers = 16MB",
            server.port
        ));
        server.resume();
        Some(server)
    }

    pub fn url(&self) -> String {
        format!("postgres://test@127.0.0.1:{}/postgres", self.port)
    }

    /// Adds lines to the server's settings, for its next start.
    pub fn configure(&self, lines: &str) {
        let path = self.folder.path().join("data/postgresql.conf");
        fs::write(&path, fs::read_to_string(&path).unwrap() + lines + "\n").unwrap();
    }

    /// Writes a file that only the server may read into its data folder.
    pub fn install(&self, name: &str, content: &str) {
        let data = self.folder.path().join("data");
        fs::write(data.join(name), content).unwrap();
        fs::set_permissions(data.join(name), fs::Permissions::from_mode(0o600)).unwrap();
        std::os::unix::fs::chown(data.join(name), Some(data.metadata().unwrap().uid()), None)
            .unwrap();
    }

    pub fn resume(&self) {
        let started = self.run("pg_ctl", &["start", "--wait", "--log=log"]);
        assert!(
            started,
            "{:?}",
            fs::read_to_string(self.folder.path().join("log"))
        );
    }

    /// Stops the server as a crash would.
    pub fn stop(&self) {
        self.run("pg_ctl", &["stop", "--wait", "--mode=immediate"]);
    }

    /// Runs a statement, and returns its rows as text.
    pub fn sql(&self, statement: &str) -> String {
        let mut psql = Command::new(self.programs.join("psql"));
        let output = psql
            .args(["-XAt", "-c", statement, &self.url()])
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// Restores a dump of the database as another one.
    pub fn copy_to(&self, name: &str) {
        let dump = self.folder.path().join("dump");
        let dump = dump.to_str().unwrap();
        self.sql(&format!("CREATE DATABASE {name}"));
        assert!(self.run("pg_dump", &["-Fc", "-f", dump, &self.url()]));
        let copy = self.url().replace("/postgres", &format!("/{name}"));
        assert!(self.run("pg_restore", &["-d", &copy, dump]));
    }

    fn run(&self, program: &str, args: &[&str]) -> bool {
        let mut command = Command::new(self.programs.join(program));
        command
            .args(args)
            .env("PGDATA", "data")
            .current_dir(&self.folder)
            .stdout(Stdio::null());
        if self.folder.path().metadata().unwrap().uid() == 0 {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.status().unwrap().success()
    }
}

impl Drop for TestPostgres {
    fn drop(&mut self) {
        if self.folder.path().join("data/postmaster.pid").exists() {
            self.stop();
        }
    }
}

/// The port is below those that the system hands out, so nobody takes it while the server is stopped.
fn free_port() -> u16 {
    let mut candidates = std::iter::repeat_with(|| fastrand::u16(10_000..30_000));
    candidates
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// Debian keeps the server's programs off the `PATH`.
fn find_programs() -> Option<PathBuf> {
    let debian = fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let has_programs = |folder: &Path| {
        ["initdb", "psql"]
            .iter()
            .all(|name| folder.join(name).exists())
    };
    debian
        .map(|version| version.path().join("bin"))
        .chain(std::env::split_paths(&path))
        .find(|folder| has_programs(folder))
}
