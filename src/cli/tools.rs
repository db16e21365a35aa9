//! `tools`: the doctor.

use std::collections::BTreeSet;
use std::sync::Arc;

use console::style;
use futures_util::stream::{FuturesUnordered, StreamExt};
use serde::Serialize;

use super::Exit;
use super::terminal::{say, show_progress, table, tell};
use crate::app::Setup;
use crate::catalog::{Server, ServerState, Snapshot, View};
use crate::config::Globs;
use crate::ops::report::{ServerReport, ToolReport};
use crate::telemetry::logs::printable;
use crate::wire::{Json, ListKind};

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
}

#[derive(Serialize)]
struct Findings<'a> {
    servers: Vec<ServerReport>,
    tools: Vec<ToolReport<'a>>,
}

pub async fn run(args: Args, setup: Setup) -> Result<(), Exit> {
    let profile = super::find_profile(&setup, args.profile.as_deref())?;
    setup
        .config
        .warnings
        .iter()
        .chain(&setup.config.errors)
        .for_each(tell);
    let mut servers = setup.servers().await;
    servers.retain(|server| setup.config.settings.profiles[&profile].includes(&server.name));
    super::with_servers(&setup, &servers, async |relay| {
        wait_for_lists(&relay.catalog.snapshot()).await;
        let view = relay.catalog.snapshot().view(&profile);
        let findings = Findings {
            servers: view
                .servers
                .iter()
                .map(|server| ServerReport::new(server, &view))
                .collect(),
            tools: view
                .routes(ListKind::Tools)
                .iter()
                .map(ToolReport::from)
                .collect(),
        };
        if args.json {
            say(Json::of(&findings).text())
        } else {
            print(&findings)
        }
        idle_filters(&relay.catalog.snapshot(), &view)
            .iter()
            .for_each(|warning| tell(format!("warning: {warning}")));
        let any = |state| findings.servers.iter().any(|server| server.state == state);
        match () {
            () if any(ServerState::Invalid) => Err(Exit::Misuse(String::new())),
            () if any(ServerState::Down) || any(ServerState::NeedsAuth) => {
                Err(Exit::Failed(String::new()))
            }
            () => Ok(()),
        }
    })
    .await
}

pub async fn wait_for_lists(snapshot: &Snapshot) {
    let mut waiting: BTreeSet<&str> = snapshot
        .servers
        .iter()
        .map(|server| server.name())
        .collect();
    let listed = async |server: &Arc<Server>| {
        server.first_listing().await;
        server.name().to_owned()
    };
    let mut listings: FuturesUnordered<_> = snapshot.servers.iter().map(listed).collect();
    loop {
        show_progress(&format!(
            "Starting {}",
            waiting.iter().copied().collect::<Vec<_>>().join(", ")
        ));
        let Some(name) = listings.next().await else {
            break;
        };
        waiting.remove(&*name);
    }
    show_progress("");
}

/// A server's globs are over its own names and the others over listed ones. Mixing them up restricts nothing.
fn idle_filters(snapshot: &Snapshot, view: &View) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut check = |key: &str, globs: &Globs, names: &str, is_used: &dyn Fn(&Globs) -> bool| {
        let is_idle = |pattern: &&String| {
            !is_used(&Globs::new(vec![pattern.to_string()]).unwrap_or_default())
        };
        let idle = globs.patterns().iter().filter(is_idle);
        warnings.extend(
            idle.map(|pattern| format!("{key} has {pattern:?}, which matches none of {names}")),
        );
    };
    for server in view.servers.iter().filter(|server| server.is_listed()) {
        let is_used = |glob: &Globs| {
            server
                .offer
                .left_out
                .iter()
                .any(|tool| glob.matches(&tool.name))
        };
        check(
            &format!("{}: denyTools", server.name()),
            &server.config.deny_tools,
            "its own names",
            &is_used,
        );
    }
    let whole = snapshot.whole_view();
    let is_used = |glob: &Globs| {
        whole
            .routes(ListKind::Tools)
            .iter()
            .any(|route| route.matches(glob))
    };
    check(
        "the profile's denyTools",
        &view.profile.deny_tools,
        "the listed names",
        &is_used,
    );
    // A hook may be meant for a server that this profile doesn't have.
    let hooks = snapshot
        .settings
        .hooks
        .iter()
        .filter(|_| view.profile.servers.is_none());
    for globs in hooks.filter_map(|hook| hook.tools.as_ref()) {
        check("a hook's tools", globs, "the listed names", &is_used);
    }
    warnings
}

fn print(findings: &Findings) {
    let rows: Vec<_> = findings.servers.iter().map(row).collect();
    say(table(
        ["SERVER", "STATE", "ERA", "START", "TOOLS", "SIZE"],
        &rows,
    ));
    for server in &findings.servers {
        let tools: Vec<_> = findings
            .tools
            .iter()
            .filter(|tool| tool.server == server.name)
            .collect();
        if tools.is_empty() && server.left_out.is_empty() && server.last_error.is_none() {
            continue;
        }
        say(format!("\n{}", style(printable(&server.name)).bold()));
        if let Some(cause) = &server.last_error {
            say(format!("  {}", style(printable(cause)).red()));
            let tail = &server.stderr[server.stderr.len().saturating_sub(STDERR_LINES)..];
            tail.iter()
                .for_each(|line| say(format!("  {} {line}", style("stderr:").dim())));
            if let Some(mend) = likely_mend(cause, tail) {
                say(format!("  {} {mend}", style("try:").yellow()));
            }
        }
        let width = tools.iter().map(|tool| tool.name.len()).max().unwrap_or(0);
        for tool in tools {
            let description = tool
                .definition
                .object()
                .and_then(|it| it.decode::<String>("description"))
                .unwrap_or_default();
            let first_line = printable(description.trim().lines().next().unwrap_or_default());
            say(format!(
                "  {:width$}  {}",
                tool.name,
                style(console::truncate_str(&first_line, DESCRIPTION_WIDTH, "…")).dim()
            ));
        }
        for left_out in &server.left_out {
            say(format!(
                "  {} {}: {}",
                style("left out").yellow(),
                printable(&left_out.name),
                left_out.reason
            ));
        }
    }
}

fn row(server: &ServerReport) -> [String; 6] {
    let state = style(<&str>::from(server.state).replace('_', " "));
    let state = match server.state {
        ServerState::Connected | ServerState::Idle => state.green(),
        ServerState::Disabled => state.dim(),
        _ => state.red(),
    };
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let is_listed = matches!(server.state, ServerState::Connected | ServerState::Idle);
    [
        printable(&server.name),
        state.to_string(),
        or_dash(server.era.map(|era| <&str>::from(era).into())),
        or_dash(server.start_ms.map(|time| format!("{time} ms"))),
        or_dash(is_listed.then(|| server.tool_count.to_string())),
        or_dash(is_listed.then(|| format!("{:.1} kB", server.tool_bytes as f64 / 1000.0))),
    ]
}

/// For causes that don't already name their mend.
fn likely_mend(cause: &str, stderr: &[String]) -> Option<&'static str> {
    const MENDS: [(&[&str], &str); 7] = [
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
    let evidence = format!("{cause} {}", stderr.join(" ")).to_lowercase();
    let mend = MENDS
        .iter()
        .find(|(signs, _)| signs.iter().any(|sign| evidence.contains(sign)));
    mend.map(|&(_, mend)| mend)
        .filter(|_| !cause.starts_with("its entry is invalid"))
}
