//! How a server fares, as operators and probes see it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::catalog::entry::Entry;
use crate::config::EntryStatus;
use crate::install::InstallStatus;
use crate::wire::{Era, Failure, FailureCode, meta};

const MAX_VERSION_WIDTH: usize = 24;
const CONVINCING_FAILURES: u32 = 3;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    schemars::JsonSchema,
)]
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

impl ServerState {
    pub fn is_up(self) -> bool {
        matches!(self, Self::Connected | Self::Idle)
    }
}

impl Entry {
    /// Whether it can be listed only with a caller's own values or in a caller's own workspace.
    pub fn has_only_own_lists(&self) -> bool {
        self.config.is_template() || self.instance().is_some_and(|it| it.needs_a_workspace())
    }

    /// Over all its instances.
    pub fn session_count(&self) -> usize {
        self.controls.sessions.load(Ordering::Relaxed)
    }

    /// How many tools its base instance lists, whether or not they are served.
    pub fn tool_count(&self) -> usize {
        let lists = self.instance().and_then(|it| it.own_lists());
        lists.map_or(0, |it| it.listing.tools.len())
    }

    pub fn install_status(&self) -> Option<InstallStatus> {
        self.package()?.status()
    }

    /// That of its installed package, or else the one that the server has given in its handshake.
    pub fn version(&self) -> Option<String> {
        self.install_status().and_then(|it| it.version).or_else(|| {
            let handshake = self
                .instance()?
                .own_lists()?
                .listing
                .handshake
                .as_ref()?
                .object()?;
            let info =
                (handshake.get("serverInfo")).or(meta::get(&handshake, meta::SERVER_INFO))?;
            let version: String = info.object()?.decode("version")?;
            Some(console::truncate_str(&version, MAX_VERSION_WIDTH, "…").into())
        })
    }

    pub fn era(&self) -> Option<Era> {
        self.upstream()?.connector.known_protocol.lock().era()
    }

    /// How long the last successful connect took. `None` if there has been none.
    pub fn start_time(&self) -> Option<Duration> {
        *self.upstream()?.start_time.lock()
    }

    pub fn stderr(&self) -> Vec<String> {
        let upstream = self.upstream();
        upstream.map_or(Vec::new(), |it| it.connector.stderr.lines())
    }

    /// Why the server can't be used just now, or `None` if it can.
    pub fn failure(&self) -> Option<Failure> {
        if let EntryStatus::Broken(error) = &self.config.status {
            let cause = format!("its entry is invalid: {error}");
            return Some(Failure::unavailable(cause));
        }
        let instance = self.instance().filter(|_| !self.has_only_own_lists())?;
        instance.failure()
    }

    /// What operators are told is wrong with the server, if anything is.
    pub fn last_error(&self) -> Option<String> {
        let cause = self.failure().map(|failure| failure.cause);
        cause.or_else(|| Some(self.trouble_with_calls()?.1))
    }

    /// A server may connect and list well, and yet refuse or fail every call.
    fn trouble_with_calls(&self) -> Option<(ServerState, String)> {
        if let Some(status) = self.upstream()?.unauthorized.convincing_status() {
            let cause = format!("its latest calls were refused with {status}");
            return Some((ServerState::NeedsAuth, cause));
        }
        let failures = self.controls.metrics.failures_in_a_row();
        let cause = || format!("its last {failures} calls got no reply");
        (failures >= CONVINCING_FAILURES).then(|| (ServerState::Down, cause()))
    }

    pub fn state(&self) -> ServerState {
        let state = self.connection_state();
        let trouble = self.trouble_with_calls().filter(|_| state.is_up());
        trouble.map_or(state, |(state, _)| state)
    }

    /// Refused and failed calls don't count here, as they must not for readiness. Only a call can clear them,
    /// and none comes to a proxy that isn't ready.
    pub(in crate::catalog) fn connection_state(&self) -> ServerState {
        let is_unproven = self.config.required && self.start_time().is_none();
        let is_unlisted = self.instance().and_then(|it| it.own_lists()).is_none();
        match (&self.config.status, self.failure()) {
            (EntryStatus::Disabled, _) => ServerState::Disabled,
            (EntryStatus::Broken(_), _) => ServerState::Invalid,
            (_, Some(failure)) if failure.code == FailureCode::AuthRequired => {
                ServerState::NeedsAuth
            }
            (_, Some(_)) => ServerState::Down,
            _ if (is_unlisted || is_unproven) && !self.has_only_own_lists() => {
                ServerState::Connecting
            }
            _ if self.session_count() > 0 => ServerState::Connected,
            _ => ServerState::Idle,
        }
    }

    /// The server takes its credentials again, so a cool-off for their refusal must not run on.
    pub fn recover_access(&self) {
        let was_refused = self.connection_state() == ServerState::NeedsAuth;
        if let Some(instance) = self.instance().filter(|_| was_refused) {
            instance.refresh();
        }
    }
}
