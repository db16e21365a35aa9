//! Keeps each caller's latest session in the store, for the next proxy and for other replicas.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::history::Stored;
use super::{MAX_REMEMBERED, STORE_WAIT};
use crate::caller::{Owner, Users};
use crate::store::{Store, Table};
use crate::telemetry::id::SessionId;

/// Changes that nobody waits for are gathered for this long, and written together. If the proxy is
/// killed meanwhile, their callers are not told of the restart.
const GATHERING_TIME: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The rows are brought back to their limit after about this many have been written.
const TRIM_INTERVAL: usize = 1000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Row {
    pub owner: Owner,
    pub name: Arc<str>,
}

pub struct Rows {
    table: Table,
    /// A local store that can't be opened has no rows, while other proxies write to a shared one.
    is_shared: bool,
    /// A row with no session is to be removed.
    unwritten: Mutex<HashMap<Row, Option<SessionId>>>,
    changed: Notify,
    /// Held while rows are written, so that those who wait meanwhile share the next write.
    writing: tokio::sync::Mutex<()>,
}

impl Rows {
    pub fn new(store: &Store) -> Self {
        Self {
            table: store.sessions.clone(),
            is_shared: store.is_shared(),
            unwritten: Mutex::default(),
            changed: Notify::new(),
            writing: Default::default(),
        }
    }

    pub async fn read(&self, row: &Row) -> Stored {
        let found = |session: Option<_>| session.map_or(Stored::Nothing, Stored::Session);
        if let Some(&unwritten) = self.unwritten.lock().get(row) {
            return found(unwritten);
        }
        if !self.is_shared && self.table.error().is_some() {
            return Stored::Nothing;
        }
        let table = self.table.of(&row.owner);
        match timeout(STORE_WAIT, table.get::<String>(&row.name)).await {
            Ok(Ok(stored)) => found(stored.and_then(|id| SessionId::parse(&id))),
            _ => Stored::Unreadable,
        }
    }

    pub fn write(&self, row: &Row, session: Option<SessionId>) {
        let mut unwritten = self.unwritten.lock();
        if unwritten.len() < MAX_REMEMBERED as usize || unwritten.contains_key(row) {
            unwritten.insert(row.clone(), session);
            self.changed.notify_one();
        }
    }

    /// What can't be written is kept for the next time.
    pub async fn flush(&self) {
        let _turn = self.writing.lock().await;
        if self.table.error().is_some() || self.unwritten.lock().is_empty() {
            return;
        }
        let batch = self.unwritten.lock().clone();
        let records = batch
            .iter()
            .map(|(row, session)| (&row.owner, &*row.name, session.map(|id| id.to_string())));
        if let Err(error) = self.table.write_many(records).await {
            return tracing::debug!("can't store which sessions are in use: {error}");
        }
        self.unwritten
            .lock()
            .retain(|row, session| batch.get(row) != Some(session));
        // By chance and not by a count, since a proxy may stop before it has written that many.
        if fastrand::usize(..TRIM_INTERVAL) < batch.len() {
            let table = self.table.clone();
            tokio::spawn(async move { table.trim(MAX_REMEMBERED).await });
        }
    }

    pub async fn keep_flushing(&self) {
        loop {
            if self.unwritten.lock().is_empty() {
                self.changed.notified().await;
            } else {
                let _ = timeout(RETRY_INTERVAL, self.changed.notified()).await;
            }
            sleep(GATHERING_TIME).await;
            self.flush().await;
        }
    }

    pub fn forget_unwritten(&self, users: &Users) {
        let mut unwritten = self.unwritten.lock();
        unwritten.retain(|row, _| !users.include(&row.owner));
    }
}
