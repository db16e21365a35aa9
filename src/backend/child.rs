//! A stdio server's process: what it is launched with, and how its end is noticed.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, select_all};
use tokio::task::JoinHandle;

use super::channel::Channel;
use super::pipe::{self, Pipe};
use super::{ConnectOptions, Connector, Workspace, stderr};
use crate::config::Program;
use crate::platform::process::{LaunchSpec, Process};
use crate::platform::process_limit::ProcessSlot;
use crate::wire::Failure;

/// How long to wait for a dying process's last output and its exit status. The wait needs a limit
/// because a grandchild may hold the pipes open.
const LAST_OUTPUT_WAIT: Duration = Duration::from_millis(250);

/// The variables that every server gets from the proxy. Any other could hold a secret.
const INHERITED: [&str; 22] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "TERM",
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

/// The tasks that write and read a process's pipes.
struct PipeTasks {
    stdin: JoinHandle<io::Result<()>>,
    stdout: JoinHandle<()>,
    stderr: JoinHandle<()>,
}

/// Starts a server's process, and returns the channel to it. The process ends with the channel.
pub async fn spawn(
    connector: &Arc<Connector>,
    program: &Program,
    options: &ConnectOptions,
) -> Result<Arc<Channel>, Failure> {
    let spec = launch_spec(program, options.workspace.as_ref());
    let services = &connector.services;
    let slots = [
        connector.processes.acquire().await,
        services.processes.acquire().await,
    ];
    let launched = services.launcher.launch(spec.clone()).await;
    let (process, pipes) = launched.map_err(|error| explain(&spec, &error))?;
    tracing::debug!(pid = process.id(), "launched");

    let (pipe, queue) = Pipe::new(process.id());
    let channel = Channel::new(connector, options, pipe);
    let tasks = PipeTasks {
        stdin: channel.spawn(pipe::write(queue, pipes.stdin)),
        stdout: channel.spawn(pipe::read(channel.clone(), pipes.stdout)),
        stderr: channel.spawn(stderr::drain(channel.clone(), pipes.stderr)),
    };
    channel.spawn(supervise(channel.clone(), process, tasks, slots));
    Ok(channel)
}

fn launch_spec(program: &Program, workspace: Option<&Workspace>) -> LaunchSpec {
    let folder = workspace.map(|workspace| workspace.folder.to_string_lossy());
    let folder = folder.unwrap_or_default();

    let command = program.command.with_workspace(&folder);
    // A relative path must not come to mean a file in the workspace, which the agent may write.
    let needs_anchor = command.contains('/') && program.cwd.is_none();
    let path = match std::path::absolute(&command) {
        Ok(absolute) if needs_anchor => absolute,
        _ => command.into(),
    };

    let mut env = inherited_variables(program);
    if let Some(workspace) = workspace {
        for name in ["TMPDIR", "TMP", "TEMP"] {
            env.push((name.into(), workspace.temp.clone().into()));
        }
    }
    for (name, value) in &program.env {
        env.push((name.into(), value.with_workspace(&folder).into()));
    }

    let cwd = match &program.cwd {
        Some(cwd) => Some(PathBuf::from(cwd.with_workspace(&folder))),
        None => workspace.map(|workspace| workspace.folder.clone()),
    };
    LaunchSpec {
        program: path,
        args: program
            .args
            .iter()
            .map(|arg| arg.with_workspace(&folder))
            .collect(),
        env,
        cwd,
    }
}

/// The proxy's own variables hold its secrets, so no `inheritEnv` passes them on.
fn inherited_variables(program: &Program) -> Vec<(OsString, OsString)> {
    let is_inherited = |name: &str| {
        !name.starts_with("MCP_SIDECAR_")
            && (is_standard(name) || program.inherit_env.matches(name))
    };
    std::env::vars_os()
        .filter(|(name, _)| name.to_str().is_some_and(is_inherited))
        .collect()
}

fn is_standard(variable: &str) -> bool {
    INHERITED
        .iter()
        .any(|name| name.eq_ignore_ascii_case(variable))
        || INHERITED_PREFIXES
            .iter()
            .any(|prefix| variable.starts_with(prefix))
}

/// The system says only "not found", whether the program or the working folder is missing.
fn explain(spec: &LaunchSpec, error: &io::Error) -> Failure {
    let program = &spec.program;
    Failure::unavailable(match (error.kind(), &spec.cwd) {
        (io::ErrorKind::NotFound, Some(cwd)) if !cwd.is_dir() => {
            format!("its `cwd` {cwd:?} does not exist")
        }
        (io::ErrorKind::NotFound, _) if program.components().count() == 1 => format!(
            "the program {program:?} is not on PATH; install it, or give its full path in `command`"
        ),
        _ => format!("can't start {program:?}: {error}"),
    })
}

/// Waits until the channel closes or the process fails. Then it fails the requests in flight, and
/// ends whatever is left of the process.
async fn supervise(
    channel: Arc<Channel>,
    mut process: Process,
    mut tasks: PipeTasks,
    slots: [ProcessSlot; 2],
) {
    let symptom = tokio::select! {
        biased;
        () = channel.closing.cancelled() => None,
        _ = &mut tasks.stdout => Some("the process closed its stdout"),
        _ = &mut tasks.stdin => Some("the process closed its stdin"),
        () = process.exited() => Some("the process exited"),
    };
    channel.mark_lost();
    let cause = match symptom {
        Some(symptom) => diagnose(symptom, &mut process, &mut tasks).await,
        None => "the proxy closed its session".into(),
    };
    tracing::debug!("{cause}");
    channel.router.close(cause);

    // A cancellation that is already queued gets its turn before the EOF.
    tokio::task::yield_now().await;
    tasks.stdin.abort();
    let slot_wanted = select_all(slots.iter().map(|slot| Box::pin(slot.wanted())));
    process.shut_down(slot_wanted).await;
    tasks.stdout.abort();
    tasks.stderr.abort();
}

/// Lets a failing process's last replies and stderr come in, and says how it ended.
async fn diagnose(symptom: &str, process: &mut Process, tasks: &mut PipeTasks) -> String {
    let readers = [&mut tasks.stdout, &mut tasks.stderr];
    let unfinished = readers.into_iter().filter(|task| !task.is_finished());
    let ended = async { tokio::join!(join_all(unfinished), process.exited()) };
    let _ = tokio::time::timeout(LAST_OUTPUT_WAIT, ended).await;
    match process.exit_status() {
        Some(status) => format!("the process ended ({status})"),
        None => symptom.into(),
    }
}
