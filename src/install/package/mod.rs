//! One entry's package: which tree its next session runs.

mod check;
mod entry;
mod status;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

pub use self::check::Check;
pub use self::entry::is_dir_name;
use self::entry::{dir_name, recipe_of};
pub use self::status::InstallStatus;
use super::installer::Installer;
use super::package_dir::{InterimRun, PackageDir, Trees};
use super::recipe::Recipe;
use super::record::Record;
use super::tree::Tree;
use super::{Installs, own_files, unblock};
use crate::config::{Install, Program, ServerConfig};
use crate::platform::process::LaunchSpec;

/// A caller waits for a trial, so it gets this much more than `TRIAL_FACTOR` times the last one.
const TRIAL_MARGIN: Duration = Duration::from_secs(4);
const TRIAL_FACTOR: u32 = 3;
/// For a trial that a user has asked for, or that has none before it to go by.
const LONGEST_TRIAL: Duration = Duration::from_secs(60);

pub struct Package {
    installer: Installer,
    dir: Arc<PackageDir>,
    installs: Arc<Installs>,
    is_awaited: bool,
    /// Whether the launcher had a copy of its own to run, when that was last looked at.
    is_bypassed: AtomicBool,
}

pub struct PackageInputs<'a> {
    pub config: &'a ServerConfig,
    pub program: &'a Program,
    /// Says how the launcher would be started for no caller. Most programs are no launcher.
    pub launch: &'a dyn Fn() -> LaunchSpec,
    /// Whether sessions wait for the first install. Otherwise they run the launcher until then.
    pub is_awaited: bool,
}

/// How a session is to be opened.
#[derive(Default)]
pub struct Plan {
    /// What to try first.
    pub trial: Option<Trial>,
    /// `None` is the command as it is.
    pub tree: Option<Arc<Tree>>,
    /// To be kept for as long as the launcher runs, if that only stands in for the first install.
    pub interim: Option<Arc<InterimRun>>,
}

pub struct Trial {
    pub tree: Arc<Tree>,
    pub patience: Duration,
    /// The current tree, and when its server's files were handed over.
    replaces: Option<(Arc<Tree>, SystemTime)>,
}

impl Package {
    /// `None` if the entry's command is to run as it is.
    pub fn new(installs: &Arc<Installs>, inputs: PackageInputs) -> Option<Arc<Self>> {
        let (config, program) = (inputs.config, inputs.program);
        let recipe = recipe_of(program)?;
        let launch = (inputs.launch)();
        let name = dir_name(&recipe, &launch, &inputs);
        let (sandbox, secrets) = (program.sandbox.as_ref(), config.secrets.clone());
        let services = installs.services.clone();
        Some(Arc::new(Self {
            dir: installs.dir(&name, program.install == Install::Locked)?,
            installer: Installer::new(recipe, launch, sandbox, secrets, services),
            installs: installs.clone(),
            is_awaited: inputs.is_awaited,
            is_bypassed: false.into(),
        }))
    }

    fn recipe(&self) -> &Arc<Recipe> {
        &self.installer.recipe
    }

    /// The tree that is good for a session in `cwd`. This installs nothing but in the background.
    pub async fn current(self: &Arc<Self>, cwd: Option<&Path>) -> Option<Arc<Tree>> {
        self.trees(cwd).await?.current
    }

    async fn trees(self: &Arc<Self>, cwd: Option<&Path>) -> Option<Trees> {
        let (package, cwd) = (self.clone(), cwd.map(PathBuf::from));
        let looking = unblock(move || {
            let trees = package.dir.open(package.recipe()).unwrap_or_default();
            let current = trees.current.as_deref();
            let is_bypassed = package.installer.is_bypassed_in(cwd.as_deref(), current);
            package.is_bypassed.store(is_bypassed, Relaxed);
            Ok((!is_bypassed).then_some(trees))
        });
        let trees = looking.await.ok()??;
        self.check_if_due();
        Some(trees)
    }

    /// Waits for the first install, if that has never been tried.
    pub async fn install_once(self: &Arc<Self>, cwd: Option<&Path>) {
        if self.is_awaited && self.trees(cwd).await.is_some() && self.awaits_first_install() {
            self.run_check(Check::Presence, Record::is_blank).await;
        }
    }

    pub fn awaits_first_install(&self) -> bool {
        self.is_awaited && !self.is_bypassed.load(Relaxed) && self.dir.record.lock().is_blank()
    }

    /// Call [`Self::current`] first, which reads whether there is a candidate.
    pub async fn plan(self: &Arc<Self>, cwd: Option<&Path>) -> Plan {
        let has_candidate = self.dir.record.lock().candidate.is_some();
        let handed_over = match has_candidate {
            true => self.hand_over().await,
            false => None,
        };
        let Some(Trees { current, candidate }) = self.trees(cwd).await else {
            return Plan::default();
        };
        if self
            .must_run_launcher(current.as_ref().or(candidate.as_ref()))
            .await
        {
            return Plan {
                interim: Some(self.dir.join_interim_run()),
                ..Plan::default()
            };
        }
        let last_trial = current.as_ref().and_then(|it| it.record.trial_ms);
        if let Some((tree, handed_over)) = candidate.zip(handed_over) {
            let is_awaited = self.dir.is_trial_awaited.swap(false, Relaxed);
            let usual = last_trial
                .filter(|_| !is_awaited)
                .map(Duration::from_millis);
            let patience = usual.map_or(LONGEST_TRIAL, |it| it * TRIAL_FACTOR + TRIAL_MARGIN);
            let trial = Trial {
                tree,
                patience,
                replaces: current.clone().map(|it| (it, handed_over)),
            };
            return Plan {
                trial: Some(trial),
                tree: current,
                interim: None,
            };
        }
        // A first tree is held against the launcher, if the verdict can be kept.
        let is_untried = last_trial.is_none() && !self.dir.is_read_only();
        match current {
            Some(tree) if is_untried && self.may_run_launcher(&tree).await => Plan {
                trial: Some(Trial {
                    tree,
                    patience: Duration::MAX,
                    replaces: None,
                }),
                ..Plan::default()
            },
            tree => Plan {
                tree,
                ..Plan::default()
            },
        }
    }

    /// A server that the launcher still runs may yet write beside its code. All windows must see
    /// those files, so none gets the tree until then.
    async fn must_run_launcher(&self, current: Option<&Arc<Tree>>) -> bool {
        match current {
            _ if self.is_awaited => false,
            None => true,
            Some(tree) => self.dir.has_interim_run() && self.may_run_launcher(tree).await,
        }
    }

    /// A sandboxed server can't write in its tree. Nor may the proxy, since the install may have left
    /// links to anywhere in it.
    async fn hand_over(self: &Arc<Self>) -> Option<SystemTime> {
        if self.installer.is_confined() {
            return Some(SystemTime::now());
        }
        let package = self.clone();
        let handing_over = unblock(move || package.dir.hand_over(package.recipe()));
        handing_over.await.ok()?
    }

    /// Whether the launcher can stand in for a tree that doesn't start.
    pub async fn may_run_launcher(&self, tree: &Arc<Tree>) -> bool {
        let tree = tree.clone();
        let has_own_files = unblock(move || Ok(tree.has_own_files()));
        !self.dir.is_locked
            && !self.installer.is_confined()
            && has_own_files.await.is_ok_and(|has| !has)
    }

    pub async fn accept(self: &Arc<Self>, trial: &Trial, trial_time: Duration) {
        let id = trial.tree.record.id.clone();
        let accepted = self.change(move |it| it.accept(&id, trial_time)).await;
        if let Some((old, handed_over)) = trial.replaces.clone().filter(|_| accepted.is_ok()) {
            let _ = unblock(move || own_files::mark(&old.folder, handed_over)).await;
        }
    }

    /// `cause` must have its secrets masked.
    pub async fn reject(self: &Arc<Self>, trial: &Trial, cause: String) {
        let tree = trial.tree.clone();
        let (package, version) = (self.recipe().name(), &tree.record.contents.version);
        tracing::warn!(
            package,
            version,
            "the new install failed its trial: {cause}"
        );
        let id = tree.record.id.clone();
        let _ = self.change(move |it| it.reject(&id, cause)).await;
        if let Some(&(_, handed_over)) = trial.replaces.as_ref() {
            let _ = unblock(move || own_files::mark(&tree.folder, handed_over)).await;
        }
    }

    /// For a tree that has failed where the launcher then worked. `cause` is as for `reject`.
    pub async fn discard(self: &Arc<Self>, tree: &Tree, cause: &str) {
        let cause = format!("the installed copy no longer starts: {cause}");
        tracing::warn!(package = self.recipe().name(), "{cause}");
        let id = tree.record.id.clone();
        let _ = self.change(move |it| it.discard(&id, cause)).await;
    }

    async fn change(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Record) + Send + 'static,
    ) -> io::Result<()> {
        let package = self.clone();
        unblock(move || package.dir.change(package.recipe(), change)).await
    }

    pub fn is_locked(&self) -> bool {
        self.dir.is_locked
    }
}
