//! The work for one request, and which kind of work each method is.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;

use super::{Caller, Relay};
use crate::backend::ServerMessage;
use crate::catalog::Server;
use crate::telemetry::traces::Span;
use crate::wire::{Era, ErrorCode, Failure, Json, ListKind, Method, Object, Reply};

pub(super) struct RequestContext {
    pub relay: Arc<Relay>,
    pub caller: Arc<Caller>,
    pub id: Json,
    pub method: Method,
    pub interims: mpsc::Sender<ServerMessage>,
    pub span: Option<Span>,
}

/// Both arms are replies. `Err` is only the early way out, for `?`.
pub(super) type Handled = Result<Reply, Reply>;

impl RequestContext {
    pub fn new(
        relay: Arc<Relay>,
        caller: Arc<Caller>,
        id: Json,
        method: Method,
        params: &Object,
        interims: mpsc::Sender<ServerMessage>,
    ) -> Self {
        let span = relay
            .tracer
            .as_ref()
            .map(|tracer| tracer.start(&method, &id, params, &caller.headers));
        Self {
            relay,
            caller,
            id,
            method,
            interims,
            span,
        }
    }

    /// Tool calls get a future of their own, so that the common case allocates no room for all the others.
    pub fn run(mut self, params: Object) -> BoxFuture<'static, Reply> {
        match self.method {
            Method::CallTool => async move {
                let handled = self.call_tool(params).await;
                self.end(handled)
            }
            .boxed(),
            _ => async move {
                let handled = self.other(params).await;
                self.end(handled)
            }
            .boxed(),
        }
    }

    async fn other(&mut self, params: Object) -> Handled {
        use Era::{Legacy, Modern};
        if let Some(kind) = ListKind::listed_by(&self.method) {
            return self.list(kind, &params).await;
        }
        match (&self.method, self.caller.era()) {
            (Method::Initialize, Legacy) | (Method::Discover, Modern) => Ok(self.introduce().await),
            (Method::Ping, Legacy) => Ok(Reply::empty()),
            (Method::SetLogLevel, Legacy) => {
                let level = params
                    .decode("level")
                    .ok_or_else(|| Reply::invalid_params("The log level is not known."))?;
                if let Some(client) = &self.caller.client {
                    client.set_log_level(level);
                }
                Ok(Reply::empty())
            }
            (Method::GetPrompt, _) => Box::pin(self.get_prompt(params)).await,
            (Method::ReadResource, _) => Box::pin(self.read_resource(params)).await,
            (Method::Complete, _) => Box::pin(self.complete(params)).await,
            (Method::Subscribe, Legacy) => Box::pin(self.subscribe(&params)).await,
            (Method::Unsubscribe, Legacy) => self.unsubscribe(&params),
            (Method::Listen, Modern) => Box::pin(self.listen(&params)).await,
            (Method::GetTask | Method::CancelTask, _)
            | (Method::UpdateTask, Modern)
            | (Method::TaskResult, Legacy) => Box::pin(self.follow_task(params)).await,
            _ => Err(Reply::error(
                ErrorCode::METHOD_NOT_FOUND,
                "Method not found",
            )),
        }
    }

    fn end(&mut self, handled: Handled) -> Reply {
        let (Ok(reply) | Err(reply)) = handled;
        if let (Some(span), Some(ErrorCode(code))) = (&mut self.span, reply.error_code()) {
            span.set("rpc.response.status_code", &code.to_string());
            span.fail(&code.to_string());
        }
        reply
    }

    pub fn failed(&self, server: &Server, failure: &Failure) -> Reply {
        failure.reply(&self.method, Some(server.name()), None)
    }
}

pub(super) fn text_param(params: &Object, key: &str) -> Result<String, Reply> {
    params
        .str(key)
        .map(String::from)
        .ok_or_else(|| Reply::invalid_params(format!("params.{key} must be a string.")))
}

/// A client's own text, short enough to be said back to it or written down.
pub(super) fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(256)]
}
