//! The entries of `sidecar.hooks`.

use std::time::Duration;

use http::HeaderMap;
use url::Url;

use crate::config::read::node::Node;
use crate::config::read::reader::{Context, Keys, Section, Setting};
use crate::config::read::values::{Timeout, keywords, setting};
use crate::config::{Globs, NamedHeader};

/// A service that the proxy asks about each matching tool call.
#[derive(PartialEq)]
pub struct Hook {
    pub on: HookPoint,
    pub url: Url,
    pub headers: HeaderMap,
    pub tools: Option<Globs>,
    /// What it is shown of the client's request.
    pub show_headers: Vec<NamedHeader>,
    pub show_meta: Vec<String>,
    pub timeout: Duration,
    pub on_error: OnError,
}

impl Hook {
    /// `matches` says whether the call's tool is among some globs.
    pub fn applies(&self, point: HookPoint, matches: impl FnOnce(&Globs) -> bool) -> bool {
        self.on == point && self.tools.as_ref().is_none_or(matches)
    }
}

/// When a hook is asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HookPoint {
    /// Before the call is sent.
    Call,
    /// Before its result goes to the client.
    Result,
}
keywords!(HookPoint { "call" => Call, "result" => Result });

/// What happens to a call when its hook fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnError {
    Deny,
    Allow,
}
keywords!(OnError { "deny" => Deny, "allow" => Allow });

impl Section for Option<Hook> {
    fn read(keys: &mut Keys) -> Self {
        let url = keys.require("url", "Gets a POST for each call.");
        let on = keys.get(
            "on",
            "Whether it sees the call or its result. Default: call.",
        );
        let headers = keys
            .get("headers", "Headers sent with each request to it.")
            .unwrap_or_default();
        let tools = keys.get("tools", "Globs over listed tool names. Default: all.");
        let show_headers = keys.get(
            "showHeaders",
            "Headers of the client's request that it is shown.",
        );
        let show_meta = keys.get("showMeta", "Keys of the request's _meta that it is shown.");
        let timeout = keys
            .get("timeout", "Default: 5s.")
            .map_or(Duration::from_secs(5), |Timeout(time)| time);
        let on_error = keys
            .get("onError", "What a failing hook means. Default: deny.")
            .unwrap_or(OnError::Deny);
        Some(Hook {
            on: on.unwrap_or(HookPoint::Call),
            url: url?,
            headers,
            tools,
            show_headers: show_headers.unwrap_or_default(),
            show_meta: show_meta.unwrap_or_default(),
            timeout,
            on_error,
        })
    }
}
