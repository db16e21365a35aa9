//! Moves the servers of clients' configs into the proxy's, and leaves `attach` entries in their place.
//!
//! [`plan`] works out every change without writing anything. The [`Journal`] then makes the changes,
//! and keeps what it takes to undo them.

mod change;
mod clients;
mod document;
mod entry;
mod journal;
mod merge;
mod obstacle;
mod program;
mod variables;

use std::io;
use std::path::{Path, PathBuf};

use self::change::Edit;
pub use self::change::FileChange;
use self::clients::Source;
pub use self::entry::AttachCommand;
use self::entry::Movable;
pub use self::journal::Journal;
use self::merge::ProxyConfig;
pub use self::program::Program;
use crate::config::{ClientFile, ConfigError};

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("{}: {error}", .path.display())]
    Io { path: PathBuf, error: io::Error },
    #[error("{}: it can't be edited safely; it may have a key twice", .0.display())]
    Uneditable(PathBuf),
    #[error("{}: it has changed just now, so it was left alone; close its client, and run this again", .0.display())]
    Changed(PathBuf),
    #[error("{}: it is in a read-only folder", .0.display())]
    ReadOnly(PathBuf),
    #[error("{}: this is the proxy's own config; name another with --config", .0.display())]
    OwnConfig(PathBuf),
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> ImportError {
    |error| ImportError::Io {
        path: path.into(),
        error,
    }
}

pub struct Options<'a> {
    /// With none, the installed clients' configs are looked for.
    pub files: &'a [PathBuf],
    pub config: &'a Path,
    pub command: AttachCommand,
    pub share: bool,
}

#[derive(Default)]
pub struct Plan {
    /// In the order in which they are to be made, so that no client ever names a missing server.
    pub changes: Vec<FileChange>,
    /// A line for each server and each file, for the user.
    pub notes: Vec<String>,
}

pub fn plan(options: &Options) -> Result<Plan, ImportError> {
    let mut plan = Plan::default();
    let mut config = ProxyConfig::read(options.config)?;
    let are_named = !options.files.is_empty();
    let sources = match are_named {
        true => options
            .files
            .iter()
            .map(|path| Source::named(path))
            .collect(),
        false => clients::find_installed(),
    };
    let mut seen = Vec::new();
    for source in sources {
        let real_path = source.path.canonicalize().map_err(at(&source.path))?;
        if options
            .config
            .canonicalize()
            .is_ok_and(|config| config == real_path)
        {
            return Err(ImportError::OwnConfig(source.path));
        }
        if seen.contains(&real_path) {
            continue;
        }
        seen.push(real_path);
        match plan_file(&source, are_named, options, &mut config) {
            Ok(mut part) => {
                plan.changes.append(&mut part.changes);
                plan.notes.append(&mut part.notes);
            }
            // One client's broken file must not keep the others from moving.
            Err(error) if !are_named => plan.notes.push(format!("Skipped {error}")),
            Err(error) => return Err(error),
        }
    }
    if options.share {
        plan.notes.extend(config.share());
    }
    plan.changes.splice(..0, config.into_change()?);
    Ok(plan)
}

/// `config` takes the file's servers only if the file can be changed.
fn plan_file(
    source: &Source,
    is_named: bool,
    options: &Options,
    config: &mut ProxyConfig,
) -> Result<Plan, ImportError> {
    let path = &source.path;
    let bytes = std::fs::read(path).map_err(at(path))?;
    let mut plan = Plan::default();
    if bytes.trim_ascii().is_empty() {
        return Ok(plan);
    }
    let file = ClientFile::parse(path, &bytes)?;
    let entries: Vec<_> = file
        .entries
        .iter()
        .filter(|entry| !options.command.is_run_by(entry))
        .collect();
    if entries.is_empty() {
        return Ok(plan);
    }
    plan.notes
        .push(format!("{} ({})", path.display(), source.client.name));
    if source.is_shared_in_git() {
        if !is_named {
            plan.notes.push(
                "  left alone, because it is shared in git; name it to import it all the same"
                    .into(),
            );
            return Ok(plan);
        }
        plan.notes.push(
            "  it is shared in git, and will have paths of this machine; don't commit the change"
                .into(),
        );
    }

    let mut servers = config.servers.clone();
    let mut edits: Vec<Edit> = Vec::new();
    for entry in entries {
        let label = match &entry.project {
            Some(project) => format!("{} (in {})", entry.name(), project.display()),
            None => entry.name().into(),
        };
        match Movable::of(entry, source, file.has_inline_variables) {
            Ok(movable) => {
                let name = servers.add(entry.name(), &movable, source);
                edits.push(movable.edit_for_client(&name, &options.command));
                plan.notes.push(match name == entry.name() {
                    true => format!("  {label}: moves"),
                    false => format!("  {label}: moves, as {name}"),
                });
            }
            Err(obstacle) => plan
                .notes
                .push(format!("  {label}: stays, because {obstacle}")),
        }
    }
    if !edits.is_empty() {
        change::check_writable(path)?;
        plan.changes
            .push(FileChange::editing(path, Some(bytes), edits)?);
    }
    config.servers = servers;
    Ok(plan)
}
