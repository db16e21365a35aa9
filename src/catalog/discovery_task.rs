//! The task that decides when one server's lists are read.
//!
//! Events from the pool and commands from the handle raise a [`Need`]. However many of them come,
//! there is one listing at a time, and at most one more to follow.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use super::Catalog;
use super::discovery::{Command, Discovery, Status};
use super::list_backoff::ListBackoffs;
use super::lister::{Lister, ListingEnd};
use super::saved::SavedMetadata;
use crate::config::Pin;
use crate::pacer::Pacer;
use crate::pool::{Upstream, UpstreamEvent};
use crate::telemetry::metrics::Eviction;

/// The least time between listings, in which a burst of announcements comes to count as one.
const SPACING: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
enum State {
    /// No listing is wanted. At `retry_at`, a list that failed beside the tools is due again.
    Resting {
        retry_at: Option<Instant>,
    },
    /// A listing is wanted. It waits until `not_before`, and for any cool-off to end.
    Scheduled {
        not_before: Instant,
    },
    Listing,
}

/// How much the lists need to be read again, not counting a listing that is under way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    None,
    /// The lists may be out of date, but finding out is not worth starting the server for.
    WithNextSession,
    Soon,
    /// An operator has asked, so the listing may close another session to make room.
    AtOnce,
}

struct Task {
    state: State,
    need: Need,
    pacer: Pacer,
    last_ended: Option<Instant>,
    catalog: Arc<Catalog>,
    upstream: Arc<Upstream>,
    events: mpsc::UnboundedReceiver<UpstreamEvent>,
    commands: mpsc::UnboundedReceiver<Command>,
    status: watch::Sender<Status>,
}

/// Starts the task, which runs until the upstream is retired. Clients' list requests wait for the
/// server's first answer for up to `wait`.
pub fn spawn(
    catalog: &Arc<Catalog>,
    upstream: Arc<Upstream>,
    events: mpsc::UnboundedReceiver<UpstreamEvent>,
    wait: Duration,
    saved: Option<SavedMetadata>,
) -> Arc<Discovery> {
    let need = if saved.is_none() || upstream.config.load().required {
        Need::Soon
    } else {
        Need::WithNextSession
    };
    let mut status = Status::default();
    if let Some(saved) = saved {
        *upstream.connector.known_protocol.lock() = saved.protocol;
        status.listed_at = Some(saved.listed_at);
    }
    let status = watch::Sender::new(status);
    let (command_sender, commands) = mpsc::unbounded_channel();
    let discovery = Arc::new(Discovery {
        upstream: upstream.clone(),
        began: Instant::now(),
        awaited_until: Instant::now() + wait,
        delays_readiness: catalog.snapshot().is_blank,
        withheld: Mutex::default(),
        saver: Arc::default(),
        commands: command_sender,
        status: status.subscribe(),
    });
    let retired = upstream.retired.clone();
    let task = Task {
        state: State::Resting { retry_at: None },
        need,
        pacer: Pacer::new(),
        last_ended: None,
        catalog: catalog.clone(),
        upstream,
        events,
        commands,
        status,
    };
    catalog
        .services
        .spawn_vital("discovery", retired.run_until_cancelled_owned(task.run()));
    discovery
}

impl Task {
    async fn run(mut self) {
        loop {
            self.state = match self.state {
                State::Resting { retry_at } => self.rest(retry_at).await,
                State::Scheduled { not_before } => self.wait_for_turn(not_before).await,
                State::Listing => Box::pin(self.list()).await,
            };
        }
    }

    async fn rest(&mut self, retry_at: Option<Instant>) -> State {
        while self.need < Need::Soon {
            tokio::select! {
                () = self.take_input() => {}
                () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {
                    self.raise(Need::Soon);
                }
            }
        }
        let mut not_before = Instant::now();
        if self.need < Need::AtOnce
            && let Some(last_ended) = self.last_ended
        {
            not_before = (not_before + self.pacer.take_turn()).max(last_ended + SPACING);
        }
        State::Scheduled { not_before }
    }

    /// Any input may end the wait early: an urgent refresh, or a session that has opened after all.
    async fn wait_for_turn(&mut self, not_before: Instant) -> State {
        loop {
            let now = Instant::now();
            let mut turn = now + self.cool_off_remaining().unwrap_or_default();
            if self.need < Need::AtOnce {
                turn = turn.max(not_before);
            }
            if turn <= now {
                return State::Listing;
            }
            let _ = tokio::time::timeout_at(turn, self.take_input()).await;
        }
    }

    async fn list(&mut self) -> State {
        let is_urgent = self.need == Need::AtOnce;
        self.need = Need::None;
        let lister = Lister::new(
            &self.catalog,
            &self.upstream,
            &self.status.borrow(),
            is_urgent,
        );
        let mut listing = pin!(lister.run());
        let began = Instant::now();
        let end = loop {
            tokio::select! {
                biased;
                () = self.take_input() => {}
                end = &mut listing => break end,
            }
        };
        // Events that the listing itself has caused belong to it, and not to the rest after it.
        while let Ok(event) = self.events.try_recv() {
            self.on_event(event);
        }
        self.finish_listing(began, end)
    }

    fn finish_listing(&mut self, began: Instant, end: ListingEnd) -> State {
        let is_urgent_again = self.need == Need::AtOnce;
        let is_required = self.upstream.config.load().required;
        let mut need = Need::None;
        let mut retry_at = None;
        self.status.send_modify(|status| {
            match end {
                ListingEnd::Listed(report) => {
                    status.listed_at = Some(report.listed_at);
                    status.server_ttl = report.server_ttl;
                    status.cool_off = Default::default();
                    status
                        .list_backoffs
                        .record(began, &report.failed, report.is_session_lost);
                    retry_at = status.list_backoffs.next_try();
                }
                ListingEnd::Skipped => need = Need::WithNextSession,
                // The lists that it has are served, and the next call finds out if it is back.
                ListingEnd::Unreachable if status.listed_at.is_some() && !is_required => {
                    need = Need::WithNextSession;
                }
                ListingEnd::Unreachable => need = Need::Soon,
                ListingEnd::Failed(failure) => {
                    status.cool_off.fail(failure);
                    need = Need::Soon;
                }
            }
            if is_urgent_again {
                forget_failures(status);
            }
            status.listings_ended += 1;
        });
        self.raise(need);
        self.last_ended = Some(Instant::now());
        State::Resting { retry_at }
    }

    /// Waits for one event or command, and acts on it. This is cancel safe.
    ///
    /// Events come first, so that a command sees every change that was announced before it.
    async fn take_input(&mut self) {
        tokio::select! {
            biased;
            Some(event) = self.events.recv() => self.on_event(event),
            Some(command) = self.commands.recv() => self.on_command(command),
        }
    }

    fn on_event(&mut self, event: UpstreamEvent) {
        use UpstreamEvent::{ConnectFailed, Connected, ListsChanged, SessionClosed};
        let config = self.upstream.config.load();
        let is_lost = matches!(
            event,
            SessionClosed(Eviction::Disconnected | Eviction::Unresponsive)
        );
        let need = match event {
            ListsChanged => Need::Soon,
            Connected if self.need == Need::WithNextSession => Need::Soon,
            // No client comes to a proxy that isn't ready, so it must check the server by itself.
            ConnectFailed if config.required => Need::Soon,
            SessionClosed(_) if is_lost && config.required => Need::Soon,
            // The next process may be another version, which is what pins are there to notice.
            SessionClosed(_) if is_lost || config.pin != Pin::Off => Need::WithNextSession,
            Connected | ConnectFailed | SessionClosed(_) => Need::None,
        };
        self.raise(need);
    }

    fn on_command(&mut self, command: Command) {
        let is_cooling_off = self.cool_off_remaining().is_some();
        let is_listing = matches!(self.state, State::Listing);
        match command {
            Command::RefreshSoon => self.raise(Need::Soon),
            Command::RefreshIfStale => {
                if !is_listing && !is_cooling_off && self.status.borrow().is_stale(&self.upstream) {
                    self.raise(Need::Soon);
                }
            }
            Command::RefreshNow => {
                self.status.send_modify(forget_failures);
                self.raise(Need::AtOnce);
            }
            Command::CountPending(answer) if is_cooling_off => drop(answer),
            Command::CountPending(answer) => {
                let pending = u64::from(is_listing) + u64::from(self.need >= Need::Soon);
                let _ = answer.send(self.status.borrow().listings_ended + pending);
            }
        }
    }

    fn raise(&mut self, need: Need) {
        self.need = self.need.max(need);
    }

    fn cool_off_remaining(&self) -> Option<Duration> {
        let after_listing = self.status.borrow().cool_off.remaining();
        self.upstream.cool_off_remaining().max(after_listing)
    }
}

fn forget_failures(status: &mut Status) {
    status.cool_off.lift();
    status.list_backoffs = ListBackoffs::default();
}
