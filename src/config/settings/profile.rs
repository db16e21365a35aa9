//! The entries of `sidecar.profiles`.

use std::sync::Arc;

use super::auth::Name;
use crate::config::Globs;
use crate::config::read::reader::{Keys, Section};

/// A view for agents: which servers and tools they see, and how fast they may call.
#[derive(Clone, Default)]
pub struct Profile {
    /// The only tenant that it opens to.
    pub tenant: Option<Arc<str>>,
    pub servers: Option<Globs>,
    pub allow_tools: Option<Globs>,
    pub deny_tools: Globs,
    pub rate_limit: Option<RateLimit>,
    pub read_only: bool,
    pub max_result_chars: Option<usize>,
    pub search: bool,
    /// With `search`, the tools that are listed all the same.
    pub always_list: Globs,
    /// With `search`, whether `call_read_only_tool` is listed.
    pub read_only_calls: bool,
}

impl Profile {
    /// A profile's name becomes a segment of a URL's path.
    pub fn is_valid_name(name: &str) -> bool {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
        !name.is_empty() && name.chars().all(is_allowed)
    }

    /// Whether it may hide any tool whose name starts with `prefix`.
    pub fn restricts(&self, prefix: &str) -> bool {
        let whole_server = format!("{prefix}*");
        let allows_all = |globs: &Globs| globs.patterns().contains(&whole_server);
        self.read_only
            || self.search
            || self.deny_tools.may_match_under(prefix)
            || !self.allow_tools.as_ref().is_none_or(allows_all)
    }

    pub fn includes(&self, server: &str) -> bool {
        self.servers
            .as_ref()
            .is_none_or(|servers| servers.matches(server))
    }
}

impl Section for Profile {
    fn read(keys: &mut Keys) -> Self {
        let profile = Self {
            tenant: keys
                .get::<Name>("tenant", "The only tenant that it opens to.")
                .map(|tenant| tenant.0),
            servers: keys.get("servers", "Globs over server names. Default: all."),
            allow_tools: keys.get(
                "allowTools",
                "Globs over listed tool names: only these are served.",
            ),
            deny_tools: keys
                .get("denyTools", "Globs over listed tool names: never served.")
                .unwrap_or_default(),
            rate_limit: keys.get("rateLimit", "Tool calls for each user."),
            read_only: keys
                .get("readOnly", "Serves only the tools that are marked readOnlyHint.")
                .unwrap_or(false),
            max_result_chars: keys.get(
                "maxResultChars",
                "A longer result is cut into pages, which read_result gives.",
            ),
            search: keys
                .get("search", "Lists only search_tools and call_tool.")
                .unwrap_or(false),
            always_list: keys
                .get("alwaysList", "With search, globs over the tools that are listed all the same.")
                .unwrap_or_default(),
            read_only_calls: keys
                .get("readOnlyCalls", "With search, also lists call_read_only_tool, which clients may approve by themselves.")
                .unwrap_or(false),
        };
        for key in ["alwaysList", "readOnlyCalls"] {
            if keys.has(key) && !profile.search {
                keys.warn(key, format!("`{key}` does nothing without `search: true`"));
            }
        }
        profile
    }
}

/// How many tool calls each user of a profile may make.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RateLimit {
    pub per_second: f64,
    pub burst: usize,
}

impl Section for RateLimit {
    fn read(keys: &mut Keys) -> Self {
        let per_second: f64 = keys.require("perSecond", "The steady rate.").unwrap_or(1.0);
        let burst = keys.get(
            "burst",
            "How many calls may come at once. Default: a second's worth.",
        );
        Self {
            per_second,
            burst: burst.unwrap_or(per_second.ceil() as usize),
        }
    }
}
