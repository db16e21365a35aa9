//! Reads a server's event streams: a request's own stream, a legacy session's standing stream, and
//! the stream of HTTP+SSE.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::request::{self, Answered, HttpRequest};
use super::{Http, Variant, session, status};
use crate::backend::Credentials;
use crate::backend::rpc::RpcClient;
use crate::backoff::Backoff;
use crate::http::client::{HttpError, Response};
use crate::wire::{Failure, Frame, Outcome, SseDecoder, SseEvent, headers};

/// The bounds of the delay before a stream is opened again.
const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// How long a request's stream gets to end after the reply.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a server gets to answer the DELETE that ends its session.
const DELETE_TIMEOUT: Duration = Duration::from_secs(2);
/// How many times in a row a request's stream may be resumed without bringing a new event.
const MAX_IDLE_RESUMPTIONS: usize = 3;

pub fn is_event_stream(response: &Response) -> bool {
    let kind = response
        .headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().get(..headers::EVENT_STREAM.len()));
    kind.is_some_and(|kind| kind.eq_ignore_ascii_case(headers::EVENT_STREAM.as_bytes()))
}

/// Decodes the events in a response's body.
struct EventStream {
    response: Response,
    decoder: SseDecoder,
    unread: Bytes,
    /// Why the stream has broken, if it has.
    error: Option<HttpError>,
}

impl EventStream {
    fn new(rpc: &RpcClient, mut response: Response) -> Self {
        // The headers would keep a read buffer in memory for as long as the stream lasts.
        response.headers = HeaderMap::new();
        Self {
            response,
            decoder: SseDecoder::new(rpc.reserve()),
            unread: Bytes::new(),
            error: None,
        }
    }

    /// Returns the next event, or `None` once the stream has ended or broken.
    async fn next(&mut self) -> Option<SseEvent> {
        loop {
            if let Some(event) = self.decoder.decode(&mut self.unread) {
                return Some(event);
            }
            match self.response.chunk().await {
                Ok(chunk) => self.unread = chunk?,
                Err(error) => {
                    self.error = Some(error);
                    return None;
                }
            }
        }
    }

    /// Passes messages to the connection until the stream ends or the request `origin` has its reply.
    async fn relay(&mut self, rpc: &Arc<RpcClient>, origin: Option<u64>, inspect: impl Fn(&Frame)) {
        while origin.is_none_or(|id| rpc.router.is_waiting(id)) {
            let Some(event) = self.next().await else {
                break;
            };
            if matches!(event.name.as_str(), "" | "message") {
                inspect(&event.data);
                rpc.receive(event.data, origin).await;
            }
        }
    }

    /// Skips to the `endpoint` event of HTTP+SSE, and returns its data.
    async fn read_endpoint(&mut self) -> Option<Bytes> {
        loop {
            let event = self.next().await?;
            if event.name == "endpoint"
                && let Frame::Whole(data) = event.data
            {
                return Some(data.into_bytes());
            }
        }
    }
}

/// Requests a stream with a GET. With a `last_id`, the stream resumes after that event.
async fn open_stream(
    rpc: &RpcClient,
    http: &Http,
    mut credentials: Credentials,
    last_id: Option<&str>,
) -> Result<Response, Failure> {
    if let Some(last_id) = last_id
        && let Ok(value) = HeaderValue::from_bytes(last_id.as_bytes())
    {
        credentials.headers.append(headers::LAST_EVENT_ID, value);
    }
    let http_request = HttpRequest {
        method: Method::GET,
        preferred: None,
        credentials: &credentials,
        slot: None,
    };
    Ok(request::send(rpc, http, http_request).await?.response)
}

/// Reads a request's stream up to the reply. If a legacy stream with event ids breaks, it is
/// resumed, which does not send the request again. `inspect` sees each message first.
pub async fn read_reply(
    rpc: &Arc<RpcClient>,
    http: &Http,
    credentials: &Credentials,
    response: Response,
    id: u64,
    inspect: impl Fn(&Frame),
) -> Result<(), Failure> {
    let mut events = EventStream::new(rpc, response);
    let mut idle_resumptions = 0;
    loop {
        let resumed_from = events.decoder.last_id.clone();
        events.relay(rpc, Some(id), &inspect).await;
        if !rpc.router.is_waiting(id) {
            // The stream should end right after the reply, and its HTTP connection can be reused
            // only if the stream is read to its end.
            rpc.spawn(timeout(DRAIN_TIMEOUT, events.response.discard()));
            return Ok(());
        }
        let detail = events
            .error
            .map(|error| format!(": {error}"))
            .unwrap_or_default();
        let ended = || {
            Failure::disconnected(
                Outcome::Unknown,
                format!("its stream ended without a reply{detail}"),
            )
        };
        let SseDecoder { last_id, retry, .. } = events.decoder;
        if last_id == resumed_from {
            idle_resumptions += 1;
        } else {
            idle_resumptions = 0;
        }
        if last_id.is_none()
            || http.variant != Variant::Legacy
            || idle_resumptions > MAX_IDLE_RESUMPTIONS
        {
            return Err(ended());
        }
        sleep(retry.unwrap_or(FIRST_DELAY).min(LONGEST_DELAY)).await;
        let response = open_stream(rpc, http, credentials.clone(), last_id.as_deref())
            .await
            .ok()
            .filter(|response| response.status.is_success() && is_event_stream(response))
            .ok_or_else(ended)?;
        events = EventStream::new(rpc, response);
        events.decoder.last_id = last_id;
        events.decoder.retry = retry;
    }
}

/// Maintains a legacy session from its `initialize` on, and deletes the session when the connection
/// closes.
///
/// Once `initialized` fires, this task holds the standing stream open. It drops `stream_tried`
/// after the first attempt to open that stream.
pub async fn keep_session(
    rpc: Arc<RpcClient>,
    http: Arc<Http>,
    initialized: oneshot::Receiver<()>,
    stream_tried: oneshot::Sender<()>,
) {
    let keep = async {
        if initialized.await.is_ok() {
            listen(&rpc, &http, stream_tried).await;
        }
        http.stream_gone.cancel();
        std::future::pending::<()>().await;
    };
    rpc.closing.run_until_cancelled(Box::pin(keep)).await;
    if http.session_id.get().is_some() {
        let delete = HttpRequest {
            method: Method::DELETE,
            preferred: None,
            credentials: &Credentials::default(),
            slot: None,
        };
        let _ = timeout(DELETE_TIMEOUT, Box::pin(request::send(&rpc, &http, delete))).await;
    }
}

/// Holds a legacy session's standing stream open, and opens it again, with backoff, when it ends.
async fn listen(rpc: &Arc<RpcClient>, http: &Http, stream_tried: oneshot::Sender<()>) {
    let mut stream_tried = Some(stream_tried);
    let mut has_worked = false;
    let mut backoff = Backoff::new(FIRST_DELAY, LONGEST_DELAY);
    let mut last_id: Option<String> = None;
    while !rpc.is_lost() {
        let response = open_stream(rpc, http, Credentials::default(), last_id.as_deref()).await;
        let opened_at = Instant::now();
        stream_tried.take();
        let mut requested_delay = Duration::ZERO;
        match response {
            Ok(response) if response.status.is_success() && is_event_stream(&response) => {
                let mut events = EventStream::new(rpc, response);
                events.relay(rpc, None, |_| {}).await;
                has_worked = true;
                last_id = events.decoder.last_id.or(last_id);
                if opened_at.elapsed() > LONGEST_DELAY {
                    backoff.reset();
                }
                requested_delay = events.decoder.retry.unwrap_or_default();
            }
            Ok(response) if response.status == StatusCode::METHOD_NOT_ALLOWED => return,
            // The stream is optional, and servers without one refuse it in many ways.
            Ok(response) if !has_worked && !response.status.is_server_error() => return,
            // The server may be refusing the event id and not the session, so try without the id.
            Ok(_) if last_id.is_some() => last_id = None,
            // `interpret` marks the connection as lost if the server no longer knows the session.
            Ok(response) => {
                let _ = status::interpret(rpc, http, &Credentials::default(), response, None).await;
            }
            Err(_) => {}
        }
        backoff.increase();
        backoff.raise_to(requested_delay);
        sleep(backoff.delay()).await;
    }
}

/// Opens the stream of an HTTP+SSE server. The session lasts exactly as long as the stream.
pub async fn connect_sse(rpc: &Arc<RpcClient>, http: &Http) -> Result<(), Failure> {
    let http_request = HttpRequest {
        method: Method::GET,
        preferred: None,
        credentials: &Credentials::default(),
        slot: None,
    };
    let Answered {
        response,
        load,
        redirected_to,
    } = request::send(rpc, http, http_request).await?;
    if !response.status.is_success() {
        return status::interpret(rpc, http, &Credentials::default(), response, None).await;
    }
    let target = http.target(&Method::GET, &load);
    let base = &redirected_to.as_deref().unwrap_or(target).url;
    let no_endpoint = || Failure::unavailable("it sent no `endpoint` event");
    if !is_event_stream(&response) {
        return Err(no_endpoint());
    }
    let mut events = EventStream::new(rpc, response);
    let address = events.read_endpoint().await.ok_or_else(no_endpoint)?;
    let url = base
        .join(String::from_utf8_lossy(&address).trim())
        .ok()
        .filter(|url| url.origin() == base.origin())
        .ok_or_else(|| Failure::unavailable("its `endpoint` event names another origin"))?;
    let post_target = Box::new(session::target(&url)?);
    http.post_target.get_or_init(|| post_target);

    let reader = rpc.clone();
    rpc.spawn(async move {
        reader
            .closing
            .run_until_cancelled(events.relay(&reader, None, |_| {}))
            .await;
        reader.mark_lost();
        reader.router.close("its event stream ended".into());
    });
    Ok(())
}
