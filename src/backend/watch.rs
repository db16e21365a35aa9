//! Standing interest in a server's changes, in the form that its era has for it.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio::sync::{RwLock, mpsc, oneshot};

use super::channel::Channel;
use super::router::{Mail, Requester, UnsolicitedHandler};
use super::{Event, Exchange, OWN_CAPABILITIES, RequestOptions, ServerConnection, ServerMessage};
use crate::wire::{Era, Failure, Json, Method, Object, Outcome, Reply, era};

/// How long a server gets to acknowledge a `subscriptions/listen` before the proxy goes on without.
const ACKNOWLEDGEMENT_WAIT: Duration = Duration::from_secs(1);
const UNSUBSCRIBE_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub enum Topic {
    Resource(String),
    Task(String),
}

/// Dropping it ends the subscription.
pub struct Watch(WatchKind);

enum WatchKind {
    Modern(Exchange),
    Legacy(Box<LegacySubscription>),
}

struct LegacySubscription {
    channel: Arc<Channel>,
    id: u64,
    uri: String,
    mailbox: mpsc::Receiver<Mail>,
    /// Those of `resources/subscribe`, which `resources/unsubscribe` takes too.
    request: (Object, HeaderMap),
    unsubscribing: Arc<RwLock<()>>,
}

impl ServerConnection {
    /// The inner error is the server's own refusal.
    pub async fn watch(
        &self,
        topic: &Topic,
        options: RequestOptions<'_>,
    ) -> Result<Result<Watch, Reply>, Failure> {
        let (key, subject) = match topic {
            Topic::Resource(uri) => ("resourceSubscriptions", uri),
            Topic::Task(id) => ("taskIds", id),
        };
        match (self.era(), topic) {
            (Era::Modern, _) => {
                let params = Object::default().with(
                    "notifications",
                    Object::default().with(key, Json::of(&[subject])),
                );
                let mut exchange = self.send(Method::Listen, params, options, None);
                match exchange.next().await {
                    Event::ServerMessage(ServerMessage::Notification(_, agreed))
                        if !agreed.object("notifications").is_some_and(|it| it.has(key)) =>
                    {
                        Ok(Err(Reply::invalid_params(
                            "The server does not offer this subscription.",
                        )))
                    }
                    Event::ServerMessage(_) => Ok(Ok(Watch(WatchKind::Modern(exchange)))),
                    Event::Done(end) => end.map(Err),
                }
            }
            (Era::Legacy, Topic::Resource(uri)) => self.subscribe(uri, options).await,
            (Era::Legacy, Topic::Task(_)) => Ok(Err(Reply::invalid_params(
                "A legacy server's tasks can only be polled.",
            ))),
        }
    }

    async fn subscribe(
        &self,
        uri: &str,
        options: RequestOptions<'_>,
    ) -> Result<Result<Watch, Reply>, Failure> {
        let mut params = Object::default().with("uri", uri);
        let headers = self.prepare_request(&mut params, options);
        let (id, mailbox) = self.channel.router.enter(Requester::Subscriber(uri.into()));
        let subscription = Box::new(LegacySubscription {
            channel: self.channel.clone(),
            id,
            uri: uri.into(),
            mailbox,
            request: (params.clone(), headers.clone()),
            unsubscribing: self.unsubscribing.clone(),
        });
        // A server that handles requests side by side could let an earlier unsubscribe undo this.
        drop(self.unsubscribing.write().await);
        Ok(
            match Exchange::start(&self.channel, Method::Subscribe, params, headers, None)
                .reply()
                .await?
            {
                Reply::Result(_) => Ok(Watch(WatchKind::Legacy(subscription))),
                refusal => Err(refusal),
            },
        )
    }
}

impl Watch {
    /// The next update, or `None` once the subscription has ended.
    pub async fn next(&mut self) -> Option<(Method, Object)> {
        loop {
            let interim = match &mut self.0 {
                WatchKind::Modern(exchange) => match exchange.next().await {
                    Event::ServerMessage(interim) => interim,
                    Event::Done(_) => return None,
                },
                WatchKind::Legacy(subscription) => match subscription.mailbox.recv().await? {
                    Mail::ServerMessage(interim) => interim,
                    Mail::End(_) => return None,
                },
            };
            if let ServerMessage::Notification(
                method @ (Method::ResourceUpdated | Method::TaskUpdated),
                params,
            ) = interim
            {
                return Some((method, params));
            }
        }
    }
}

impl Drop for LegacySubscription {
    fn drop(&mut self) {
        if self
            .channel
            .router
            .leave(self.id, Outcome::NotSent)
            .is_none()
            || self.channel.is_lost()
        {
            return;
        }
        let (channel, unsubscribing) = (self.channel.clone(), self.unsubscribing.clone());
        let (uri, (params, headers)) = (
            std::mem::take(&mut self.uri),
            std::mem::take(&mut self.request),
        );
        self.channel.spawn(
            self.channel
                .closing
                .clone()
                .run_until_cancelled_owned(async move {
                    let _under_way = unsubscribing.read().await;
                    // A legacy session has one subscription for a URI, however many callers share it.
                    if !channel.router.has_subscriber(&uri) {
                        let exchange =
                            Exchange::start(&channel, Method::Unsubscribe, params, headers, None);
                        let _ = tokio::time::timeout(UNSUBSCRIBE_WAIT, exchange.reply()).await;
                    }
                }),
        );
    }
}

/// Keeps a modern server's list changes coming for as long as the channel lives.
pub(super) async fn follow_lists(channel: &Arc<Channel>, on_unsolicited: UnsolicitedHandler) {
    const WANTED: Json = Json::literal(
        r#"{"toolsListChanged":true,"promptsListChanged":true,"resourcesListChanged":true}"#,
    );
    let (acknowledge, acknowledged) = oneshot::channel::<()>();
    let listener = channel.clone();
    let listen = async move {
        let (mut first, mut delay) = (Some(acknowledge), Duration::from_secs(1));
        let mut params = Object::default().with("notifications", WANTED);
        era::adapt_request(&mut params, Era::Modern, &OWN_CAPABILITIES, None);
        while !listener.is_lost() {
            let mut exchange = Exchange::start(
                &listener,
                Method::Listen,
                params.clone(),
                HeaderMap::new(),
                None,
            );
            let end = loop {
                match exchange.next().await {
                    // After a gap, a change may have been missed.
                    Event::ServerMessage(_) if first.take().is_none() => on_unsolicited(
                        ServerMessage::Notification(Method::ToolsChanged, Object::default()),
                        None,
                    ),
                    Event::ServerMessage(_) => {}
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
