//! Accepts HTTP/1 connections, up to a limit, and winds them down without losing a request.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{Request, Response, STALL_LIMIT};
use crate::platform;

/// Longer than the common clients keep an idle connection, so that it is never closed under a new request.
const IDLE_LIMIT: Duration = Duration::from_secs(100);
/// Bounds a request's headers, and what an idle connection keeps after a large body.
const MAX_BUFFER_BYTES: usize = 32 << 10;
const MOMENT: Duration = Duration::from_secs(1);

pub trait Handler: Send + Sync + 'static {
    /// Held for as long as a connection lasts.
    type Permit: Send + 'static;

    /// `None` refuses the connection.
    fn admit(&self) -> Option<Self::Permit>;
    fn handle(self: Arc<Self>, request: Request) -> impl Future<Output = Response> + Send;
}

/// Returns once `stop` has fired and every connection has ended.
pub async fn serve(listener: TcpListener, handler: Arc<impl Handler>, stop: CancellationToken) {
    let (connections, refusals) = (TaskTracker::new(), Arc::new(Semaphore::new(256)));
    let take = |socket| match handler.admit() {
        Some(admission) => drop(connections.spawn(converse(
            socket,
            handler.clone(),
            admission,
            stop.child_token(),
        ))),
        None => {
            if let Ok(permit) = refusals.clone().try_acquire_owned() {
                tokio::spawn(timeout(MOMENT, refuse(socket)).map(|_| drop(permit)));
            }
        }
    };
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((socket, _)) => take(socket),
            Err(error) => {
                tracing::warn!("can't accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    // Those whom the kernel has already let in believe that they are connected.
    if let Ok(listener) = listener.into_std() {
        let backlog = listener
            .incoming()
            .map_while(Result::ok)
            .filter(|socket| socket.set_nonblocking(true).is_ok());
        backlog
            .filter_map(|socket| TcpStream::from_std(socket).ok())
            .for_each(take);
    }
    connections.close();
    connections.wait().await;
}

async fn converse<H: Handler>(
    socket: TcpStream,
    handler: Arc<H>,
    _admission: H::Permit,
    stop: CancellationToken,
) {
    platform::tune_client_socket(&socket, STALL_LIMIT);
    let is_used = AtomicBool::new(false);
    let service = service_fn(|request| {
        is_used.store(true, Ordering::Relaxed);
        handler.clone().handle(request).map(Ok::<_, Infallible>)
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(MAX_BUFFER_BYTES);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(socket), service));
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = stop.cancelled() => {}
    }
    // A new connection's first request may still be on its way.
    if is_used.load(Ordering::Relaxed) || timeout(MOMENT, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

async fn refuse(mut socket: TcpStream) -> std::io::Result<u64> {
    let answer = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n\
        content-type: text/plain\r\n\r\nThe proxy has reached maxConnections. Nothing was run; try again.\n";
    socket.write_all(answer.as_bytes()).await?;
    socket.shutdown().await?;
    // Closing with the request unread would reset the connection, and the answer with it.
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
}
