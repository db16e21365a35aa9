//! The store in PostgreSQL, which proxies on many machines can share.
//!
//! Queries go through a small pool. One more connection, the *control connection*, tells whether
//! the database can be reached, and runs the few queries that must never wait for the pool. Nothing
//! is kept in a connection's session, so any connection pooler can be in between.

mod calls;
mod changes;
mod connect;
mod control;
pub mod leases;
mod locks;
mod records;
mod schema;
mod statement;
mod tls;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use deadpool_postgres::{Manager, ManagerConfig, Object, Pool, PoolError};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, Config, Row};

use self::connect::Connector;
use self::control::SILENCE_LIMIT;
#[cfg(test)]
pub use self::schema::FORMAT_2;
use self::statement::Parameters;
use super::cipher::Cipher;
use super::error::{Cause, StoreError};
use super::key::RecordKey;
use super::traits::{Coordinator, LockGuard};
use crate::clock;
use crate::config::StoreUrl;

/// PostgreSQL commits the writes of all connections in groups, so a few are enough.
const POOL_SIZE: usize = 8;
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Postgres {
    connector: Connector,
    state: String,
    cipher: Cipher,
    pool: Pool,
    status: watch::Sender<Status>,
    /// When the control connection last failed.
    failed_at: Mutex<Option<Instant>>,
    /// For the tasks that hold locks.
    this: Weak<Self>,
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
        let manager =
            Manager::from_connect(Config::new(), connector.clone(), ManagerConfig::default());
        let pool = Pool::builder(manager).max_size(POOL_SIZE).build();
        let database = Arc::new_cyclic(|this| Self {
            connector,
            state: state.into(),
            cipher,
            pool: pool.expect("a pool with no timeouts needs no runtime"),
            status: watch::Sender::new(Status::Opening),
            failed_at: Mutex::default(),
            this: this.clone(),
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
        let connection: &Client = &client;
        let query = statement::run(connection, sql, parameters);
        let answer = self.while_reachable(query).await;
        if answer.is_err() {
            // The next query would wait behind this one.
            drop(Object::take(client));
        }
        Ok(answer??)
    }

    /// Runs a query whose rows have one column.
    async fn column<T: FromSqlOwned>(
        &self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<T>, StoreError> {
        let rows = self.query(sql, parameters).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// Uses the control connection, so that a busy pool can't cost a replica its lease, or keep a
    /// change from it.
    async fn query_promptly(
        &self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<Row>, StoreError> {
        let client = self.control_connection()?;
        Ok(within(SILENCE_LIMIT, statement::run(&*client, sql, parameters)).await??)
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

    async fn lock(&self, key: RecordKey) -> Result<LockGuard, StoreError> {
        let database = self.this.upgrade().ok_or(Cause::ThreadEnded)?;
        locks::acquire(database, &key).await
    }
}
