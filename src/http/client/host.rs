//! The connections to one origin.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::client::conn::http1;
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::Instant;
use url::{Position, Url};

use super::dial::Dialer;
use super::{HttpError, root_cause};
use crate::wire::SendSlot;

/// How long an idle connection is kept. Node and uvicorn close theirs after 5 s, and a request
/// written at that moment would have an unknown outcome.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// Bounds a connection's buffers, and so the size of a response's headers.
const MAX_BUFFER_BYTES: usize = 128 << 10;
const DEFAULT_USER_AGENT: HeaderValue = HeaderValue::from_static(concat!(
    env!("CARGO_PKG_NAME"),
    "/",
    env!("CARGO_PKG_VERSION")
));

pub type Connection = http1::SendRequest<SlotBody>;

/// Sends requests to one origin, and keeps its idle connections for reuse.
pub struct Host {
    origin: Uri,
    /// The value of the `Host` header.
    authority: HeaderValue,
    proxy: Option<Intercept>,
    dialer: Arc<Dialer>,
    idle: Mutex<IdleConnections>,
}

#[derive(Default)]
struct IdleConnections {
    /// Each connection with the time at which it expires, oldest first.
    connections: VecDeque<(Instant, Connection)>,
    /// Whether the task that closes expired connections is running.
    has_reaper: bool,
}

fn unusable_url(_: impl Sized) -> HttpError {
    HttpError::Connect("the URL can't be used in a request".into())
}

impl Host {
    pub fn new(url: &Url, dialer: &Arc<Dialer>) -> Result<Arc<Self>, HttpError> {
        let origin: Uri = url
            .origin()
            .ascii_serialization()
            .parse()
            .map_err(unusable_url)?;
        let authority = url[Position::BeforeHost..Position::AfterPort]
            .parse()
            .map_err(unusable_url)?;
        Ok(Arc::new(Self {
            proxy: dialer.proxy_for(&origin),
            origin,
            authority,
            dialer: dialer.clone(),
            idle: Mutex::default(),
        }))
    }

    /// Returns the proxy if it receives the requests themselves. HTTPS uses a tunnel instead.
    fn plain_proxy(&self) -> Option<&Intercept> {
        self.proxy
            .as_ref()
            .filter(|_| self.origin.scheme_str() == Some("http"))
    }

    /// Builds a request's target, which is an absolute URL only when a plain proxy receives it.
    pub fn uri(&self, path_and_query: &str) -> Result<Uri, HttpError> {
        let origin = self
            .plain_proxy()
            .map(|_| self.origin.to_string())
            .unwrap_or_default();
        format!("{}{path_and_query}", origin.trim_end_matches('/'))
            .parse()
            .map_err(unusable_url)
    }

    /// Sends a request, on an idle connection if there is one. If that connection turns out to be
    /// closed before any of the request is written, the next one is tried.
    pub async fn send(
        &self,
        method: Method,
        uri: Uri,
        mut headers: HeaderMap,
        body: Option<&SendSlot>,
    ) -> Result<(Response<Incoming>, Connection), HttpError> {
        headers
            .entry(HOST)
            .or_insert_with(|| self.authority.clone());
        headers.entry(USER_AGENT).or_insert(DEFAULT_USER_AGENT);
        if let Some(auth) = self.plain_proxy().and_then(Intercept::basic_auth) {
            headers.insert(PROXY_AUTHORIZATION, auth.clone());
        }
        let mut request = Request::new(SlotBody::new(body));
        *request.method_mut() = method;
        *request.uri_mut() = uri;
        *request.headers_mut() = headers;
        loop {
            let reused = self.idle.lock().connections.pop_back();
            let is_new = reused.is_none();
            let mut connection = match reused {
                Some((_, connection)) => connection,
                None => Box::pin(self.connect()).await?,
            };
            if connection.ready().await.is_err() && !is_new {
                continue;
            }
            request = match connection.try_send_request(request).await {
                Ok(response) => return Ok((response, connection)),
                // hyper hands a request back only if it has written none of it.
                Err(mut error) => match error.take_message() {
                    Some(unwritten) if !is_new => unwritten,
                    _ => return Err(HttpError::Broke(root_cause(&error.into_error()))),
                },
            };
        }
    }

    async fn connect(&self) -> Result<Connection, HttpError> {
        let stream = self.dialer.dial(&self.origin, self.proxy.as_ref()).await;
        let stream = stream.map_err(|error| HttpError::Connect(root_cause(&*error)))?;
        let handshake = http1::Builder::new()
            .max_buf_size(MAX_BUFFER_BYTES)
            .handshake(TokioIo::new(stream))
            .await;
        let (connection, driver) =
            handshake.map_err(|error| HttpError::Connect(root_cause(&error)))?;
        tokio::spawn(driver);
        Ok(connection)
    }

    /// Takes back a connection whose response has been read to its end.
    pub fn keep(self: Arc<Self>, connection: Connection) {
        let mut idle = self.idle.lock();
        idle.connections
            .push_back((Instant::now() + IDLE_TIMEOUT, connection));
        if !idle.has_reaper {
            idle.has_reaper = true;
            tokio::spawn(self.clone().reap());
        }
    }

    /// Closes idle connections as they expire, until none is left.
    async fn reap(self: Arc<Self>) {
        while let Some(expiry) = self.close_expired() {
            tokio::time::sleep_until(expiry).await;
        }
    }

    /// Closes the idle connections that have expired, and returns when the next one will.
    fn close_expired(&self) -> Option<Instant> {
        let mut idle = self.idle.lock();
        while idle
            .connections
            .front()
            .is_some_and(|(expiry, _)| *expiry <= Instant::now())
        {
            idle.connections.pop_front();
        }
        idle.has_reaper = !idle.connections.is_empty();
        idle.connections.front().map(|(expiry, _)| *expiry)
    }
}

/// A request body that takes its message from a send slot only when hyper is ready to write it.
/// It holds the slot and the message's length until then.
pub struct SlotBody(Option<(SendSlot, usize)>);

impl SlotBody {
    fn new(slot: Option<&SendSlot>) -> Self {
        Self(slot.and_then(|slot| Some((slot.clone(), slot.waiting()?.len()))))
    }
}

impl Body for SlotBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Some((slot, _)) = self.0.take() else {
            return Poll::Ready(None);
        };
        let frame = match slot.take() {
            Some(message) => Ok(Frame::data(message)),
            None => Err(io::Error::other("the request was withdrawn")),
        };
        Poll::Ready(Some(frame))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.as_ref().map_or(0, |(_, length)| *length as u64))
    }
}
