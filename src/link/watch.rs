//! Standing interest in a server's changes, in the form that its era has for it.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio::sync::{mpsc, oneshot};

use super::channel::Channel;
use super::switchboard::{Mail, Party};
use super::{Behalf, Event, Exchange, Interim, Link, OWN_CAPABILITIES};
use crate::wire::{Era, Failure, Json, Message, Method, Object, Reply, Request, era};

/// How long a server gets to acknowledge a `subscriptions/listen` before the proxy goes on without.
const ACKNOWLEDGEMENT_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Topic {
    Resource(String),
    Task(String),
}

/// Dropping it ends the subscription.
pub struct Watch(Source);

enum Source {
    Modern(Exchange),
    Legacy(Subscription),
}

struct Subscription {
    channel: Arc<Channel>,
    id: u64,
    uri: String,
    mailbox: mpsc::Receiver<Mail>,
}

impl Link {
    /// The inner error is the server's own refusal.
    pub async fn watch(&self, topic: &Topic, behalf: Behalf<'_>) -> Result<Result<Watch, Reply>, Failure> {
        let (key, subject) = match topic {
            Topic::Resource(uri) => ("resourceSubscriptions", uri),
            Topic::Task(id) => ("taskIds", id),
        };
        match (self.era(), topic) {
            (Era::Modern, _) => {
                let params = Object::default().with("notifications", Object::default().with(key, Json::of(&[subject])));
                let mut exchange = self.send(Method::Listen, params, behalf);
                match exchange.next().await {
                    Event::Interim(Interim::Note(_, agreed))
                        if !agreed.object("notifications").is_some_and(|it| it.has(key)) =>
                    {
                        Ok(Err(Reply::invalid_params("The server does not offer this subscription.")))
                    }
                    Event::Interim(_) => Ok(Ok(Watch(Source::Modern(exchange)))),
                    Event::Done(end) => end.map(Err),
                }
            }
            (Era::Legacy, Topic::Resource(uri)) => {
                let (id, mailbox) = self.channel.board.enter(Party::Subscriber(uri.clone()));
                let watch = Watch(Source::Legacy(Subscription {
                    channel: self.channel.clone(),
                    id,
                    uri: uri.clone(),
                    mailbox,
                }));
                Ok(
                    match self
                        .send(Method::Subscribe, Object::default().with("uri", uri.as_str()), behalf)
                        .reply()
                        .await?
                    {
                        Reply::Result(_) => Ok(watch),
                        refusal => Err(refusal),
                    },
                )
            }
            (Era::Legacy, Topic::Task(_)) => {
                Ok(Err(Reply::invalid_params("A legacy server's tasks can only be polled.")))
            }
        }
    }
}

impl Watch {
    /// The next update, or `None` once the subscription has ended.
    pub async fn next(&mut self) -> Option<(Method, Object)> {
        loop {
            let interim = match &mut self.0 {
                Source::Modern(exchange) => match exchange.next().await {
                    Event::Interim(interim) => interim,
                    Event::Done(_) => return None,
                },
                Source::Legacy(subscription) => match subscription.mailbox.recv().await? {
                    Mail::Interim(interim) => interim,
                    Mail::End(_) => return None,
                },
            };
            if let Interim::Note(method @ (Method::ResourceUpdated | Method::TaskUpdated), params) = interim {
                return Some((method, params));
            }
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let board = &self.channel.board;
        // A legacy session has one subscription for a URI, however many callers share it.
        if board.leave(self.id, false) && !board.has_subscriber(&self.uri) && !self.channel.is_lost() {
            let params = Object::default().with("uri", self.uri.as_str());
            self.channel.tell(Message::Request(Request {
                id: Json::of(&self.id),
                method: Method::Unsubscribe,
                params,
            }));
        }
    }
}

/// Keeps a modern server's list changes coming for as long as the channel lives.
pub(super) async fn follow_lists(channel: &Arc<Channel>, unprompted: Arc<dyn Fn(Interim) + Send + Sync>) {
    const WANTED: Json =
        Json::literal(r#"{"toolsListChanged":true,"promptsListChanged":true,"resourcesListChanged":true}"#);
    let (acknowledge, acknowledged) = oneshot::channel::<()>();
    let listener = channel.clone();
    let listen = async move {
        let (mut first, mut delay) = (Some(acknowledge), Duration::from_secs(1));
        let mut params = Object::default().with("notifications", WANTED);
        era::adapt_request(&mut params, Era::Modern, &OWN_CAPABILITIES, None);
        while !listener.is_lost() {
            let mut exchange = Exchange::start(&listener, Method::Listen, params.clone(), HeaderMap::new(), None);
            let end = loop {
                match exchange.next().await {
                    // After a gap, a change may have been missed.
                    Event::Interim(_) if first.take().is_none() => {
                        unprompted(Interim::Note(Method::ToolsChanged, Object::default()))
                    }
                    Event::Interim(_) => {}
                    Event::Done(end) => break end,
                }
            };
            first.take();
            if let Ok(Reply::Error(_)) = end {
                return;
            }
            tokio::time::sleep(delay).await;
            delay = (delay * 2).min(Duration::from_secs(30));
        }
    };
    channel.spawn(channel.closing.clone().run_until_cancelled_owned(listen));
    let _ = tokio::time::timeout(ACKNOWLEDGEMENT_WAIT, acknowledged).await;
}
