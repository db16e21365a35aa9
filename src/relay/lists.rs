//! What the proxy answers from its catalog: who it is, its lists, and where a name leads.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use serde_json::json;

use super::job::{Handled, RequestContext, clipped};
use crate::catalog::{Route, Server, View};
use crate::wire::{Era, Failure, Json, ListKind, Object, Reply, Revision, meta};

/// Instructions are given only once, so they are worth a wait, but not one that a client takes for a failed start.
const INSTRUCTIONS_WAIT: Duration = Duration::from_secs(2);

/// Why a name leads nowhere.
pub(super) enum RouteError {
    Unknown,
    Disabled(Arc<Server>),
    /// It could be this server's, which has no list.
    Unlisted(Arc<Server>, Failure),
}

impl RequestContext {
    pub fn view(&self) -> Arc<View> {
        self.relay.catalog.snapshot().view(&self.caller.id.profile)
    }

    /// The view once the servers that have just been started have been heard from, or `limit` has passed.
    pub async fn discovered_view(&self, limit: Duration) -> Arc<View> {
        self.relay
            .catalog
            .first_discovery(&self.view().servers, limit)
            .await;
        self.view()
    }

    /// Answers `initialize` and `server/discover`. Servers come and go, so every capability is declared.
    pub async fn introduce(&self) -> Reply {
        let view = self.discovered_view(INSTRUCTIONS_WAIT).await;
        let mut capabilities = json!({
            "tools": {"listChanged": true},
            "prompts": {"listChanged": true},
            "resources": {"listChanged": true, "subscribe": true},
            "completions": {},
            "logging": {},
            "extensions": {meta::APPS_EXTENSION: {}},
        });
        let has_tasks = |era| {
            view.servers
                .iter()
                .any(|server| server.features().tasks && server.era() == Some(era))
        };
        let (identity, mut result) = (Json::of(&crate::wire::identity()), Object::default());
        match self.caller.era() {
            Era::Modern => {
                capabilities["extensions"][meta::TASKS_EXTENSION] = json!({});
                result.set("supportedVersions", Json::of(&Revision::supported()));
                result
                    .object_or_insert(meta::META)
                    .set(meta::SERVER_INFO, identity);
            }
            Era::Legacy => {
                if self.caller.revision == Revision::Nov2025 && has_tasks(Era::Legacy) {
                    capabilities["tasks"] =
                        json!({"cancel": {}, "requests": {"tools": {"call": {}}}});
                }
                result = result
                    .with("protocolVersion", self.caller.revision.as_str())
                    .with("serverInfo", identity);
            }
        }
        result.set("capabilities", Json::of(&capabilities));
        if let Some(instructions) = view.instructions() {
            result.set("instructions", instructions.as_str());
        }
        Reply::Result(result)
    }

    pub async fn list(&self, kind: ListKind, params: &Object) -> Handled {
        if params
            .str("cursor")
            .is_some_and(|cursor| !cursor.is_empty())
        {
            return Err(Reply::invalid_params(
                "The cursor is not valid: every list has just one page.",
            ));
        }
        let view = self.own_view(kind).await;
        if kind == ListKind::Resources {
            self.relay
                .links
                .note_listed(&self.caller, &view, &self.view());
        }
        let list = view.list(kind, self.caller.era(), self.caller.tool_filter.as_deref());
        Ok(Reply::Result(Object::default().with(kind.key(), list)))
    }

    /// All that the caller is served, its private lists included.
    pub async fn own_view(&self, kind: ListKind) -> Arc<View> {
        let shared = self.discovered_view(Duration::MAX).await;
        shared
            .servers
            .iter()
            .for_each(|server| server.refresh_if_stale());
        self.relay
            .catalog
            .view_for(self.caller.requester(), kind)
            .await
    }

    /// Finds a tool or prompt. A name that isn't known yet waits for the listings that could bring it.
    pub async fn route(&self, kind: ListKind, name: &str) -> Result<Route, RouteError> {
        let view = self.view();
        let route = match view.find(kind, name) {
            Some(route)
                if route.server.config.prefix.is_some()
                    || !view.servers.iter().any(|it| it.is_awaited()) =>
            {
                route.clone()
            }
            _ => Box::pin(self.route_slowly(kind, name, &view)).await?,
        };
        let is_hidden = kind == ListKind::Tools
            && self
                .caller
                .tool_filter
                .as_ref()
                .is_some_and(|globs| !route.matches(globs));
        if is_hidden {
            Err(RouteError::Unknown)
        } else {
            Ok(route)
        }
    }

    async fn route_slowly(
        &self,
        kind: ListKind,
        name: &str,
        view: &View,
    ) -> Result<Route, RouteError> {
        let candidates = |view: &View| -> Vec<_> {
            view.servers
                .iter()
                .filter(|it| it.could_own(name))
                .cloned()
                .collect()
        };
        let servers = candidates(view);
        let mut listings: FuturesUnordered<_> = servers
            .iter()
            .filter_map(|server| server.listing_in_progress())
            .collect();
        while self.view().find(kind, name).is_none() && listings.next().await.is_some() {}
        if let Some(route) = self.view().find(kind, name) {
            // Of unprefixed servers the first in the file wins, and not the quickest to start.
            let earlier = servers.iter().take_while(|it| {
                it.name() != route.server.name() && route.server.config.prefix.is_none()
            });
            self.relay
                .catalog
                .first_discovery(&earlier.cloned().collect::<Vec<_>>(), Duration::MAX)
                .await;
            return Ok(self.view().find(kind, name).unwrap_or(route).clone());
        }
        let view = self
            .relay
            .catalog
            .view_for(self.caller.requester(), kind)
            .await;
        if let Some(route) = view.find(kind, name) {
            return Ok(route.clone());
        }
        let explain = |server: Arc<Server>| match server.is_listed() {
            true => None,
            false if !server.config.is_enabled() => server
                .config
                .prefix
                .is_some()
                .then_some(RouteError::Disabled(server)),
            false => {
                let failure = server
                    .failure()
                    .unwrap_or_else(|| Failure::unavailable("it has not listed its tools yet"));
                Some(RouteError::Unlisted(server, failure))
            }
        };
        // The longest prefix that fits is the likeliest, and an unprefixed server is blamed only if none does.
        let likeliest = candidates(&view).into_iter().max_by_key(|it| {
            (
                it.config.prefix.as_ref().map(String::len),
                !it.is_listed() && it.config.is_enabled(),
            )
        });
        Err(likeliest.and_then(explain).unwrap_or(RouteError::Unknown))
    }

    pub fn unrouted(&self, kind: ListKind, name: &str, why: &RouteError) -> Reply {
        let (what, name) = (
            if kind == ListKind::Tools {
                "tool"
            } else {
                "prompt"
            },
            clipped(name),
        );
        match why {
            RouteError::Unknown => Reply::invalid_params(format!("Unknown {what}: {name}")),
            RouteError::Disabled(server) => Reply::invalid_params(format!(
                "The {what} {name} is disabled, with its server {:?}.",
                server.name()
            )),
            RouteError::Unlisted(server, failure) => {
                let own_name = Some(server.unprefixed(name)).filter(|_| kind == ListKind::Tools);
                failure.reply(&self.method, Some(server.name()), own_name)
            }
        }
    }
}
