//! One configured server as a snapshot has it.

use std::collections::HashSet;
use std::sync::Arc;

use http::HeaderMap;
use serde::Serialize;

use super::discovery::Discovery;
use super::listing::Listing;
use super::offer::Offer;
use super::pins::Pins;
use crate::backend::{CallerId, Features, ForwardedHeaders};
use crate::config::{EntryStatus, ServerConfig};
use crate::pool::{SessionKey, Upstream};
use crate::telemetry::metrics::ServerMetrics;
use crate::wire::{Era, Failure, FailureCode, ListKind};

#[derive(Clone)]
pub struct Server {
    pub config: Arc<ServerConfig>,
    pub metrics: Arc<ServerMetrics>,
    pub offer: Arc<Offer>,
    /// `None` if it is disabled or its entry is broken.
    pub(super) discovery: Option<Arc<Discovery>>,
    pub(super) listing: Option<Arc<Listing>>,
    pub(super) pins: Option<Arc<Pins>>,
    /// Whether its sessions are keyed by the credentials that callers bring.
    pub is_per_caller: bool,
    /// In one caller's private view: why it couldn't be listed for that caller.
    pub(super) private_failure: Option<Failure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ServerState {
    Disabled,
    Invalid,
    Connecting,
    Connected,
    /// Listed, with no session open.
    Idle,
    NeedsAuth,
    Down,
}

impl Server {
    pub(super) fn new(
        config: Arc<ServerConfig>,
        metrics: Arc<ServerMetrics>,
        discovery: Option<Arc<Discovery>>,
        listing: Option<Arc<Listing>>,
        pins: Option<Arc<Pins>>,
        max_name_length: usize,
    ) -> Arc<Self> {
        let offer = listing
            .as_ref()
            .map(|it| Offer::new(&config, it, pins.as_deref(), max_name_length))
            .unwrap_or_default();
        let is_per_caller = listing
            .as_ref()
            .is_some_and(|listing| listing.is_per_caller(&config));
        // A counter lasts as long as the server lists its tool, filtered or not. The empty name counts the unlisted.
        if listing.is_some() && !is_per_caller {
            let served = offer.tools.iter().map(|tool| tool.own_name.as_str());
            let listed: HashSet<&str> = served
                .chain(offer.left_out.iter().map(|it| it.name.as_str()))
                .chain([""])
                .collect();
            metrics.retain_tools(|name| listed.contains(name));
        }
        metrics.tools.set(offer.tools.len() as i64);
        Arc::new(Self {
            config,
            metrics,
            offer: Arc::new(offer),
            discovery,
            listing,
            pins,
            is_per_caller,
            private_failure: None,
        })
    }

    pub(super) fn with(
        &self,
        listing: Option<Arc<Listing>>,
        pins: Option<Arc<Pins>>,
        max_name_length: usize,
    ) -> Arc<Self> {
        Self::new(
            self.config.clone(),
            self.metrics.clone(),
            self.discovery.clone(),
            listing,
            pins,
            max_name_length,
        )
    }

    /// The same server under an entry that serves the same, without the cost of working its offer out again.
    pub(super) fn under(&self, config: Arc<ServerConfig>) -> Arc<Self> {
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

    pub fn era(&self) -> Option<Era> {
        self.upstream()?.connector.speaks.lock().era()
    }

    /// Those of a client's headers that this server is to get.
    pub fn forwarded(&self, headers: &HeaderMap) -> ForwardedHeaders {
        self.config
            .forward_headers
            .iter()
            .filter_map(|it| Some((it.clone(), headers.get(&it.name)?.clone())))
            .collect()
    }

    /// Where a caller's requests to this server go.
    pub fn session_key(
        &self,
        caller: &CallerId,
        era: Era,
        headers: &HeaderMap,
    ) -> Result<(&Arc<Upstream>, SessionKey), Failure> {
        let upstream = self
            .upstream()
            .ok_or_else(|| Failure::unavailable("it is not enabled"))?;
        let credentials = if self.is_per_caller {
            self.forwarded(headers)
        } else {
            ForwardedHeaders::new()
        };
        Ok((upstream, upstream.session_key(caller, era, credentials)))
    }

    /// Why it can't be used just now, if it can't.
    pub fn failure(&self) -> Option<Failure> {
        match &self.config.status {
            EntryStatus::Broken(error) => Some(Failure::unavailable(format!(
                "its entry is invalid: {error}"
            ))),
            _ if self.private_failure.is_some() => self.private_failure.clone(),
            // That it lists nothing to the proxy itself is no fault.
            _ if self.is_per_caller => self
                .upstream()?
                .cool_off
                .lock()
                .cause()
                .filter(|it| it.code != FailureCode::AuthRequired),
            _ => self.discovery.as_ref()?.failure(),
        }
    }

    pub fn state(&self) -> ServerState {
        match (&self.config.status, self.failure()) {
            (EntryStatus::Disabled, _) => ServerState::Disabled,
            (EntryStatus::Broken(_), _) => ServerState::Invalid,
            (
                _,
                Some(Failure {
                    code: FailureCode::AuthRequired,
                    ..
                }),
            ) => ServerState::NeedsAuth,
            (_, Some(_)) => ServerState::Down,
            _ if self.listing.is_none() || (self.config.required && !self.has_connected()) => {
                ServerState::Connecting
            }
            _ if self.metrics.sessions.get() > 0 => ServerState::Connected,
            _ => ServerState::Idle,
        }
    }

    fn has_connected(&self) -> bool {
        self.is_per_caller
            || self
                .upstream()
                .is_some_and(|upstream| upstream.start_time.lock().is_some())
    }

    pub fn is_up(&self) -> bool {
        matches!(self.state(), ServerState::Connected | ServerState::Idle)
    }

    pub fn is_listed(&self) -> bool {
        self.listing.is_some()
    }

    /// Whether it is without a list that its entry would serve.
    pub(super) fn is_partial(&self) -> bool {
        self.listing
            .iter()
            .flat_map(|listing| &listing.unread)
            .any(|&kind| self.config.exposes(kind))
    }

    /// Only for naming a tool that is in no list.
    pub fn unprefixed<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(&super::names::prefix(&self.config))
            .unwrap_or(name)
    }

    pub fn is_awaited(&self) -> bool {
        self.discovery
            .as_ref()
            .is_some_and(|discovery| discovery.is_awaited())
    }

    /// Waits for the listing under way, within `connectTimeout`. `None` if there is none.
    pub fn listing_in_progress(&self) -> Option<impl Future<Output = ()> + use<'_>> {
        let discovery = self.discovery.as_ref()?;
        let listed = tokio::time::timeout(
            self.config.connect_timeout,
            discovery.listed(discovery.pending()?),
        );
        Some(async { listed.await.unwrap_or_default() })
    }

    /// Waits until its first listing has ended, however that went.
    pub async fn first_listing(&self) {
        if let Some(discovery) = &self.discovery {
            discovery.listed(1).await;
        }
    }

    /// Lifts its cool-off and lists it again. The future completes when that has ended.
    pub fn refresh(&self) -> impl Future<Output = ()> + use<> {
        let demanded = self
            .discovery
            .clone()
            .map(|discovery| (discovery.demand(), discovery));
        async {
            if let Some((number, discovery)) = demanded {
                discovery.listed(number).await;
            }
        }
    }

    pub fn refresh_if_stale(&self) {
        if let Some(discovery) = &self.discovery {
            discovery.refresh_if_stale(&self.config);
        }
    }

    /// Whether a name that isn't listed could be one of its own.
    pub fn could_own(&self, name: &str) -> bool {
        super::names::could_own(&self.config, name)
    }

    pub(super) fn list_kept_under(&self, config: &ServerConfig) -> Option<Arc<Listing>> {
        let (old, new) = self.config.connection().zip(config.connection())?;
        self.listing
            .clone()
            .filter(|_| old.differs_only_in_headers(new))
    }

    pub(super) fn report_left_out(&self, before: Option<&Arc<Self>>) {
        let known = before
            .map(|before| before.offer.left_out.as_slice())
            .unwrap_or_default();
        let faults = self.offer.left_out.iter().filter(|it| it.is_fault).take(50);
        faults
            .filter(|it| !known.contains(it))
            .for_each(|left_out| left_out.report(self.name()));
    }
}
