//! Keeps the control connection open, and takes in what it hears.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_postgres::{AsyncMessage, Client};

use super::{Postgres, Status, schema, within};
use crate::store::error::{Cause, StoreError};
use crate::store::key::RecordKind;

const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);
const PING_INTERVAL: Duration = Duration::from_secs(2);
/// A database that is silent for this long counts as unreachable.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// Encrypting a state rewrites all its results.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(240);

/// The subject of the notification that a replica has come or gone.
pub const REPLICAS: &str = "replicas";

pub async fn stay_connected(database: Arc<Postgres>) {
    loop {
        let Err(cause) = database.run_control_connection().await;
        database.note_failure(cause);
        tokio::time::sleep(RECONNECT_INTERVAL).await;
    }
}

impl Postgres {
    async fn run_control_connection(&self) -> Result<Infallible, Cause> {
        let (client, mut connection) =
            within(SILENCE_LIMIT, self.connector.connect_control()).await??;
        let listen = async {
            while let Some(message) = poll_fn(|context| connection.poll_message(context)).await {
                if let AsyncMessage::Notification(notification) = message? {
                    self.hear(notification.payload());
                }
            }
            Err(Cause::Postgres("it has closed the connection".into()))
        };
        tokio::select! {
            biased;
            ended = listen => ended,
            ended = self.prepare_and_ping(client) => ended,
        }
    }

    async fn prepare_and_ping(&self, mut client: Client) -> Result<Infallible, Cause> {
        within(
            UPGRADE_TIMEOUT,
            schema::upgrade(&mut client, &self.state, &self.cipher),
        )
        .await??;
        within(
            SILENCE_LIMIT,
            client.batch_execute(&format!("LISTEN {}", self.channel)),
        )
        .await??;

        // Anything may have changed while nobody was listening.
        for kind in [RecordKind::Servers, RecordKind::Pins, RecordKind::Tokens] {
            self.note_change(kind);
        }
        self.replicas_changed.notify_one();
        let client = Arc::new(client);
        let before = self.status.send_replace(Status::Connected(client.clone()));
        if !matches!(before, Status::Opening) {
            tracing::info!("the state store is available");
        }
        loop {
            tokio::time::sleep(PING_INTERVAL).await;
            within(SILENCE_LIMIT, client.check_connection()).await??;
        }
    }

    fn hear(&self, payload: &str) {
        let Some((sender, subject)) = payload.split_once(' ') else {
            return;
        };
        if sender == self.sender_id {
            return;
        }
        if subject == REPLICAS {
            self.replicas_changed.notify_one();
        } else if let Ok(kind) = subject.parse() {
            self.note_change(kind);
        }
    }

    fn note_change(&self, kind: RecordKind) {
        let mut revision = self.revision.lock();
        match kind {
            RecordKind::Servers | RecordKind::Profiles => revision.catalog += 1,
            RecordKind::Pins => revision.pins += 1,
            RecordKind::Tokens | RecordKind::Secrets | RecordKind::Keys => {
                revision.credentials += 1
            }
            RecordKind::Listings
            | RecordKind::Vectors
            | RecordKind::Sessions
            | RecordKind::Calls => {}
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
