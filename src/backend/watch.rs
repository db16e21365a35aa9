//! Subscriptions to a server's changes: `subscriptions/listen` in the modern era, and
//! `resources/subscribe` in the legacy era.

use std::sync::Arc;
use std::time::Duration;

use rmcp::model::SubscriptionFilter;
use tokio::sync::{RwLock, mpsc, oneshot};

use super::router::{Mail, Requester, UnsolicitedHandler};
use super::rpc::RpcClient;
use super::{Credentials, Event, Exchange, RequestOptions, ServerConnection, ServerMessage};
use crate::backoff::Backoff;
use crate::wire::{Era, Failure, Json, ListKind, Method, Object, Outcome, Reply, RpcError};

/// How long the proxy waits for a server to acknowledge a `subscriptions/listen`.
const ACKNOWLEDGEMENT_WAIT: Duration = Duration::from_secs(1);
const UNSUBSCRIBE_WAIT: Duration = Duration::from_secs(5);
/// The delay before listening for list changes again.
const LISTEN_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

/// What can be subscribed to: a resource by its URI, or a task by its id.
#[derive(Clone)]
pub enum Topic {
    Resource(String),
    Task(String),
}

/// Why there is no subscription.
pub enum WatchError {
    /// The server doesn't offer it. The client gets this reply.
    Refused(Reply),
    Failed(Failure),
}

impl WatchError {
    fn unsupported(message: &'static str) -> Self {
        Self::Refused(RpcError::invalid_params(message).into())
    }
}

impl From<Failure> for WatchError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// A subscription to one topic. Dropping the watch ends the subscription.
pub struct Watch(WatchKind);

enum WatchKind {
    Modern(Exchange),
    Legacy(Box<LegacySubscription>),
}

/// One caller's share in a legacy session's subscription to a URI.
struct LegacySubscription {
    rpc: Arc<RpcClient>,
    id: u64,
    uri: String,
    mailbox: mpsc::Receiver<Box<Mail>>,
    /// The params and credentials of `resources/subscribe`, which `resources/unsubscribe` takes too.
    params: Object,
    credentials: Credentials,
    unsubscribing: Arc<RwLock<()>>,
}

impl ServerConnection {
    pub async fn watch(
        &self,
        topic: &Topic,
        options: RequestOptions<'_>,
    ) -> Result<Watch, WatchError> {
        match (self.era(), topic) {
            (Era::Modern, _) => self.listen(topic, options).await,
            (Era::Legacy, Topic::Resource(uri)) => self.subscribe(uri, options).await,
            (Era::Legacy, Topic::Task(_)) => Err(WatchError::unsupported(
                "A legacy server's tasks can only be polled.",
            )),
        }
    }

    /// Subscribes on a modern server, whose first notification lists what it has agreed to send.
    async fn listen(
        &self,
        topic: &Topic,
        options: RequestOptions<'_>,
    ) -> Result<Watch, WatchError> {
        let (key, subject) = match topic {
            Topic::Resource(uri) => ("resourceSubscriptions", uri),
            Topic::Task(id) => ("taskIds", id),
        };
        let wanted = Object::default().with(key, Json::of(&[subject]));
        let params = Object::default().with("notifications", wanted);
        let mut exchange = self.send(Method::Listen, params, options, None);
        let is_accepted = match exchange.next().await {
            Event::ServerMessage(ServerMessage::Notification(_, acknowledgement)) => {
                acknowledgement
                    .object("notifications")
                    .is_some_and(|agreed| agreed.has(key))
            }
            Event::ServerMessage(ServerMessage::Request(_)) => true,
            Event::Done(end) => return Err(WatchError::Refused(end?)),
        };
        if !is_accepted {
            return Err(WatchError::unsupported(
                "The server does not offer this subscription.",
            ));
        }
        Ok(Watch(WatchKind::Modern(exchange)))
    }

    /// Subscribes to a resource on a legacy server.
    async fn subscribe(&self, uri: &str, options: RequestOptions<'_>) -> Result<Watch, WatchError> {
        let mut params = Object::default().with("uri", uri);
        let credentials = self.prepare_request(&mut params, options);
        let (id, mailbox) = self.rpc.router.enter(Requester::Subscriber(uri.into()));
        let subscription = Box::new(LegacySubscription {
            rpc: self.rpc.clone(),
            id,
            uri: uri.into(),
            mailbox,
            params: params.clone(),
            credentials: credentials.clone(),
            unsubscribing: self.unsubscribing.clone(),
        });
        // Wait for any unsubscribe in flight. A server that handles requests concurrently could
        // otherwise let it undo the new subscription.
        drop(self.unsubscribing.write().await);
        let exchange = Exchange::start(&self.rpc, Method::Subscribe, params, credentials, None);
        let reply = exchange.reply().await?;
        match reply {
            Reply::Result(_) => Ok(Watch(WatchKind::Legacy(subscription))),
            refusal => Err(WatchError::Refused(refusal)),
        }
    }
}

impl Watch {
    /// The next update, or `None` once the subscription has ended.
    pub async fn next(&mut self) -> Option<(Method, Object)> {
        loop {
            let message = match &mut self.0 {
                WatchKind::Modern(exchange) => match exchange.next().await {
                    Event::ServerMessage(message) => message,
                    Event::Done(_) => return None,
                },
                WatchKind::Legacy(subscription) => match *subscription.mailbox.recv().await? {
                    Mail::ServerMessage(message) => message,
                    Mail::End(_) => return None,
                },
            };
            if let ServerMessage::Notification(
                method @ (Method::ResourceUpdated | Method::TaskUpdated),
                params,
            ) = message
            {
                return Some((method, params));
            }
        }
    }
}

impl Drop for LegacySubscription {
    fn drop(&mut self) {
        let was_registered = self.rpc.router.leave(self.id, Outcome::NotSent).is_some();
        if !was_registered || self.rpc.is_lost() {
            return;
        }
        let rpc = self.rpc.clone();
        let unsubscribing = self.unsubscribing.clone();
        let uri = std::mem::take(&mut self.uri);
        let params = std::mem::take(&mut self.params);
        let credentials = std::mem::take(&mut self.credentials);
        let unsubscribe = async move {
            let _in_flight = unsubscribing.read().await;
            // A legacy session has one subscription for a URI, however many callers share it.
            if !rpc.router.has_subscriber(&uri) {
                let exchange =
                    Exchange::start(&rpc, Method::Unsubscribe, params, credentials, None);
                let _ = tokio::time::timeout(UNSUBSCRIBE_WAIT, exchange.reply()).await;
            }
        };
        let closing = self.rpc.closing.clone();
        self.rpc
            .spawn(closing.run_until_cancelled_owned(unsubscribe));
    }
}

/// Keeps a modern server's list changes coming for as long as the connection lives.
pub(super) async fn follow_lists(rpc: &Arc<RpcClient>, on_unsolicited: UnsolicitedHandler) {
    let wanted = SubscriptionFilter::builder()
        .tools_list_changed()
        .prompts_list_changed()
        .resources_list_changed()
        .build();
    let (acknowledge, acknowledged) = oneshot::channel::<()>();
    let listener = rpc.clone();
    let listen = async move {
        // Dropping the sender ends the wait for the first acknowledgement.
        let mut acknowledge = Some(acknowledge);
        let mut backoff = LISTEN_BACKOFF;
        let params =
            listener.modern_params(Object::default().with("notifications", Json::of(&wanted)));
        while !listener.is_lost() {
            let mut exchange = Exchange::start(
                &listener,
                Method::Listen,
                params.clone(),
                Credentials::default(),
                None,
            );
            let end = loop {
                match exchange.next().await {
                    // The router reports list changes itself, so a message here acknowledges the
                    // request. After a gap in listening, a change may have been missed.
                    Event::ServerMessage(_) => {
                        let is_first = acknowledge.take().is_some();
                        for kind in ListKind::ANNOUNCED.into_iter().filter(|_| !is_first) {
                            let change =
                                ServerMessage::Notification(kind.changed(), Object::default());
                            on_unsolicited(change, None);
                        }
                    }
                    Event::Done(end) => break end,
                }
            };
            acknowledge.take();
            if let Ok(Reply::Error(_)) = end {
                return;
            }
            tokio::time::sleep(backoff.increase()).await;
        }
    };
    rpc.spawn(rpc.closing.clone().run_until_cancelled_owned(listen));
    let _ = tokio::time::timeout(ACKNOWLEDGEMENT_WAIT, acknowledged).await;
}
