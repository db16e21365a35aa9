//! One configured server as a snapshot has it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use serde::{Deserialize, Serialize};

use super::discovery::Discovery;
use super::listing::Listing;
use super::offer::Offer;
use super::pins::Pins;
use crate::backend::{Features, FilledEntry, ForwardedHeaders};
use crate::caller::CallerId;
use crate::config::{ConnectionConfig, EntryStatus, ServerConfig};
use crate::pool::{PauseGate, SessionKey, Upstream};
use crate::telemetry::metrics::ServerMetrics;
use crate::wire::{Era, Failure, FailureCode, Json, ListKind};

/// How many of a server's faulty items are considered for a warning in the log.
const MAX_REPORTED_FAULTS: usize = 50;

/// A server's entry and lists at one moment. Any change makes a new `Server` in a new snapshot.
#[derive(Clone)]
pub struct Server {
    pub config: Arc<ServerConfig>,
    pub metrics: Arc<ServerMetrics>,
    pub offer: Arc<Offer>,
    pub pause: Arc<PauseGate>,
    /// `None` if the server is disabled or its entry is broken.
    pub(super) discovery: Option<Arc<Discovery>>,
    pub(super) listing: Option<Arc<Listing>>,
    pub(super) pins: Option<Arc<Pins>>,
    /// Whether the server is reached and listed with each caller's own values or credentials.
    pub is_per_caller: bool,
    /// Whether this stands in for the shared server, with the lists that only some callers see.
    pub(super) is_private_copy: bool,
    /// Why the server couldn't be listed for one caller. Set only in that caller's private view.
    pub(super) private_failure: Option<Failure>,
}

/// What decides which of a server's sessions a request gets.
#[derive(Clone, Copy)]
pub struct SessionRequest<'a> {
    pub id: &'a CallerId,
    pub era: Era,
    pub capabilities: &'a Json,
    pub headers: &'a HeaderMap,
}

/// A server's condition, as it is shown to operators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ServerState {
    Disabled,
    Invalid,
    Connecting,
    Connected,
    /// The server's lists are known, but no session is open.
    Idle,
    NeedsAuth,
    Down,
}

impl Server {
    pub(super) fn new(
        config: Arc<ServerConfig>,
        metrics: Arc<ServerMetrics>,
        pause: Arc<PauseGate>,
        discovery: Option<Arc<Discovery>>,
        listing: Option<Arc<Listing>>,
        pins: Option<Arc<Pins>>,
        max_name_length: usize,
    ) -> Arc<Self> {
        let offer = listing
            .as_ref()
            .map(|listing| Offer::new(&config, listing, pins.as_deref(), max_name_length))
            .unwrap_or_default();
        let is_per_caller = listing
            .as_ref()
            .is_some_and(|listing| listing.is_per_caller(&config));
        // A tool's counters last as long as the server lists the tool, even if it is filtered out.
        // The counters with the empty name are for calls to tools that aren't listed.
        if listing.is_some() && !is_per_caller {
            let served = offer.tools.iter().map(|tool| tool.own_name.as_str());
            let listed: HashSet<&str> = served
                .chain(offer.left_out.iter().map(|item| item.name.as_str()))
                .chain([""])
                .collect();
            metrics.retain_tools(|name| listed.contains(name));
        }
        metrics.tools.set(offer.tools.len() as i64);
        Arc::new(Self {
            config,
            metrics,
            offer: Arc::new(offer),
            pause,
            discovery,
            listing,
            pins,
            is_per_caller,
            is_private_copy: false,
            private_failure: None,
        })
    }

    /// A copy of the server with another listing and pins, and an offer computed from them.
    pub(super) fn with_lists(
        &self,
        listing: Option<Arc<Listing>>,
        pins: Option<Arc<Pins>>,
        max_name_length: usize,
    ) -> Arc<Self> {
        Self::new(
            self.config.clone(),
            self.metrics.clone(),
            self.pause.clone(),
            self.discovery.clone(),
            listing,
            pins,
            max_name_length,
        )
    }

    /// A copy of the server with another entry, which must serve the same lists. This saves the
    /// cost of computing the offer again.
    pub(super) fn with_config(&self, config: Arc<ServerConfig>) -> Arc<Self> {
        Arc::new(Self {
            config,
            ..self.clone()
        })
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub fn upstream(&self) -> Option<&Arc<Upstream>> {
        Some(&self.discovery.as_ref()?.upstream)
    }

    pub(super) fn has_upstream(&self, upstream: &Arc<Upstream>) -> bool {
        self.upstream()
            .is_some_and(|own| Arc::ptr_eq(own, upstream))
    }

    pub fn session_count(&self) -> usize {
        self.upstream()
            .map_or(0, |upstream| upstream.session_count())
    }

    pub fn features(&self) -> Features {
        self.listing
            .as_ref()
            .map(|listing| listing.features)
            .unwrap_or_default()
    }

    pub fn instructions(&self) -> Option<&str> {
        self.listing.as_ref()?.instructions.as_deref()
    }

    pub fn has_resources(&self) -> bool {
        self.features().resources && self.config.exposes(ListKind::Resources)
    }

    /// Whether this only stands for a server whose lists each caller has to read for itself.
    pub fn is_placeholder(&self) -> bool {
        self.config.is_per_caller() && self.listing.as_deref() == Some(&Listing::default())
    }

    pub fn era(&self) -> Option<Era> {
        self.upstream()?.connector.known_protocol.lock().era()
    }

    /// Those of a client's headers that this server is to get.
    pub fn forwarded_headers(&self, headers: &HeaderMap) -> ForwardedHeaders {
        self.config
            .forward_headers
            .iter()
            .filter_map(|header| Some((header.clone(), headers.get(&header.name)?.clone())))
            .collect()
    }

    /// The upstream and the session key that a caller's requests to this server use.
    pub async fn session_key(
        &self,
        requester: SessionRequest<'_>,
    ) -> Result<(&Arc<Upstream>, SessionKey), Failure> {
        let upstream = self
            .upstream()
            .ok_or_else(|| Failure::unavailable("it is not enabled"))?;
        let connector = &upstream.connector;
        check_workspace_user(&connector.connection, requester.id)?;
        let entry = match connector.connection.is_per_caller() {
            true => Some(Box::pin(connector.fill(requester.id, requester.headers)).await?),
            false => None,
        };
        Ok((upstream, self.session_key_with(upstream, requester, entry)))
    }

    pub(super) fn session_key_with(
        &self,
        upstream: &Upstream,
        requester: SessionRequest<'_>,
        entry: Option<Arc<FilledEntry>>,
    ) -> SessionKey {
        let credentials = if self.is_per_caller && entry.is_none() {
            self.forwarded_headers(requester.headers)
        } else {
            ForwardedHeaders::new()
        };
        upstream.session_key(
            requester.id,
            requester.era,
            requester.capabilities,
            credentials,
            entry,
        )
    }

    /// Why the server can't be used just now, or `None` if it can.
    pub fn failure(&self) -> Option<Failure> {
        if let EntryStatus::Broken(error) = &self.config.status {
            return Some(Failure::unavailable(format!(
                "its entry is invalid: {error}"
            )));
        }
        if self.private_failure.is_some() {
            return self.private_failure.clone();
        }
        if self.is_per_caller {
            // Such a server is expected to refuse the proxy itself, so that is not a failure.
            let cause = self.upstream()?.connect_failure();
            return cause.filter(|failure| failure.code != FailureCode::AuthRequired);
        }
        self.discovery.as_ref()?.failure()
    }

    /// What operators are told is wrong with the server, if anything is.
    pub fn last_error(&self) -> Option<String> {
        let refusal = || {
            self.is_refusing_calls()
                .then(|| "its latest calls were refused with 401 Unauthorized".into())
        };
        self.failure().map(|failure| failure.cause).or_else(refusal)
    }

    fn is_refusing_calls(&self) -> bool {
        self.upstream()
            .is_some_and(|upstream| upstream.unauthorized.are_convincing())
    }

    pub fn state(&self) -> ServerState {
        match self.connection_state() {
            ServerState::Connected | ServerState::Idle if self.is_refusing_calls() => {
                ServerState::NeedsAuth
            }
            state => state,
        }
    }

    /// Refused calls don't count here. Only a call can clear them, and none comes to a proxy that
    /// isn't ready.
    pub(super) fn is_ready(&self) -> bool {
        matches!(
            self.connection_state(),
            ServerState::Connected | ServerState::Idle
        )
    }

    fn connection_state(&self) -> ServerState {
        match (&self.config.status, self.failure()) {
            (EntryStatus::Disabled, _) => ServerState::Disabled,
            (EntryStatus::Broken(_), _) => ServerState::Invalid,
            (_, Some(failure)) if failure.code == FailureCode::AuthRequired => {
                ServerState::NeedsAuth
            }
            (_, Some(_)) => ServerState::Down,
            _ if self.listing.is_none() || (self.config.required && !self.has_connected()) => {
                ServerState::Connecting
            }
            _ if self.session_count() > 0 => ServerState::Connected,
            _ => ServerState::Idle,
        }
    }

    fn has_connected(&self) -> bool {
        self.is_per_caller
            || self
                .upstream()
                .is_some_and(|upstream| upstream.start_time().is_some())
    }

    pub fn is_up(&self) -> bool {
        matches!(self.state(), ServerState::Connected | ServerState::Idle)
    }

    pub fn is_listed(&self) -> bool {
        self.listing.is_some()
    }

    /// Whether a list that the server's entry exposes was left unread in the last listing.
    pub(super) fn is_partial(&self) -> bool {
        self.listing
            .iter()
            .flat_map(|listing| &listing.unread)
            .any(|&kind| self.config.exposes(kind))
    }

    /// Strips the server's prefix from `name`. Use this only to name a tool that is in no list.
    pub fn unprefixed<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(&super::names::prefix(&self.config))
            .unwrap_or(name)
    }

    /// Whether list requests should still wait for this server's first answer.
    pub fn is_awaited(&self) -> bool {
        self.discovery
            .as_ref()
            .is_some_and(|discovery| discovery.is_awaited())
    }

    /// Waits for a listing that is under way or about to begin, for at most `connectTimeout`.
    pub async fn wait_for_pending_listing(&self) {
        // A paused server may have been given a new entry, which it can list only once it is back.
        if !self.is_listed() {
            let _ = tokio::time::timeout(self.config.call_timeout, self.pause.resumed()).await;
        }
        if let Some(discovery) = &self.discovery {
            let listed = discovery.pending_listings();
            let _ = tokio::time::timeout(self.config.connect_timeout, listed).await;
        }
    }

    /// Waits until the server's first listing has ended, whether or not it succeeded.
    pub async fn first_listing(&self) {
        if let Some(discovery) = &self.discovery {
            discovery.first_listing().await;
        }
    }

    /// Waits while the server is awaited, but only until `budget` has passed since its start.
    pub async fn first_listing_within(&self, budget: Duration) {
        if let Some(discovery) = &self.discovery
            && discovery.is_awaited()
        {
            let deadline = discovery.awaited_until.min(discovery.began + budget);
            let _ = tokio::time::timeout_at(deadline, discovery.first_listing()).await;
        }
    }

    /// Lifts the server's cool-off, and lists it again.
    pub async fn refresh(&self) {
        if let Some(discovery) = &self.discovery {
            discovery.refresh_now();
            discovery.pending_listings().await;
        }
    }

    /// Ends a pause. What has failed while the server was away must not fail the calls that waited.
    pub fn resume(&self) {
        if let Some(discovery) = &self.discovery
            && self.pause.is_paused()
        {
            discovery.upstream.lift_cool_off();
            if self.failure().is_some() {
                discovery.refresh_now();
            }
        }
        self.pause.resume();
    }

    /// The server takes its credentials again, so a cool-off for their refusal must not run on.
    pub fn recover_access(&self) {
        let was_refused = self
            .failure()
            .is_some_and(|failure| failure.code == FailureCode::AuthRequired);
        if let Some(discovery) = self.discovery.as_ref().filter(|_| was_refused) {
            discovery.refresh_now();
        }
    }

    pub fn refresh_soon(&self) {
        if let Some(discovery) = &self.discovery {
            discovery.refresh_soon();
        }
    }

    pub fn refresh_if_stale(&self) {
        if let Some(discovery) = &self.discovery {
            discovery.refresh_if_stale();
        }
    }

    /// Whether a name that isn't listed could belong to this server.
    pub fn could_own(&self, name: &str) -> bool {
        super::names::could_own(&self.config, name)
    }

    /// The current listing, if it stays valid under `config`, which it does when the connections
    /// differ at most in their credentials.
    pub(super) fn reusable_listing(&self, config: &ServerConfig) -> Option<Arc<Listing>> {
        let (old, new) = self.config.connection().zip(config.connection())?;
        if old.differs_only_in_credentials(new) {
            self.listing.clone()
        } else {
            None
        }
    }

    /// Logs the items that are left out for a fault, except those that `before` left out too.
    pub(super) fn report_left_out(&self, before: Option<&Arc<Self>>) {
        let known = before
            .map(|before| before.offer.left_out.as_slice())
            .unwrap_or_default();
        let faults = self.offer.left_out.iter().filter(|item| item.is_fault);
        for fault in faults.take(MAX_REPORTED_FAULTS) {
            if !known.contains(fault) {
                fault.report(self.name());
            }
        }
    }
}

/// Authenticated callers may be strangers to each other, so those who name no user must not end up
/// in one workspace.
fn check_workspace_user(connection: &ConnectionConfig, caller: &CallerId) -> Result<(), Failure> {
    let has_user_workspaces = connection.workspaces().is_some() && connection.is_per_user();
    let is_authenticated = caller.credential.is_some() || caller.tenant.is_some();
    if has_user_workspaces && is_authenticated && !caller.owner().is_named() {
        let cause = "it runs in each user's workspace, and this request names no user; \
            send X-Mcp-User, or give the key a `user`";
        return Err(Failure::not_sent(FailureCode::Denied, cause));
    }
    Ok(())
}

pub(super) fn find<'a>(servers: &'a [Arc<Server>], name: &str) -> Option<&'a Arc<Server>> {
    servers.iter().find(|server| server.name() == name)
}

pub(super) fn find_variant<'a>(
    servers: &'a [Arc<Server>],
    config: &ServerConfig,
) -> Option<&'a Arc<Server>> {
    servers
        .iter()
        .find(|server| server.config.is_same_variant(config))
}
