//! Asks the registry for a package, and makes a tree of it if that is new.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};

use super::Package;
use crate::install::package_dir::NewTree;
use crate::install::recipe::{Contents, Settings};
use crate::install::record::{Record, TreeRecord};
use crate::install::{own_files, unblock};
use crate::platform::process::LaunchSpec;
use crate::telemetry::logs::printable;

const INSTALL_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A check keeps out of the way of the start that has set it off.
const CHECK_DELAY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Check {
    /// Installs only if there is no tree.
    Presence,
    /// Makes a candidate if there are new versions.
    Update,
    /// Makes a candidate in any case, since the current tree may be damaged.
    Renewal,
}

enum Built {
    /// The digest of versions that there is no need to install.
    Known(String),
    New(TreeRecord),
}

impl Package {
    /// Has the package checked in the background, unless that has been done lately.
    pub fn check_if_due(self: &Arc<Self>) {
        let dir = &self.dir;
        let is_fixed = dir.is_locked || self.recipe().is_exact();
        let is_due = move |it: &Record| it.is_due() && (!is_fixed || it.current.is_none());
        let is_wanted = is_due(&dir.record.lock()) && !self.is_bypassed.load(Relaxed);
        if !is_wanted || dir.is_check_scheduled.swap(true, Relaxed) {
            return;
        }
        let package = self.clone();
        tokio::spawn(async move {
            sleep(CHECK_DELAY).await;
            let _guard = package.installs.in_background.acquire().await;
            if !package.dir.is_read_only() {
                package.run_check(Check::Update, is_due).await;
            }
            package.dir.is_check_scheduled.store(false, Relaxed);
        });
    }

    /// Checks the package now, for a user who has asked. `status` then has the outcome.
    pub async fn check(self: &Arc<Self>, check: Check) {
        let is_due = move |it: &Record| check != Check::Presence || it.current.is_none();
        self.run_check(check, is_due).await;
        (self.dir.is_trial_awaited).store(check == Check::Renewal, Relaxed);
    }

    /// `is_due` is asked when no one else installs. The check outlasts whoever waits for it.
    pub(super) async fn run_check(
        self: &Arc<Self>,
        check: Check,
        is_due: impl Fn(&Record) -> bool + Send + 'static,
    ) {
        let (package, services) = (self.clone(), &self.installs.services);
        let checking = async move {
            let dir = &package.dir;
            let _guard = dir.install_lock.lock().await;
            let checked = package.check_in_turn(check, is_due).await;
            *dir.fault.lock() = checked.err().map(|error| error.to_string());
            *dir.progress.lock() = None;
        };
        let checking = (services.draining.clone()).run_until_cancelled_owned(checking);
        let _ = services.tasks.spawn(checking).await;
    }

    async fn check_in_turn(
        self: &Arc<Self>,
        check: Check,
        is_due: impl Fn(&Record) -> bool,
    ) -> io::Result<()> {
        let _lock = timeout(INSTALL_TIMEOUT, self.lock_for_install()).await??;
        let package = self.clone();
        unblock(move || package.dir.open(package.recipe())).await?;
        let before = self.dir.record.lock().clone();
        if !is_due(&before) {
            return Ok(());
        }
        self.report("starting");
        let _guard = self.installs.installing.acquire().await;
        let dir = self.dir.clone();
        let new = Arc::new(unblock(move || dir.new_tree()).await?);
        let built = timeout(INSTALL_TIMEOUT, self.build(&new, check, &before)).await;
        let too_slow = |_| Err(io::Error::other("it took more than 15 minutes"));
        let (package, built) = (self.recipe().name(), built.unwrap_or_else(too_slow));
        match &built {
            Ok(Built::Known(_)) => {}
            Ok(Built::New(it)) => {
                tracing::info!(package, version = it.contents.version, "installed")
            }
            Err(error) => tracing::warn!(package, "can't install: {error}"),
        }
        // A full disk has room for the record only once the failed tree has gone.
        let _kept = matches!(built, Ok(Built::New(_))).then_some(new);
        let dir = self.dir.clone();
        let _ = unblock(move || dir.sweep(true)).await;
        let recording = self.change(move |record| match built {
            Ok(Built::Known(digest)) => record.confirm(&digest),
            Ok(Built::New(tree)) => record.add(tree),
            Err(error) => record.note_check(Some(error.to_string())),
        });
        recording.await
    }

    async fn lock_for_install(&self) -> io::Result<File> {
        loop {
            let dir = self.dir.clone();
            if let Some(lock) = unblock(move || dir.try_lock_for_install()).await? {
                return Ok(lock);
            }
            self.report("waiting for another process that installs it");
            sleep(LOCK_POLL_INTERVAL).await;
        }
    }

    async fn build(
        self: &Arc<Self>,
        new: &Arc<NewTree>,
        check: Check,
        before: &Record,
    ) -> io::Result<Built> {
        let (manager, is_update) = (self.recipe().manager, before.current.is_some());
        if !is_update {
            tracing::info!(package = self.recipe().name(), "installing");
        }
        let (package, tree) = (self.clone(), new.clone());
        let steps = unblock(move || package.installer.plan(&tree.folder, is_update)).await?;
        let settings = self.read_settings(steps.query.clone()).await?;
        for command in &steps.commands {
            let report = |line: &str| self.report(line);
            self.installer.run(command.clone(), report).await?;
            let tree = new.clone();
            let digest = unblock(move || Ok(manager.digest(&tree.folder))).await?;
            if let Some(known) = digest.filter(|it| check == Check::Update && before.knows(it)) {
                return Ok(Built::Known(known));
            }
        }
        let (recipe, tree) = (self.recipe().clone(), new.clone());
        let contents = unblock(move || {
            own_files::mark(&tree.folder, SystemTime::now())?;
            Ok(manager.inspect(&recipe, &tree.folder))
        });
        let is_runnable = |it: &Contents| it.program.is_some() || self.recipe().command.is_some();
        let contents = contents.await?.filter(is_runnable);
        let mut contents = contents.ok_or(io::Error::other("it has no one program to run"))?;
        contents.version = printable(&console::truncate_str(&contents.version, 64, "…"));
        contents.settings = settings;
        Ok(Built::New(TreeRecord {
            id: new.id.clone(),
            contents,
            trial_ms: None,
        }))
    }

    async fn read_settings(&self, query: Option<LaunchSpec>) -> io::Result<Settings> {
        let Some(query) = query else {
            return Ok(Settings::new());
        };
        let answer = self.installer.run(query, |_| {}).await?;
        let pairs = answer.lines().filter_map(|line| line.split_once('='));
        let settings = Settings::from_iter(pairs.map(|(name, it)| (name.into(), it.into())));
        if !self.recipe().has_consent && settings.get("yes").is_some_and(|it| it == "false") {
            return Err(io::Error::other("npm's setting `yes` is false; add -y"));
        }
        Ok(settings)
    }

    fn report(&self, progress: &str) {
        *self.dir.progress.lock() = Some(progress.into());
    }
}
