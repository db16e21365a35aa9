//! The `state copy` command copies a state from SQLite to where the config now keeps it.

use std::path::Path;

use super::terminal::print_stdout;
use super::{Exit, Options};
use crate::app::{StateLocation, default_state_name, state_key};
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
}

impl From<StoreError> for Exit {
    fn from(error: StoreError) -> Self {
        Self::Failed(format!("Can't copy: {error}"))
    }
}

pub async fn run(command: Command, options: &Options) -> Result<(), Exit> {
    let Command::Copy { from, replace } = command;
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
        if let Some(source) = SourceState::open(folder, name, state_key().as_deref()).await? {
            return Ok((name.clone(), source));
        }
    }
    Err(Exit::Misuse(format!(
        "{} has no state named {}. Give its folder with --state-dir, and its name with --from.",
        folder.display(),
        names.join(" or ")
    )))
}
