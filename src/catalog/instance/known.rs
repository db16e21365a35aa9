//! What is known of an instance's lists, and how a session's reading comes to be part of that.

use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::Instance;
use super::program_stamp::{self, ProgramStamp};
use crate::catalog::lists::Lists;
use crate::telemetry::metrics::Eviction;
use crate::wire::{Failure, ListKind};

/// A `ttlMs` of 0 must not turn every `tools/list` into a listing.
const SHORTEST_TTL: Duration = Duration::from_secs(1);

/// List requests have the program's files looked at no more often than this.
const PROGRAM_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Known {
    /// A caller's lists are kept by the cache, which bounds them.
    lists: Weak<Lists>,
    /// A base instance keeps its own.
    _kept: Option<Arc<Lists>>,
    pub listed_at: Option<SystemTime>,
    /// The `ttlMs` that the server gave its tools.
    pub server_ttl: Option<Duration>,
    /// Set if the lists are to be read again before anyone is shown them.
    pub is_outdated: bool,
    /// Whether the lists beside the tools have been read from this version of the server.
    pub is_complete: bool,
    /// For each kind of list, how often it has changed. A session that read it earlier reads it again.
    pub changes: [u64; 4],
    /// A session that opened before this may run an older version of the server.
    pub valid_from: Instant,
    pub program: Option<ProgramStamp>,
    program_checked_at: Option<Instant>,
    /// Why the last listing for a caller failed, and when.
    pub failure: Option<(Instant, Failure)>,
}

impl Known {
    pub fn new() -> Self {
        Self {
            lists: Weak::new(),
            _kept: None,
            listed_at: None,
            server_ttl: None,
            is_outdated: false,
            is_complete: false,
            changes: [0; 4],
            valid_from: Instant::now(),
            program: None,
            program_checked_at: None,
            failure: None,
        }
    }

    pub fn lists(&self) -> Option<Arc<Lists>> {
        self.lists.upgrade()
    }

    pub fn set_lists(&mut self, lists: &Arc<Lists>, is_kept: bool) {
        self.lists = Arc::downgrade(lists);
        self._kept = is_kept.then(|| lists.clone());
    }

    pub fn is_older_than(&self, limit: Duration) -> bool {
        let age = self.listed_at.and_then(|time| time.elapsed().ok());
        age.is_some_and(|age| age > limit)
    }

    /// Has every session read its lists again before it relies on them.
    pub fn distrust(&mut self, is_outdated: bool) {
        self.changes = self.changes.map(|count| count + 1);
        self.is_outdated |= is_outdated;
        self.failure = None;
    }
}

impl Instance {
    pub(in crate::catalog) fn own_lists(&self) -> Option<Arc<Lists>> {
        self.known.lock().lists()
    }

    /// What a caller is served who has no session with it.
    pub(in crate::catalog) fn lists(&self) -> Option<Arc<Lists>> {
        match &self.stand_in {
            Some(stand_in) if !self.has_good_lists() => stand_in.own_lists().or(self.own_lists()),
            _ => self.own_lists(),
        }
    }

    /// Whether its lists may be shown without reading them first. Those of a base instance are
    /// refreshed behind the reply, however old they are.
    pub(in crate::catalog) fn has_good_lists(&self) -> bool {
        let known = self.known.lock();
        let is_too_old = || known.is_older_than(self.upstream.config.load().catalog_ttl);
        known.lists().is_some() && !known.is_outdated && (self.is_base() || !is_too_old())
    }

    /// Whether a list that the entry exposes was left unread in the last listing.
    pub(super) fn is_partial(&self) -> bool {
        let config = self.upstream.config.load();
        let lacks_any =
            |lists: Arc<Lists>| lists.listing.unread.iter().any(|&it| config.exposes(it));
        self.own_lists().is_some_and(lacks_any)
    }

    /// How long lists are good for. The server's own wish is not worth opening a session for.
    pub(super) fn list_ttl(&self, server_ttl: Option<Duration>, has_session: bool) -> Duration {
        let configured = self.upstream.config.load().catalog_ttl;
        let wanted = server_ttl.filter(|_| has_session);
        wanted.map_or(configured, |ttl| ttl.max(SHORTEST_TTL).min(configured))
    }

    pub(super) fn changes_of(&self, kind: ListKind) -> u64 {
        self.known.lock().changes[kind as usize]
    }

    /// Like [`Self::check_program`], unless that has only just been done.
    pub(in crate::catalog) async fn check_program_if_due(&self) {
        let checked_at = self.known.lock().program_checked_at;
        if checked_at.is_some_and(|at| at.elapsed() > PROGRAM_CHECK_INTERVAL) {
            self.check_program().await;
        }
    }

    /// Notices that the server's program or script has changed. The sessions that have been called
    /// go on with the old one, and keep their lists.
    pub async fn check_program(&self) {
        let Some(command) = self.launch.as_ref().and_then(|launch| launch.command()) else {
            return;
        };
        self.known.lock().program_checked_at = Some(Instant::now());
        let stamp = program_stamp::of(command).await;
        {
            let mut known = self.known.lock();
            let before = std::mem::replace(&mut known.program, stamp);
            if before.is_none() || before == stamp {
                return;
            }
            known.valid_from = Instant::now();
            known.is_outdated = true;
            known.is_complete = false;
        }
        self.lift_cool_offs();
        self.upstream.context.pool.evict(Eviction::Config, |it| {
            let is_unused = it.connection.as_ref().is_some_and(|it| !it.was_called());
            it.server.id == self.id && it.idle.is_some() && is_unused
        });
    }
}
