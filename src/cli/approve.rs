//! The `approve` command shows how a pinned server's tools have changed, and pins the new
//! definitions if the user agrees. It also prints the hashes for pins that live in the config.

use std::sync::Arc;

use console::style;
use similar::{ChangeTag, TextDiff};

use super::Exit;
use super::terminal::{self, print_stdout};
use crate::app::Setup;
use crate::catalog::{Catalog, Change, Entry};
use crate::config::Pin;
use crate::telemetry::logs::printable;
use crate::wire::Json;

#[derive(clap::Args)]
pub struct Args {
    /// A server that has `pin: true`, or any server with --print
    server: String,
    /// Accept the changes without being asked
    #[arg(long)]
    yes: bool,
    /// Print the hashes of the server's tools, as a value for `pin`
    #[arg(long, conflicts_with = "yes")]
    print: bool,
}

pub async fn run(args: Args, setup: Setup) -> Result<(), Exit> {
    let name = &args.server;
    let config = super::find_server(&setup, name).await?;
    match config.pin {
        _ if args.print => {}
        Pin::Stored => {}
        Pin::Off => {
            return Err(Exit::Misuse(format!(
                "The server {name:?} does not have `pin: true`, so it has nothing to approve."
            )));
        }
        Pin::Hashes(_) => {
            return Err(Exit::Misuse(format!(
                "The server {name:?} has its pins in the config. Give --print, and put the result in its `pin`."
            )));
        }
    }
    if let Some(error) = setup.store.error().filter(|_| !args.print) {
        return Err(Exit::Failed(format!("Can't approve: {error}")));
    }
    super::with_servers(&setup, &[config], None, async |proxy| {
        let server = listed_server(&proxy.catalog).await?;
        match args.print {
            true => print_hashes(&server),
            false => review_changes(&proxy.catalog, &server, args.yes).await,
        }
    })
    .await
}

/// The catalog's only server, once it has been listed.
async fn listed_server(catalog: &Catalog) -> Result<Arc<Entry>, Exit> {
    super::tools::wait_for_lists(&catalog.snapshot()).await;
    let server = catalog.snapshot().entries[0].clone();
    if let Some(failure) = server.failure() {
        return Err(Exit::Failed(format!(
            "Can't list {}: {failure}",
            server.name()
        )));
    }
    Ok(server)
}

fn print_hashes(server: &Entry) -> Result<(), Exit> {
    if server.config.is_template() {
        let advice = "It lists its tools only to callers. \
            Run this on a copy of its entry that has one caller's values written out.";
        return Err(Exit::Failed(advice.into()));
    }
    let hashes = server.tool_hashes();
    let list: serde_json::Value = hashes.iter().map(ToString::to_string).collect();
    print_stdout(format!("{list:#}"));
    Ok(())
}

/// Prints the server's changes, and approves them once the user has confirmed.
async fn review_changes(catalog: &Catalog, server: &Entry, is_agreed: bool) -> Result<(), Exit> {
    if server.config.is_template() {
        let advice = "It lists its tools only to callers, so only the running proxy has seen them. \
            Approve them there, on the status page or through the admin API.";
        return Err(Exit::Failed(advice.into()));
    }
    let name = server.name();
    let review = server.review();
    if review.changes.is_empty() {
        print_stdout(format!("The tools of {name} are as they were pinned."));
        return Ok(());
    }
    for change in &review.changes {
        print_change(change);
    }
    if !is_agreed && !terminal::confirm("Approve these changes?").await {
        return Err(Exit::Failed(
            "Nothing was approved. Answer y, or give --yes.".into(),
        ));
    }
    let approved = catalog.approve(server, &review).await;
    approved.map_err(|error| Exit::Failed(error.to_string()))?;
    print_stdout(format!("Approved the tools of {name}."));
    Ok(())
}

/// Prints a line diff from a tool's approved definition to the one that is offered now.
fn print_change(change: &Change) {
    let [mut old, mut new] = [&change.before, &change.after]
        .map(|json| json.as_ref().map(pretty_print).unwrap_or_default());
    // Pretty-printing can hide a difference, such as a repeated key. The raw text still shows it.
    if let (Some(before), Some(after)) = (&change.before, &change.after)
        && old == new
    {
        old = format!("{}\n", before.text());
        new = format!("{}\n", after.text());
    }
    let verb = match (&change.before, &change.after) {
        (None, _) => "is new",
        (_, None) => "is gone",
        _ => "has changed",
    };
    print_stdout(style(format!("{} {verb}", printable(&change.tool))).bold());
    for line in TextDiff::from_lines(&old, &new).iter_all_changes() {
        let text = escape_invisible(line.value().trim_end_matches('\n'));
        print_stdout(match line.tag() {
            ChangeTag::Delete => style(format!("- {text}")).red(),
            ChangeTag::Insert => style(format!("+ {text}")).green(),
            ChangeTag::Equal => style(format!("  {text}")).dim(),
        });
    }
}

/// Indents JSON and ends it with a newline. JSON that can't be decoded keeps its raw text.
fn pretty_print(json: &Json) -> String {
    match json.decode::<serde_json::Value>() {
        Some(value) => format!("{value:#}\n"),
        None => format!("{}\n", json.text()),
    }
}

/// Escapes the characters that a terminal doesn't show, because instructions can be hidden in them.
fn escape_invisible(text: &str) -> String {
    text.chars()
        .map(|character| match character {
            '"' | '\'' | '\\' => character.to_string(),
            _ => character.escape_debug().to_string(),
        })
        .collect()
}
