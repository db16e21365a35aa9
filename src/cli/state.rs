//! The `state` commands: `copy` moves a state out of SQLite, and `rekey` moves it to a new key.

use std::path::Path;

use super::terminal::print_stdout;
use super::{Exit, Options};
use crate::app::{StateLocation, default_state_name, state_keys};
use crate::store::StoreError;
use crate::store::copy::SourceState;

const MAX_CONFLICTS_SHOWN: usize = 10;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy the state in --state-dir to the store and the stateName that are configured now
    #[command(
        after_help = "Example:\n  MCP_SIDECAR_STORE=postgres://mcp@db/mcp mcp-sidecar state copy"
    )]
    Copy {
        /// The name of the state to copy [default: the stateName, or else the config's path]
        #[arg(long, value_name = "NAME")]
        from: Option<String>,
        /// Replace the records that the target already has
        #[arg(long)]
        replace: bool,
    },
    /// Encrypt the state under MCP_SIDECAR_STATE_KEY, from MCP_SIDECAR_PREVIOUS_STATE_KEY
    #[command(after_help = "Proxies that have both keys can go on running. Give them both first.")]
    Rekey,
}

impl From<StoreError> for Exit {
    fn from(error: StoreError) -> Self {
        Self::Failed(format!("Not finished: {error}"))
    }
}

pub async fn run(command: Command, options: &Options) -> Result<(), Exit> {
    match command {
        Command::Copy { from, replace } => copy(from, replace, options).await,
        Command::Rekey => rekey(options).await,
    }
}

async fn rekey(options: &Options) -> Result<(), Exit> {
    if state_keys().is_none_or(|keys| keys.previous.is_none_or(|it| it == keys.current)) {
        return Err(Exit::Misuse(
            "Set MCP_SIDECAR_STATE_KEY to the new key, and MCP_SIDECAR_PREVIOUS_STATE_KEY to the old one.".into(),
        ));
    }
    let (config, _) = options.load()?;
    let place = StateLocation::of(options.config_path(), &config.settings)?;
    let store = place
        .open(options.state_dir().as_deref(), &config.servers)
        .await?;
    // With a wrong --config or --state-dir, success would have the old key thrown away.
    if store.is_unused().await? {
        return Err(Exit::Misuse(format!(
            "No proxy has used the state {:?}. Give the same --config, --state-dir and environment as to `serve`.",
            place.name
        )));
    }
    let moved = store.rekey().await?;
    print_stdout(format!(
        "The state {:?} is under the new key. Values encrypted anew: {moved}. MCP_SIDECAR_PREVIOUS_STATE_KEY can now be removed.",
        place.name
    ));
    Ok(())
}

async fn copy(from: Option<String>, replace: bool, options: &Options) -> Result<(), Exit> {
    let (config, _) = options.load()?;
    let place = StateLocation::of(options.config_path(), &config.settings)?;
    let folder = options.state_dir().ok_or(StoreError::NoFolder)?;
    // The source comes first. Opening the target binds it to the state key, which may be wrong.
    let (name, source) = find_source(&place, options.config_path(), &folder, from).await?;
    let target = place.open(Some(&folder), &[]).await?;
    if let Some(error) = target.error() {
        return Err(error.into());
    }

    let conflicts = source.conflicts_with(&target).await?;
    if !conflicts.is_empty() && !replace {
        let shown = &conflicts[..conflicts.len().min(MAX_CONFLICTS_SHOWN)];
        return Err(Exit::Failed(format!(
            "Nothing was copied. The target has other values for {} of the records, such as {}. Give --replace to replace them.",
            conflicts.len(),
            shown.join(", ")
        )));
    }
    let copied = source.copy_to(&target).await?;
    print_stdout(format!(
        "Copied the state {name:?} to {:?}. Records: {}. Idempotency keys: {}.",
        place.name, copied.records, copied.idempotency_keys
    ));
    Ok(())
}

async fn find_source(
    target: &StateLocation,
    config: &Path,
    folder: &Path,
    from: Option<String>,
) -> Result<(String, SourceState), Exit> {
    let mut names = match from {
        Some(name) => vec![name.clone(), default_state_name(name.as_ref())],
        None => vec![target.name.clone(), default_state_name(config)],
    };
    names.dedup();
    names.retain(|name| target.url.is_some() || *name != target.name);
    if names.is_empty() {
        return Err(Exit::Misuse(
            "There is nowhere to copy to. Set MCP_SIDECAR_STORE, `sidecar.store` or `sidecar.stateName`.".into(),
        ));
    }
    for name in &names {
        if let Some(source) = SourceState::open(folder, name, state_keys().as_ref()).await? {
            return Ok((name.clone(), source));
        }
    }
    Err(Exit::Misuse(format!(
        "{} has no state named {}. Give its folder with --state-dir, and its name with --from.",
        folder.display(),
        names.join(" or ")
    )))
}
