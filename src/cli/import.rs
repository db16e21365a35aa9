//! The `import` command wraps clients' servers in `attach`, or unwraps them.

use std::path::PathBuf;

use console::style;

use super::terminal::{self, print_stdout, sanitize};
use super::{Exit, Options, background};
use crate::background::protocol::{ControlReply, ControlRequest};
use crate::import::{self, ImportError, Journal, Plan, Program, Wrapper};
use crate::telemetry::logs::printable;

#[derive(clap::Args)]
pub struct Args {
    /// The clients' config files [default: those of the installed clients]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Don't ask before changing the files
    #[arg(short, long)]
    yes: bool,
    /// Have the windows of one project share each server's process
    #[arg(long)]
    share: bool,
    /// Put the clients' entries back as they were
    #[arg(long, conflicts_with = "share")]
    undo: bool,
}

impl From<ImportError> for Exit {
    fn from(error: ImportError) -> Self {
        match error {
            ImportError::Config(_) | ImportError::OwnConfig(_) => Self::Misuse(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

pub async fn run(args: Args, options: &Options) -> Result<(), Exit> {
    let config = options.background_config()?;
    let state_folder = options.state_dir().ok_or(Exit::Misuse(
        "There is no home folder; give --state-dir.".into(),
    ))?;
    let on_wait = || print_stdout("Waiting for another import to finish.");
    let journal = Journal::open(&state_folder, &config, on_wait)?;
    if args.undo {
        return undo(&args, journal).await;
    }

    let program = Program::new(background::own_path()?);
    let mut attach_options = vec!["--config".to_owned(), config.to_string_lossy().into()];
    // Some clients don't pass on the variables that have led here.
    if options.state_dir.is_some() || std::env::var_os("XDG_STATE_HOME").is_some() {
        attach_options.extend([
            "--state-dir".into(),
            std::path::absolute(state_folder)?.to_string_lossy().into(),
        ]);
    }
    let plan = import::plan(&import::Options {
        files: &args.files,
        config: &config,
        wrapper: Wrapper {
            program: program.lasting.clone(),
            options: attach_options,
            share: args.share,
        },
    })?;
    show(&plan);
    if journal.has_moved_servers() {
        print_stdout(
            "An earlier import has moved servers to the proxy's config. To wrap them where they were, run `import --undo`, and then `import`.",
        );
    }
    if plan.changes.is_empty() {
        // Running a newer release from a cache is how its lasting copy is upgraded.
        if program.needs_installing() && program.lasting.exists() {
            install(&program)?;
        }
        print_stdout("There is nothing to change.");
        return Ok(());
    }
    confirm(&args).await?;
    if program.needs_installing() {
        install(&program)?;
    }
    journal.import(&plan)?;
    print_stdout(
        "Done. Restart your clients. `status` shows what runs, and `import --undo` puts everything back.",
    );
    if let Ok((_, ControlReply::Status(status))) = options.ask_running(&ControlRequest::Status)
        && status.version != env!("CARGO_PKG_VERSION")
    {
        print_stdout(background::OTHER_RELEASE);
    }
    Ok(())
}

async fn undo(args: &Args, journal: Journal) -> Result<(), Exit> {
    let undoing = journal.plan_undo(&args.files)?;
    show(&undoing.plan);
    let is_needed = !undoing.plan.changes.is_empty();
    if is_needed {
        confirm(args).await?;
    }
    journal.undo(&undoing)?;
    print_stdout(match (is_needed, undoing.plan.notes.is_empty()) {
        (true, true) => "Done. Restart your clients.",
        (true, false) => "Done, but for what is noted above. Restart your clients.",
        (false, true) => "There is nothing to undo.",
        (false, false) => "Nothing was changed.",
    });
    Ok(())
}

fn install(program: &Program) -> Result<(), ImportError> {
    program.install()?;
    print_stdout(format!(
        "This program runs from a cache, so the clients get a lasting copy: {}",
        program.lasting.display()
    ));
    Ok(())
}

/// The notes come last, so that they are in view when the user is asked.
fn show(plan: &Plan) {
    for change in &plan.changes {
        for line in sanitize(&change.diff()).lines() {
            print_stdout(match line.chars().next() {
                Some('+') => style(line).green(),
                Some('-') => style(line).red(),
                _ => style(line).dim(),
            });
        }
        print_stdout("");
    }
    for note in &plan.notes {
        note.lines().for_each(|line| print_stdout(printable(line)));
    }
}

async fn confirm(args: &Args) -> Result<(), Exit> {
    match args.yes || terminal::confirm("Make these changes?").await {
        true => Ok(()),
        false => Err(Exit::Failed(
            "Nothing was changed. Give --yes to make the changes without being asked.".into(),
        )),
    }
}
