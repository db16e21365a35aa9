//! What `attach` remembers of its client's messages, so that the client can outlive a proxy.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::wire::{Failure, Framing, Json, Message, Method, Outcome, Request, Revision, era, meta};

/// The id of each request that is repeated to a new proxy. The client never sees the reply.
const REPEATED_ID: Json = Json::literal(r#""mcp-sidecar-resume""#);

#[derive(Default)]
pub struct Conversation {
    /// What `initialize` has agreed.
    revision: Option<Revision>,
    initialize: Option<Bytes>,
    initialized: Option<Bytes>,
    log_level: Option<Bytes>,
    /// By URI.
    subscriptions: BTreeMap<String, Bytes>,
    /// The requests that last as long as the client likes, with their ids.
    listens: Vec<(Json, Bytes)>,
    unanswered: Vec<Unanswered>,
    /// The ids of the proxy's requests that the client has yet to answer.
    questions: Vec<Json>,
}

/// A request of the client's that has no reply yet.
pub struct Unanswered {
    id: Json,
    method: Method,
    is_modern: bool,
    may_follow_a_call: bool,
}

/// The messages on one line. Whatever is malformed is the proxy's to refuse.
pub fn parse_line(line: &Bytes) -> Vec<Message> {
    // A message with a line break in it is checked twice, and copied.
    let line = line.slice_ref(line.trim_ascii_end());
    let messages = Message::parse_batch(&line).unwrap_or_else(|| vec![Message::parse(line)]);
    messages.into_iter().flatten().collect()
}

impl Conversation {
    /// Notes a message that is about to be sent to the proxy.
    pub fn note_from_client(&mut self, message: &Message) {
        match message {
            Message::Request(request) => self.note_request(request),
            Message::Response { id, .. } => self.questions.retain(|asked| asked != id),
            Message::Notification {
                method: Method::Initialized,
                ..
            } => self.initialized = Some(message.encode(Framing::Line)),
            Message::Notification {
                method: Method::Cancelled,
                params,
            } => {
                params
                    .get("requestId")
                    .inspect(|id| self.forget_request(id));
            }
            Message::Notification { .. } => {}
        }
    }

    fn note_request(&mut self, request: &Request) {
        let with_id = |id: &Json| {
            let copy = Request {
                id: id.clone(),
                ..request.clone()
            };
            Message::Request(copy).encode(Framing::Line)
        };
        let uri = || request.params.str("uri").unwrap_or_default().into_owned();
        match request.method {
            Method::Listen => {
                return self
                    .listens
                    .push((request.id.detached(), with_id(&request.id)));
            }
            Method::Initialize => {
                let version = request.params.str("protocolVersion");
                let requested = version.and_then(|version| version.parse().ok());
                self.revision = requested.filter(|revision| *revision < Revision::MODERN);
                self.initialize = Some(with_id(&REPEATED_ID));
            }
            Method::SetLogLevel => self.log_level = Some(with_id(&REPEATED_ID)),
            Method::Subscribe => drop(self.subscriptions.insert(uri(), with_id(&REPEATED_ID))),
            Method::Unsubscribe => drop(self.subscriptions.remove(&uri())),
            _ => {}
        }
        self.unanswered.push(Unanswered::from(request));
    }

    /// Notes a message from the proxy, and returns whether it is for the client.
    pub fn note_from_proxy(&mut self, message: &Message) -> bool {
        match message {
            Message::Response { id, .. } if *id == REPEATED_ID => return false,
            Message::Response { id, .. } => self.forget_request(id),
            Message::Request(question) => self.questions.push(question.id.detached()),
            Message::Notification {
                method: Method::Cancelled,
                params,
            } => {
                self.questions
                    .retain(|asked| params.get("requestId").as_ref() != Some(asked));
            }
            Message::Notification { .. } => {}
        }
        true
    }

    /// Only one goes, because some clients use an id twice at once.
    fn forget_request(&mut self, id: &Json) {
        match self.unanswered.iter().position(|request| request.id == *id) {
            Some(position) => drop(self.unanswered.remove(position)),
            None => self.listens.retain(|(listening, _)| listening != id),
        }
    }

    pub fn awaits_replies(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// The lines that bring a new proxy to where the last one was. None of them runs anything.
    pub fn lines_to_resume(&self) -> Vec<Bytes> {
        let handshake = [&self.initialize, &self.initialized, &self.log_level]
            .into_iter()
            .flatten();
        let listens = self.listens.iter().map(|(_, line)| line);
        handshake
            .chain(self.subscriptions.values())
            .chain(listens)
            .cloned()
            .collect()
    }

    /// A new proxy doesn't know which tools the client was shown, so it can't say if they changed.
    pub fn notice_of_resuming(&self) -> Option<Bytes> {
        let notice = Message::signal(Method::ToolsChanged).encode(Framing::Line);
        self.initialized.is_some().then_some(notice)
    }

    /// Ends all that was open with a proxy that has gone, and returns the lines that tell the client.
    pub fn end_all(&mut self) -> Vec<Bytes> {
        let cause = "the background proxy has ended, and its servers with it";
        let failure = Failure::disconnected(Outcome::Unknown, cause);
        let unanswered = std::mem::take(&mut self.unanswered);
        let withdraw = |id| Message::cancellation(id).encode(Framing::Line);
        let mut lines: Vec<Bytes> = self.questions.drain(..).map(withdraw).collect();
        for request in unanswered {
            lines.push(self.fail(request, failure.clone()));
        }
        lines
    }

    pub fn fail(&self, request: Unanswered, mut failure: Failure) -> Bytes {
        if request.may_follow_a_call {
            failure.outcome = Outcome::Unknown;
        }
        let revision = match request.is_modern {
            true => Revision::MODERN,
            false => self.revision.unwrap_or(Revision::LAST_LEGACY),
        };
        let mut reply = failure.reply(&request.method, None, None);
        era::adapt_reply(&mut reply, &request.method, revision);
        Message::Response {
            id: request.id,
            reply,
        }
        .encode(Framing::Line)
    }
}

impl From<&Request> for Unanswered {
    fn from(request: &Request) -> Self {
        let has_meta = |key| meta::get(&request.params, key).is_some();
        Self {
            id: request.id.detached(),
            method: request.method.clone(),
            is_modern: has_meta(meta::PROTOCOL_VERSION),
            may_follow_a_call: has_meta(meta::IDEMPOTENCY_KEY)
                || era::is_later_round(&request.params),
        }
    }
}
