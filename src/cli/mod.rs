//! The command line: parses the arguments, sets up what the commands share, and runs one of them.
//! Each command has a file of its own.

mod approve;
mod background;
mod browser;
mod call;
mod check;
mod demo;
mod elicitation;
mod import;
mod login;
mod serve;
mod state;
mod status;
mod terminal;
mod tools;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::terminal::{print_stderr, print_stdout};
use crate::app::{AppError, Proxy, Setup, StatePlace};
use crate::background::START_COMMAND;
use crate::catalog::SavedLists;
use crate::config::{self, Config, ServerConfig, Sources};
use crate::platform::signals::StopSignals;
use crate::platform::{environment, init};
use crate::pool::SoleClient;
use crate::telemetry::logs::{self, LogFormat};
use crate::telemetry::traces::Tracer;

const DEFAULT_CONFIG: &str = "proxy-config.json";
const MAX_BLOCKING_THREADS: usize = 16;

/// One MCP server in front of many: pooled, lossless, and never running a call twice.
#[derive(Parser)]
#[command(
    version,
    after_help = "Example:\n  mcp-sidecar serve --config ~/.cursor/mcp.json"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every command")]
struct Options {
    /// The proxy's own config file, or any MCP client's [default: proxy-config.json; for the background proxy, ~/.config/mcp-sidecar/config.json]
    #[arg(long, global = true, env = "MCP_SIDECAR_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where lists, sign-ins, pins and added servers are kept [default: ~/.local/state/mcp-sidecar]
    #[arg(long, global = true, env = "MCP_SIDECAR_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The format of the logs on stderr; RUST_LOG filters them
    #[arg(
        long,
        global = true,
        env = "MCP_SIDECAR_LOG_FORMAT",
        value_enum,
        default_value_t,
        value_name = "FORMAT"
    )]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Move your clients' servers behind one background proxy
    #[command(after_help = "Examples:\n  mcp-sidecar import\n  mcp-sidecar import --undo")]
    Import(import::Args),
    /// Relay a client's stdin and stdout to the background proxy, and start that if need be
    #[command(
        after_help = "Example, as a server's entry in a client:\n  \"git\": {\"command\": \"mcp-sidecar\", \"args\": [\"attach\", \"--server\", \"git\"]}"
    )]
    Attach(background::AttachArgs),
    /// Show the background proxy's windows, servers and processes
    #[command(after_help = "Example:\n  mcp-sidecar status")]
    Status(status::Args),
    /// Print the background proxy's log
    #[command(after_help = "Example:\n  mcp-sidecar logs --follow")]
    Logs {
        /// Go on printing as it grows
        #[arg(short, long)]
        follow: bool,
    },
    /// Stop the background proxy and its servers
    #[command(after_help = "Example:\n  mcp-sidecar stop")]
    Stop,
    /// Run the background proxy. `attach` does this
    #[command(name = START_COMMAND, hide = true)]
    Background {
        #[arg(long)]
        detach: bool,
    },
    /// Serve MCP over HTTP, or on stdin and stdout
    #[command(
        after_help = "Examples:\n  mcp-sidecar serve --config proxy-config.json\n  mcp-sidecar serve --stdio --profile reader"
    )]
    Serve(serve::Args),
    /// Validate the config, and start nothing
    #[command(after_help = "Example:\n  mcp-sidecar check --config ~/.codex/config.toml")]
    Check(check::Args),
    /// Connect to each server and show its state and tools, or what is wrong with it
    #[command(after_help = "Example:\n  mcp-sidecar tools --profile reader")]
    Tools(tools::Args),
    /// Call one tool and print its result
    #[command(after_help = "Example:\n  mcp-sidecar call demo__echo '{\"text\": \"hello\"}'")]
    Call(call::Args),
    /// Sign in to a server that has `oauth` set
    #[command(after_help = "Example:\n  mcp-sidecar login docs")]
    Login { server: String },
    /// Forget a server's tokens
    #[command(after_help = "Example:\n  mcp-sidecar logout docs")]
    Logout { server: String },
    /// Show what changed in a pinned server's tools, and accept it
    #[command(after_help = "Example:\n  mcp-sidecar approve git")]
    Approve(approve::Args),
    /// Move the state that the proxy keeps
    #[command(
        subcommand,
        after_help = "Example:\n  MCP_SIDECAR_STORE=postgres://mcp@db/mcp mcp-sidecar state copy"
    )]
    State(state::Command),
    /// Print the config's JSON Schema
    #[command(after_help = "Example:\n  mcp-sidecar schema > proxy-config.schema.json")]
    Schema,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(mcp-sidecar completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Run a small stdio MCP server for trying things out
    #[command(
        after_help = "Example, as a server's entry:\n  \"demo\": {\"command\": \"${self}\", \"args\": [\"demo-server\"]}"
    )]
    DemoServer,
}

/// Why a command didn't succeed. The text is empty if the command has already printed why.
enum Exit {
    /// A call or a server failed.
    Failed(String),
    /// The usage or the config is bad.
    Misuse(String),
}

impl From<std::io::Error> for Exit {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<AppError> for Exit {
    fn from(error: AppError) -> Self {
        if error.is_in_config() {
            Self::Misuse(error.to_string())
        } else {
            Self::Failed(error.to_string())
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    environment::hide();
    if init::is_init() {
        return block_on(1, async { Ok(init::run().await?) }).unwrap_or(ExitCode::FAILURE);
    }
    let Cli { command, options } = parse_arguments();
    let default_level = if let Command::Serve(_) | Command::Background { .. } = command {
        "info"
    } else {
        "error"
    };
    let logs = match logs::init(options.log_format, default_level) {
        Ok(logs) => logs,
        Err(error) => {
            eprintln!("can't start the thread that writes logs: {error}");
            return ExitCode::FAILURE;
        }
    };
    let (status, text) = match dispatch(command, &options) {
        Ok(()) => (0, String::new()),
        Err(Exit::Failed(text)) => (1, text),
        Err(Exit::Misuse(text)) => (2, text),
    };
    if !text.is_empty() {
        match options.log_format {
            LogFormat::Json => tracing::error!("{text}"),
            LogFormat::Text => {
                // Dropping flushes the queued log lines, so that the error is printed after them.
                drop(logs);
                print_stderr(text);
            }
        }
    }
    ExitCode::from(status)
}

/// Parses the arguments. An empty environment variable counts as unset, because templates and
/// compose files leave many variables empty.
fn parse_arguments() -> Cli {
    let is_empty =
        |name: &std::ffi::OsStr| std::env::var_os(name).is_some_and(|value| value.is_empty());
    let command = Cli::command().mut_args(|arg| {
        if arg.get_env().is_some_and(is_empty) {
            arg.env(None)
        } else {
            arg
        }
    });
    Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

fn dispatch(command: Command, options: &Options) -> Result<(), Exit> {
    match command {
        Command::Import(args) => block_on(1, import::run(args, options)),
        Command::Attach(args) => background::attach(args, options),
        Command::Status(args) => status::run(&args, options),
        Command::Logs { follow } => background::logs(follow, options),
        Command::Stop => background::stop(options),
        Command::Background { detach } => background::run(detach, options),
        Command::Tools(args) if args.running => tools::run_on_running(args, options),
        Command::Call(args) if args.running => block_on(1, call::run_on_running(args, options)),
        Command::Serve(args) => serve::run(args, options),
        Command::Check(args) => check::run(&args, options),
        Command::Tools(args) => options.run_requiring_servers(|setup| tools::run(args, setup)),
        Command::Call(args) => options.run_requiring_servers(|setup| call::run(args, setup)),
        Command::Login { server } => {
            options.run_requiring_servers(|setup| login::sign_in(server, setup))
        }
        Command::Logout { server } => {
            options.run_requiring_servers(|setup| login::sign_out(server, setup))
        }
        Command::Approve(args) => options.run_requiring_servers(|setup| approve::run(args, setup)),
        Command::State(command) => block_on(1, state::run(command, options)),
        Command::DemoServer => block_on(1, demo::run()),
        Command::Schema => {
            print_stdout(format!("{:#}", config::schema()));
            Ok(())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(
                shell,
                &mut Cli::command(),
                env!("CARGO_PKG_NAME"),
                &mut script,
            );
            print_stdout(String::from_utf8_lossy(&script).trim_end());
            Ok(())
        }
    }
}

impl Options {
    fn config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(DEFAULT_CONFIG.as_ref())
    }

    /// Advice on how to begin, if no config was named and there is none at the default path.
    fn missing_config_advice(&self) -> Option<String> {
        let path = std::path::absolute(self.config_path()).ok()?;
        if self.config.is_some() || path.exists() {
            return None;
        }
        if let Some(other) = config::default_path().filter(|other| other.exists()) {
            return Some(format!(
                "There is no config at {}. For that of the background proxy, give:\n\n  --config {}\n",
                path.display(),
                shell_words::quote(&other.to_string_lossy())
            ));
        }
        Some(format!(
            "There is no config at {}. To begin, name the one that your MCP client already has:\n\n  \
             mcp-sidecar tools --config ~/.cursor/mcp.json\n\nor write one:\n\n  \
             echo '{{\"mcpServers\": {{\"demo\": {{\"command\": \"${{self}}\", \"args\": [\"demo-server\"]}}}}}}' > {DEFAULT_CONFIG}\n",
            path.display()
        ))
    }

    /// Loads the config. If the default file is missing, the config has no servers until the file
    /// appears or the admin API adds some.
    fn load(&self) -> Result<(Config, Sources), Exit> {
        let mut sources = Sources::default();
        let loaded = Config::load(self.config_path(), &mut sources);
        let loaded = if self.missing_config_advice().is_some() {
            Config::parse(
                self.config_path(),
                br#"{"mcpServers": {}}"#,
                &mut Sources::default(),
            )
        } else {
            loaded
        };
        let config = loaded.map_err(|error| Exit::Misuse(error.to_string()))?;
        Ok((config, sources))
    }

    /// The folder that `--state-dir` names, or else the project's folder in the XDG state home.
    fn state_dir(&self) -> Option<PathBuf> {
        let xdg_state_home = std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .filter(|path| path.is_absolute());
        let base = xdg_state_home.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        self.state_dir
            .clone()
            .or_else(|| Some(base?.join(env!("CARGO_PKG_NAME"))))
    }

    /// Loads the config, opens the store, and runs `command` to its end on a new runtime.
    fn run<F: Future<Output = Result<(), Exit>>>(
        &self,
        command: impl FnOnce(Setup) -> F,
    ) -> Result<(), Exit> {
        let (config, sources) = self.load()?;
        let tracer = Tracer::from_environment().map(Arc::new);
        let state_place = StatePlace::of(self.config_path(), &config.settings)?;
        let result = block_on(config.settings.workers, async {
            let setup = Setup {
                path: self.config_path().into(),
                config,
                sources,
                state_folder: self.state_dir(),
                store: state_place.open(self.state_dir().as_deref()).await?,
                state_place,
                tracer: tracer.clone(),
            };
            command(setup).await
        });
        if let Some(tracer) = tracer {
            tracer.shut_down();
        }
        result
    }

    /// Runs a command that makes no sense without a server. If there is neither a config file nor
    /// a stored server, the user gets advice on how to begin instead.
    fn run_requiring_servers<F: Future<Output = Result<(), Exit>>>(
        &self,
        command: impl FnOnce(Setup) -> F,
    ) -> Result<(), Exit> {
        self.run(async |setup: Setup| match self.missing_config_advice() {
            Some(advice) if setup.servers().await.is_empty() => Err(Exit::Misuse(advice)),
            _ => command(setup).await,
        })
    }
}

/// Runs `work` on a new runtime. A single worker gets the current-thread runtime, which costs the
/// least CPU for each call because no call ever crosses to another thread.
fn block_on<T>(workers: usize, work: impl Future<Output = Result<T, Exit>>) -> Result<T, Exit> {
    let mut builder = match workers {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = builder
        .worker_threads(workers)
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let result = runtime.block_on(work);
    // A read from a terminal can't be interrupted, and must not keep the process alive.
    runtime.shutdown_background();
    result
}

/// Connects to `servers` and runs `work`. The servers' processes are ended afterwards, even if the
/// user presses Ctrl-C.
async fn with_servers(
    setup: &Setup,
    servers: &[Arc<ServerConfig>],
    sole_client: Option<Arc<SoleClient>>,
    work: impl AsyncFnOnce(&Proxy) -> Result<(), Exit>,
) -> Result<(), Exit> {
    let mut signals = StopSignals::new()?;
    let proxy = Proxy::start(setup, sole_client).await?;
    proxy
        .catalog
        .reconcile(setup.config.settings.clone(), servers, SavedLists::Ignore)
        .await;
    let result = tokio::select! {
        result = work(&proxy) => result,
        () = signals.next() => Err(Exit::Failed("Interrupted.".into())),
    };
    proxy.shut_down().await;
    result
}

/// Looks up the named profile, or the default profile if no name is given.
fn find_profile(setup: &Setup, name: Option<&str>) -> Result<Arc<str>, Exit> {
    let profiles = &setup.config.settings.profiles;
    let name = name.unwrap_or(crate::caller::DEFAULT);
    let Some((profile_name, _)) = profiles.get_key_value(name) else {
        let known: BTreeSet<&str> = profiles.keys().map(|name| &**name).collect();
        return Err(unknown_name("profile", name, known));
    };
    Ok(profile_name.clone())
}

/// Looks up a server by name. A server that is disabled or has an invalid entry is an error.
async fn find_server(setup: &Setup, name: &str) -> Result<Arc<ServerConfig>, Exit> {
    let servers = setup.servers().await;
    let Some(server) = servers.iter().find(|server| server.name == name) else {
        let known = servers.iter().map(|server| server.name.as_str());
        return Err(unknown_name("server", name, known));
    };
    if server.connection().is_none() {
        let reason = server.error().unwrap_or("it is disabled");
        return Err(Exit::Misuse(format!(
            "The server {name:?} can't be used: {reason}."
        )));
    }
    Ok(server.clone())
}

/// The error for a profile or server that the config doesn't have.
fn unknown_name<'a>(kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Exit {
    let known = known.into_iter().collect::<Vec<_>>().join(", ");
    Exit::Misuse(format!(
        "There is no {kind} {name:?}. The config has: {known}."
    ))
}
