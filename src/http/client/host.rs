//! The connections to one origin.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT_ENCODING, HOST, PROXY_AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, Uri};
use hyper::body::Incoming;
use hyper_util::client::proxy::matcher::Intercept;
use parking_lot::Mutex;
use tokio::time::Instant;
use url::{Position, Url};

use super::connection::{Connection, SlotBody};
use super::dial::Dialer;
use super::{HttpError, root_cause};
use crate::wire::SendSlot;

/// The longest that an idle connection is kept. Node and uvicorn close theirs after 5 s, and a
/// request written at that moment would have an unknown outcome.
const MAX_IDLE_TIME: Duration = Duration::from_secs(4);

/// How long before the end of a server's `Keep-Alive` time its connection is given up.
const KEEP_ALIVE_MARGIN: Duration = Duration::from_secs(1);

/// How many connections are opened for one request that a server keeps turning away unprocessed.
const MAX_NEW_CONNECTIONS: usize = 2;

const KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

/// Compression would cost CPU and hold events back. A server that compresses anyway is understood.
const IDENTITY: HeaderValue = HeaderValue::from_static("identity");

const DEFAULT_USER_AGENT: HeaderValue = HeaderValue::from_static(concat!(
    env!("CARGO_PKG_NAME"),
    "/",
    env!("CARGO_PKG_VERSION")
));

/// Sends requests to one origin, and keeps its idle connections for reuse.
pub struct Host {
    origin: Uri,
    /// The value of the `Host` header.
    authority: HeaderValue,
    proxy: Option<Intercept>,
    dialer: Dialer,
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
    pub fn new(url: &Url, dialer: &Dialer) -> Result<Arc<Self>, HttpError> {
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
    /// closed, and the server can't have acted on the request, the next one is tried.
    pub async fn send(
        self: &Arc<Self>,
        method: Method,
        uri: Uri,
        mut headers: HeaderMap,
        body: Option<&SendSlot>,
    ) -> Result<(Response<Incoming>, Connection), HttpError> {
        headers
            .entry(HOST)
            .or_insert_with(|| self.authority.clone());
        headers.entry(USER_AGENT).or_insert(DEFAULT_USER_AGENT);
        headers.entry(ACCEPT_ENCODING).or_insert(IDENTITY);
        if let Some(auth) = self.plain_proxy().and_then(Intercept::basic_auth) {
            headers.insert(PROXY_AUTHORIZATION, auth.clone());
        }
        let mut request = Request::new(SlotBody::new(body));
        *request.method_mut() = method;
        *request.uri_mut() = uri;
        *request.headers_mut() = headers;
        let mut new_connections = 0;
        loop {
            let reused = self.take_idle();
            let is_new = reused.is_none();
            let mut connection = match reused {
                Some(connection) => connection,
                None => {
                    new_connections += 1;
                    Box::pin(self.connect()).await?
                }
            };
            let error = match connection.send(request).await {
                Ok(response) => {
                    if is_new {
                        self.share(&connection);
                    }
                    return Ok((response, connection));
                }
                Err(error) => error,
            };
            // This is no proof that the request didn't run, so only later requests gain from it.
            if error.requires_http1() {
                self.dialer.avoid_http2(&self.origin);
                self.idle.lock().connections.clear();
            }
            request = match error.unprocessed {
                Some(request) if new_connections < MAX_NEW_CONNECTIONS => *request,
                _ => return Err(HttpError::Broke(root_cause(&*error.cause))),
            };
        }
    }

    /// The expiry is checked here too, because the reaper may be late.
    fn take_idle(&self) -> Option<Connection> {
        let connections = &mut self.idle.lock().connections;
        let now = Instant::now();
        let mut newest_first = std::iter::from_fn(|| connections.pop_back());
        let (_, connection) = newest_first.find(|(expiry, _)| *expiry > now)?;
        Some(connection)
    }

    async fn connect(&self) -> Result<Connection, HttpError> {
        let dialed = self.dialer.dial(&self.origin, self.proxy.as_ref()).await;
        let dialed = dialed.map_err(|error| HttpError::Connect(root_cause(&*error)))?;
        let opened = Connection::open(dialed).await;
        opened.map_err(|error| HttpError::Connect(root_cause(&error)))
    }

    /// Lets other requests use a new HTTP/2 connection too.
    fn share(self: &Arc<Self>, connection: &Connection) {
        for sibling in connection.siblings() {
            self.keep(sibling, MAX_IDLE_TIME);
        }
    }

    /// Takes back a connection whose response has been read to its end.
    pub fn keep(self: &Arc<Self>, connection: Connection, idle_time: Duration) {
        let mut idle = self.idle.lock();
        idle.connections
            .push_back((Instant::now() + idle_time, connection));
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

/// How long a connection may be idle after a response with these headers.
pub fn idle_time(headers: &HeaderMap) -> Duration {
    let announced = headers.get(KEEP_ALIVE).and_then(|value| {
        let text = value.to_str().ok()?.to_ascii_lowercase();
        let mut parameters = text.split([',', ';']);
        let seconds = parameters.find_map(|parameter| parameter.trim().strip_prefix("timeout="))?;
        seconds.parse().ok().map(Duration::from_secs)
    });
    match announced {
        Some(time) => time.saturating_sub(KEEP_ALIVE_MARGIN).min(MAX_IDLE_TIME),
        None => MAX_IDLE_TIME,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_is_given_up_before_its_server_would_close_it() {
        for (announced, seconds) in [
            ("timeout=2", 1),
            ("max=9, timeout=1", 0),
            ("Timeout=3;max=9", 2),
            ("timeout=75", 4),
            ("soon", 4),
        ] {
            let headers = HeaderMap::from_iter([(KEEP_ALIVE, HeaderValue::from_static(announced))]);
            assert_eq!(
                idle_time(&headers),
                Duration::from_secs(seconds),
                "{announced}"
            );
        }
    }
}
