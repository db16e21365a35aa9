//! Reads a session's lists, and passes them on to its instance if a fresh session would list the same.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use super::Instance;
use super::session::{Reading, SETTLING_TIME, Session};
use crate::backend::RequestOptions;
use crate::catalog::lists::Lists;
use crate::catalog::offer::listing::{ListError, ListOutcome, ListPlan, is_subset};
use crate::telemetry::metrics::Phase;
use crate::wire::{Era, Failure, FailureCode, ListKind};

impl Session {
    /// Reads those of `kinds` that may have changed, or that haven't been read `since`.
    pub(in crate::catalog) async fn read(
        self: &Arc<Self>,
        instance: &Arc<Instance>,
        kinds: &[ListKind],
        since: Option<Instant>,
    ) -> Result<(), Failure> {
        let upstream = &instance.upstream;
        let config = upstream.config.load_full();
        let is_for_listing = self.is_for_listing(instance);
        let is_due = |kind| {
            let is_allowed = || {
                config.exposes(kind) && upstream.list_backoffs.lock().allows(kind, is_for_listing)
            };
            let is_wanted = match kind {
                // The other lists are kept beside the tools.
                ListKind::Tools => kinds.contains(&kind) || self.lists_for(instance).is_none(),
                _ => kinds.contains(&kind) && is_allowed(),
            };
            is_wanted
                && self
                    .read_at(instance, kind)
                    .is_none_or(|at| Some(at) < since)
        };
        let mut plan = ListPlan {
            kinds: Vec::new(),
            are_tools_awaited: instance.own_lists().is_none(),
        };
        let mut turns = Vec::new();
        for kind in ListKind::ALL.into_iter().filter(|&kind| is_due(kind)) {
            let turn = self.reading[kind as usize].lock().await;
            // Whoever had the turn before may have read it.
            if is_due(kind) {
                plan.kinds.push(kind);
                turns.push(turn);
            }
        }
        if plan.kinds.is_empty() {
            return Ok(());
        }

        let began = Instant::now();
        let announcements = self
            .state
            .lock()
            .kinds
            .each_ref()
            .map(|it| it.announcements);
        let outcome = self.ask(instance, &plan).await?;
        if is_for_listing {
            let failed: Vec<_> = outcome.failed.iter().map(|(kind, _)| *kind).collect();
            upstream
                .list_backoffs
                .lock()
                .record(&plan.kinds, &failed, self.is_lost());
        }
        let lists = self.keep(instance, &outcome, began, announcements);
        instance.follow_up(&lists).await;
        Ok(())
    }

    /// Sends the requests, within `connectTimeout`. A failure has its secrets masked.
    async fn ask(&self, instance: &Instance, plan: &ListPlan) -> Result<ListOutcome, Failure> {
        let upstream = &instance.upstream;
        let access = instance.access();
        let options = RequestOptions {
            access: access.as_ref(),
            ..RequestOptions::default()
        };
        let timeout = upstream.config.load().connect_timeout;
        let outcome = plan.read(self, options, timeout).await.map_err(|error| {
            if matches!(&error, ListError::Failed(it) if it.code == FailureCode::ToolTimeout) {
                upstream.controls.metrics.timed_out(Phase::List);
            }
            error
                .map_cause(|cause| self.redact(options, cause))
                .into_failure()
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
        let lists = instance.lists_after(shown.as_ref(), outcome, &self.negotiated, |_| true);

        // A new process that only lacks tools may be about to announce them.
        let differs_from = shown
            .as_ref()
            .filter(|it| it.listing.tools != lists.listing.tools);
        let differs_from =
            differs_from.filter(|_| earlier.is_none() && !self.is_for_listing(instance));
        if !differs_from.is_some_and(|it| is_subset(&lists.listing.tools, &it.listing.tools)) {
            let is_taken = ListKind::ALL.map(|kind| self.speaks_for(instance, kind));
            instance.publish(outcome, &self.negotiated, self.opened, |kind| {
                is_taken[kind as usize]
            });
        }
        if differs_from.is_some() {
            tokio::spawn(self.clone().read_all_when_settled(instance.clone()));
        }

        let mut state = self.state.lock();
        let reading = state
            .readings
            .entry(instance.id)
            .or_insert_with(|| Reading {
                instance: instance.clone(),
                lists: lists.clone(),
                server_ttl: None,
                marks: [None; 4],
            });
        reading.lists = lists.clone();
        reading.server_ttl = outcome.ttl.or(reading.server_ttl);
        for &(kind, _) in &outcome.lists {
            let version = announcements[kind as usize] + instance.changes_of(kind);
            reading.marks[kind as usize] = Some((began, version));
        }
        if shown.is_none_or(|shown| !Arc::ptr_eq(&shown, &lists)) {
            let owner = self.key().map(|key| key.scope.owner());
            instance.upstream.announce_to(owner.as_ref());
        }
        lists
    }

    /// A process with other tools than its instance has is another version, whose prompts may differ too.
    fn read_all_when_settled(self: Arc<Self>, instance: Arc<Instance>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            sleep(SETTLING_TIME).await;
            if !self.is_lost() {
                let _ = self
                    .read(&instance, &ListKind::ALL, Some(Instant::now()))
                    .await;
            }
        })
    }

    fn is_for_listing(&self, instance: &Instance) -> bool {
        self.key().is_some_and(|key| instance.is_listed_in(key))
    }

    /// Whether any fresh session of the instance would list the same as this one does.
    pub(super) fn speaks_for(&self, instance: &Instance, kind: ListKind) -> bool {
        let upstream = &instance.upstream;
        let connection = &upstream.connector.connection;
        let is_for_listing = self.is_for_listing(instance);
        let is_stateless = self.era() == Era::Modern && connection.remote().is_some();
        let has_diverged = self.state.lock().kinds[kind as usize].has_diverged;
        let has_own_state = (has_diverged || (kind == ListKind::Resources && self.was_called()))
            && !is_stateless
            && !(is_for_listing && upstream.is_shared());
        // Strangers have a base instance in common, so nothing of one caller's may come into it:
        // no client's roots, no sandbox's home and no resources.
        let has_owner = self.key().is_some_and(|key| key.capabilities.is_some());
        let is_personal = (has_owner || connection.is_sandboxed()) && !upstream.is_for_windows;
        let may_leak =
            instance.is_base() && !is_for_listing && (is_personal || kind == ListKind::Resources);
        Some(self.opened) >= instance.known.lock().valid_from && !has_own_state && !may_leak
    }
}
