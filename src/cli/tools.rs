//! The `tools` command connects to each server and shows its state and its tools. For a server that
//! fails, it shows the cause and a likely fix.

use std::collections::BTreeSet;
use std::sync::Arc;

use console::style;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::Deserialize;

use super::terminal::{print_stderr, print_stdout, print_warning, table, with_progress};
use super::{Exit, Options, background};
use crate::app::Setup;
use crate::background::protocol::{ControlReply, ControlRequest};
use crate::catalog::{Entry, LeftOut, Mended, ServerState, Snapshot};
use crate::install::InstallStatus;
use crate::ops::report::Findings;
use crate::telemetry::logs::printable;
use crate::wire::Json;

/// How many of the last lines of a failed server's stderr are shown.
const STDERR_LINES: usize = 8;
const DESCRIPTION_WIDTH: usize = 70;

#[derive(clap::Args)]
pub struct Args {
    /// Show what this profile is served
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Print the servers and the tools' whole definitions as JSON
    #[arg(long)]
    json: bool,
    /// Show what the background proxy serves a window in this folder
    #[arg(long)]
    pub running: bool,
}

/// What is shown of the findings. They are read from JSON, which is how the background proxy gives them.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Shown {
    servers: Vec<ShownServer>,
    tools: Vec<ShownTool>,
    proxy_tools: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ShownServer {
    name: String,
    state: ServerState,
    era: Option<String>,
    version: Option<String>,
    install: Option<InstallStatus>,
    start_ms: Option<u64>,
    per_caller: bool,
    tool_count: usize,
    tool_bytes: usize,
    last_error: Option<String>,
    stderr: Vec<String>,
    left_out: Vec<LeftOut>,
    mended: Vec<Mended>,
}

#[derive(Deserialize)]
struct ShownTool {
    name: String,
    server: String,
    definition: Json,
}

pub async fn run(args: Args, setup: Setup) -> Result<(), Exit> {
    let profile = super::find_profile(&setup, args.profile.as_deref())?;
    setup.config.warnings.iter().for_each(print_warning);
    setup.config.errors.iter().for_each(print_stderr);
    let mut servers = setup.servers().await;
    servers.retain(|server| setup.config.settings.profiles[&profile].includes(&server.name));
    super::with_servers(&setup, &servers, None, async |proxy| {
        wait_for_lists(&proxy.catalog.snapshot()).await;
        let snapshot = proxy.catalog.snapshot_of_profile(&profile);
        let snapshot = snapshot.expect("it is one of the config's profiles");
        let view = snapshot.shared_view().await;
        let outcome = report(&Json::of(&Findings::of(&snapshot, &view)), &args);
        for warning in proxy.catalog.snapshot().filter_warnings(&view).await {
            print_warning(warning);
        }
        outcome
    })
    .await
}

pub fn run_on_running(args: Args, options: &Options) -> Result<(), Exit> {
    match options.ask_running(&ControlRequest::Tools(background::command_attachment(
        args.profile.clone(),
    )?))? {
        (_, ControlReply::Tools(findings)) => report(&findings, &args),
        _ => Err(background::unexpected_reply()),
    }
}

/// Prints the findings, and fails if a server has.
fn report(findings: &Json, args: &Args) -> Result<(), Exit> {
    let shown: Shown = findings.decode().ok_or_else(background::unexpected_reply)?;
    if args.json {
        print_stdout(findings.text());
    } else {
        print_findings(&shown);
    }
    let any_server_is = |state| shown.servers.iter().any(|server| server.state == state);
    if any_server_is(ServerState::Invalid) {
        Err(Exit::Misuse(String::new()))
    } else if any_server_is(ServerState::Down) || any_server_is(ServerState::NeedsAuth) {
        Err(Exit::Failed(String::new()))
    } else {
        Ok(())
    }
}

/// Waits for every server's first listing to end, and meanwhile shows which are still starting.
pub async fn wait_for_lists(snapshot: &Snapshot) {
    let waiting = Mutex::new(BTreeSet::from_iter(
        snapshot.entries.iter().map(|it| it.name()),
    ));
    let wait_for_listing = async |server: &Arc<Entry>| {
        server.first_listing().await;
        waiting.lock().remove(server.name());
    };
    let progress = || {
        let names = || Vec::from_iter(waiting.lock().iter().copied()).join(", ");
        install_progress(snapshot).unwrap_or_else(|| format!("Starting {}", names()))
    };
    with_progress(
        join_all(snapshot.entries.iter().map(wait_for_listing)),
        progress,
    )
    .await;
}

pub fn install_progress(snapshot: &Snapshot) -> Option<String> {
    (snapshot.entries.iter()).find_map(|entry| entry.install_status()?.activity())
}

/// Prints a table of the servers, and then a section for each server that has something to show.
fn print_findings(findings: &Shown) {
    let header = [
        "SERVER", "STATE", "ERA", "START", "TOOLS", "SIZE", "VERSION",
    ];
    let rows: Vec<_> = findings.servers.iter().map(row).collect();
    print_stdout(table(header, &rows));
    for server in &findings.servers {
        let tools: Vec<_> = findings
            .tools
            .iter()
            .filter(|tool| tool.server == server.name)
            .collect();
        let install = server.install.clone().and_then(InstallStatus::remark);
        let has_remarks =
            !server.left_out.is_empty() || !server.mended.is_empty() || install.is_some();
        if tools.is_empty() && !has_remarks && server.last_error.is_none() {
            continue;
        }
        print_stdout(format!("\n{}", style(printable(&server.name)).bold()));
        if let Some(cause) = &server.last_error {
            print_failure(cause, &server.stderr);
        }
        if let Some(remark) = install {
            print_stdout(format!("  {}", style(printable(&remark)).yellow()));
        }
        print_tools(&tools);
        for mended in &server.mended {
            let removed = printable(&mended.removed.join(", "));
            print_stdout(format!(
                "  {} {}: without its invalid {removed}",
                style("mended").yellow(),
                printable(&mended.name)
            ));
        }
        for left_out in &server.left_out {
            print_stdout(format!(
                "  {} {}: {}",
                style("left out").yellow(),
                printable(&left_out.name),
                left_out.reason
            ));
        }
    }
    if !findings.proxy_tools.is_empty() {
        let names = findings.proxy_tools.join(", ");
        print_stdout(format!("\nThe proxy's own tools on this profile: {names}"));
    }
}

/// Prints why a server failed, the end of its stderr, and a likely fix.
fn print_failure(cause: &str, stderr: &[String]) {
    print_stdout(format!("  {}", style(printable(cause)).red()));
    let tail = &stderr[stderr.len().saturating_sub(STDERR_LINES)..];
    for line in tail {
        print_stdout(format!("  {} {line}", style("stderr:").dim()));
    }
    if let Some(fix) = likely_fix(cause, tail) {
        print_stdout(format!("  {} {fix}", style("try:").yellow()));
    }
}

/// Prints each tool's name beside the first line of its description.
fn print_tools(tools: &[&ShownTool]) {
    let width = tools.iter().map(|tool| tool.name.len()).max().unwrap_or(0);
    for tool in tools {
        let description = tool
            .definition
            .object()
            .and_then(|definition| definition.decode::<String>("description"))
            .unwrap_or_default();
        let first_line = printable(description.trim().lines().next().unwrap_or_default());
        let summary = console::truncate_str(&first_line, DESCRIPTION_WIDTH, "…");
        print_stdout(format!("  {:width$}  {}", tool.name, style(summary).dim()));
    }
}

fn row(server: &ShownServer) -> [String; 7] {
    let state = style(<&str>::from(server.state).replace('_', " "));
    let state = match server.state {
        ServerState::Connected | ServerState::Idle => state.green(),
        ServerState::Disabled => state.dim(),
        _ => state.red(),
    };
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let is_listed = server.state.is_up() && !server.per_caller;
    let tool_count = match server.per_caller {
        true => "per caller".into(),
        false => or_dash(is_listed.then(|| server.tool_count.to_string())),
    };
    [
        printable(&server.name),
        state.to_string(),
        or_dash(server.era.clone()),
        or_dash(server.start_ms.map(|time| format!("{time} ms"))),
        tool_count,
        or_dash(is_listed.then(|| format!("{:.1} kB", server.tool_bytes as f64 / 1000.0))),
        or_dash(server.version.as_deref().map(printable)),
    ]
}

/// Guesses a fix from phrases in a failure's cause and the server's stderr. It covers only causes
/// that don't already say how to fix them.
fn likely_fix(cause: &str, stderr: &[String]) -> Option<&'static str> {
    const FIXES: [(&[&str], &str); 7] = [
        (
            &[
                "environment variable",
                "is not set",
                "api key",
                "api_key",
                "keyerror",
            ],
            "give it the variable in `env`; a server inherits few by itself",
        ),
        (
            &[
                "cannot find module",
                "no module named",
                "e404",
                "no solution found",
            ],
            "check the package's name in `args`, or install it",
        ),
        (
            &["connection refused"],
            "start the server, or check the port in `url`",
        ),
        (
            &["certificate"],
            "name the CA's certificate in SSL_CERT_FILE",
        ),
        (
            &["404 not found", "405 method"],
            "check the path in `url`; it usually ends in /mcp or /sse",
        ),
        (
            &["within", "in time"],
            "raise `connectTimeout` if it is just slow to start",
        ),
        (
            &["the process"],
            "run its command by hand to see why it ends",
        ),
    ];
    if cause.starts_with("its entry is invalid") {
        return None;
    }
    let evidence = format!("{cause} {}", stderr.join(" ")).to_lowercase();
    FIXES
        .iter()
        .find(|(phrases, _)| phrases.iter().any(|phrase| evidence.contains(phrase)))
        .map(|&(_, fix)| fix)
}
