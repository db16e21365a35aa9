//! The connections to one origin.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, Uri};
use hyper::body::{Body, Frame, SizeHint};
use hyper::client::conn::http1;
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::Instant;
use url::{Position, Url};

use super::dial::Dialer;
use super::{HttpError, Response, root_cause};
use crate::wire::SendSlot;

/// Node and uvicorn close idle connections after 5 s. A request written just then would have an unknown outcome.
const IDLE_LIFE: Duration = Duration::from_secs(4);
const AGENT: HeaderValue = HeaderValue::from_static(concat!(
    env!("CARGO_PKG_NAME"),
    "/",
    env!("CARGO_PKG_VERSION")
));

pub type Connection = http1::SendRequest<SlotBody>;

pub struct Host {
    origin: Uri,
    name: HeaderValue,
    proxy: Option<Intercept>,
    dialer: Arc<Dialer>,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// With the time at which each expires, oldest first.
    connections: VecDeque<(Instant, Connection)>,
    has_reaper: bool,
}

fn unusable(_: impl Sized) -> HttpError {
    HttpError::Connect("the URL can't be used in a request".into())
}

impl Host {
    pub fn new(url: &Url, dialer: &Arc<Dialer>) -> Result<Arc<Self>, HttpError> {
        let origin: Uri = url
            .origin()
            .ascii_serialization()
            .parse()
            .map_err(unusable)?;
        let name = url[Position::BeforeHost..Position::AfterPort]
            .parse()
            .map_err(unusable)?;
        Ok(Arc::new(Self {
            proxy: dialer.proxy_for(&origin),
            origin,
            name,
            dialer: dialer.clone(),
            idle: Mutex::default(),
        }))
    }

    /// The proxy that gets the requests themselves, rather than a tunnel.
    fn plain_proxy(&self) -> Option<&Intercept> {
        self.proxy
            .as_ref()
            .filter(|_| self.origin.scheme_str() == Some("http"))
    }

    pub fn uri(&self, path_and_query: &str) -> Result<Uri, HttpError> {
        let origin = self
            .plain_proxy()
            .map(|_| self.origin.to_string())
            .unwrap_or_default();
        format!("{}{path_and_query}", origin.trim_end_matches('/'))
            .parse()
            .map_err(unusable)
    }

    pub async fn send(
        self: &Arc<Self>,
        method: Method,
        uri: Uri,
        mut headers: HeaderMap,
        body: Option<&SendSlot>,
    ) -> Result<Response, HttpError> {
        headers.entry(HOST).or_insert_with(|| self.name.clone());
        headers.entry(USER_AGENT).or_insert(AGENT);
        headers.extend(
            self.plain_proxy()
                .and_then(Intercept::basic_auth)
                .map(|auth| (PROXY_AUTHORIZATION, auth.clone())),
        );
        let mut request = Request::new(SlotBody(
            body.and_then(|slot| Some((slot.clone(), slot.waiting()?.len()))),
        ));
        (
            *request.method_mut(),
            *request.uri_mut(),
            *request.headers_mut(),
        ) = (method, uri, headers);
        loop {
            let kept = self.idle.lock().connections.pop_back();
            let is_new = kept.is_none();
            let mut connection = match kept {
                Some((_, connection)) => connection,
                None => Box::pin(self.connect()).await?,
            };
            if connection.ready().await.is_err() && !is_new {
                continue;
            }
            request = match connection.try_send_request(request).await {
                Ok(response) => return Ok(Response::new(response, connection, self.clone())),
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
            .max_buf_size(128 << 10)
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
            .push_back((Instant::now() + IDLE_LIFE, connection));
        if !std::mem::replace(&mut idle.has_reaper, true) {
            tokio::spawn(self.clone().reap());
        }
    }

    async fn reap(self: Arc<Self>) {
        let next_expiry = || {
            let idle = &mut *self.idle.lock();
            while idle
                .connections
                .pop_front_if(|(expiry, _)| *expiry <= Instant::now())
                .is_some()
            {}
            idle.has_reaper = !idle.connections.is_empty();
            idle.connections.front().map(|(expiry, _)| *expiry)
        };
        while let Some(expiry) = next_expiry() {
            tokio::time::sleep_until(expiry).await;
        }
    }
}

/// A ticket and the length of its message, until that has been taken.
pub struct SlotBody(Option<(SendSlot, usize)>);

impl Body for SlotBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let withdrawn = || io::Error::other("the request was withdrawn");
        Poll::Ready(
            self.0
                .take()
                .map(|(slot, _)| slot.take().map(Frame::data).ok_or_else(withdrawn)),
        )
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.as_ref().map_or(0, |(_, length)| *length as u64))
    }
}
