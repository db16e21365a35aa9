//! Which of a package's trees are in use, and how the last check went. This is the stored format.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::recipe::Contents;

const CHECK_INTERVAL: Duration = Duration::from_secs(3600);
/// A package that couldn't be installed at all is tried again sooner.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// A trial may have failed by bad luck, so the same versions get another after this long.
const REJECTION_TIME: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Record {
    pub current: Option<TreeRecord>,
    pub candidate: Option<TreeRecord>,
    pub rejected: Option<Rejection>,
    /// Why the last install has failed, if it has.
    pub failure: Option<String>,
    /// Seconds since the Unix epoch.
    pub checked_at: u64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TreeRecord {
    /// The name of its folder.
    pub id: String,
    #[serde(flatten)]
    pub contents: Contents,
    /// How long its trial took. `None` until it has passed one.
    pub trial_ms: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Rejection {
    pub version: String,
    digest: String,
    pub cause: String,
    at: u64,
}

impl Record {
    pub fn trees(&self) -> impl Iterator<Item = &TreeRecord> {
        self.current.iter().chain(&self.candidate)
    }

    /// Whether there is neither a tree nor a reason for that.
    pub fn is_blank(&self) -> bool {
        self.current.is_none() && self.failure.is_none() && self.rejected.is_none()
    }

    pub fn is_due(&self) -> bool {
        let has_nothing = self.current.is_none() && self.rejected.is_none();
        let interval = if has_nothing {
            RETRY_INTERVAL
        } else {
            CHECK_INTERVAL
        };
        self.is_blank() || !is_within(interval, self.checked_at)
    }

    /// Whether a tree with this digest would bring nothing new.
    pub fn knows(&self, digest: &str) -> bool {
        let is_rejected = |it: &Rejection| it.digest == digest && is_within(REJECTION_TIME, it.at);
        self.trees().any(|tree| tree.contents.digest == digest)
            || self.rejected.as_ref().is_some_and(is_rejected)
    }

    /// Takes a new tree. With none before it, it needn't wait for its trial.
    pub fn add(&mut self, tree: TreeRecord) {
        self.note_check(None);
        self.rejected = None;
        match self.current {
            Some(_) => self.candidate = Some(tree),
            None => (self.current, self.candidate) = (Some(tree), None),
        }
    }

    /// A check has found versions that it [knows](Self::knows).
    pub fn confirm(&mut self, digest: &str) {
        self.note_check(None);
        // A bad release may have been withdrawn.
        if (self.current.iter()).any(|tree| tree.contents.digest == digest) {
            self.rejected = None;
            self.candidate.take_if(|it| it.contents.digest != digest);
        }
    }

    pub fn note_check(&mut self, failure: Option<String>) {
        (self.failure, self.checked_at) = (failure, now());
    }

    pub fn accept(&mut self, id: &str, trial: Duration) {
        if let Some(mut tree) = self.take(id) {
            tree.trial_ms = Some(trial.as_millis() as u64);
            self.current = Some(tree);
        }
    }

    pub fn reject(&mut self, id: &str, cause: String) {
        // Another session may have passed with it meanwhile.
        let is_on_trial = self.trees().any(|it| it.id == id && it.trial_ms.is_none());
        if is_on_trial && let Some(TreeRecord { contents, .. }) = self.take(id) {
            self.current = self.current.take().or_else(|| self.candidate.take());
            self.rejected = Some(Rejection {
                version: contents.version,
                digest: contents.digest,
                cause,
                at: now(),
            });
        }
    }

    /// Gives up a tree that no longer starts. The next check installs it again.
    pub fn discard(&mut self, id: &str, cause: String) {
        if self.take(id).is_some() {
            (self.current, self.rejected) = (self.current.take().or(self.candidate.take()), None);
            self.note_check(Some(cause));
        }
    }

    fn take(&mut self, id: &str) -> Option<TreeRecord> {
        let mut places = [&mut self.candidate, &mut self.current].into_iter();
        places.find_map(|place| place.take_if(|tree| tree.id == id))
    }
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// A time far ahead counts as long ago, since the clock has been set back.
fn is_within(span: Duration, time: u64) -> bool {
    now().abs_diff(time) < span.as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(version: &str) -> TreeRecord {
        let contents = Contents {
            version: version.into(),
            digest: version.into(),
            bin: "bin".into(),
            program: None,
            settings: Default::default(),
        };
        TreeRecord {
            id: version.into(),
            contents,
            trial_ms: None,
        }
    }

    fn versions(record: &Record) -> Vec<&str> {
        record.trees().map(|tree| &*tree.id).collect()
    }

    #[test]
    fn a_rejected_release_is_known_until_it_is_withdrawn() {
        let mut record = Record::default();
        record.add(tree("1"));
        record.add(tree("2"));
        record.reject("2", "broken".into());
        record.confirm("2");
        assert!(record.knows("2") && !record.is_due());
        assert_eq!(versions(&record), ["1"]);
        record.confirm("1");
        assert!(!record.knows("2"));
    }

    #[test]
    fn a_tree_that_one_session_has_passed_with_outlasts_anothers_failure() {
        let mut record = Record::default();
        record.add(tree("1"));
        record.add(tree("2"));
        record.accept("2", Duration::ZERO);
        record.reject("2", "unlucky".into());
        assert_eq!(versions(&record), ["2"]);
    }

    #[test]
    fn a_first_trees_late_success_keeps_the_candidate() {
        let mut record = Record::default();
        record.add(tree("1"));
        record.add(tree("2"));
        record.accept("1", Duration::ZERO);
        assert_eq!(versions(&record), ["1", "2"]);
    }
}
