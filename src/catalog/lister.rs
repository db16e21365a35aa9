//! One listing of one server: lease a session, read the lists, publish them and save them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::discovery::Status;
use super::listing::{ListError, ListOutcome, ListPlan, Listing};
use super::{Catalog, Server, pins};
use crate::backend::RequestOptions;
use crate::config::Pin;
use crate::pool::{Lease, LeaseKind, SessionKey, Upstream};
use crate::telemetry::metrics::Phase;
use crate::wire::{Failure, FailureCode, ListKind};

/// Unchanged lists are saved at most this often, so that a short `ttlMs` doesn't wear the disk.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

pub struct Lister {
    catalog: Arc<Catalog>,
    upstream: Arc<Upstream>,
    /// The lists beside the tools that are worth asking for.
    extras: Vec<ListKind>,
    is_urgent: bool,
    /// Whether the lists are older than `catalogTtl`.
    is_overdue: bool,
    is_due_for_saving: bool,
}

pub enum ListingEnd {
    Listed(ListingReport),
    /// The pool is full, and the lists are not worth closing another session for.
    Skipped,
    /// No session could be opened. The upstream is cooling off.
    Unreachable,
    Failed(Failure),
}

pub struct ListingReport {
    pub listed_at: SystemTime,
    pub server_ttl: Option<Duration>,
    /// The lists beside the tools that could not be read.
    pub failed: Vec<ListKind>,
    pub is_session_lost: bool,
}

impl Lister {
    pub fn new(
        catalog: &Arc<Catalog>,
        upstream: &Arc<Upstream>,
        status: &Status,
        is_urgent: bool,
    ) -> Self {
        let config = upstream.config.load();
        Self {
            catalog: catalog.clone(),
            upstream: upstream.clone(),
            extras: status.list_backoffs.worth_trying(&config),
            is_urgent,
            is_overdue: status.is_older_than(config.catalog_ttl),
            is_due_for_saving: status.listed_at.is_none() || status.is_older_than(SAVE_INTERVAL),
        }
    }

    pub async fn run(self) -> ListingEnd {
        let upstream = &self.upstream;
        let Some(server) = self.catalog.published_server(upstream) else {
            return ListingEnd::Skipped;
        };
        if server.config.is_per_caller() {
            // There is nothing to list for everyone. Each caller's lists are read again when wanted.
            self.catalog
                .private
                .forget(None, |list| list.upstream == upstream.id);
            return ListingEnd::Skipped;
        }
        let is_needed = self.is_urgent || !server.is_listed() || server.config.required;
        let kind = if is_needed || self.is_overdue {
            LeaseKind::KeepOpen
        } else {
            LeaseKind::Optional
        };
        let key = upstream.listing_session_key();
        let lease = match self.catalog.pool.lease(upstream, &key, kind).await {
            Ok(lease) => lease,
            Err(failure) if failure.code == FailureCode::Overloaded && !is_needed => {
                return ListingEnd::Skipped;
            }
            Err(failure) => return self.fail(&server, ListError::Failed(failure)).await,
        };
        let plan = ListPlan {
            extras: self.extras.clone(),
            before: server.listing.as_deref(),
            are_tools_awaited: !server.is_listed(),
        };
        let outcome = read(&lease, upstream, RequestOptions::default(), plan).await;
        drop(lease);
        match outcome {
            Ok(mut outcome) => {
                keep_only_shared_resources(&mut outcome.listing, &key, &server);
                ListingEnd::Listed(self.publish(&server, &key, outcome).await)
            }
            Err(error) => self.fail(&server, error).await,
        }
    }

    async fn publish(
        &self,
        server: &Server,
        source: &SessionKey,
        outcome: ListOutcome,
    ) -> ListingReport {
        let config = &server.config;
        let services = &self.catalog.services;
        let listed_at = SystemTime::now();
        let listing = Arc::new(outcome.listing);
        let is_new = server.listing.as_ref() != Some(&listing);
        self.upstream.record_listing(source, is_new);
        let new_pins = if config.pin == Pin::Stored && server.pins.is_none() {
            pins::load(&services.store.pins, config, Some(&listing)).await
        } else {
            None
        };
        if is_new || new_pins.is_some() {
            tracing::info!(
                server = server.name(),
                tools = listing.tools.len(),
                "listed"
            );
            self.replace_listing(listing.clone(), new_pins).await;
        }
        if (is_new || self.is_due_for_saving)
            && !listing.is_per_caller(config)
            && let Some(discovery) = &server.discovery
        {
            discovery.saver.save_in_background(
                services,
                config,
                &self.upstream.connector,
                listing,
                listed_at,
            );
        }
        ListingReport {
            listed_at,
            server_ttl: outcome.ttl_ms.map(Duration::from_millis),
            failed: outcome.failed.into_iter().map(|(kind, _)| kind).collect(),
            is_session_lost: outcome.is_session_lost,
        }
    }

    async fn fail(&self, server: &Server, error: ListError) -> ListingEnd {
        // Callers may fare better with their own credentials. An empty listing lets them try.
        let forwards_headers = !server.config.forward_headers.is_empty();
        if error.wants_credentials() && forwards_headers && !server.is_listed() {
            self.replace_listing(Arc::default(), None).await;
        }
        if self.upstream.cool_off_remaining().is_some() {
            return ListingEnd::Unreachable;
        }
        let failure = error.into_failure();
        self.upstream.unauthorized.record(&failure);
        tracing::warn!(server = server.name(), "can't list: {failure}");
        ListingEnd::Failed(failure)
    }

    async fn replace_listing(&self, listing: Arc<Listing>, new_pins: Option<Arc<pins::Pins>>) {
        let catalog = self.catalog.clone();
        let upstream = self.upstream.clone();
        let replace = move |listing| {
            catalog.replace_server(&upstream, |server, max_name_length| {
                let pins = new_pins.or(server.pins.clone());
                server.with_lists(Some(listing), pins, max_name_length)
            });
        };
        // If this fails, the server keeps the lists that it had.
        let _ = listing.offload(replace).await;
    }
}

fn keep_only_shared_resources(listing: &mut Listing, source: &SessionKey, server: &Server) {
    match &source.window {
        // These are the files of one user's workspace.
        None if !source.is_public => listing.resources.clear(),
        None => {}
        // A window's own session may have made resources since it began.
        Some(_) if !source.is_public => {
            listing.resources = server
                .listing
                .iter()
                .flat_map(|before| before.resources.clone())
                .collect();
        }
        Some(window) => {
            let folder = window.folder.to_string_lossy();
            let is_named = window.folder.parent().is_some();
            listing
                .resources
                .retain(|resource| !(is_named && resource.text().contains(&*folder)));
        }
    }
}

/// Reads a session's lists within `connectTimeout`. An error has its secrets masked.
pub async fn read(
    lease: &Lease,
    upstream: &Upstream,
    options: RequestOptions<'_>,
    plan: ListPlan<'_>,
) -> Result<ListOutcome, ListError> {
    let read = plan
        .read(lease, options, upstream.config.load().connect_timeout)
        .await;
    if let Err(ListError::Failed(Failure {
        code: FailureCode::ToolTimeout,
        ..
    })) = read
    {
        upstream.metrics.timed_out(Phase::List);
        lease.request_probe();
    }
    for (kind, failure) in read.iter().flat_map(|reading| &reading.failed) {
        let cause = lease.redact(options, &failure.cause);
        tracing::warn!(
            server = upstream.name(),
            "can't list its {}: {cause}",
            kind.key()
        );
    }
    read.map_err(|error| error.map_cause(|cause| lease.redact(options, cause)))
}
