//! The server's edge of a request: lease a session, send, and follow it to its end. At most once.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::clock::{Clock, Stop};
use super::held;
use super::idempotency::IdempotentCall;
use super::job::RequestContext;
use crate::backend::{
    Audience, CallerContext, Event, ForwardedHeaders, InputState, RequestOptions, ServerMessage,
    ServerRequest,
};
use crate::catalog::Server;
use crate::pool::{Lease, LeaseKind};
use crate::telemetry::metrics::Phase;
use crate::wire::era::{self, INPUT_REQUESTS, INPUT_RESPONSES, REQUEST_STATE};
use crate::wire::headers::ParamHeader;
use crate::wire::{Era, Failure, FailureCode, Method, Object, Outcome, Reply};

const MAX_RECONNECTS: usize = 2;
const MAX_ROUNDS: u32 = 32;

pub(super) struct Outgoing<'a> {
    pub params: Object,
    pub forwarded: &'a ForwardedHeaders,
    pub header_params: &'a [ParamHeader],
}

pub(super) struct Forwarding<'a> {
    job: &'a RequestContext,
    server: &'a Server,
    clock: Clock<'a>,
    keyed: Option<&'a IdempotentCall>,
    /// Kept between rounds, so that the session stays busy while a person is asked.
    lease: Option<Lease>,
}

impl RequestContext {
    /// Forwards a request other than a tool call.
    pub async fn forward(&self, server: &Server, params: Object) -> Result<Reply, Reply> {
        let outgoing = Outgoing {
            params,
            forwarded: &server.forwarded_headers(&self.caller.headers),
            header_params: &[],
        };
        Forwarding::new(self, server, None)
            .send(outgoing)
            .await
            .map_err(|failure| self.failed(server, &failure))
    }
}

impl<'a> Forwarding<'a> {
    pub fn new(
        job: &'a RequestContext,
        server: &'a Server,
        keyed: Option<&'a IdempotentCall>,
    ) -> Self {
        Self {
            job,
            server,
            clock: Clock::start(&server.config, keyed),
            keyed,
            lease: None,
        }
    }

    pub async fn send(&mut self, mut outgoing: Outgoing<'_>) -> Result<Reply, Failure> {
        self.job.strip_own_meta(&mut outgoing.params);
        match self.round(&outgoing).await? {
            Reply::Result(result)
                if self.job.caller.era() == Era::Legacy && era::is_input_required(&result) =>
            {
                Box::pin(self.converse(outgoing, result)).await
            }
            reply => Ok(reply),
        }
    }

    /// Sends once. Only a request that provably didn't run is offered to a new session.
    async fn round(&mut self, outgoing: &Outgoing<'_>) -> Result<Reply, Failure> {
        let mut reconnects = 0..MAX_RECONNECTS;
        loop {
            let lease = match self.lease.take().filter(|lease| !lease.is_lost()) {
                Some(lease) => lease,
                None => self.lease().await?,
            };
            // To a legacy server a retry is a new call, which would run the tool again.
            if lease.era() == Era::Legacy && outgoing.params.has(REQUEST_STATE) {
                return Ok(held::bad_state());
            }
            if let Some(level) = self.job.caller.log_level {
                Box::pin(lease.lower_log_level(level)).await;
            }
            let ended = self.exchange(&lease, outgoing).await;
            let may_resend = matches!(
                ended,
                Err(Failure {
                    outcome: Outcome::NotSent,
                    retry_after: None,
                    ..
                })
            );
            if !(may_resend && lease.is_lost() && reconnects.next().is_some()) {
                self.lease = Some(lease);
                return ended;
            }
        }
    }

    async fn lease(&mut self) -> Result<Lease, Failure> {
        let caller = &self.job.caller;
        let (upstream, session_key) =
            self.server
                .session_key(&caller.id, caller.era(), &caller.headers)?;
        let leased = self
            .clock
            .limit(
                InputState::NeverAsked,
                self.job
                    .relay
                    .catalog
                    .pool
                    .lease(upstream, &session_key, LeaseKind::Call),
            )
            .await;
        leased.unwrap_or_else(|stop| Err(self.stopped(stop, Outcome::NotSent)))
    }

    async fn exchange(&mut self, lease: &Lease, outgoing: &Outgoing<'_>) -> Result<Reply, Failure> {
        let RequestContext {
            caller,
            method,
            interims,
            ..
        } = self.job;
        let audience = match self.keyed {
            Some(keyed) => keyed.audience(),
            None if caller.era() == Era::Legacy || method.allows_input_required() => {
                Audience::Caller
            }
            None => Audience::Nobody,
        };
        let caller_context = CallerContext {
            id: caller.id.clone(),
            linger: self.clock.remaining(),
            audience,
        };
        let options = RequestOptions {
            capabilities: Some(&caller.capabilities),
            log_level: caller.log_level,
            forwarded: outgoing.forwarded,
            header_params: outgoing.header_params,
        };
        let mut exchange = lease.send(
            method.clone(),
            outgoing.params.clone(),
            options,
            Some(caller_context),
        );
        loop {
            let event = tokio::select! {
                biased;
                event = exchange.next() => Some(event),
                () = self.clock.alarm() => None,
            };
            let checked = match event {
                Some(Event::Done(ended)) => return ended,
                Some(Event::ServerMessage(mut interim)) => {
                    self.job
                        .relay
                        .rewrite_tasks_in(self.server.name(), &caller.id, &mut interim);
                    if matches!(
                        interim,
                        ServerMessage::Notification(Method::Progress, _)
                            | ServerMessage::Request(_)
                    ) {
                        self.clock.restart();
                    }
                    let _ = interims.try_send(interim);
                    // A server that never stops talking must not outrun the alarm.
                    if self.clock.is_due() {
                        self.clock.check(exchange.input_state())
                    } else {
                        Ok(())
                    }
                }
                None => self.clock.check(exchange.input_state()),
            };
            if let Err(stop) = checked {
                if stop != Stop::Cancelled {
                    lease.request_probe();
                }
                return Err(self.stopped(stop, exchange.abandon()));
            }
        }
    }

    /// Makes a modern server's rounds for a legacy client, which gets each input request as a question.
    async fn converse(
        &mut self,
        mut outgoing: Outgoing<'_>,
        mut result: Object,
    ) -> Result<Reply, Failure> {
        // The first round was sent, whatever becomes of a later one.
        let unknown = |failure: Failure| match (failure.code, failure.outcome) {
            (FailureCode::ToolTimeout, _) | (_, Outcome::Unknown) => Failure {
                outcome: Outcome::Unknown,
                ..failure
            },
            _ => Failure::disconnected(Outcome::Unknown, failure.cause),
        };
        for round in 0..MAX_ROUNDS {
            let answers = self
                .clock
                .limit(
                    InputState::AwaitingAnswer,
                    ask_all(self.job, &result, round),
                )
                .await;
            let answers = answers.map_err(|stop| self.stopped(stop, Outcome::Unknown))??;
            self.clock.restart();
            outgoing
                .params
                .retain(|key| key != INPUT_RESPONSES && key != REQUEST_STATE);
            if !answers.is_empty() {
                outgoing.params.set(INPUT_RESPONSES, answers);
            }
            if let Some(state) = result.get(REQUEST_STATE) {
                outgoing.params.set(REQUEST_STATE, state);
            }
            result = match self.round(&outgoing).await.map_err(unknown)? {
                Reply::Result(result) if era::is_input_required(&result) => result,
                reply => return Ok(reply),
            };
        }
        Err(Failure::disconnected(
            Outcome::Unknown,
            format!("it still wants input after {MAX_ROUNDS} rounds"),
        ))
    }

    fn stopped(&self, stop: Stop, outcome: Outcome) -> Failure {
        if stop != Stop::Cancelled {
            self.server.metrics.timed_out(Phase::Call);
        }
        stop.failure(outcome)
    }
}

/// A round has no way to carry an error, so a question that the client can't answer ends the request.
async fn ask_all(job: &RequestContext, result: &Object, round: u32) -> Result<Object, Failure> {
    let requests = result.object(INPUT_REQUESTS).unwrap_or_default();
    if requests.is_empty() {
        // The server only wants to be asked again later.
        tokio::time::sleep(Duration::from_millis(50) * round).await;
    }
    let answers = try_join_all(requests.entries().map(|(key, request)| async move {
        let request = request.object().unwrap_or_default();
        let method = request
            .str("method")
            .and_then(|name| name.parse().ok())
            .unwrap_or(Method::Other(String::new()));
        let (question, answer) = ServerRequest::new(
            method,
            request.object("params").unwrap_or_default().into_owned(),
        );
        let _ = job.interims.send(ServerMessage::Request(question)).await;
        let unanswered = |why| {
            Failure::disconnected(
                Outcome::Unknown,
                format!("its question went unanswered: {why}"),
            )
        };
        answer
            .await
            .into_result()
            .map(|answer| (key, answer))
            .map_err(unanswered)
    }));
    let mut responses = Object::default();
    answers
        .await?
        .into_iter()
        .for_each(|(key, answer)| responses.push(key, answer));
    Ok(responses)
}
