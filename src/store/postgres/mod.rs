//! The store in PostgreSQL, which proxies on many machines can share.
//!
//! Queries go through a small pool. One more connection, the *control connection*, hears of other
//! processes' writes, holds this process's locks, and tells whether the database can be reached.

mod calls;
mod connect;
mod control;
pub mod leases;
mod locks;
mod records;
mod schema;
mod tls;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use deadpool_postgres::{Manager, ManagerConfig, Object, Pool, PoolError};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::{Notify, watch};
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};

use self::connect::Connector;
use super::cipher::Cipher;
use super::error::{Cause, StoreError};
use super::key::RecordKey;
use super::traits::{Coordinator, LockGuard, StoreRevision};
use crate::clock;
use crate::config::StoreUrl;

/// PostgreSQL commits the writes of all connections in groups, so a few are enough.
const POOL_SIZE: usize = 8;
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

pub struct Postgres {
    connector: Connector,
    state: String,
    cipher: Cipher,
    pool: Pool,
    status: watch::Sender<Status>,
    /// The channel of the notifications about this state.
    channel: String,
    /// Tells this process's own notifications from those of others.
    sender_id: String,
    revision: Mutex<StoreRevision>,
    replicas_changed: Notify,
    /// When the control connection last failed.
    failed_at: Mutex<Option<Instant>>,
    /// The locks that this process holds or is asking for.
    locks: Arc<Mutex<HashSet<i64>>>,
}

enum Status {
    Opening,
    NeverOpened(StoreError),
    /// This is the control connection.
    Connected(Arc<Client>),
    Lost(StoreError),
}

impl Postgres {
    /// Returns after the first attempt to connect. If that has failed, more follow.
    pub async fn open(url: &StoreUrl, state: &str, cipher: Cipher) -> Arc<Self> {
        let connector = Connector::new(url);
        let manager = Manager::from_connect(
            url.connection.clone(),
            connector.clone(),
            ManagerConfig::default(),
        );
        let pool = Pool::builder(manager).max_size(POOL_SIZE).build();
        let database = Arc::new(Self {
            connector,
            state: state.into(),
            cipher,
            pool: pool.expect("a pool with no timeouts needs no runtime"),
            status: watch::Sender::new(Status::Opening),
            channel: format!("mcp_sidecar_{}", hex::encode(&Sha256::digest(state)[..16])),
            sender_id: hex::encode(crate::platform::random::<8>()),
            revision: Mutex::default(),
            replicas_changed: Notify::new(),
            failed_at: Mutex::default(),
            locks: Arc::default(),
        });
        let mut status = database.status.subscribe();
        tokio::spawn(control::stay_connected(database.clone()));
        let _ = status.changed().await;
        database
    }

    /// Fails at once while the database can't be reached, so that nobody waits for it in vain.
    fn control_connection(&self) -> Result<Arc<Client>, StoreError> {
        match &*self.status.borrow() {
            Status::Connected(client) => Ok(client.clone()),
            Status::NeverOpened(error) | Status::Lost(error) => Err(error.clone()),
            Status::Opening => Err(Cause::Timeout.into()),
        }
    }

    /// Runs one statement, which is a transaction of its own, on a connection of the pool.
    async fn query(&self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>, StoreError> {
        self.control_connection()?;
        let client = match self.while_reachable(self.pool.get()).await? {
            Ok(client) => client,
            Err(PoolError::Backend(error)) => return Err(error.into()),
            Err(error) => return Err(Cause::Postgres(error.to_string()).into()),
        };
        let query = async {
            let statement = client.prepare_cached(sql).await?;
            client.query(&statement, parameters).await
        };
        let answer = self.while_reachable(query).await;
        if answer.is_err() {
            // The next query would wait behind this one.
            drop(Object::take(client));
        }
        Ok(answer??)
    }

    /// Gives up as soon as the control connection does.
    async fn while_reachable<F: Future>(&self, work: F) -> Result<F::Output, Cause> {
        let mut status = self.status.subscribe();
        let lost = async {
            drop(
                status
                    .wait_for(|status| !matches!(status, Status::Connected(_)))
                    .await,
            )
        };
        tokio::select! {
            biased;
            done = within(QUERY_TIMEOUT, work) => done,
            () = lost => Err(Cause::Timeout),
        }
    }

    /// The payload of a notification that this process has changed something.
    fn announcement(&self, subject: &str) -> String {
        format!("{} {subject}", self.sender_id)
    }
}

async fn within<F: Future>(limit: Duration, work: F) -> Result<F::Output, Cause> {
    clock::timeout(limit, work).await.or(Err(Cause::Timeout))
}

#[async_trait]
impl Coordinator for Postgres {
    fn open_error(&self) -> Option<StoreError> {
        match &*self.status.borrow() {
            Status::NeverOpened(error) => Some(error.clone()),
            _ => None,
        }
    }

    async fn revision(&self) -> Result<StoreRevision, StoreError> {
        self.control_connection()?;
        Ok(*self.revision.lock())
    }

    async fn lock(&self, key: RecordKey) -> Result<LockGuard, StoreError> {
        Ok(Box::new(locks::acquire(self, &key).await?))
    }
}
