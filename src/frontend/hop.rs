//! Relays the response of the replica that a request was passed to, or says why there is none.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http::StatusCode;
use http::header::CONTENT_TYPE;

use super::Frontend;
use super::admission::RequestPermit;
use crate::caller::Owner;
use crate::http::server::{self, Response};
use crate::replicas::{Answer, HopError};
use crate::services::Services;
use crate::wire::{
    Failure, Framing, Json, Message, Method, Outcome, Priority, Revision, SMALL_MESSAGE_BYTES, era,
    headers,
};

/// A passed request, from its admission here to the end of its response.
pub(super) struct Hop {
    pub reply: Option<AwaitedReply>,
    /// Whether its response is a stream that would keep this replica from draining.
    pub ends_at_drain: bool,
    services: Arc<Services>,
    owner: Owner,
    _permit: RequestPermit,
}

/// What it takes to reply to a JSON-RPC request in place of its home.
pub(super) struct AwaitedReply {
    pub id: Json,
    pub method: Method,
    pub revision: Revision,
    pub may_follow_a_call: bool,
}

impl Hop {
    pub fn new(frontend: &Frontend, owner: &Owner, permit: RequestPermit) -> Self {
        Self {
            reply: None,
            ends_at_drain: false,
            services: frontend.services.clone(),
            owner: owner.clone(),
            _permit: permit,
        }
    }

    pub async fn relay_if_passed(
        self,
        answer: Option<Result<Answer, HopError>>,
    ) -> Option<Response> {
        Some(match answer? {
            Ok(answer)
                if answer
                    .headers
                    .get(CONTENT_TYPE)
                    .is_some_and(|kind| kind == headers::EVENT_STREAM) =>
            {
                self.relay_events(answer)
            }
            Ok(answer) => self.relay_whole(answer).await,
            Err(error) => self.fail(error.into()),
        })
    }

    /// Reports a failed hop of something that is no JSON-RPC request.
    pub fn bad_gateway(error: HopError) -> Response {
        as_text(&error.into())
    }

    /// The body is read to its end first, so that one which breaks off can become a failure.
    async fn relay_whole(self, mut answer: Answer) -> Response {
        match self.read_until(&mut answer, |_| false).await {
            Ok(body) => {
                let mut response = server::relayed(http::Response::new(body));
                *response.status_mut() = answer.status;
                *response.headers_mut() = answer.headers;
                response
            }
            Err(failure) => self.fail(failure),
        }
    }

    /// Only whole events are relayed, so that a failure can follow the last of them.
    fn relay_events(self, mut answer: Answer) -> Response {
        let answer_headers = std::mem::take(&mut answer.headers);
        let events = stream::unfold(Some((self, answer)), async |open| {
            let (hop, mut answer) = open?;
            match hop.next_event(&mut answer).await {
                Ok(event) if event.is_empty() => None,
                Ok(event) => Some((event, Some((hop, answer)))),
                Err(failure) => Some((hop.reply?.failed(failure).encode(Framing::Event), None)),
            }
        });
        let mut response = server::event_stream(events);
        response.headers_mut().extend(answer_headers);
        response
    }

    /// Empty at the end of the stream.
    async fn next_event(&self, answer: &mut Answer) -> Result<Bytes, Failure> {
        let event = self.read_until(answer, |read| read.ends_with(b"\n\n"));
        if !self.ends_at_drain {
            return event.await;
        }
        let drained = || {
            Err(Failure::disconnected(
                Outcome::Unknown,
                "the proxy is shutting down",
            ))
        };
        self.services
            .draining
            .run_until_cancelled(event)
            .await
            .unwrap_or_else(drained)
    }

    /// Reads to the end of the body, or until `is_complete`. What is read counts against the user.
    async fn read_until(
        &self,
        answer: &mut Answer,
        is_complete: impl Fn(&[u8]) -> bool,
    ) -> Result<Bytes, Failure> {
        let memory = &self.services.memory;
        let mut read = Vec::new();
        let mut reservation = None;
        while !is_complete(&read)
            && let Some(chunk) = answer.chunk().await?
        {
            read.extend_from_slice(&chunk);
            if read.len() > SMALL_MESSAGE_BYTES {
                reservation
                    .get_or_insert_with(|| memory.reserve_reply(&self.owner))
                    .add(chunk.len());
                memory
                    .check(&self.owner, Priority::Reply)
                    .map_err(Failure::too_large)?;
            }
        }
        Ok(memory.hold_encoded(read.into(), &self.owner))
    }

    fn fail(self, failure: Failure) -> Response {
        match self.reply {
            Some(reply) => server::with_body(
                StatusCode::OK,
                headers::JSON,
                reply.failed(failure).encode(Framing::Bare),
            ),
            None => as_text(&failure),
        }
    }
}

impl AwaitedReply {
    fn failed(self, mut failure: Failure) -> Message {
        if self.may_follow_a_call {
            // Whatever became of this request, an earlier one may have run the call.
            failure.outcome = Outcome::Unknown;
        }
        let mut reply = failure.reply(&self.method, None, None);
        era::adapt_reply(&mut reply, &self.method, self.revision);
        Message::Response { id: self.id, reply }
    }
}

fn as_text(failure: &Failure) -> Response {
    server::text(StatusCode::BAD_GATEWAY, format!("Sorry: {failure}.\n"))
}
