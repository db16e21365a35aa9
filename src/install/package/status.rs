//! How a package's install fares.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::Package;
use crate::install::record::TreeRecord;

/// What operators are shown.
#[derive(Clone, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct InstallStatus {
    pub package: String,
    /// `None` while the command runs as it is.
    pub version: Option<String>,
    /// The version that the next session will try.
    pub next_version: Option<String>,
    /// What the installer is doing, while it runs.
    pub progress: Option<String>,
    pub problem: Option<String>,
}

impl InstallStatus {
    pub fn activity(&self) -> Option<String> {
        let progress = self.progress.as_ref()?;
        Some(format!("installing {}: {progress}", self.package))
    }

    pub fn remark(self) -> Option<String> {
        self.activity().or(self.problem)
    }
}

impl Package {
    /// Like [`Self::status`], but looks at the disk first.
    pub async fn read_status(self: &Arc<Self>) -> Option<InstallStatus> {
        self.trees(self.installer.folder()).await?;
        self.status()
    }

    /// `None` if the launcher has a copy of its own to run.
    pub fn status(&self) -> Option<InstallStatus> {
        let record = self.dir.record.lock().clone();
        let version_of = |tree: &TreeRecord| tree.contents.version.clone();
        let version = record.current.as_ref().map(version_of);
        let (task, fallback) = match &version {
            Some(version) => ("updated", format!("version {version} stays")),
            None => ("installed", "its command runs as it is".into()),
        };
        let failure = self.dir.fault.lock().clone().or(record.failure);
        let failure = failure.map(|cause| format!("it can't be {task}, so {fallback}: {cause}"));
        let rejection = record.rejected.map(|it| {
            let (new, cause) = (it.version, it.cause);
            match Some(&new) == version.as_ref() {
                true => format!(
                    "a newer install failed its trial, so the last good one of {new} stays: {cause}"
                ),
                false => format!("version {new} failed its trial, so {fallback}: {cause}"),
            }
        });
        (!self.is_bypassed.load(Relaxed)).then(|| InstallStatus {
            package: self.recipe().name().into(),
            version,
            next_version: record.candidate.as_ref().map(version_of),
            progress: self.dir.progress.lock().clone(),
            problem: failure.or(rejection),
        })
    }
}
