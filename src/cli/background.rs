//! The commands that start, use and stop the background proxy: `attach`, `logs` and `stop`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::terminal::print_stdout;
use super::{Exit, Options};
use crate::app::{default_state_name, run_in_background};
use crate::background::protocol::{Build, ControlReply, ControlRequest, Visitor};
use crate::background::{ConnectError, Connection, Place, START_COMMAND, Starter, shim};
use crate::config;
use crate::platform::process;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct AttachArgs {
    /// Serve just this server, under its own tool names
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    server: Option<String>,
    /// The profile that the window gets
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// The window's folder, for a client that starts its servers elsewhere [default: the current one]
    #[arg(long, value_name = "DIR")]
    folder: Option<PathBuf>,
}

impl From<ConnectError> for Exit {
    fn from(error: ConnectError) -> Self {
        match error {
            ConnectError::Refused(_) | ConnectError::FailedToStart(_) => {
                Self::Misuse(error.to_string())
            }
            ConnectError::NotRunning | ConnectError::Io(_) => Self::Failed(error.to_string()),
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

    fn place(&self) -> Result<Place, Exit> {
        Ok(Place::of(&self.background_config()?.to_string_lossy())?)
    }

    /// These options, for a process in another folder.
    fn as_arguments(&self) -> Result<Vec<OsString>, Exit> {
        let mut arguments = vec!["--config".into(), self.background_config()?.into()];
        if let Some(folder) = self.state_dir() {
            arguments.extend(["--state-dir".into(), std::path::absolute(folder)?.into()]);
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

/// This command, as a guest of the windows in the current folder.
pub fn guest(profile: Option<String>) -> io::Result<Visitor> {
    Ok(Visitor {
        is_guest: true,
        ..Visitor::this_process(None, profile)?
    })
}

pub fn unexpected_reply() -> Exit {
    Exit::Failed("The background proxy is of another release; run `mcp-sidecar stop`.".into())
}

pub fn own_path() -> Result<PathBuf, Exit> {
    config::own_path().map_err(|error| Exit::Failed(error.to_string()))
}

pub fn attach(args: AttachArgs, options: &Options) -> Result<(), Exit> {
    let config = options.background_config()?;
    if !config.exists() {
        return Err(Exit::Misuse(format!(
            "There is no config at {}. Run `mcp-sidecar import` to move your clients' servers there.",
            config.display()
        )));
    }
    let starter = Starter {
        place: options.place()?,
        program: own_path()?,
        build: Build::own(),
        options: options.as_arguments()?,
    };
    let visitor = Visitor {
        server: args.server,
        ..Visitor::this_process(args.folder, args.profile)?
    };
    Ok(shim::run(starter, ControlRequest::Attach(visitor))?)
}

/// Runs the background proxy. With `detach`, that is done by another process, in the config's folder.
pub fn run(detach: bool, options: &Options) -> Result<(), Exit> {
    if detach {
        let config = options.background_config()?;
        let args = [vec![START_COMMAND.into()], options.as_arguments()?].concat();
        return Ok(process::launch_daemon(
            &own_path()?,
            &args,
            config.parent().unwrap_or(&config),
        )?);
    }
    process::start_own_session();
    let place = options.place()?;
    options.run(async |setup| Ok(run_in_background(setup, place).await?))
}

pub fn stop(options: &Options) -> Result<(), Exit> {
    match Connection::open(&options.place()?, &Build::own(), &ControlRequest::Stop) {
        Ok((mut connection, _)) => {
            let _ = io::copy(&mut connection.reader, &mut io::sink());
            print_stdout(
                "Stopped. A window that is still open starts a new proxy with its next request.",
            );
        }
        Err(error @ ConnectError::NotRunning) => print_stdout(error),
        Err(error) => return Err(error.into()),
    }
    Ok(())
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
