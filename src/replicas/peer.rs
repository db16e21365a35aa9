//! Another replica, and the hop by which a request is passed to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, StatusCode, Uri};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::secret::{HopSecret, SERVER_NAME};
use crate::http::client::{Host, HttpClient, HttpError, Response};
use crate::store::leases::{Lease, LeaseId, Member};
use crate::telemetry::metrics::Metrics;
use crate::wire::{Failure, FailureCode, Outcome, SendSlot};

/// Marks a request as passed, so that it is not passed again. Its value is the receiver's token.
pub const HOP_HEADER: HeaderName = HeaderName::from_static("mcp-sidecar-hop");

/// The answer of a replica that knows the lease that it was asked about.
pub(super) const KNOWN: StatusCode = StatusCode::NO_CONTENT;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const ASK_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The last replies of a replica that has left in good order may still be on their way.
const LAST_BYTES_WAIT: Duration = Duration::from_secs(1);

pub struct Peer {
    pub(super) lease: LeaseId,
    pub member: Member,
    /// When its lease was to expire as this replica first saw it.
    pub(super) first_expiry: SystemTime,
    /// Set while it may be using another database, of which this one is a copy. This is the path
    /// at which it is then asked whether it knows this replica's lease.
    doubt: Mutex<Option<String>>,
    /// Cancelled when the replica has no lease any more. A hung one closes no connection by itself.
    pub(super) gone: CancellationToken,
    /// Set if it has said that it drains, which the database may not show yet.
    has_resigned: AtomicBool,
    is_failing: AtomicBool,
    host: Arc<Host>,
    token: HeaderValue,
    metrics: Arc<Metrics>,
}

pub struct PassedRequest<'a> {
    pub method: &'a Method,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    pub body: Option<Bytes>,
}

/// The text names no address, because clients see it.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct HopError {
    pub outcome: Outcome,
    cause: String,
}

impl From<HopError> for Failure {
    fn from(error: HopError) -> Self {
        let code = match error.outcome {
            Outcome::NotSent => FailureCode::ServerUnavailable,
            Outcome::Unknown => FailureCode::ConnectionClosed,
        };
        let cause = format!("the proxy's replica that serves this caller did not answer: {error}");
        Self::new(code, error.outcome, cause).retry_after(RETRY_AFTER)
    }
}

/// A replica's response, whose body is still to be read.
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    response: Response,
    gone: CancellationToken,
}

impl Peer {
    /// `None` if its address is not one.
    pub(super) fn new(
        lease: Lease,
        gone: CancellationToken,
        metrics: Arc<Metrics>,
    ) -> Option<Self> {
        let member = lease.member;
        let secret = HopSecret::new(&member.secret);
        let scheme = if member.uses_tls { "https" } else { "http" };
        let url = format!("{scheme}://{}", member.address).parse().ok()?;
        let client = HttpClient::direct(secret.client_config(), SERVER_NAME, CONNECT_TIMEOUT);
        Some(Self {
            lease: lease.id,
            member,
            first_expiry: lease.expires_at,
            doubt: Mutex::default(),
            gone,
            has_resigned: AtomicBool::new(false),
            is_failing: AtomicBool::new(false),
            host: client.host(&url, None).ok()?,
            token: secret.token(),
            metrics,
        })
    }

    /// Sends a request once.
    pub async fn send(&self, request: &PassedRequest<'_>) -> Result<Answer, HopError> {
        if !self.shares_database().await {
            return Err(HopError {
                outcome: Outcome::NotSent,
                cause: "it has shown no sign of using this database".into(),
            });
        }
        let answer = self.exchange(request).await;
        self.metrics.hopped(answer.is_ok());
        if !self.is_failing.swap(answer.is_err(), Relaxed)
            && let Err(error) = &answer
        {
            tracing::warn!(
                address = self.member.address,
                "can't pass a request to a replica; if it is alive, check its --advertise: {error}"
            );
        }
        answer
    }

    pub(super) fn set_doubt(&self, question: Option<String>) {
        *self.doubt.lock() = question;
    }

    async fn shares_database(&self) -> bool {
        let Some(question) = self.doubt.lock().clone() else {
            return true;
        };
        Box::pin(self.ask_if_known(&question)).await == Some(KNOWN)
    }

    pub(super) fn note_resigned(&self) {
        self.has_resigned.store(true, Relaxed);
    }

    pub(super) fn is_serving(&self) -> bool {
        !self.member.is_draining && !self.has_resigned.load(Relaxed)
    }

    /// Sends a request once, and reads the whole response.
    pub async fn fetch(
        &self,
        request: &PassedRequest<'_>,
    ) -> Result<http::Response<Bytes>, HopError> {
        self.send(request).await?.read().await
    }

    /// Sends a request of the proxy's own that has nothing but a path, and returns the status.
    pub(super) async fn signal(&self, method: Method, path: &str) -> Option<StatusCode> {
        let request = PassedRequest {
            method: &method,
            uri: &path.parse().ok()?,
            headers: &HeaderMap::new(),
            body: None,
        };
        let response = self.exchange(&request).await.ok()?.read().await;
        Some(response.ok()?.status())
    }

    /// Asks a question that has a status for its answer. `None` from a replica that is dead or hung.
    pub(super) async fn ask(&self, method: Method, path: &str) -> Option<StatusCode> {
        let asking = (self.shares_database().await).then(|| self.signal(method, path))?;
        tokio::time::timeout(ASK_TIMEOUT, asking).await.ok()?
    }

    /// Asks whether it knows this replica's lease, which any deployment's replica may be asked.
    pub(super) async fn ask_if_known(&self, path: &str) -> Option<StatusCode> {
        let asking = self.signal(Method::GET, path);
        let answer = tokio::time::timeout(ASK_TIMEOUT, asking).await.ok()?;
        if answer == Some(KNOWN) {
            self.set_doubt(None);
        }
        answer
    }

    async fn exchange(&self, request: &PassedRequest<'_>) -> Result<Answer, HopError> {
        let mut headers = request.headers.clone();
        remove_hop_by_hop_headers(&mut headers);
        headers.insert(HOP_HEADER, self.token.clone());
        let slot = request.body.clone().map(SendSlot::new);
        let sending = self.host.send_to(
            request.method.clone(),
            request.uri.clone(),
            headers,
            slot.as_ref(),
        );

        let (outcome, cause) = match unless_gone(&self.gone, sending).await {
            Ok(response) if response.status == StatusCode::MISDIRECTED_REQUEST => (
                Outcome::NotSent,
                "another process has its address now".into(),
            ),
            Ok(mut response) => {
                let mut headers = std::mem::take(&mut response.headers);
                remove_hop_by_hop_headers(&mut headers);
                return Ok(Answer {
                    status: response.status,
                    headers,
                    response,
                    gone: self.gone.clone(),
                });
            }
            Err(error @ HttpError::Connect(_)) => (Outcome::NotSent, error.to_string()),
            Err(error) => (
                slot.as_ref().map_or(Outcome::Unknown, SendSlot::withdraw),
                error.to_string(),
            ),
        };
        Err(HopError { outcome, cause })
    }
}

impl Answer {
    /// Returns the next chunk of the body, or `None` at its end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, HopError> {
        let chunk = unless_gone(&self.gone, self.response.chunk()).await;
        chunk.map_err(|error| HopError {
            outcome: Outcome::Unknown,
            cause: error.to_string(),
        })
    }

    /// Reads the whole body. This is for what a replica says itself, which is never large.
    pub async fn read(mut self) -> Result<http::Response<Bytes>, HopError> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            body.extend_from_slice(&chunk);
        }
        let mut response = http::Response::new(body.into());
        *response.status_mut() = self.status;
        *response.headers_mut() = self.headers;
        Ok(response)
    }
}

async fn unless_gone<T>(
    gone: &CancellationToken,
    work: impl Future<Output = Result<T, HttpError>>,
) -> Result<T, HttpError> {
    let given_up = async {
        gone.cancelled().await;
        tokio::time::sleep(LAST_BYTES_WAIT).await;
    };
    tokio::select! {
        biased;
        done = work => done,
        () = given_up => Err(HttpError::Broke("its lease has ended".into())),
    }
}

/// Removes the headers that are about one connection, and not about the message.
fn remove_hop_by_hop_headers(headers: &mut HeaderMap) {
    for name in [
        header::CONNECTION,
        header::CONTENT_LENGTH,
        header::EXPECT,
        header::TRANSFER_ENCODING,
        header::UPGRADE,
    ] {
        headers.remove(name);
    }
}
