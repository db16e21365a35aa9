//! The `status` command shows the background proxy's windows, servers and processes.

use std::collections::HashMap;
use std::path::Path;

use serde_json::json;

use super::terminal::{print_stdout, sanitize, table};
use super::{Exit, Options, background, browser};
use crate::background::protocol::{
    ControlReply, ControlRequest, FailedCall, ServerStatus, SessionStatus, Status, WindowStatus,
};
use crate::platform::usage::{self, ProcessTable, ProcessTree};
use crate::telemetry::logs::printable;

#[derive(clap::Args)]
pub struct Args {
    /// Print it as JSON
    #[arg(long)]
    json: bool,
    /// Open the status page, signed in
    #[arg(long)]
    open: bool,
}

/// By the id of each server's process.
type Usages = HashMap<u32, ProcessTree>;

pub fn run(args: &Args, options: &Options) -> Result<(), Exit> {
    let (_, ControlReply::Status(status)) = options.ask_running(&ControlRequest::Status)? else {
        return Err(background::unexpected_reply());
    };
    if args.open {
        browser::open_status_page(&status.page, &status.admin_token);
    }
    let mut processes = ProcessTable::read();
    let pids = status.sessions.iter().filter_map(|session| session.pid);
    let usages = pids
        .filter_map(|pid| Some((pid, processes.tree(pid)?)))
        .collect();
    match args.json {
        true => print_json(&status, &usages),
        false => print_tables(&status, &usages),
    }
    Ok(())
}

fn print_json(status: &Status, usages: &Usages) {
    let mut report = json!(status);
    report["memoryBytes"] = json!(usage::of_process(status.pid));
    for (index, session) in status.sessions.iter().enumerate() {
        let usage = session.pid.and_then(|pid| usages.get(&pid));
        let report = &mut report["sessions"][index];
        report["processes"] = json!(usage.map(|usage| usage.pids.len()));
        report["memoryBytes"] = json!(usage.map(|usage| usage.bytes));
    }
    print_stdout(format!("{report:#}"));
}

fn print_tables(status: &Status, usages: &Usages) {
    let limit = status.max_memory_bytes.map_or(String::new(), |limit| {
        format!(", and a limit of {} in all", memory(Some(limit)))
    });
    print_stdout(format!(
        "mcp-sidecar {}, process {}, memory {}\nMemory: {} in servers{limit}\nConfig: {}\nPage:   {} (admin token {})",
        status.version,
        status.pid,
        memory(usage::of_process(status.pid)),
        memory(
            usages
                .values()
                .map(|usage| usage.bytes)
                .reduce(u64::saturating_add)
        ),
        show_path(&status.config),
        status.page,
        status.admin_token
    ));
    if let Some(error) = &status.config_error {
        print_stdout(format!(
            "\nThe config is rejected, so the last good one serves:\n{}",
            sanitize(error)
        ));
    }
    if !status.unconfirmed.is_empty() {
        print_stdout(format!(
            "\nWaiting to be confirmed: {}. Decide with `mcp-sidecar status --open`.",
            printable(&status.unconfirmed.join(", "))
        ));
    }
    let windows: Vec<_> = status.windows.iter().map(window_row).collect();
    print_table(
        "windows",
        ["WINDOW", "SERVER", "PROFILE", "FOLDER"],
        &windows,
    );
    let servers: Vec<_> = status.servers.iter().map(server_row).collect();
    print_table("servers", ["SERVER", "STATE", "TOOLS", "ERROR"], &servers);
    let sessions: Vec<_> = status
        .sessions
        .iter()
        .map(|session| session_row(session, usages))
        .collect();
    print_table(
        "sessions",
        [
            "SESSION TO",
            "PID",
            "PROCESSES",
            "MEMORY",
            "IN FLIGHT",
            "FOR",
        ],
        &sessions,
    );
    let failures: Vec<_> = status.failures.iter().map(failure_row).collect();
    print_table(
        "failed calls",
        ["FAILED CALL", "STARTED", "TOOL", "OUTCOME", "ERROR"],
        &failures,
    );
}

fn print_table<const N: usize>(subject: &str, header: [&str; N], rows: &[[String; N]]) {
    match rows.is_empty() {
        true => print_stdout(format!("\nNo {subject}.")),
        false => print_stdout(format!("\n{}", table(header, rows))),
    }
}

fn window_row(window: &WindowStatus) -> [String; 4] {
    [
        window.pid.to_string(),
        printable(window.server.as_deref().unwrap_or("(all)")),
        printable(&window.profile),
        show_path(&window.folder),
    ]
}

fn server_row(server: &ServerStatus) -> [String; 4] {
    [
        printable(&server.name),
        server.state.replace('_', " "),
        server.tool_count.to_string(),
        printable(server.last_error.as_deref().unwrap_or_default()),
    ]
}

fn session_row(session: &SessionStatus, usages: &Usages) -> [String; 6] {
    let usage = session.pid.and_then(|pid| usages.get(&pid));
    let users = match (session.window, &session.folder) {
        (Some(window), _) => format!("window {window}"),
        (None, Some(folder)) => show_path(folder),
        (None, None) => "all".into(),
    };
    [
        printable(&session.server),
        session.pid.map_or("-".into(), |pid| pid.to_string()),
        usage.map_or("-".into(), |usage| usage.pids.len().to_string()),
        memory(usage.map(|usage| usage.bytes)),
        session.calls.to_string(),
        users,
    ]
}

fn memory(bytes: Option<u64>) -> String {
    bytes.map_or("-".into(), |bytes| {
        format!("{} MiB", bytes.div_ceil(1 << 20))
    })
}

fn show_path(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

fn failure_row(call: &FailedCall) -> [String; 5] {
    let error = call.error.as_deref().unwrap_or_default();
    [&call.id, &call.started_at, &call.tool, &call.outcome, error].map(printable)
}
