//! A server's request to a client: elicitation, sampling or roots.

use tokio::sync::mpsc;

use crate::wire::{ErrorCode, Json, Method, Object, Reply, meta};

/// The first answer to any clone counts. Dropping them all refuses it, so a server is never left waiting.
#[derive(Clone)]
pub struct ServerRequest {
    pub method: Method,
    pub params: Object,
    answer: mpsc::Sender<Reply>,
}

impl ServerRequest {
    /// The question, and its answer to come. Dropping the answer withdraws the question.
    pub fn new(method: Method, params: Object) -> (Self, impl Future<Output = Reply> + use<>) {
        let (answer, mut answered) = mpsc::channel(1);
        let unheard = || {
            Reply::error(
                ErrorCode::INTERNAL_ERROR,
                "No client is there to answer this request.",
            )
        };
        (
            Self {
                method,
                params,
                answer,
            },
            async move { answered.recv().await.unwrap_or_else(unheard) },
        )
    }

    pub fn answer(self, reply: Reply) {
        let _ = self.answer.try_send(reply);
    }

    pub fn refuse(self, reason: &'static str) {
        self.answer(Reply::error(ErrorCode::METHOD_NOT_FOUND, reason));
    }

    /// Whether a client that has declared these may be asked it.
    pub fn fits(&self, capabilities: &Json) -> bool {
        meta::can_answer(capabilities, &self.method, &self.params)
    }

    pub fn is_wanted(&self) -> bool {
        !self.answer.is_closed()
    }

    /// Completes when nobody waits for the answer any more.
    pub async fn withdrawn(&self) {
        self.answer.closed().await;
    }
}
