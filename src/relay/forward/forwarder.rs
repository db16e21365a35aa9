//! Sends one request on a pooled session, and follows it to its reply.

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::deadline::{Deadline, Stop};
use super::describe::{describe_call, round_of};
use super::verify::{CalledTool, verify};
use super::{Answer, reset, roots};
use crate::backend::{
    Audience, CallerContext, Event, Exchange, ForwardedHeaders, RequestOptions, RootsState,
    ServerMessage,
};
use crate::catalog::{Binding, Lease};
use crate::pool::{CallEvent, Dial, LeaseKind, Pass};
use crate::relay::client::held;
use crate::relay::context::RequestContext;
use crate::relay::error::CallError;
use crate::relay::route;
use crate::telemetry::metrics::Phase;
use crate::telemetry::record::Stage;
use crate::wire::era::{self, REQUEST_STATE};
use crate::wire::{Era, Failure, FailureCode, Method, Object, Outcome, Reply};

/// How many new sessions a request is offered to, after its first session was lost.
const MAX_RECONNECTS: usize = 2;

/// A request as it is to be sent to a server.
pub struct Outbound<'a> {
    pub binding: &'a Binding,
    pub params: Object,
    pub headers: &'a ForwardedHeaders,
    /// Set if the request is a tool call.
    pub tool: Option<CalledTool<'a>>,
}

pub struct Forwarder<'a> {
    pub request: &'a RequestContext,
    pub outbound: Outbound<'a>,
    pub deadline: Deadline<'a>,
    /// Kept between rounds, so that the session stays open while a person is being asked.
    lease: Option<Lease>,
    /// Replaces the request's binding if that is out of date, as it may be after a pause.
    successor: Option<Box<Binding>>,
    /// Set if the call was cancelled, and its retry could use a reply that comes all the same.
    /// The lock only makes it `Sync`.
    cancelled: Mutex<Option<Box<Exchange>>>,
}

impl<'a> Forwarder<'a> {
    pub fn new(request: &'a RequestContext, outbound: Outbound<'a>) -> Self {
        Self {
            request,
            deadline: Deadline::start(&outbound.binding.entry.config, &request.shared),
            outbound,
            lease: None,
            successor: None,
            cancelled: Mutex::default(),
        }
    }

    fn binding(&self) -> &Binding {
        self.successor.as_deref().unwrap_or(self.outbound.binding)
    }

    /// Waits until the server is resumed. The proxy's drain doesn't wait for that.
    pub async fn wait_out_pause(&mut self) -> Result<Pass, Failure> {
        let relay = &self.request.relay;
        let server = &self.outbound.binding.entry.controls;
        let _waiting = server.metrics.enter_queue();
        self.request.enter_stage(Some(Stage::Queue));
        let passing = relay
            .services
            .draining
            .run_until_cancelled(server.pause.pass());
        let pass = self.before_sending(passing).await.map_err(|mut failure| {
            if failure.code != FailureCode::Denied {
                failure.cause += ", as the server is paused";
            }
            failure
        })?;
        let stopped = || Failure::unavailable("it is paused, and the proxy is shutting down");
        let pass = pass.ok_or_else(stopped)?.ok_or_else(withdrawn)?;
        self.successor = Some(self.before_sending(self.find_successor()).await??.into());
        Ok(pass)
    }

    /// Does `work` within the request's time limits, unless its user is forgotten.
    async fn before_sending<T>(&self, work: impl Future<Output = T>) -> Result<T, Failure> {
        let removed = || Failure::denied("the user was removed");
        let forgotten = self.request.record.get().map(|record| &record.forgotten);
        if forgotten.is_some_and(SetOnce::initialized) {
            return Err(removed());
        }
        tokio::select! {
            biased;
            output = self.deadline.limit_unsent(work) => output.map_err(|stop| self.stopped(stop, Outcome::NotSent)),
            Some(_) = async { Some(Box::pin(forgotten?.wait()).await) } => Err(removed()),
        }
    }

    /// Finds the request's server anew, because the operator may have withdrawn the server or the
    /// tool while the request waited.
    async fn find_successor(&self) -> Result<Binding, Failure> {
        if let Some(tool) = self.outbound.tool {
            let successor = route::find_successor(self.request, tool.route).await;
            return Ok(successor.ok_or_else(withdrawn)?.1);
        }
        let RequestContext { relay, caller, .. } = self.request;
        let latest = relay.catalog.snapshot_for(&caller.id);
        let entry = latest.entry(self.binding().entry.name());
        let entry = entry.ok_or_else(withdrawn)?;
        let successor = latest.bind_to(caller.requester(), entry).await?;
        Ok(successor.about(self.binding().task.clone()))
    }

    /// The request reaches the server at most once. It is offered to a new session only when there
    /// is proof that it didn't run on the one that was lost.
    pub async fn send_once(&mut self) -> Result<Reply, CallError> {
        let mut reconnects = 0;
        loop {
            let lease = match self.lease.take() {
                Some(lease) if !lease.is_lost() => lease,
                _ => self.lease_session().await?,
            };
            if self.binding().own_scope.is_some() && !lease.is_sessionless() {
                self.successor = Some(self.binding().with_own_session().into());
                continue;
            }
            // A legacy server would take a continuation for a new call, and run the tool again.
            if lease.era() == Era::Legacy && self.outbound.params.has(REQUEST_STATE) {
                return Err(held::invalid_state().into());
            }
            if let Some(level) = self.request.caller.log_level {
                Box::pin(lease.lower_log_level(level, self.binding().access.as_ref())).await;
            }
            if let Some(roots) = lease.roots()
                && roots.state() != RootsState::Settled
                && self.request.method.allows_input_required()
            {
                let settling = Box::pin(roots::settle(self.request, &lease, roots));
                self.before_sending(settling).await?;
            }

            let result = self.check_and_exchange(&lease).await;
            self.request.enter_stage(None);
            self.record_access(&result);
            let may_resend = result.as_ref().is_err_and(|failure| failure.may_resend);
            if may_resend && lease.is_lost() && reconnects < MAX_RECONNECTS {
                tracing::debug!("the session was lost before the request ran");
                reconnects += 1;
                continue;
            }
            self.lease = Some(lease);
            return Ok(result?);
        }
    }

    async fn check_and_exchange(&mut self, lease: &Lease) -> Result<Reply, Failure> {
        if let Some(tool) = self.outbound.tool {
            self.verify(lease, tool).await?;
            return self.call_in_known_session(lease, tool).await;
        }
        Box::pin(self.exchange_about_task(lease)).await
    }

    /// The check is made twice, since the session may give the id to a new task meanwhile.
    async fn exchange_about_task(&mut self, lease: &Lease) -> Result<Reply, Failure> {
        let Some(task) = self.binding().task.clone() else {
            return self.exchange(lease).await;
        };
        lease.check_task(&task)?;
        let reply = self.exchange(lease).await?;
        let late = |failure: Failure| Failure::disconnected(Outcome::Unknown, failure.cause);
        lease.check_task(&task).map_err(late)?;
        Ok(reply)
    }

    async fn verify(&self, lease: &Lease, tool: CalledTool<'_>) -> Result<(), Failure> {
        let verifying = verify(self.request, self.binding(), lease, tool);
        let verified = self.before_sending(verifying).await.flatten();
        verified.map_err(|mut failure| {
            failure.may_resend = failure.code != FailureCode::ToolChanged;
            if failure.may_resend {
                lease.request_probe();
            }
            failure
        })
    }

    /// Sees to it that a tool's caller is told if this isn't the session that she has used before.
    async fn call_in_known_session(
        &mut self,
        lease: &Lease,
        tool: CalledTool<'_>,
    ) -> Result<Reply, Failure> {
        if !self.binding().instance().keeps_state_in(lease) {
            return self.exchange(lease).await;
        }
        let params = &self.outbound.params;
        let session_use = reset::enter(self.request, self.binding(), lease, tool, params).await?;
        let result = self.exchange(lease).await;
        reset::leave(self.request, session_use, lease, result).await
    }

    /// Keeps the session for what follows from the last reply: a task, or the call's next round.
    pub fn finish(self, reply: Reply) -> Answer {
        if let (Some(lease), Reply::Result(result)) = (&self.lease, &reply) {
            let entry = &self.binding().entry;
            if let Some(task) = era::created_task(result).filter(|_| !lease.is_sessionless()) {
                let ttl = era::task_ttl(result).unwrap_or(entry.config.max_call_time);
                lease.hold_for_task(ttl, lease.task_ended(task));
            } else if era::is_input_required(result) {
                let round = round_of(self.request, &self.outbound.params, result);
                lease.report(CallEvent::ToBeContinued(round));
            }
        }
        let task_home = self.lease.and_then(|lease| lease.task_home());
        Answer { reply, task_home }
    }

    fn record_access(&self, result: &Result<Reply, Failure>) {
        // One caller's own credentials say nothing about the entry's.
        let binding = self.binding();
        if binding.access.is_some() || !self.outbound.headers.is_empty() {
            return;
        }
        let unauthorized = &binding.instance().upstream.unauthorized;
        match result {
            Ok(_) if unauthorized.clear() => binding.entry.recover_access(),
            Ok(_) => {}
            Err(failure) => unauthorized.record(failure),
        }
    }

    fn record_sending(&self, lease: &Lease) {
        let Some(record) = self.request.record.get() else {
            return;
        };
        let mut progress = record.progress();
        progress.session = Some(lease.session_id());
        progress.sends += 1;
        progress.enter(Some(Stage::Server));
        if let Some(capture) = &mut progress.capture {
            let mut secrets = lease.secrets(self.binding().access.as_deref());
            for (_, value) in self.outbound.headers {
                secrets.add(&String::from_utf8_lossy(value.as_bytes()));
            }
            capture.add_secrets(secrets);
        }
    }

    fn record_end(&self, result: &Result<Reply, Failure>) {
        let Some(record) = self.request.record.get() else {
            return;
        };
        let mut progress = record.progress();
        progress.is_answered = result.is_ok();
        // A request that was turned away with an HTTP status has not run, but it has arrived.
        if let Err(failure) = result
            && failure.outcome == Outcome::NotSent
            && failure.http_status.is_none()
        {
            progress.sends -= 1;
        }
    }

    /// A request that has waited for a server whose entry was then changed goes to the new one.
    async fn lease_session(&mut self) -> Result<Lease, Failure> {
        let leased = self.lease_once().await;
        let is_unavailable = |failure: &Failure| failure.code == FailureCode::ServerUnavailable;
        if leased.as_ref().is_err_and(is_unavailable)
            && self.binding().instance().is_retired()
            && let Ok(successor) = Box::pin(self.before_sending(self.find_successor())).await?
        {
            self.successor = Some(successor.into());
            return Box::pin(self.lease_once()).await;
        }
        leased
    }

    async fn lease_once(&self) -> Result<Lease, Failure> {
        let binding = self.binding();
        let call = describe_call(
            self.request,
            binding,
            self.outbound.tool,
            &self.outbound.params,
        );
        let on_wait = |stage| self.request.enter_stage(Some(stage));
        let pool = &self.request.relay.pool;
        let leasing = pool.lease_reporting(&binding.session, LeaseKind::Call(call), on_wait);
        self.before_sending(leasing).await?
    }

    /// Sends the request, and passes on what the server says until it replies or time runs out.
    async fn exchange(&mut self, lease: &Lease) -> Result<Reply, Failure> {
        let caller = &self.request.caller;
        let context = CallerContext {
            id: caller.id.clone(),
            linger: self.deadline.remaining(),
            audience: self.audience(),
        };
        let (successor, tool) = (self.successor.clone(), self.outbound.tool);
        let binding = successor.as_deref().unwrap_or(self.outbound.binding);
        let options = RequestOptions {
            capabilities: Some(&caller.capabilities),
            log_level: caller.log_level,
            forwarded: self.outbound.headers,
            header_params: tool.map_or(&[], |tool| &tool.route.item.header_params),
            ..binding.request_options()
        };
        let method = self.request.method.clone();
        let params = self.outbound.params.clone();
        self.record_sending(lease);
        lease.mark_called();
        tracing::debug!(pid = lease.pid(), "sending");
        let mut exchange = lease.send(method, params, options, Some(context));
        lease.report(CallEvent::Sent);
        self.request.order.release();
        let request = self.request;
        let mut unanswered = ProbeOnDrop(Some(lease));
        let result = loop {
            let next_event = async {
                if lease.is_direct() {
                    request.room().await;
                }
                exchange.next().await
            };
            tokio::select! {
                biased;
                event = next_event => match event {
                    Event::Done(result) => {
                        unanswered.0 = None;
                        lease.report(CallEvent::Answered);
                        lease.check_session_after(&result, options);
                        break result;
                    }
                    Event::ServerMessage(message) => self.pass_on(lease, message),
                },
                () = self.deadline.expired() => {}
            }
            // Checked after a message too, so that a server that never stops talking can time out.
            if self.deadline.is_due() {
                let checked = self.deadline.check(exchange.input_state());
                // A keyed call goes on, and a server that has hung must not be waited for that long.
                if self.deadline.has_run_out() {
                    lease.request_probe();
                }
                if let Err(stop) = checked {
                    let outcome = self.give_up(exchange, stop);
                    break Err(self.stopped(stop, outcome));
                }
            }
        };
        self.record_end(&result);
        result
    }

    fn give_up(&mut self, mut exchange: Exchange, stop: Stop) -> Outcome {
        let outcome = exchange.withdraw();
        let has_no_key = self.request.shared.get().is_some_and(|it| !it.is_keyed());
        if stop == Stop::Cancelled && outcome == Outcome::Unknown && has_no_key && exchange.cancel()
        {
            *self.cancelled.get_mut() = Some(exchange.into());
        }
        outcome
    }

    pub fn take_cancelled(&mut self) -> Option<Box<Exchange>> {
        self.cancelled.get_mut().take()
    }

    fn audience(&self) -> Audience {
        let is_legacy = self.request.caller.era() == Era::Legacy;
        match self.request.shared.get() {
            Some(call) => call.audience(),
            None if is_legacy || self.request.method.allows_input_required() => Audience::Caller,
            None => Audience::Nobody,
        }
    }

    fn pass_on(&mut self, lease: &Lease, mut message: ServerMessage) {
        let RequestContext { relay, caller, .. } = self.request;
        let server = self.binding().entry.name();
        let seal = relay
            .task_ids
            .seal_for(server, lease.task_home(), &caller.id);
        seal.rewrite_message(&mut message);
        if let ServerMessage::Request(_) = message {
            lease.report(CallEvent::Asked);
        }
        if let ServerMessage::Notification(Method::Progress, _) | ServerMessage::Request(_) =
            message
        {
            self.deadline.restart();
        }
        if let Some(message) = message.count_against(&caller.id.account(), &relay.services.memory) {
            self.request.post(message);
        }
    }

    /// Counts a timeout, and returns the failure that tells the client.
    pub fn stopped(&self, stop: Stop, outcome: Outcome) -> Failure {
        if stop != Stop::Cancelled {
            self.binding().entry.controls.metrics.timed_out(Phase::Call);
        }
        stop.failure(outcome)
    }
}

fn withdrawn() -> Failure {
    Failure::denied("it was changed or withdrawn while the request waited")
}

/// A request that is given up may have found its server hung, which a probe then shows.
struct ProbeOnDrop<'a>(Option<&'a Lease>);

impl Drop for ProbeOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(lease) = self.0 {
            lease.request_probe();
        }
    }
}
