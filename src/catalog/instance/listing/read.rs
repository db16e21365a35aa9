//! Reads a session's lists. Its instance gets them too if a fresh session would list the same.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use crate::backend::RequestOptions;
use crate::catalog::instance::session::{Reading, SETTLING_TIME, Session};
use crate::catalog::instance::{Instance, Lists};
use crate::catalog::served::listing::{self, ListError, ListOutcome, is_subset};
use crate::telemetry::metrics::Phase;
use crate::wire::{Failure, FailureCode, ListKind};

impl Session {
    /// Reads those of `kinds` that may have changed, or that haven't been read `since`.
    pub(in crate::catalog) async fn read(
        self: &Arc<Self>,
        instance: &Arc<Instance>,
        kinds: &[ListKind],
        since: Option<Instant>,
    ) -> Result<(), Failure> {
        let backoffs = &instance.upstream.list_backoffs;
        let is_for_listing = self.is_for_listing(instance);
        let is_allowed =
            |kind| instance.config().exposes(kind) && backoffs.lock().allows(kind, is_for_listing);
        let is_due = |kind| {
            let is_wanted = match kind {
                // The other lists are kept beside the tools.
                ListKind::Tools => kinds.contains(&kind) || self.lists_for(instance).is_none(),
                _ => kinds.contains(&kind) && is_allowed(kind),
            };
            let read_at = self.read_at(instance, kind);
            is_wanted && (read_at.is_none() || read_at < since)
        };
        let (mut due, mut guards) = (Vec::new(), Vec::new());
        for kind in ListKind::ALL.into_iter().filter(|&kind| is_due(kind)) {
            let guard = self.reading[kind].lock().await;
            // Whoever had the turn before may have read it.
            if is_due(kind) {
                due.push(kind);
                guards.push(guard);
            }
        }
        if due.is_empty() {
            return Ok(());
        }

        let began = Instant::now();
        let announcements = ListKind::ALL.map(|kind| self.state.lock().kinds[kind].announcements);
        let outcome = self.ask(instance, &due).await?;
        for kind in due.into_iter().filter(|_| is_for_listing) {
            let has_failed = outcome.has_failed(kind);
            backoffs.lock().record(kind, has_failed, self.is_lost());
        }
        let lists = self.keep(instance, &outcome, began, announcements);
        instance.follow_up(&lists).await;
        Ok(())
    }

    /// Sends the requests, within `connectTimeout`. A failure has its secrets masked.
    async fn ask(&self, instance: &Instance, kinds: &[ListKind]) -> Result<ListOutcome, Failure> {
        let access = instance.access();
        let options = RequestOptions {
            access: access.as_ref(),
            ..RequestOptions::default()
        };
        let timeout = instance.config().connect_timeout;
        let are_tools_awaited = instance.own_lists().is_none();
        let read = listing::read(self, kinds, are_tools_awaited, options, timeout).await;
        let outcome = read.map_err(|error| {
            if matches!(&error, ListError::Failed(it) if it.code == FailureCode::ToolTimeout) {
                instance.upstream.controls.metrics.timed_out(Phase::List);
            }
            let masked = error.map_cause(|cause| self.redact(options, cause));
            masked.into_failure()
        })?;
        for (kind, failure) in &outcome.failed {
            let (server, cause) = (instance.name(), self.redact(options, &failure.cause));
            tracing::warn!(server, "can't list its {}: {cause}", kind.key());
        }
        Ok(outcome)
    }

    /// Keeps what was read from `began` on, and wakes those who see a change.
    fn keep(
        self: &Arc<Self>,
        instance: &Arc<Instance>,
        outcome: &ListOutcome,
        began: Instant,
        announcements: [u64; 4],
    ) -> Arc<Lists> {
        let earlier = self.lists_for(instance);
        let shown = earlier.clone().or_else(|| instance.lists());
        let lists = instance.lists_after(shown.as_ref(), outcome, [true; 4]);

        // A window's one session both lists and serves calls.
        let is_for_calls = !self.is_for_listing(instance)
            || (instance.upstream.is_for_windows && instance.has_good_lists());
        let is_new_process = earlier.is_none() && is_for_calls;
        let tools = &lists.listing.tools;
        let expected = shown.as_ref().map(|it| &it.listing.tools);
        let unmet = expected.filter(|expected| is_new_process && *expected != tools);
        // A new process that only lacks tools may be about to announce them.
        if !unmet.is_some_and(|expected| is_subset(tools, expected)) {
            let is_taken = ListKind::ALL.map(|kind| self.speaks_for(instance, kind));
            instance.publish(outcome, self.opened, is_taken);
        }
        if unmet.is_some() {
            tokio::spawn(self.clone().read_all_when_settled(instance.clone()));
        }

        self.remember(instance, &lists, outcome, began, announcements);
        if shown.is_none_or(|shown| !Arc::ptr_eq(&shown, &lists)) {
            self.announce_change(instance);
        }
        lists
    }

    /// Makes `lists` the session's own for this instance, and marks those that were read.
    fn remember(
        &self,
        instance: &Arc<Instance>,
        lists: &Arc<Lists>,
        outcome: &ListOutcome,
        began: Instant,
        announcements: [u64; 4],
    ) {
        let readings = &mut self.state.lock().readings;
        let earlier = readings.get(&instance.id);
        let mut reading = Reading {
            instance: instance.clone(),
            lists: lists.clone(),
            server_ttl: outcome.ttl.or(earlier.and_then(|it| it.server_ttl)),
            marks: earlier.map_or([None; 4], |it| it.marks),
        };
        for kind in ListKind::ALL {
            if outcome.lists[kind].is_some() {
                let version = announcements[kind] + instance.changes_of(kind);
                reading.marks[kind] = Some((began, version));
            }
        }
        // A stream that was opened with a user's earlier token must hear of the change too.
        let old = earlier.map(|it| it.lists.listing.clone());
        let replaced = old.filter(|old| old.tools != lists.listing.tools);
        for (_, other) in readings.iter_mut() {
            if replaced
                .iter()
                .any(|old| old.tools == other.lists.listing.tools)
            {
                (other.lists, other.marks) = (lists.clone(), [None; 4]);
            }
        }
        readings.insert(instance.id, reading);
    }

    /// A process with unexpected tools is another version, whose other lists may differ too.
    fn read_all_when_settled(self: Arc<Self>, instance: Arc<Instance>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            sleep(SETTLING_TIME).await;
            if !self.is_lost() {
                let since = Some(Instant::now());
                let _ = self.read(&instance, &ListKind::ALL, since).await;
            }
        })
    }

    pub(in crate::catalog::instance) fn is_for_listing(&self, instance: &Instance) -> bool {
        self.key().is_some_and(|key| instance.is_listed_in(key))
    }

    /// Whether any fresh session of the instance would list the same as this one does.
    pub(in crate::catalog::instance) fn speaks_for(
        &self,
        instance: &Instance,
        kind: ListKind,
    ) -> bool {
        let (upstream, connection) = (&instance.upstream, instance.connection());
        let is_for_listing = self.is_for_listing(instance);
        let has_diverged = self.state.lock().kinds[kind].has_diverged;
        let has_own_state = (has_diverged || (kind == ListKind::Resources && self.was_called()))
            && instance.keeps_state_in(self)
            && !(is_for_listing && upstream.is_shared());
        // Strangers have a base instance in common, so nothing of one caller's may come into it:
        // no client's roots, no sandbox's home and no resources.
        let has_owner = self.key().is_some_and(|key| key.capabilities.is_some());
        let is_personal = has_owner || (connection.is_sandboxed() && !upstream.is_for_windows);
        let may_leak =
            instance.is_base() && !is_for_listing && (is_personal || kind == ListKind::Resources);
        Some(self.opened) >= instance.known.lock().valid_from && !has_own_state && !may_leak
    }
}
