//! Starts an instance's process although no call waits for it: with its window, or to replace it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Instance, InstanceKey, ProjectHold};
use crate::catalog::served::listing::Listing;
use crate::pool::{Health, LeaseKind};
use crate::telemetry::metrics::Eviction;
use crate::wire::{Failure, ListKind};

/// A wrapped server has no timeout of its own, and a person is waiting.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(120);
const REOPEN_DELAY: Duration = Duration::from_secs(1);

impl Instance {
    /// Keeps its windows' session open, if that `is_wanted` or the server may speak unasked.
    pub(in crate::catalog) fn start_if_eager(self: &Arc<Self>, is_wanted: bool) {
        let instance = self.clone();
        let project = self.upstream.hold_project().as_ref().map(Arc::downgrade);
        tokio::spawn(async move {
            instance.list(None).await;
            let speaks_unasked = instance
                .own_lists()
                .is_some_and(|it| it.listing.may_speak_unasked());
            if (is_wanted || (speaks_unasked && instance.upstream.owner.is_some()))
                && let Ok(_keeping) = instance.keeping.try_lock()
            {
                instance.keep_open(project).await;
            }
        });
    }

    /// Ends with the last window, and when the server fails to start or crashes again and again.
    async fn keep_open(self: &Arc<Self>, project: Option<Weak<ProjectHold>>) -> Option<()> {
        let request = self.request_for(self.session_key(self.scope.clone()))?;
        let pool = &self.upstream.context.pool;
        while project.as_ref().is_none_or(|it| it.strong_count() > 0) {
            let lease = pool.lease(&request, LeaseKind::KeepOpen).await.ok()?;
            let _ = lease.tools_for(self).await;
            lease.mark_called();
            lease.evicted().await;
            let end = lease.trace().end();
            drop(lease);
            // Some clients kill a server just before its window.
            if end != Some(Eviction::Restart) {
                sleep(REOPEN_DELAY).await;
            }
        }
        None
    }

    /// Equal for instances that differ only in the window that has them.
    pub(in crate::catalog) fn kind(&self) -> InstanceKey {
        InstanceKey {
            window: None,
            ..self.key.clone()
        }
    }

    /// Lists a process that is started just for that, beside those that are running.
    pub(in crate::catalog) async fn try_fresh(self: &Arc<Self>) -> Result<Arc<Listing>, Failure> {
        let key = self.session_key(self.scope.without_callers());
        let request = self
            .request_for(key.clone())
            .ok_or_else(Failure::disabled)?;
        let pool = &self.upstream.context.pool;
        let close = || pool.evict(Eviction::Requested, |it| it.key.as_ref() == Some(&key));
        close();
        self.lift_cool_offs();
        let listing = async {
            let lease = pool.lease(&request, LeaseKind::KeepOpen).await?;
            lease.read(self, &ListKind::ALL, None).await?;
            lease.lists_for(self).ok_or_else(Failure::unlisted)
        };
        let listed = timeout(TRIAL_TIMEOUT, listing).await;
        close();
        Ok(listed.map_err(|_| Failure::unlisted())??.listing.clone())
    }

    /// Takes the lists of a new version, and closes the sessions of the old one when their calls have
    /// finished. Returns how many there were.
    pub(in crate::catalog) async fn replace_sessions(self: &Arc<Self>, listing: &Listing) -> usize {
        self.check_program().await;
        let (upstream, owner) = (&self.upstream, self.scope.owner());
        let lists = (upstream.context.lists).intern(&owner, upstream.id, listing.clone());
        {
            let mut known = self.known.lock();
            known.set_lists(&lists, self.is_base());
            (known.valid_from, known.is_outdated) = (Some(Instant::now()), false);
        }
        *self.health.lock() = Health::default();
        *upstream.connector.crashes.lock() = None;
        self.record_listing();
        if self.is_base() {
            self.saver.save_in_background(self, true);
        }
        let pool = &upstream.context.pool;
        let replaced = pool.evict(Eviction::Restart, |it| it.server.id == self.id);
        self.follow_up(&lists).await;
        upstream.announce_to(self.key.owner.as_ref());
        replaced
    }
}
