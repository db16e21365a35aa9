//! Decides when an instance is listed in full, whether or not any caller has a session with it.
//!
//! Whoever needs a listing takes the instance's turn, and lists it unless the one before has. So
//! however many reasons come up, there is one listing at a time, and at most one more to follow.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::saved;
use crate::catalog::instance::{Instance, Lists, SessionRequest};
use crate::cool_off::CoolOff;
use crate::pool::LeaseKind;
use crate::scope::SessionKey;
use crate::wire::{Failure, FailureCode, ListKind};

/// What a new base instance is served with until it has been asked.
#[derive(Clone, Default)]
pub enum FirstLists {
    #[default]
    None,
    /// Those in the store, if they are for this very instance. It isn't started then.
    Saved,
    /// Those of the instance that it replaces.
    Inherited(Arc<Lists>),
}

#[derive(Default)]
pub struct Discovery {
    pub first_lists: FirstLists,
    /// Since when a listing has been wanted although there are lists, if none has begun since.
    wanted_since: Option<Instant>,
    /// Whether a task is waiting to begin that listing.
    is_scheduled: bool,
    /// Whether an operator wants it, so that it may close another session to make room.
    is_urgent: bool,
    /// Since when list requests have been waiting for lists.
    awaited_since: Option<Instant>,
    /// After a listing that has failed, unless it failed to connect to a base instance.
    pub cool_off: CoolOff,
}

impl Instance {
    /// Lists a new base instance, unless it has saved lists.
    pub(in crate::catalog) fn discover(self: &Arc<Self>, first_lists: FirstLists) {
        *self.discovery.lock() = Discovery {
            first_lists,
            awaited_since: Some(Instant::now()),
            ..Discovery::default()
        };
        let instance = self.clone();
        tokio::spawn(async move { instance.list(None).await });
    }

    /// Waits until the instance has the lists that it begins with.
    pub(in crate::catalog) async fn restored(&self) {
        if !self.restored.initialized() && self.is_base() {
            Box::pin(self.restored.get_or_init(|| self.restore())).await;
        }
    }

    async fn restore(&self) {
        self.check_program().await;
        let first_lists = self.discovery.lock().first_lists.clone();
        let found = match first_lists {
            FirstLists::None => None,
            FirstLists::Saved => saved::load(self).await,
            FirstLists::Inherited(lists) => Some((lists, None)),
        };
        let Some((lists, listed_at)) = found else {
            return;
        };
        self.known.lock().set_lists(&lists, true);
        self.known.lock().listed_at = listed_at;
        self.follow_up(&lists).await;
        let is_wanted = listed_at.is_none() || self.config().required || self.is_partial();
        let mut discovery = self.discovery.lock();
        discovery.wanted_since = discovery.wanted_since.or(is_wanted.then(Instant::now));
        (discovery.first_lists, discovery.awaited_since) = (FirstLists::None, None);
        self.upstream.announce_to(None);
    }

    /// Whether a list that the entry exposes was left unread in the last listing.
    pub(in crate::catalog::instance) fn is_partial(&self) -> bool {
        let config = self.config();
        let lists = self.own_lists();
        lists.is_some_and(|it| it.listing.unread.iter().any(|&kind| config.exposes(kind)))
    }

    /// Whether this is a key under which the instance is listed for all its callers.
    pub(in crate::catalog::instance) fn is_listed_in(&self, key: &SessionKey) -> bool {
        let is_default = self.is_base() && key.scope == self.scope;
        is_default || !key.scope.has_callers()
    }

    /// The cool-offs that keep the instance from being listed: those of connecting, and its own.
    fn cool_offs(&self) -> Vec<CoolOff> {
        let mut cool_offs = Vec::new();
        for scope in [self.scope.clone(), self.scope.without_callers()] {
            let key = self.session_key(scope);
            cool_offs.extend(self.health.lock().cool_offs(Some(&key)).cloned());
        }
        cool_offs.push(self.discovery.lock().cool_off.clone());
        cool_offs
    }

    fn cool_off_remaining(&self) -> Option<Duration> {
        self.cool_offs().iter().filter_map(CoolOff::remaining).max()
    }

    /// Why its last connect or listing failed, if it did. Other scopes' failures are their own.
    pub(in crate::catalog) fn failure(&self) -> Option<Failure> {
        self.cool_offs().iter().find_map(CoolOff::cause)
    }

    /// Whether only callers' workspaces have what the server needs to start.
    pub(in crate::catalog) fn needs_a_workspace(&self) -> bool {
        self.upstream.starts_in_workspaces.load(Ordering::Relaxed) && self.own_lists().is_none()
    }

    /// Lifts its cool-offs, and has its lists and those of its sessions read again.
    pub(in crate::catalog) fn refresh(self: &Arc<Self>) {
        self.lift_cool_offs();
        let mut known = self.known.lock();
        known.changes = known.changes.map(|count| count + 1);
        known.is_outdated |= !self.is_base();
        if self.is_base() {
            *self.upstream.list_backoffs.lock() = Default::default();
            let discovery = &mut *self.discovery.lock();
            (discovery.wanted_since, discovery.is_urgent) = (Some(Instant::now()), true);
            // A task that is scheduled already may be sleeping out the cool-off that was lifted.
            tokio::spawn(list_after_cool_off(Arc::downgrade(self)));
        }
    }

    pub(in crate::catalog) fn list_soon(self: &Arc<Self>) {
        if self.is_base() {
            let discovery = &mut *self.discovery.lock();
            discovery.wanted_since = Some(Instant::now());
            if !std::mem::replace(&mut discovery.is_scheduled, true) {
                tokio::spawn(list_after_cool_off(Arc::downgrade(self)));
            }
        }
    }

    /// Has old lists refreshed behind a client's list request.
    pub(in crate::catalog) fn list_if_stale(self: &Arc<Self>) {
        // The server's own wish is not worth opening a session for.
        let has_session = self.upstream.controls.sessions.load(Ordering::Relaxed) > 0;
        let is_old = {
            let known = self.known.lock();
            known.is_older_than(self.list_ttl(known.server_ttl.filter(|_| has_session)))
        };
        let is_stale = is_old || self.upstream.list_backoffs.lock().is_due();
        if is_stale && self.listing_lock.try_lock().is_ok() && self.cool_off_remaining().is_none() {
            self.list_soon();
        }
    }

    /// Whether it lacks lists that may yet come within `patience`.
    pub(in crate::catalog) fn is_awaited(&self, patience: Duration) -> bool {
        let since = self.discovery.lock().awaited_since;
        let is_in_time = since.is_none_or(|since| since.elapsed() < patience);
        is_in_time && !self.has_good_lists() && self.failure().is_none()
    }

    /// Waits for lists that may be shown. `patience` counts from when they were first awaited, so a
    /// slow server costs its callers only one wait.
    pub(in crate::catalog) async fn await_lists(
        self: &Arc<Self>,
        over: Option<&SessionRequest>,
        patience: Duration,
    ) {
        self.restored().await;
        if !self.has_good_lists() {
            let now = Instant::now();
            let since = *self.discovery.lock().awaited_since.get_or_insert(now);
            let _ = timeout_at(since + patience, Box::pin(self.list(over))).await;
        }
    }

    /// Waits for any listing that is under way, and makes one if that is still needed, but not
    /// during a cool-off. It is made `over` a caller's session if one is given.
    ///
    /// The listing outlasts a caller who stops waiting, and who is then told that it has come.
    pub async fn list(self: &Arc<Self>, over: Option<&SessionRequest>) {
        self.restored().await;
        let guard = self.listing_lock.clone().lock_owned().await;
        let is_wanted = self.discovery.lock().wanted_since.is_some() || !self.has_good_lists();
        if !is_wanted || self.cool_off_remaining().is_some() {
            return;
        }
        let Some(request) = over.cloned().or_else(|| self.listing_request()) else {
            return;
        };
        let retired = self.upstream.retired.clone();
        let listing = retired.run_until_cancelled_owned(self.clone().list_over(request));
        let _ = tokio::spawn(async move { (listing.await, drop(guard)) }).await;
    }

    /// A base instance is listed in the default scope's session, unless that has gone its own way.
    /// Any other session for listing is closed again in a moment.
    fn listing_request(self: &Arc<Self>) -> Option<SessionRequest> {
        let mut key = self.session_key(self.scope.clone());
        if !self.is_listed_in(&key) || self.has_unfit_session(&key) {
            key.scope = self.scope.without_callers();
        }
        self.request_for(key)
    }

    /// Asks for a session on no caller's behalf.
    pub(in crate::catalog::instance) fn request_for(
        self: &Arc<Self>,
        key: SessionKey,
    ) -> Option<SessionRequest> {
        Some(SessionRequest {
            server: self.clone(),
            key,
            launch: self.launch.clone()?,
            holders: Vec::new(),
            task_home: None,
        })
    }

    fn has_unfit_session(&self, key: &SessionKey) -> bool {
        let open = self.upstream.context.pool.connection(key);
        open.is_some_and(|session| !session.speaks_for(self, ListKind::Tools))
    }

    async fn list_over(self: Arc<Self>, request: SessionRequest) {
        let is_urgent = std::mem::take(&mut self.discovery.lock().is_urgent);
        let since = self.discovery.lock().wanted_since.take();
        let config = self.upstream.config.load_full();
        let is_needed = config.required || self.own_lists().is_none();
        let is_overdue =
            !self.has_good_lists() || self.known.lock().is_older_than(config.catalog_ttl);
        // No room is made for a second session, since the default scope's own might have to go.
        let is_second =
            self.is_base() && self.has_unfit_session(&self.session_key(self.scope.clone()));
        let kind = match (is_needed || is_urgent || is_overdue) && !is_second {
            true => LeaseKind::KeepOpen,
            false => LeaseKind::Optional,
        };
        let listed = async {
            let pool = &self.upstream.context.pool;
            let lease = pool.lease(&request, kind).await?;
            let since = since.unwrap_or_else(Instant::now);
            let read = lease.read(&self, &ListKind::ALL, Some(since)).await;
            read.inspect_err(|_| lease.request_probe())
        };
        match listed.await {
            Ok(()) => self.record_listing(),
            Err(failure) if !self.is_base() => {
                let mut discovery = self.discovery.lock();
                discovery.cool_off.fail_briefly(failure);
                discovery.awaited_since = None;
            }
            Err(failure)
                if failure.code == FailureCode::Overloaded && (is_second || !is_needed) => {}
            // The lists that it has are served, and the next call finds out if it is back.
            Err(_) if self.cool_off_remaining().is_some() => {
                if is_needed && !self.needs_a_workspace() && !self.is_direct() {
                    self.list_soon();
                }
            }
            Err(failure) => {
                tracing::warn!(server = self.name(), "can't list: {failure}");
                self.upstream.unauthorized.record(&failure);
                if !self.discovery.lock().is_urgent {
                    self.discovery.lock().cool_off.fail(failure);
                }
                self.list_soon();
            }
        }
    }

    /// A client that has this one server asks again by itself if it wants another start.
    fn is_direct(&self) -> bool {
        let owner = self.launch.as_ref().and_then(|it| it.owner.as_ref());
        owner.is_some_and(|it| it.is_direct)
    }

    pub(in crate::catalog::instance) fn record_listing(self: &Arc<Self>) {
        self.known.lock().listed_at = Some(SystemTime::now());
        let mut discovery = self.discovery.lock();
        (discovery.cool_off, discovery.awaited_since) = (CoolOff::default(), None);
        drop(discovery);
        if self.is_base() {
            self.saver.save_in_background(self, false);
            if let Some(retry_at) = self.upstream.list_backoffs.lock().next_try() {
                let instance = Arc::downgrade(self);
                tokio::spawn(async move {
                    sleep_until(retry_at).await;
                    instance.upgrade().inspect(Instance::list_if_stale)
                });
            }
        }
    }
}

/// It doesn't keep the instance alive while it waits.
fn list_after_cool_off(instance: Weak<Instance>) -> BoxFuture<'static, Option<()>> {
    Box::pin(async move {
        while let Some(delay) = { instance.upgrade()?.cool_off_remaining() } {
            sleep(delay).await;
        }
        let instance = instance.upgrade()?;
        instance.discovery.lock().is_scheduled = false;
        instance.list(None).await;
        None
    })
}
