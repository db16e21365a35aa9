//! A stdio server's process, from spawn to reaping.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::unix::pipe::Sender;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::channel::{Channel, Transport};
use super::{ConnectOptions, Connector, pipe, stderr};
use crate::config::Program;
use crate::platform::{self, ProcessGroup};
use crate::wire::Failure;

/// The wait after EOF, and again after SIGTERM. Both, and SIGKILL, fit in five seconds.
const GRACE: Duration = Duration::from_secs(2);
/// How long a dying child's last output and exit status are waited for. A grandchild may hold its pipes open.
const LAST_WORDS: Duration = Duration::from_millis(250);
const WRITE_QUEUE: usize = 1024;

const INHERITED: [&str; 21] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "LANG",
    "LANGUAGE",
    "TZ",
    "TMPDIR",
    "TMP",
    "TEMP",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
];
const INHERITED_PREFIXES: [&str; 2] = ["LC_", "XDG_"];

pub fn spawn(
    connector: &Arc<Connector>,
    program: &Program,
    options: &ConnectOptions,
) -> Result<Arc<Channel>, Failure> {
    let mut command = command(program, options);
    let start = || {
        let mut child = command.spawn()?;
        let pipes = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .zip(child.stderr.take());
        let ((stdin, stdout), stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        io::Result::Ok((
            child,
            Sender::from_owned_fd(stdin.into_owned_fd()?)?,
            stdout,
            stderr,
        ))
    };
    let (child, stdin, stdout, stderr) =
        { start }().map_err(|error| Failure::unavailable(explain(command.as_std(), &error)))?;

    let (queue, queued) = mpsc::channel(WRITE_QUEUE);
    let channel = Channel::new(
        connector,
        options,
        Transport::Pipe {
            queue,
            pid: child.id(),
        },
    );
    let pipes = Pipes {
        stdin: channel.spawn(pipe::write(queued, stdin)),
        stdout: channel.spawn(pipe::read(channel.clone(), stdout)),
        stderr: channel.spawn(stderr::drain(connector.clone(), stderr)),
    };
    channel.spawn(supervise(
        channel.clone(),
        ProcessGroup::led_by(child.id()),
        child,
        pipes,
    ));
    Ok(channel)
}

fn command(program: &Program, options: &ConnectOptions) -> Command {
    let workspace = options.workspace.as_ref();
    let folder = workspace
        .map(|it| it.folder.to_string_lossy())
        .unwrap_or_default();
    let path = program.command.fill(&folder);
    // A relative path must not come to mean a file in the workspace, which the agent may write.
    let is_relative = path.contains('/') && program.cwd.is_none();
    let mut command = Command::new(
        std::path::absolute(&path)
            .ok()
            .filter(|_| is_relative)
            .unwrap_or(path.into()),
    );
    command.args(program.args.iter().map(|arg| arg.fill(&folder)));

    let is_inherited = |name: &str| {
        let is_standard = INHERITED.iter().any(|it| it.eq_ignore_ascii_case(name))
            || INHERITED_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix));
        !name.starts_with("MCP_SIDECAR_") && (is_standard || program.inherit_env.matches(name))
    };
    command
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_inherited)));
    if let Some(workspace) = workspace {
        command
            .current_dir(&workspace.folder)
            .envs(["TMPDIR", "TMP", "TEMP"].map(|name| (name, &workspace.temp)));
    }
    command.envs(
        program
            .env
            .iter()
            .map(|(name, value)| (name, value.fill(&folder))),
    );
    if let Some(cwd) = &program.cwd {
        command.current_dir(cwd.fill(&folder));
    }
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    platform::confine(command.as_std_mut());
    command
}

fn explain(command: &std::process::Command, error: &io::Error) -> String {
    let program = Path::new(command.get_program());
    match (error.kind(), command.get_current_dir()) {
        (io::ErrorKind::NotFound, Some(cwd)) if !cwd.is_dir() => {
            format!("its `cwd` {cwd:?} does not exist")
        }
        (io::ErrorKind::NotFound, _) if program.components().count() == 1 => {
            format!(
                "the program {program:?} is not on PATH; install it, or give its full path in `command`"
            )
        }
        _ => format!("can't start {program:?}: {error}"),
    }
}

struct Pipes {
    stdin: JoinHandle<io::Result<()>>,
    stdout: JoinHandle<()>,
    stderr: JoinHandle<()>,
}

async fn supervise(
    channel: Arc<Channel>,
    mut group: ProcessGroup,
    mut child: Child,
    mut pipes: Pipes,
) {
    let symptom = tokio::select! {
        biased;
        () = channel.closing.cancelled() => None,
        _ = &mut pipes.stdout => Some("the process closed its stdout"),
        _ = &mut pipes.stdin => Some("the process closed its stdin"),
        _ = child.wait() => Some("the process exited"),
    };
    channel.mark_lost();
    let mut cause = symptom.unwrap_or("the proxy closed its session").to_owned();
    if symptom.is_some() {
        let outputs = [&mut pipes.stdout, &mut pipes.stderr]
            .into_iter()
            .filter(|task| !task.is_finished());
        let _ = timeout(LAST_WORDS, async {
            tokio::join!(futures_util::future::join_all(outputs), child.wait())
        })
        .await;
        if let Ok(Some(status)) = child.try_wait() {
            cause = format!("the process ended ({status})");
        }
    }
    channel.router.close(cause);

    // A cancellation that is already queued gets its turn before the EOF.
    tokio::task::yield_now().await;
    pipes.stdin.abort();
    let _ = timeout(GRACE, child.wait()).await;
    group.terminate();
    let all_gone = async {
        let _ = child.wait().await;
        while group.is_alive() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let _ = timeout(GRACE, all_gone).await;
    drop(group);
    let _ = timeout(LAST_WORDS, child.kill()).await;
    pipes.stdout.abort();
    pipes.stderr.abort();
}
