//! Keeps the control connection open, and notes whether the database can be reached.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_postgres::Client;

use super::{Postgres, Status, schema, within};
use crate::store::error::{Cause, StoreError};

const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);
const PING_INTERVAL: Duration = Duration::from_secs(2);
/// A database that is silent for this long counts as unreachable.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// Encrypting a state rewrites all its results.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(240);

pub async fn stay_connected(database: Arc<Postgres>) {
    loop {
        let Err(cause) = database.run_control_connection().await;
        database.note_failure(cause);
        tokio::time::sleep(RECONNECT_INTERVAL).await;
    }
}

impl Postgres {
    async fn run_control_connection(&self) -> Result<Infallible, Cause> {
        let (client, connection) = self.connector.connect_control().await?;
        tokio::select! {
            biased;
            ended = connection => {
                ended?;
                Err(Cause::Postgres("it has closed the connection".into()))
            }
            ended = self.prepare_and_ping(client) => ended,
        }
    }

    async fn prepare_and_ping(&self, mut client: Client) -> Result<Infallible, Cause> {
        within(
            UPGRADE_TIMEOUT,
            schema::upgrade(&mut client, &self.state, &self.cipher),
        )
        .await??;
        let client = Arc::new(client);
        let before = self.status.send_replace(Status::Connected(client.clone()));
        if !matches!(before, Status::Opening) {
            tracing::info!("the state store is available");
        }
        loop {
            tokio::time::sleep(PING_INTERVAL).await;
            // A pooler can answer anything less than a query by itself.
            within(SILENCE_LIMIT, client.batch_execute("SELECT")).await??;
        }
    }

    fn note_failure(&self, cause: Cause) {
        let error = StoreError::Open {
            place: self.connector.place(),
            cause: Arc::new(cause),
        };
        *self.failed_at.lock() = Some(Instant::now());
        self.status.send_modify(|status| {
            *status = match status {
                Status::Opening | Status::NeverOpened(_) => Status::NeverOpened(error),
                Status::Lost(_) => Status::Lost(error),
                Status::Connected(_) => {
                    tracing::warn!("{error}");
                    Status::Lost(error)
                }
            }
        });
        // After a failover, the pool's connections may lead to a host that no longer answers.
        self.pool.retain(|_, _| false);
    }
}
