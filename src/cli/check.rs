//! `check`

use console::style;
use serde::Serialize;
use serde_json::json;

use super::terminal::{say, table, tell};
use super::{Exit, Options};
use crate::config::{Config, EntryStatus, ServerConfig, Summary};
use crate::telemetry::logs::printable;

#[derive(clap::Args)]
pub struct Args {
    /// Print the servers and warnings as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Checked<'a> {
    name: &'a str,
    enabled: bool,
    #[serde(flatten)]
    summary: &'a Summary,
    connect_timeout: String,
    call_timeout: String,
    error: Option<&'a str>,
}

impl<'a> Checked<'a> {
    fn new(server: &'a ServerConfig) -> Self {
        Self {
            name: &server.name,
            enabled: server.is_enabled(),
            summary: &server.summary,
            connect_timeout: humantime::format_duration(server.connect_timeout).to_string(),
            call_timeout: humantime::format_duration(server.call_timeout).to_string(),
            error: server.error(),
        }
    }
}

pub fn run(args: &Args, options: &Options) -> Result<(), Exit> {
    options
        .missing_config()
        .map_or(Ok(()), |advice| Err(Exit::Misuse(advice)))?;
    let (
        Config {
            settings,
            servers,
            mut errors,
            warnings,
        },
        _,
    ) = options.load()?;
    errors.extend(
        settings
            .check_exposure(settings.listen)
            .err()
            .map(|why| format!("{}: {why}", options.path().display())),
    );
    if args.json {
        let servers: Vec<Checked> = servers.iter().map(|server| Checked::new(server)).collect();
        say(format!(
            "{:#}",
            json!({"servers": servers, "warnings": warnings})
        ));
    } else {
        let rows: Vec<_> = servers.iter().map(|server| row(server)).collect();
        say(table(
            ["SERVER", "TYPE", "ENTRY", "CONNECT", "CALL", "TARGET"],
            &rows,
        ));
        warnings.iter().for_each(|warning| {
            tell(format!(
                "{} {warning}",
                style("warning:").yellow().for_stderr()
            ))
        });
    }
    if errors.is_empty() {
        Ok(())
    } else {
        Err(Exit::Misuse(errors.join("\n")))
    }
}

fn row(server: &ServerConfig) -> [String; 6] {
    let Checked {
        name,
        summary,
        connect_timeout,
        call_timeout,
        ..
    } = Checked::new(server);
    let verdict = match server.status {
        EntryStatus::Enabled(_) => style("ok").green(),
        EntryStatus::Disabled => style("disabled").dim(),
        EntryStatus::Broken(_) => style("invalid").red(),
    };
    let words: Vec<&str> = summary
        .command
        .iter()
        .chain(&summary.args)
        .map(String::as_str)
        .collect();
    let target = printable(&summary.url.clone().unwrap_or_else(|| words.join(" ")));
    [
        printable(name),
        summary.kind.unwrap_or("-").into(),
        verdict.to_string(),
        connect_timeout,
        call_timeout,
        target,
    ]
}
