//! Makes a change that has been stored take effect before its request is answered.
//!
//! Every proxy reads the store's changes by itself, twice a second. What one replica tells another
//! here is only to read them now, so a message that is lost or late does no harm.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, Method, StatusCode, Uri};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::routes::AMONG_REPLICAS;
use super::{ApiRequest, ApiResult, Error, conflict};
use crate::http::server;
use crate::ops::{Ops, ReconcileRequest};
use crate::replicas::PassedRequest;

/// The wait for a replica that will catch up by itself otherwise.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(2);

impl Ops {
    /// Hands a request to the app, and waits for its answer.
    pub(super) async fn reconcile<T>(
        &self,
        request: impl FnOnce(oneshot::Sender<T>) -> ReconcileRequest,
    ) -> Result<T, Error> {
        let (done, answer) = oneshot::channel();
        let _ = self.reconcile.send(request(done)).await;
        answer.await.map_err(|_| {
            let message = "the proxy is shutting down";
            Error(StatusCode::SERVICE_UNAVAILABLE, message.into())
        })
    }

    /// Takes up all the changes that the store has by now.
    pub async fn follow_store(&self) -> Result<(), Error> {
        Ok(self.reconcile(ReconcileRequest::Store).await??)
    }

    /// Has this proxy follow the store, and every replica that answers in time.
    pub(super) async fn publish(&self) -> Result<(), Error> {
        let hint = PassedRequest {
            method: &Method::POST,
            uri: &Uri::from_static("/.replica/sync"),
            headers: &HeaderMap::new(),
            body: None,
        };
        let peers = Vec::from_iter(self.replicas.iter().flat_map(|it| it.peers()));
        let telling = join_all(peers.iter().map(|peer| peer.fetch(&hint)));
        tokio::join!(self.follow_store(), timeout(BRIEF_TIMEOUT, telling)).0
    }

    /// Like [`Self::publish`], but each replica must answer, after it has served `/sync{subject}`.
    pub(super) async fn sync_everywhere(&self, subject: &str) -> Result<(), Error> {
        let target = format!("/sync{subject}");
        let (route, request) = AMONG_REPLICAS.find(Method::POST, &target, Bytes::new())?;
        self.serve_among_replicas(route, &request).await.map(drop)
    }

    pub(super) async fn sync(&self, _: &ApiRequest) -> ApiResult {
        self.follow_store().await?;
        Ok(server::empty(StatusCode::NO_CONTENT))
    }

    /// Also waits until the processes of forgotten users have ended.
    pub(super) async fn sync_processes(&self, request: &ApiRequest) -> ApiResult {
        let synced = self.sync(request).await?;
        self.pool.closed_processes_gone().await;
        Ok(synced)
    }

    /// Also waits for the calls of a server that has been paused.
    pub(super) async fn sync_pause(&self, request: &ApiRequest) -> ApiResult {
        let synced = self.sync(request).await?;
        // A replica that lacks the server has no calls to wait for.
        if let Ok(server) = self.server_of(request)
            && !server.controls.pause.drained().await
        {
            return Err(conflict(
                "the server was resumed before its calls had finished",
            ));
        }
        Ok(synced)
    }
}
