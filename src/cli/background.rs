//! The commands that run and manage the background proxy: `restart`, `logs` and `stop`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::terminal::print_stdout;
use super::{Exit, Options, block_on};
use crate::app::{default_state_name, run_in_background};
use crate::background::protocol::{Attachment, Build, ControlReply, ControlRequest};
use crate::background::{ConnectError, Connection, Place, START_COMMAND};
use crate::config;
use crate::platform::files::real_path;
use crate::platform::{local_socket, process};
use crate::telemetry::logs::printable;

pub const OTHER_RELEASE: &str =
    "The background proxy is of another release; run `mcp-sidecar stop`.";
const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

impl From<ConnectError> for Exit {
    fn from(error: ConnectError) -> Self {
        match error {
            ConnectError::Refused(_) | ConnectError::FailedToStart(_) => {
                Self::Misuse(error.to_string())
            }
            ConnectError::NotRunning | ConnectError::Frozen | ConnectError::Io(_) => {
                Self::Failed(error.to_string())
            }
        }
    }
}

impl Options {
    /// The background proxy's config, by the one path that all ways of naming it have. The default
    /// is never in the current folder, where a cloned repository could have planted commands.
    pub(super) fn background_config(&self) -> Result<PathBuf, Exit> {
        let path = self.config.clone().or_else(config::default_path);
        let path = path.ok_or(Exit::Misuse(
            "There is no home folder; give --config.".into(),
        ))?;
        Ok(default_state_name(&path).into())
    }

    pub(super) fn place(&self) -> Result<Place, Exit> {
        Ok(Place::of(&self.background_config()?.to_string_lossy())?)
    }

    /// These options, for a process in another folder.
    pub(super) fn as_arguments(&self) -> Result<Vec<OsString>, Exit> {
        let mut arguments = vec!["--config".into(), self.background_config()?.into()];
        if let Some(folder) = self.state_dir() {
            arguments.extend(["--state-dir".into(), std::path::absolute(folder)?.into()]);
        }
        if let Some(folder) = &self.install_dir {
            arguments.extend(["--install-dir".into(), std::path::absolute(folder)?.into()]);
        }
        Ok(arguments)
    }

    /// Sends a request to the background proxy, which must be running.
    pub(super) fn ask_running(
        &self,
        request: &ControlRequest,
    ) -> Result<(Connection, ControlReply), Exit> {
        Ok(Connection::open(&self.place()?, &Build::own(), request)?)
    }
}

/// This command, which uses the sessions of the windows in the current folder.
pub fn command_attachment(profile: Option<String>) -> io::Result<Attachment> {
    Ok(Attachment {
        is_command: true,
        ..Attachment::this_process(None, profile)?
    })
}

pub fn unexpected_reply() -> Exit {
    Exit::Failed(OTHER_RELEASE.into())
}

/// The path by which this program was started. An upgrade may remove the file that it leads to, and
/// keep the link.
pub fn own_path() -> Result<PathBuf, Exit> {
    let real = config::own_path().map_err(|error| Exit::Failed(error.to_string()))?;
    let invoked = std::env::args_os().next().unwrap_or_default();
    let candidates =
        process::find_on_path(invoked).chain(process::find_on_path(env!("CARGO_PKG_NAME")));
    let mut candidates = candidates.flat_map(std::path::absolute);
    let is_link_to_it = |path: &PathBuf| path.is_symlink() && real_path(path) == real_path(&real);
    Ok(candidates.find(is_link_to_it).unwrap_or(real.clone()))
}

/// Runs the background proxy. With `detach`, that is done by another process, in the config's folder.
pub fn run(detach: bool, options: &Options) -> Result<(), Exit> {
    if detach {
        let config = options.background_config()?;
        let args = [vec![START_COMMAND.into()], options.as_arguments()?].concat();
        let folder = config.ancestors().skip(1).find(|it| it.is_dir());
        return Ok(process::launch_daemon(
            &own_path()?,
            &args,
            folder.unwrap_or(&config),
        )?);
    }
    process::start_own_session();
    let place = options.place()?;
    options.run_for_windows(async |setup| Ok(run_in_background(setup, place).await?))
}

pub fn stop(options: &Options) -> Result<(), Exit> {
    match Connection::open(&options.place()?, &Build::own(), &ControlRequest::Stop) {
        Ok((mut connection, _)) => {
            let _ = io::copy(&mut connection.reader, &mut io::sink());
            print_stdout(
                "Stopped. A window that is still open starts a new proxy with its next request.",
            );
        }
        Err(ConnectError::Frozen) => {
            block_on(1, kill(options.place()?))?;
            print_stdout("The background proxy did not answer, so it was killed.");
        }
        Err(error @ ConnectError::NotRunning) => print_stdout(error),
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

/// The kernel knows who listens on the socket, even if that process can't say so.
async fn kill(place: Place) -> Result<(), Exit> {
    let mut stream = local_socket::Stream::connect(place.socket()).await?;
    let elsewhere = "The background proxy does not answer, and runs outside this container.";
    process::kill(local_socket::peer_pid(&stream).ok_or(Exit::Failed(elsewhere.into()))?);
    let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
    Ok(())
}

pub fn restart(name: String, is_update: bool, options: &Options) -> Result<(), Exit> {
    let request = match is_update {
        true => ControlRequest::Update(name.clone()),
        false => ControlRequest::Restart(name.clone()),
    };
    let (_, ControlReply::Restarted(outcomes)) = options.ask_running(&request)? else {
        return Err(unexpected_reply());
    };
    if outcomes.is_empty() {
        return Err(Exit::Misuse(format!(
            "No window has a server {name:?}; `mcp-sidecar status` shows those that they have."
        )));
    }
    if outcomes.iter().any(Result::is_ok) {
        let replaced: usize = outcomes.iter().flatten().sum();
        print_stdout(format!(
            "Restarted {name:?}. It had {replaced} running, whose calls finish first."
        ));
    }
    if let Ok((_, ControlReply::Status(status))) = options.ask_running(&ControlRequest::Status) {
        let mut servers = status.servers.into_iter().filter(|it| it.name == name);
        if let Some(remark) = servers.find_map(|it| it.install) {
            super::terminal::print_warning(printable(&remark));
        }
    }
    let explain = |cause: String| {
        let cause = printable(&cause);
        format!("A new process could not be listed, so the old ones stay: {cause}")
    };
    let failures: Vec<_> = outcomes
        .into_iter()
        .filter_map(Result::err)
        .map(explain)
        .collect();
    match failures.is_empty() {
        true => Ok(()),
        false => Err(Exit::Failed(failures.join("\n"))),
    }
}

pub fn logs(follow: bool, options: &Options) -> Result<(), Exit> {
    let path = options.place()?.log();
    if !path.exists() {
        return Err(Exit::Failed(
            "No background proxy has run for this config.".into(),
        ));
    }
    match print_log(&path, follow) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn print_log(path: &Path, follow: bool) -> io::Result<()> {
    let mut log = File::open(path)?;
    loop {
        io::copy(&mut log, &mut io::stdout())?;
        if !follow {
            return Ok(());
        }
        std::thread::sleep(FOLLOW_INTERVAL);
        let has_been_rotated = log.metadata()?.len() < log.stream_position()?;
        if has_been_rotated {
            log.rewind()?;
        }
    }
}
