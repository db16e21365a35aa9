//! Measures the proxy beside nginx and `mcp-proxy`, and prints Markdown tables. Linux only.

mod chart;
mod client;
mod cost;
mod features;
mod http;
mod load;
mod neighbours;
mod server;
mod statistics;
mod subject;

use std::path::Path;
use std::process::{Command, ExitCode};

/// Measurements that need Node, PostgreSQL or the admin API are in `scripts`, and use the rig of `tests/e2e`.
const SCRIPTS: [(&str, &str); 3] = [
    ("warm", "warm_start"),
    ("memory", "memory_each"),
    ("replicas", "replica_hop"),
];

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let words: Vec<&str> = args.iter().map(String::as_str).collect();
    // The benchmark is also its own MCP server.
    match words[..] {
        ["--serve-stdio", tools] => server::serve_stdio(tools.parse().expect("a number of tools")),
        ["--serve-http", port] => server::serve_http(port.parse().expect("a port")),
        _ => return report(&words),
    }
    ExitCode::SUCCESS
}

/// Takes the measurements that have one of the words in their name, or all if there is no word.
fn report(words: &[&str]) -> ExitCode {
    let is_chosen = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));
    cost::report_calls(is_chosen);
    if is_chosen("idle") {
        cost::report_idle_memory();
    }
    neighbours::report(is_chosen);
    if is_chosen("search") {
        features::report_search();
    }
    if is_chosen("keyed") {
        features::report_keyed_calls();
    }
    let mut outcome = ExitCode::SUCCESS;
    for (name, script) in SCRIPTS {
        if is_chosen(name) && !run_script(script) {
            eprintln!("{script} failed");
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}

fn run_script(script: &str) -> bool {
    println!();
    let runner = Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/run");
    let status = Command::new(runner).arg(script).status();
    status.is_ok_and(|status| status.success())
}
