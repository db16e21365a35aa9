//! Whom one request is from, and what they have declared.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;

use super::known::KnownClient;
use super::state::Client;
use crate::caller::CallerId;
use crate::catalog::{Binding, Requester, Route, Snapshot, ToolFilter};
use crate::wire::meta::{self, LogLevel};
use crate::wire::{Era, Hello, Json, Object, Revision};

pub struct Caller {
    pub id: CallerId,
    pub revision: Revision,
    pub capabilities: Json,
    /// The least severe log messages that the caller wants.
    pub log_level: Option<LogLevel>,
    /// `None` for a modern request over HTTP, which stands alone.
    pub client: Option<Arc<Client>>,
    pub hello: Option<Arc<Hello>>,
    /// The globs in `X-Mcp-Tools`, with which a caller hides some of its profile's tools.
    pub tool_filter: Option<Arc<ToolFilter>>,
    pub headers: HeaderMap,
    /// Whether it is an operator, who tries a tool through the admin API.
    pub is_trial: bool,
}

impl Caller {
    /// No other transport has headers.
    pub fn is_over_http(&self) -> bool {
        !self.headers.is_empty()
    }

    pub fn era(&self) -> Era {
        self.revision.era()
    }

    pub fn requester(&self) -> Requester<'_> {
        Requester {
            id: &self.id,
            era: self.era(),
            capabilities: &self.capabilities,
            headers: &self.headers,
            client: self.client.as_ref().map(|client| &client.holder),
            hello: self.hello.as_ref(),
        }
    }

    /// Whether it has started its one server as far as it knows, and so waits for that by its own rules.
    pub fn waits_for_its_server(&self) -> bool {
        self.id.window.is_some() && self.id.only_server.is_some()
    }

    /// How long the caller waits for its handshake and lists, if it is known to give up.
    pub fn longest_wait(&self, params: &Object) -> Option<Duration> {
        // A client waits for one server by its own rules, as it would if it had started that itself.
        if self.id.only_server.is_some() {
            return None;
        }
        self.known_as(params)?.longest_wait
    }

    /// Whether the model may never see a notice that is added to a result.
    pub fn hides_notices(&self, params: &Object) -> bool {
        self.known_as(params).is_some_and(|it| it.hides_notices)
    }

    fn known_as(&self, params: &Object) -> Option<&'static KnownClient> {
        match meta::get(params, meta::CLIENT_INFO) {
            Some(client_info) => KnownClient::of(&client_info),
            None => self.client.as_ref()?.known_as(),
        }
    }

    /// See [`Snapshot::bind_direct`].
    pub async fn bind_direct(&self, snapshot: &Snapshot) -> Option<Binding> {
        let binding = snapshot.bind_direct(self.requester()).await;
        binding.filter(|_| self.tool_filter.is_none())
    }

    pub fn may_see_tool(&self, route: &Route) -> bool {
        let filter = self.tool_filter.as_ref();
        filter.is_none_or(|filter| route.passes(filter))
    }

    /// Whether the caller wants this log message. A modern caller wants none unless it names a
    /// level.
    pub fn wants_log(&self, params: &Object) -> bool {
        let Some(least) = self.log_level else {
            return self.era() == Era::Legacy;
        };
        let level: Option<LogLevel> = params.decode("level");
        level.is_none_or(|level| level >= least)
    }
}
