//! A stdio server's process: how it is started, and how its end is noticed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, select_all};
use tokio::task::JoinHandle;

use super::pipe::{self, Pipe};
use super::stderr;
use crate::backend::connector::StderrTail;
use crate::backend::rpc::RpcClient;
use crate::backend::{Command, ConnectOptions, Connector};
use crate::caller::Owner;
use crate::config::Sandbox;
use crate::platform::process::{LaunchSpec, Process};
use crate::platform::process_limit::ProcessSlot;
use crate::sandbox::{Occupant, PrivateFolders, SandboxError};
use crate::wire::Failure;

/// How long to wait for a dying process's last output and its exit status. The wait needs a limit
/// because a grandchild may hold the pipes open.
const LAST_OUTPUT_WAIT: Duration = Duration::from_millis(250);

/// The tasks that write and read a process's pipes.
struct PipeTasks {
    stdin: JoinHandle<io::Result<()>>,
    stdout: JoinHandle<()>,
    stderr: JoinHandle<()>,
    /// Set if a failure may quote it.
    stderr_tail: Option<Arc<StderrTail>>,
}

/// Starts a server's process, and returns the connection to it. The process ends with the connection.
pub async fn spawn(
    connector: &Arc<Connector>,
    command: &Arc<Command>,
    options: &ConnectOptions,
) -> Result<Arc<RpcClient>, Failure> {
    let services = &connector.services;
    let slots = [
        connector.processes.acquire().await,
        services.processes.acquire().await,
    ];
    let (mut spec, folders) = prepare(connector, command, options).await?;
    let (tree, interim) = (options.tree.clone(), options.interim.clone());
    if let Some(tree) = tree.clone() {
        let replacing = tokio::task::spawn_blocking(move || tree.replace_launcher(spec));
        spec = replacing.await.map_err(|_| shutting_down())?;
    }
    let launched = match &command.delegate {
        Some(delegate) => delegate.launch(&spec).await,
        None => services.launcher.launch(spec.clone()).await,
    };
    let (process, pipes) = launched.map_err(|error| explain(&spec, &error))?;
    tracing::debug!(pid = process.id(), "launched");

    let (pipe, queue) = Pipe::new(process.id());
    let rpc = RpcClient::new(connector, options, pipe);
    let (key, tail) = (options.key.clone(), Arc::<StderrTail>::default());
    let tasks = PipeTasks {
        stdin: rpc.spawn(pipe::write(queue, pipes.stdin)),
        stdout: rpc.spawn(pipe::read(rpc.clone(), pipes.stdout)),
        stderr: rpc.spawn(stderr::drain(rpc.clone(), pipes.stderr, key, tail.clone())),
        stderr_tail: options.shows_stderr.then_some(tail),
    };
    let supervising = supervise(rpc.clone(), process, tasks, slots);
    rpc.spawn(async move {
        supervising.await;
        drop((folders, tree, interim));
    });
    Ok(rpc)
}

/// The folders of a sandbox must be kept until its process has ended.
async fn prepare(
    connector: &Arc<Connector>,
    command: &Arc<Command>,
    options: &ConnectOptions,
) -> Result<(LaunchSpec, Option<PrivateFolders>), Failure> {
    if let Some(workspace) = &command.workspace {
        let cannot = |error| Failure::unavailable(format!("can't make its workspace: {error}"));
        workspace.create().await.map_err(cannot)?;
    }
    let program = connector.connection.program();
    let Some(sandbox) = program.and_then(|program| program.sandbox.clone()) else {
        return Ok((command.spec(None), None));
    };
    let (connector, command) = (connector.clone(), command.clone());
    let owner = options.key.get().map(|key| key.scope.owner());
    let preparing = tokio::task::spawn_blocking(move || {
        prepare_sandbox(&connector, &command, &sandbox, owner.as_ref())
    });
    match preparing.await {
        Ok(Ok((spec, folders))) => Ok((spec, Some(folders))),
        Ok(Err(error)) => Err(Failure::unavailable(error.to_string())),
        Err(_) => Err(shutting_down()),
    }
}

fn shutting_down() -> Failure {
    Failure::unavailable("the proxy is shutting down")
}

fn prepare_sandbox(
    connector: &Connector,
    command: &Command,
    sandbox: &Sandbox,
    owner: Option<&Owner>,
) -> Result<(LaunchSpec, PrivateFolders), SandboxError> {
    let sandboxes = &connector.services.sandboxes;
    let folders = sandboxes.private_folders(&connector.sandbox_caches, owner)?;
    let mut spec = command.spec(Some(&folders));
    // The command may have a caller's values, so only the entry shows what the operator wrote.
    let written = connector.connection.program();
    let written_args = written.map_or(&[][..], |written| &written.args);
    let occupant = Occupant {
        sandbox,
        folders: &folders,
        workspace: command.workspace.as_ref().map(|it| &*it.folder),
        fixed_args: written_args.iter().flat_map(|it| it.as_text()).collect(),
    };
    spec.confinement = Some(sandboxes.confine(&spec, &occupant)?);
    Ok((spec, folders))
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
        (io::ErrorKind::PermissionDenied, _) if spec.confinement.is_some() => {
            format!(
                "can't start {program:?}: {error}; if it needs other files, add them to `sandbox.read`"
            )
        }
        _ => format!("can't start {program:?}: {error}"),
    })
}

/// Waits until the connection closes or the process fails. Then it fails the requests in flight, and
/// ends whatever is left of the process.
async fn supervise(
    rpc: Arc<RpcClient>,
    mut process: Process,
    mut tasks: PipeTasks,
    slots: [ProcessSlot; 2],
) {
    let symptom = tokio::select! {
        biased;
        () = rpc.closing.cancelled() => None,
        _ = &mut tasks.stdout => Some("the process closed its stdout"),
        _ = &mut tasks.stdin => Some("the process closed its stdin"),
        () = process.exited() => Some("the process exited"),
    };
    rpc.mark_lost();
    let cause = match symptom {
        Some(symptom) => {
            let cause = diagnose(symptom, &mut process, &mut tasks).await;
            rpc.crash.get_or_init(|| cause).clone()
        }
        None => "the proxy closed its session".into(),
    };
    tracing::debug!("{cause}");
    rpc.router.close(cause);

    // A cancellation that is already queued gets its turn before the EOF.
    tokio::task::yield_now().await;
    let slot_wanted = select_all(slots.iter().map(|slot| Box::pin(slot.wanted())));
    process.shut_down(|| tasks.stdin.abort(), slot_wanted).await;
    tasks.stdout.abort();
    tasks.stderr.abort();
}

/// Lets a failing process's last replies and stderr come in, and says how it ended.
async fn diagnose(symptom: &str, process: &mut Process, tasks: &mut PipeTasks) -> String {
    let readers = [&mut tasks.stdout, &mut tasks.stderr];
    let unfinished = readers.into_iter().filter(|task| !task.is_finished());
    let ended = async { tokio::join!(join_all(unfinished), process.exited()) };
    let _ = tokio::time::timeout(LAST_OUTPUT_WAIT, ended).await;
    let end = match process.exit_status() {
        Some(status) => format!("the process ended ({status})"),
        None => symptom.into(),
    };
    match tasks.stderr_tail.as_ref().and_then(|tail| tail.quote()) {
        Some(stderr) => format!("{end}, and its stderr ends with: {stderr}"),
        None => end,
    }
}
