//! Remembers which session each caller has used with each server, so that none is ever replaced
//! without her being told.
//!
//! It goes by what the caller meets: a call on a session that is new to her, after she has used
//! another. So it doesn't matter how the old one was lost, or whether it was in this process.

mod history;
mod identity;
mod rows;

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::quality::RandomState;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::timeout;

pub use self::history::Loss;
use self::history::{History, Stored};
use self::identity::Identity;
use self::rows::{Row, Rows};
use super::client::Caller;
use crate::caller::{UserData, Users};
use crate::catalog::{Binding, Lease};
use crate::fairness::FairCache;
use crate::pool::Holder;
use crate::services::Services;
use crate::telemetry::id::SessionId;

/// Pairs of a caller and a server, in memory and again in the store.
const MAX_REMEMBERED: u32 = 20_000;

/// How long a call waits for a store that is slow.
pub const STORE_WAIT: Duration = Duration::from_secs(1);

pub struct Resets {
    /// By a hash of the [`Identity`].
    records: Mutex<FairCache<u64, Arc<Record>>>,
    hasher: RandomState,
    /// Counts the times that callers may have been served by another replica.
    epoch: AtomicU64,
    rows: Arc<Rows>,
    services: Arc<Services>,
}

/// What is known of one caller and one server.
pub struct Record {
    history: Mutex<History>,
    /// The epoch in which the history was last checked against the row.
    checked_in: AtomicU64,
    /// Set for a caller who can be recognised after a restart.
    row: Option<Row>,
    /// Set for a caller who ends with her client or window.
    client: Option<Holder>,
}

impl Record {
    /// Returns the loss that the caller has yet to be told of. If she `is_listening`, she counts as
    /// told from now on.
    pub fn untold(&self, is_listening: bool) -> Option<Loss> {
        let mut history = self.history.lock();
        match is_listening {
            true => history.tell(),
            false => history.untold(),
        }
    }
}

/// One call's use of a session.
pub struct SessionUse {
    pub record: Arc<Record>,
    session: SessionId,
    rows: Arc<Rows>,
    saving: Option<JoinHandle<()>>,
}

impl Resets {
    pub fn new(services: Arc<Services>) -> Self {
        Self {
            records: Mutex::new(FairCache::new(MAX_REMEMBERED as usize)),
            hasher: RandomState::default(),
            epoch: 1.into(),
            rows: Arc::new(Rows::new(&services.store)),
            services,
        }
    }

    /// Notes that a call is about to be sent on this session.
    pub async fn enter(&self, caller: &Caller, binding: &Binding, lease: &Lease) -> SessionUse {
        let (identity, session) = (Identity::of(caller, binding), lease.trace());
        let record = self.find_or_make(caller, &identity);
        let epoch = self.epoch.load(Relaxed);
        let stored = match &record.row {
            Some(row) if record.checked_in.load(Relaxed) < epoch => {
                Box::pin(self.rows.read(row)).await
            }
            _ => Stored::Nothing,
        };
        let arrival = {
            let mut history = record.history.lock();
            // Another of her calls may have been quicker.
            match record.checked_in.fetch_max(epoch, Relaxed) < epoch {
                true => history.enter(session, stored),
                false => history.enter(session, Stored::Nothing),
            }
        };
        if arrival.has_lost_state {
            binding.entry.controls.metrics.resets.inc();
        }
        let mut session_use = SessionUse {
            record,
            session: session.id,
            rows: self.rows.clone(),
            saving: None,
        };
        if arrival.is_first
            && let Some(row) = &session_use.record.row
        {
            self.rows.write(row, Some(session.id));
            // On a session that is in use, it waits only where a new caller costs a query anyway.
            if !lease.was_called() || self.services.store.is_shared() {
                let rows = self.rows.clone();
                session_use.saving = Some(tokio::spawn(async move { rows.flush().await }));
            }
        }
        session_use
    }

    fn find_or_make(&self, caller: &Caller, identity: &Identity) -> Arc<Record> {
        let (owner, key) = (&identity.owner, self.hasher.hash_one(identity));
        let mut records = self.records.lock();
        if let Some(record) = records.get(owner, &key) {
            return record.clone();
        }
        let client = caller.client.as_ref().filter(|_| identity.is_one_clients());
        let record = Arc::new(Record {
            history: Mutex::default(),
            checked_in: 0.into(),
            row: identity.row(caller),
            client: client.map(|client| client.holder.clone()),
        });
        records.insert(owner, key, record.clone(), 1);
        record
    }

    /// Has each caller's row read again, since she may have used a session elsewhere meanwhile.
    pub fn distrust_memory(&self) {
        self.epoch.fetch_add(1, Relaxed);
    }

    pub fn find(&self, caller: &Caller, binding: &Binding) -> Option<Arc<Record>> {
        let identity = Identity::of(caller, binding);
        let key = self.hasher.hash_one(&identity);
        self.records.lock().get(&identity.owner, &key).cloned()
    }

    /// Writes to the store, shortly after each change.
    pub async fn keep_saving(&self) {
        self.rows.keep_flushing().await;
    }

    /// Writes what has yet to be written.
    pub async fn save(&self) {
        let _ = timeout(STORE_WAIT, self.rows.flush()).await;
    }
}

impl UserData for Resets {
    fn forget(&self, users: &Users) {
        self.records.lock().forget(users);
        self.rows.forget_unwritten(users);
    }

    /// Forgets the sessions that were closed on request, and the clients that have left.
    fn sweep(&self) {
        // A drain sends the windows away, and they will be back.
        if self.services.draining.is_cancelled() {
            return;
        }
        self.records.lock().retain(|_, record| {
            let has_left = record.client.as_ref().is_some_and(Holder::has_left);
            let is_over = record.history.lock().forget_if_closed() || has_left;
            if let Some(row) = record.row.as_ref().filter(|_| is_over) {
                self.rows.write(row, None);
            }
            !has_left
        });
    }
}

impl SessionUse {
    /// The loss that the caller couldn't know of when she made a call that `began` then. Calls that
    /// were made together are so refused together.
    pub fn loss_unknown_at(&self, began: Option<Instant>) -> Option<Loss> {
        self.record.history.lock().loss_unknown_at(began)
    }

    /// The call was refused because of the loss, which tells the caller of it.
    pub fn refused(self) {
        self.record.history.lock().tell();
        self.not_sent();
    }

    /// The call has left nothing in the session.
    pub fn not_sent(self) {
        self.change(|history| history.take_back(self.session));
    }

    /// The session was lost during the call, whose failure says so.
    pub fn went_down(self) {
        self.change(|history| history.went_down(self.session));
    }

    fn change(&self, change: impl FnOnce(&mut History)) {
        let mut history = self.record.history.lock();
        change(&mut history);
        if let Some(row) = self.record.row.as_ref().filter(|_| history.is_blank()) {
            self.rows.write(row, None);
        }
    }

    /// Waits until the next proxy would know of the session, if this one were killed.
    pub async fn saved(self) {
        if let Some(saving) = self.saving {
            let _ = timeout(STORE_WAIT, saving).await;
        }
    }
}
