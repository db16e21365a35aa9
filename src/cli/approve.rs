//! `approve`

use console::style;
use similar::{ChangeTag, TextDiff};

use super::Exit;
use super::terminal::{self, say};
use crate::app::Setup;
use crate::catalog::Change;
use crate::telemetry::logs::printable;
use crate::wire::Json;

#[derive(clap::Args)]
pub struct Args {
    /// A server that has `pin: true`
    server: String,
    /// Accept the changes without being asked
    #[arg(long)]
    yes: bool,
}

pub async fn run(Args { server: name, yes }: Args, setup: Setup) -> Result<(), Exit> {
    let config = super::find_server(&setup, &name).await?;
    if !config.pin {
        return Err(Exit::Misuse(format!(
            "The server {name:?} does not have `pin: true`, so it has nothing to approve."
        )));
    }
    setup.store.error().map_or(Ok(()), |error| {
        Err(Exit::Failed(format!("Can't approve: {error}")))
    })?;
    super::with_servers(&setup, &[config], async |relay| {
        super::tools::wait_for_lists(&relay.catalog.snapshot()).await;
        let server = relay.catalog.snapshot().servers[0].clone();
        server.failure().map_or(Ok(()), |failure| Err(Exit::Failed(format!("Can't list {name}: {failure}"))))?;
        if server.is_per_caller {
            let advice = "It lists its tools only to callers, so only the running proxy has seen them. Approve them there, on the status page or through the admin API.";
            return Err(Exit::Failed(advice.into()));
        }
        let changes = server.changes();
        if changes.is_empty() {
            say(format!("The tools of {name} are as they were pinned."));
            return Ok(());
        }
        changes.iter().for_each(print);
        if !yes && !terminal::confirm("Approve these changes?").await {
            return Err(Exit::Failed("Nothing was approved. Answer y, or give --yes.".into()));
        }
        relay.catalog.approve(&server).await.map_err(|error| Exit::Failed(error.to_string()))?;
        say(format!("Approved the tools of {name}."));
        Ok(())
    })
    .await
}

fn print(change: &Change) {
    let pretty = |json: &Json| {
        json.decode::<serde_json::Value>()
            .map_or_else(|| json.text().into(), |it| format!("{it:#}"))
            + "\n"
    };
    let (mut old, mut new) = (
        change.approved.as_ref().map(pretty).unwrap_or_default(),
        pretty(&change.offered),
    );
    // What pretty-printing hides, such as a repeated key, must still be seen.
    if let Some(approved) = change.approved.as_ref().filter(|_| old == new) {
        (old, new) = (
            format!("{}\n", approved.text()),
            format!("{}\n", change.offered.text()),
        );
    }
    let verb = if change.approved.is_some() {
        "has changed"
    } else {
        "is new"
    };
    say(style(format!("{} {verb}", printable(&change.tool))).bold());
    for line in TextDiff::from_lines(&old, &new).iter_all_changes() {
        // Instructions can be hidden in characters that a terminal doesn't show.
        let spell = |letter: char| match letter {
            '"' | '\'' | '\\' => letter.into(),
            _ => letter.escape_debug().to_string(),
        };
        let text: String = line
            .value()
            .trim_end_matches('\n')
            .chars()
            .map(spell)
            .collect();
        say(match line.tag() {
            ChangeTag::Delete => style(format!("- {text}")).red(),
            ChangeTag::Insert => style(format!("+ {text}")).green(),
            ChangeTag::Equal => style(format!("  {text}")).dim(),
        });
    }
}
