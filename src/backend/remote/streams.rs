//! Event streams from a server: a request's own, a legacy session's standing one, and that of HTTP+SSE.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::request::{self, HttpRequest};
use super::{Http, Variant, status};
use crate::backend::channel::Channel;
use crate::http::client::Response;
use crate::wire::{Failure, Frame, Outcome, SseDecoder, SseEvent, headers};

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// Resumptions in a row that may bring no new event.
const MAX_IDLE_RESUMPTIONS: usize = 3;

pub fn is_event_stream(response: &Response) -> bool {
    let kind = response
        .headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().get(..headers::EVENT_STREAM.len()));
    kind.is_some_and(|kind| kind.eq_ignore_ascii_case(headers::EVENT_STREAM.as_bytes()))
}

struct Events {
    response: Response,
    decoder: SseDecoder,
    unread: Bytes,
}

impl Events {
    fn new(channel: &Channel, response: Response) -> Self {
        Self {
            response,
            decoder: SseDecoder::new(channel.reserve()),
            unread: Bytes::new(),
        }
    }

    /// `None` at the end, clean or not.
    async fn next(&mut self) -> Option<SseEvent> {
        loop {
            if let Some(event) = self.decoder.decode(&mut self.unread) {
                return Some(event);
            }
            self.unread = self.response.chunk().await.ok()??;
        }
    }

    /// Hands on messages until the stream ends or the request `origin` has its reply.
    async fn relay(&mut self, channel: &Arc<Channel>, origin: Option<u64>) {
        while origin.is_none_or(|id| channel.router.is_waiting(id)) {
            match self.next().await {
                Some(event) if matches!(event.name.as_str(), "" | "message") => {
                    channel.receive(event.data, origin).await
                }
                Some(_) => {}
                None => break,
            }
        }
    }
}

async fn get(
    channel: &Channel,
    http: &Http,
    mut extra: HeaderMap,
    last_id: Option<&str>,
) -> Result<Response, Failure> {
    extra.extend(
        last_id
            .and_then(|id| HeaderValue::from_str(id).ok())
            .map(|id| (headers::LAST_EVENT_ID, id)),
    );
    let outgoing = HttpRequest {
        method: Method::GET,
        target: &http.target,
        headers: &extra,
        slot: None,
    };
    request::send(channel, http, outgoing)
        .await
        .map(|(response, _)| response)
}

/// Reads a request's stream to its reply. A legacy stream with event ids is resumed, which sends nothing again.
pub async fn read_reply(
    channel: &Arc<Channel>,
    http: &Http,
    forwarded: &HeaderMap,
    response: Response,
    id: u64,
) -> Result<(), Failure> {
    let mut events = Events::new(channel, response);
    let mut idle_resumptions = 0;
    loop {
        let resumed_from = events.decoder.last_id.clone();
        events.relay(channel, Some(id)).await;
        if !channel.router.is_waiting(id) {
            // The stream's end follows at once, and only a stream read to its end leaves a reusable connection.
            channel.spawn(timeout(FIRST_DELAY, events.response.discard()));
            return Ok(());
        }
        let ended = || Failure::disconnected(Outcome::Unknown, "its stream ended without a reply");
        let SseDecoder { last_id, retry, .. } = events.decoder;
        idle_resumptions = if last_id == resumed_from {
            idle_resumptions + 1
        } else {
            0
        };
        if last_id.is_none()
            || http.variant != Variant::Legacy
            || idle_resumptions > MAX_IDLE_RESUMPTIONS
        {
            return Err(ended());
        }
        sleep(retry.unwrap_or(FIRST_DELAY).min(LONGEST_DELAY)).await;
        let response = get(channel, http, forwarded.clone(), last_id.as_deref())
            .await
            .ok();
        events = Events::new(
            channel,
            response
                .filter(|it| it.status.is_success() && is_event_stream(it))
                .ok_or_else(ended)?,
        );
        (events.decoder.last_id, events.decoder.retry) = (last_id, retry);
    }
}

/// Looks after a legacy session from its `initialize` on, and deletes it when the channel closes.
///
/// Once `initialized` fires, it holds the standing stream open; `listening` is dropped after the first try.
pub async fn keep_session(
    channel: Arc<Channel>,
    initialized: oneshot::Receiver<()>,
    listening: oneshot::Sender<()>,
) {
    let Some(http) = channel
        .http()
        .filter(|http| http.variant == Variant::Legacy)
    else {
        return;
    };
    let keep = async {
        if initialized.await.is_ok() {
            listen(&channel, http, listening).await;
        }
        std::future::pending::<()>().await;
    };
    channel.closing.run_until_cancelled(Box::pin(keep)).await;
    if http.session_id.get().is_some() {
        let delete = HttpRequest {
            method: Method::DELETE,
            target: http.endpoint(),
            headers: &HeaderMap::new(),
            slot: None,
        };
        let _ = timeout(
            Duration::from_secs(2),
            Box::pin(request::send(&channel, http, delete)),
        )
        .await;
    }
}

async fn listen(channel: &Arc<Channel>, http: &Http, listening: oneshot::Sender<()>) {
    let (mut listening, mut has_worked, mut delay, mut last_id) =
        (Some(listening), false, FIRST_DELAY, None);
    while !channel.is_lost() {
        let (response, began) = (
            get(channel, http, HeaderMap::new(), last_id.as_deref()).await,
            Instant::now(),
        );
        listening.take();
        match response {
            Ok(response) if response.status.is_success() && is_event_stream(&response) => {
                let mut events = Events::new(channel, response);
                events.relay(channel, None).await;
                has_worked = true;
                last_id = events.decoder.last_id.or(last_id);
                delay = if began.elapsed() > LONGEST_DELAY {
                    FIRST_DELAY
                } else {
                    delay
                };
                delay = delay.max(events.decoder.retry.unwrap_or_default().min(LONGEST_DELAY));
            }
            Ok(response) if response.status == StatusCode::METHOD_NOT_ALLOWED => return,
            // The stream is optional, and servers without one refuse it in many ways.
            Ok(response) if !has_worked && !response.status.is_server_error() => return,
            // It may be the event id that is refused, and not the session.
            Ok(_) if last_id.take().is_some() => {}
            Ok(response) => drop(status::interpret(channel, http, response, None).await),
            Err(_) => {}
        }
        sleep(delay).await;
        delay = (delay * 2).min(LONGEST_DELAY);
    }
}

/// Opens the stream of an HTTP+SSE server. The session lasts exactly as long as the stream.
pub async fn connect_sse(channel: &Arc<Channel>) -> Result<(), Failure> {
    let Some(http) = channel.http() else {
        return Ok(());
    };
    let outgoing = HttpRequest {
        method: Method::GET,
        target: &http.target,
        headers: &HeaderMap::new(),
        slot: None,
    };
    let (response, moved) = request::send(channel, http, outgoing).await?;
    if !response.status.is_success() {
        return status::interpret(channel, http, response, None).await;
    }
    let (base, mut events) = (
        &moved.as_deref().unwrap_or(&http.target).url,
        Events::new(channel, response),
    );
    let endpoint = loop {
        match events
            .next()
            .await
            .filter(|_| is_event_stream(&events.response))
        {
            Some(SseEvent {
                name,
                data: Frame::Whole(data),
            }) if name == "endpoint" => break data,
            Some(_) => {}
            None => return Err(Failure::unavailable("it sent no `endpoint` event")),
        }
    };
    let endpoint = base
        .join(String::from_utf8_lossy(&endpoint).trim())
        .ok()
        .filter(|url| url.origin() == base.origin());
    let endpoint = endpoint
        .ok_or_else(|| Failure::unavailable("its `endpoint` event names another origin"))?;
    let endpoint = Box::new(super::target(&channel.connector, &endpoint)?);
    http.endpoint.get_or_init(|| endpoint);

    let reader = channel.clone();
    channel.spawn(async move {
        reader
            .closing
            .run_until_cancelled(events.relay(&reader, None))
            .await;
        reader.lose();
        reader.router.close("its event stream ended".into());
    });
    Ok(())
}
