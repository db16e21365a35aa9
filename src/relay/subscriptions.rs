//! What clients keep listening for: changes of lists, resources and tasks.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::job::{Handled, RequestContext, text_param};
use super::{Caller, Relay};
use crate::backend::{RequestOptions, ServerMessage, Topic, Watch};
use crate::catalog::Server;
use crate::pool::{Lease, LeaseKind};
use crate::wire::{Failure, FailureCode, Json, ListKind, Message, Method, Object, Reply, meta};

const MAX_TOPICS: usize = 256;
const LONGEST_DELAY: Duration = Duration::from_secs(10);
const LIST_FILTERS: [(&str, ListKind); 3] = [
    ("toolsListChanged", ListKind::Tools),
    ("promptsListChanged", ListKind::Prompts),
    ("resourcesListChanged", ListKind::Resources),
];

/// One caller's interest in one resource or task.
struct Subscription {
    relay: Arc<Relay>,
    caller: Arc<Caller>,
    server: String,
    topic: Topic,
    /// The URI or task id as the caller knows it.
    shown: String,
}

impl RequestContext {
    pub async fn subscribe(&self, params: &Object) -> Handled {
        let (uri, Some(client)) = (text_param(params, "uri")?, self.caller.client.clone()) else {
            return Ok(Reply::empty());
        };
        let (server, own_uri) = self.locate(&uri).await?;
        let recipient = client.clone();
        let deliver =
            move |method, params| recipient.send(Message::Notification { method, params });
        let keeper = self
            .watch(&server, Topic::Resource(own_uri), &uri, deliver)
            .await?;
        client
            .keep_subscription(uri, keeper)
            .map(|()| Reply::empty())
    }

    pub fn unsubscribe(&self, params: &Object) -> Handled {
        let uri = text_param(params, "uri")?;
        if let Some(client) = &self.caller.client {
            client.unsubscribe(&uri);
        }
        Ok(Reply::empty())
    }

    /// `subscriptions/listen`: lasts until the client hangs up or the proxy drains.
    pub async fn listen(&self, params: &Object) -> Handled {
        let wanted = params
            .object("notifications")
            .ok_or_else(|| Reply::invalid_params("params.notifications must be an object."))?;
        let lists = LIST_FILTERS
            .iter()
            .filter(|(key, _)| wanted.get(key) == Some(Json::TRUE));
        let mut agreed = lists.clone().fold(Object::default(), |agreed, (key, _)| {
            agreed.with(key, Json::TRUE)
        });
        let known = self.relay.list_digests(&self.caller);

        // Updates wait here until the acknowledgement is out.
        let (updates, mut pending) = tokio::sync::mpsc::channel(self.interims.max_capacity());
        let deliver = move |method, params| {
            drop(updates.try_send(ServerMessage::Notification(method, params)))
        };
        let mut keepers = Vec::new();
        for key in ["resourceSubscriptions", "taskIds"]
            .into_iter()
            .filter(|key| wanted.has(key))
        {
            let subjects = wanted
                .decode::<Vec<String>>(key)
                .filter(|subjects| subjects.len() <= MAX_TOPICS);
            let subjects = subjects.ok_or_else(|| {
                Reply::invalid_params(format!("{key} takes up to {MAX_TOPICS} strings."))
            })?;
            let watches = join_all(subjects.iter().map(async |subject| {
                let (server, topic) = match key {
                    "taskIds" => self
                        .open_task(subject)
                        .map(|(server, id)| (server, Topic::Task(id))),
                    _ => self
                        .locate(subject)
                        .await
                        .map(|(server, uri)| (server, Topic::Resource(uri))),
                }
                .ok()?;
                Some((
                    subject,
                    self.watch(&server, topic, subject, deliver.clone())
                        .await
                        .ok()?,
                ))
            }));
            let (granted, more): (Vec<_>, Vec<_>) = watches.await.into_iter().flatten().unzip();
            agreed.set(key, Json::of(&granted));
            keepers.extend(more);
        }
        let _ = self.interims.try_send(ServerMessage::Notification(
            Method::Acknowledged,
            Object::default().with("notifications", agreed),
        ));

        let announce = |method: Method| {
            if lists.clone().any(|(_, kind)| kind.changed() == method) {
                deliver(method, Object::default());
            }
        };
        let pass_on = async {
            while let Some(update) = pending.recv().await {
                let _ = self.interims.send(update).await;
            }
        };
        tokio::select! {
            () = self.relay.follow_lists(&self.caller, known, announce) => {}
            () = pass_on => {}
        }
        let mut result = Object::default();
        result
            .object_or_insert(meta::META)
            .set(meta::SUBSCRIPTION_ID, self.id.clone());
        Ok(Reply::Result(result))
    }

    /// Subscribes, and keeps the subscription up for as long as the handle lives.
    async fn watch(
        &self,
        server: &Server,
        topic: Topic,
        shown: &str,
        deliver: impl Fn(Method, Object) + Send + Sync + 'static,
    ) -> Result<AbortOnDropHandle<()>, Reply> {
        let (relay, caller) = (self.relay.clone(), self.caller.clone());
        let subscription = Subscription {
            relay,
            caller,
            server: server.name().into(),
            topic,
            shown: shown.into(),
        };
        let first = subscription
            .open(server)
            .await
            .map_err(|failure| self.failed(server, &failure))??;
        Ok(AbortOnDropHandle::new(tokio::spawn(
            subscription.keep(first, deliver),
        )))
    }
}

impl Subscription {
    async fn open(&self, server: &Server) -> Result<Result<(Watch, Lease), Reply>, Failure> {
        let Self {
            relay,
            caller,
            topic,
            ..
        } = self;
        let (upstream, session_key) =
            server.session_key(&caller.id, caller.era(), &caller.headers)?;
        let forwarded = server.forwarded_headers(&caller.headers);
        let options = RequestOptions {
            capabilities: Some(&caller.capabilities),
            forwarded: &forwarded,
            ..RequestOptions::default()
        };
        let open = Box::pin(async {
            let lease = relay
                .catalog
                .pool
                .lease(upstream, &session_key, LeaseKind::KeepOpen)
                .await?;
            Ok(lease
                .watch(topic, options)
                .await?
                .map(|watch| (watch, lease)))
        });
        let timed_out = |_| {
            Err(Failure::not_sent(
                FailureCode::ToolTimeout,
                "it did not confirm the subscription in time",
            ))
        };
        tokio::time::timeout(server.config.call_timeout, open)
            .await
            .unwrap_or_else(timed_out)
    }

    /// Renews the subscription on each new session.
    async fn keep(self, first: (Watch, Lease), deliver: impl Fn(Method, Object)) {
        let (mut current, mut delay) = (Some(first), Duration::ZERO);
        loop {
            if let Some((mut watch, lease)) = current {
                let began = Instant::now();
                while let Some((method, params)) =
                    tokio::select! { update = watch.next() => update, () = lease.evicted() => None }
                {
                    deliver(method, self.show(params));
                }
                delay = if began.elapsed() > Duration::from_secs(1) {
                    Duration::ZERO
                } else {
                    delay
                };
            }
            tokio::time::sleep(delay).await;
            delay = (delay * 2).clamp(Duration::from_millis(100), LONGEST_DELAY);
            let view = self.relay.catalog.snapshot().view(&self.caller.id.profile);
            current = match view
                .servers
                .iter()
                .find(|server| server.name() == self.server)
            {
                Some(server) => self.open(server).await.ok().and_then(Result::ok),
                None => None,
            };
        }
    }

    fn show(&self, mut params: Object) -> Object {
        meta::remove(&mut params, |key| key == meta::SUBSCRIPTION_ID);
        match &self.topic {
            Topic::Task(_) => params.set("taskId", self.shown.as_str()),
            Topic::Resource(own) => {
                let alias = self
                    .shown
                    .strip_suffix(own.as_str())
                    .filter(|alias| !alias.is_empty());
                if let Some(uri) =
                    alias.and_then(|alias| Some(format!("{alias}{}", params.str("uri")?)))
                {
                    params.set("uri", uri.as_str());
                }
            }
        }
        params
    }
}

impl Relay {
    fn list_digests(&self, caller: &Caller) -> [u64; 4] {
        let view = self.catalog.snapshot().view(&caller.id.profile);
        ListKind::ALL.map(|kind| view.digest(kind, caller.tool_filter.as_deref()))
    }

    /// Tells a legacy client of changes to its lists, on its standing stream, until the proxy drains.
    pub async fn send_list_changes(self: Arc<Self>, caller: Caller) {
        let Some(client) = &caller.client else { return };
        let now = self.list_digests(&caller);
        let announce = |method| {
            client.swap_known_lists(self.list_digests(&caller));
            client.send(Message::Notification {
                method,
                params: Object::default(),
            });
        };
        self.follow_lists(
            &caller,
            client.swap_known_lists(now).unwrap_or(now),
            announce,
        )
        .await;
    }

    /// Announces a list only when what this caller sees of it has changed.
    async fn follow_lists(&self, caller: &Caller, mut known: [u64; 4], announce: impl Fn(Method)) {
        let (mut changes, mut private_changes) =
            (self.catalog.changes(), self.private_changes.subscribe());
        loop {
            let now = self.list_digests(caller);
            let changed = ListKind::ALL
                .into_iter()
                .filter(|&kind| known[kind as usize] != now[kind as usize]);
            let mut methods: Vec<Method> = changed.map(ListKind::changed).collect();
            methods.dedup();
            methods.into_iter().for_each(&announce);
            known = now;
            tokio::select! {
                () = self.draining.cancelled() => return,
                _ = changes.changed() => {}
                change = private_changes.recv() => {
                    let Ok((session_key, kind)) = change else { continue };
                    let view = self.catalog.snapshot().view(&caller.id.profile);
                    if view.servers.iter().any(|server| server.private_session_key(caller.requester(), kind).as_ref() == Some(&session_key)) {
                        announce(kind.changed());
                    }
                }
            }
        }
    }
}
