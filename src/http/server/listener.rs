//! Accepts HTTP/1 connections, up to a limit, and winds them down without losing a request.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use futures_util::{FutureExt, future};
use http::Version;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::server::Acceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::lasting::{self, Lasting};
use super::socket::Listener;
use super::{Request, Response};

/// How long an idle connection stays open. Common clients give theirs up sooner, so the proxy never
/// closes one just as a new request arrives.
const IDLE_LIMIT: Duration = Duration::from_secs(100);
/// Bounds a request's headers, and what an idle connection keeps after a large body.
const MAX_BUFFER_BYTES: usize = 32 << 10;
/// How long a new connection has to send its first request once shutdown has begun.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);
const TLS_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a refused connection stays open to receive its 503.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
/// How many connections may be receiving a 503 at once. Any more are closed without a response.
const MAX_CONCURRENT_REFUSALS: usize = 256;
/// The pause after a failed `accept`, which keeps a lasting error from spinning the loop.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// An extension of each request whose connection has shown a valid client certificate.
#[derive(Clone)]
pub struct ClientCertificate;

/// Decides which connections a listener admits, and answers their requests.
pub trait Handler: Send + Sync + 'static {
    /// Held for as long as a connection lasts.
    type Permit: Send + 'static;

    /// Admits a new connection, or returns `None` to refuse it.
    fn admit(&self) -> Option<Self::Permit>;

    /// How a new connection is to be encrypted, if at all.
    fn tls(&self) -> Option<Arc<ServerConfig>> {
        None
    }

    /// What replaces [`Self::tls`] for a client that asks for this server name.
    fn tls_for(&self, _server_name: &str) -> Option<Arc<ServerConfig>> {
        None
    }

    fn handle(self: Arc<Self>, request: Request) -> impl Future<Output = Response> + Send;
}

/// Serves connections. Returns once `stop` has fired and every connection has ended.
pub async fn serve(listener: impl Listener, handler: Arc<impl Handler>, stop: CancellationToken) {
    let connections = TaskTracker::new();
    let refusals = Arc::new(Semaphore::new(MAX_CONCURRENT_REFUSALS));
    let serve_or_refuse = |socket, peer: String| match handler.admit() {
        Some(permit) => {
            let span = tracing::debug_span!("connection", peer);
            let (handler, stop) = (handler.clone(), stop.child_token());
            match handler.tls() {
                Some(tls) => connections
                    .spawn(serve_tls(tls, socket, handler, permit, stop).instrument(span)),
                None => connections
                    .spawn(serve_connection(socket, handler, permit, None, stop).instrument(span)),
            };
        }
        // A 503 would take a handshake, which is too costly for a connection that is one too many.
        None if handler.tls().is_some() => {}
        None => {
            if let Ok(permit) = refusals.clone().try_acquire_owned() {
                tokio::spawn(timeout(REFUSAL_TIMEOUT, refuse(socket)).map(|_| drop(permit)));
            }
        }
    };
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((socket, peer)) => {
                serve_or_refuse(socket, peer);
                // A burst of new connections must not all get ahead of the calls on the open ones.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                tracing::warn!("can't accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
    // Clients in the kernel's backlog already consider themselves connected, so they are served.
    for (socket, peer) in listener.into_backlog() {
        serve_or_refuse(socket, peer);
    }
    connections.close();
    connections.wait().await;
}

async fn serve_tls<H: Handler>(
    tls: Arc<ServerConfig>,
    socket: impl AsyncRead + AsyncWrite + Unpin,
    handler: Arc<H>,
    permit: H::Permit,
    stop: CancellationToken,
) {
    let handshake = async {
        let start = LazyConfigAcceptor::new(Acceptor::default(), socket).await?;
        let named = start
            .client_hello()
            .server_name()
            .and_then(|name| handler.tls_for(name));
        start.into_stream(named.unwrap_or(tls)).await
    };
    match timeout(TLS_HANDSHAKE_TIMEOUT, Box::pin(handshake)).await {
        Ok(Ok(stream)) => {
            let certificate = stream
                .get_ref()
                .1
                .peer_certificates()
                .map(|_| ClientCertificate);
            serve_connection(stream, handler, permit, certificate, stop).await;
        }
        Ok(Err(error)) => tracing::debug!("the TLS handshake failed: {error}"),
        Err(_) => tracing::debug!("the TLS handshake took too long"),
    }
}

/// Serves one connection until it closes, and shuts it down gracefully once `stop` fires.
async fn serve_connection<H: Handler>(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    handler: Arc<H>,
    _permit: H::Permit,
    certificate: Option<ClientCertificate>,
    stop: CancellationToken,
) {
    tracing::debug!("connected");
    let Some((socket, response)) =
        Box::pin(serve_requests(socket, handler, certificate, stop)).await
    else {
        return;
    };
    let _ = lasting::send(socket, response).await;
}

/// Returns when the connection has closed, or with its socket when a response is a lasting one.
async fn serve_requests<S: AsyncRead + AsyncWrite + Unpin>(
    socket: S,
    handler: Arc<impl Handler>,
    certificate: Option<ClientCertificate>,
    stop: CancellationToken,
) -> Option<(S, Response)> {
    let has_had_request = AtomicBool::new(false);
    let lasting_response = Mutex::new(None);
    let service = service_fn(|mut request: Request| {
        if let Some(certificate) = certificate.clone() {
            request.extensions_mut().insert(certificate);
        }
        has_had_request.store(true, Ordering::Relaxed);
        let takes_chunks = request.version() == Version::HTTP_11;
        let lasting_response = &lasting_response;
        handler.clone().handle(request).then(move |response| {
            if takes_chunks && response.extensions().get::<Lasting>().is_some() {
                *lasting_response.lock() = Some(response);
                return future::pending().left_future();
            }
            future::ok::<_, Infallible>(response).right_future()
        })
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(MAX_BUFFER_BYTES);
    let mut connection = builder.serve_connection(TokioIo::new(socket), service);

    let mut shutdown = pin!(
        async {
            stop.cancelled().await;
            // A new connection's first request may still be on its way.
            if !has_had_request.load(Ordering::Relaxed) {
                tokio::time::sleep(FIRST_REQUEST_GRACE).await;
            }
        }
        .fuse()
    );
    let response = poll_fn(|context| {
        if shutdown.poll_unpin(context).is_ready() {
            Pin::new(&mut connection).graceful_shutdown();
        }
        if connection.poll_unpin(context).is_ready() {
            return Poll::Ready(None);
        }
        lasting_response
            .lock()
            .take()
            .map_or(Poll::Pending, |response| Poll::Ready(Some(response)))
    });
    let response = response.await?;
    Some((connection.into_parts().io.into_inner(), response))
}

/// Responds with a 503 without parsing the request.
async fn refuse(mut socket: impl AsyncRead + AsyncWrite + Unpin) -> std::io::Result<u64> {
    let response = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n\
        content-type: text/plain\r\n\r\nThe proxy has reached maxConnections. Nothing was run; try again.\n";
    socket.write_all(response.as_bytes()).await?;
    socket.shutdown().await?;
    // Closing with the request unread would reset the connection, and lose the response.
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
}
