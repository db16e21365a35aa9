//! The `attach` command is what a client starts in place of a server.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::background::own_path;
use super::options::is_absent;
use super::{Exit, Options};
use crate::background::protocol::{Attachment, Build, ControlRequest};
use crate::background::{Starter, shim};
use crate::config::{Wrapped, parse_timeout};
use crate::platform::process;

#[derive(clap::Args)]
pub struct Args {
    /// The name of COMMAND's server. Without COMMAND, serve just this server of the proxy's config
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    server: Option<String>,
    /// Share one process among the windows that have the same command, folder and environment
    #[arg(long, requires = "command")]
    share: bool,
    /// Start the server with the window, and not with its first call
    #[arg(long)]
    eager: bool,
    /// Answer a call that takes longer, such as 55s, with MCP_STILL_RUNNING. The same call then waits on
    #[arg(long, value_name = "TIME", value_parser = parse_timeout, overrides_with = "detach_after")]
    detach_after: Option<Duration>,
    /// The profile that the window gets
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// The window's folder, for a client that starts its servers elsewhere [default: the current one]
    #[arg(long, value_name = "DIR")]
    folder: Option<PathBuf>,
    /// The server's program and arguments [default: the servers of the proxy's config]
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args, options: &Options) -> Result<(), Exit> {
    let config = options.background_config()?;
    let has_config = !is_absent(&config);
    let Some((program, arguments)) = args.command.split_first() else {
        if !has_config {
            return Err(Exit::Misuse(format!(
                "There is no config at {}. Give a server's command after `--`, or run `mcp-sidecar import`.",
                config.display()
            )));
        }
        return attach(&args, None, options);
    };
    match wrap(&args).and_then(|wrapped| attach(&args, Some(wrapped), options)) {
        // With no config there is no rule to get around, and the client can still have its server.
        Err(Exit::Failed(reason)) if !has_config && args.profile.is_none() => {
            eprintln!("mcp-sidecar: the server runs without the proxy. {reason}");
            if let Some(folder) = &args.folder {
                std::env::set_current_dir(folder)?;
            }
            let error = process::exec(program, arguments);
            Err(Exit::Failed(format!("Can't start {program:?}: {error}")))
        }
        ended => ended,
    }
}

fn wrap(args: &Args) -> Result<Wrapped, Exit> {
    let words = args.command.iter().map(|it| it.to_str().map(String::from));
    let words: Option<Vec<_>> = words.collect();
    let mut words = words.ok_or(Exit::Failed("The command is not UTF-8.".into()))?;
    let program = words.remove(0);
    let file_name = Path::new(&program).file_name().unwrap_or_default();
    let name = args
        .server
        .clone()
        .unwrap_or(file_name.to_string_lossy().into());
    Ok(Wrapped {
        name: name.trim().into(),
        program,
        args: words,
        is_shared: args.share.then_some(true),
    })
}

fn attach(args: &Args, wrapped: Option<Wrapped>, options: &Options) -> Result<(), Exit> {
    let starter = Starter {
        place: options.place()?,
        program: own_path()?,
        build: Build::own(),
        options: options.as_arguments()?,
        is_stand_in: wrapped.is_some(),
    };
    let attachment = Attachment {
        server: args.server.clone().filter(|_| wrapped.is_none()),
        wrapped,
        is_eager: args.eager,
        starts_servers: true,
        detach_after: args.detach_after,
        ..Attachment::this_process(args.folder.clone(), args.profile.clone())?
    };
    Ok(shim::run(starter, ControlRequest::Attach(attachment))?)
}
