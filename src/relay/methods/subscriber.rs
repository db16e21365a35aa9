//! Follows one resource or task for one caller, on whichever session the pool has for that caller.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::backend::{RequestOptions, TaskAddress, Topic, Watch, WatchError};
use crate::backoff::Backoff;
use crate::catalog::{Binding, Lease};
use crate::pool::LeaseKind;
use crate::relay::Relay;
use crate::relay::client::Caller;
use crate::relay::context::RequestContext;
use crate::wire::{Failure, FailureCode, Method, Object, meta};

const RENEWAL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
/// A subscription that has lasted this long has worked, so it is renewed without a delay.
const STABLE_AFTER: Duration = Duration::from_secs(1);

pub struct Subscriber {
    relay: Arc<Relay>,
    caller: Arc<Caller>,
    server: String,
    task: Option<Arc<TaskAddress>>,
    /// The URI or task id as the server knows it.
    topic: Topic,
    /// The URI or task id as the caller knows it.
    client_name: String,
}

/// A subscription on one session, which the lease keeps open.
struct Subscription {
    watch: Watch,
    lease: Lease,
}

impl Subscriber {
    pub fn new(
        request: &RequestContext,
        binding: &Binding,
        topic: Topic,
        client_name: &str,
    ) -> Self {
        Self {
            relay: request.relay.clone(),
            caller: request.caller.clone(),
            server: binding.entry.name().into(),
            task: binding.task.clone(),
            topic,
            client_name: client_name.into(),
        }
    }

    /// Subscribes, and hands each update to `deliver` for as long as the returned task lives.
    pub async fn start(
        self,
        binding: &Binding,
        deliver: impl Fn(Method, Object) + Send + Sync + 'static,
    ) -> Result<AbortOnDropHandle<()>, WatchError> {
        let first = self.subscribe(binding).await?;
        let task = tokio::spawn(self.run(first, deliver));
        Ok(AbortOnDropHandle::new(task))
    }

    async fn subscribe(&self, binding: &Binding) -> Result<Subscription, WatchError> {
        let caller = &self.caller;
        let forwarded = binding.forwarded_headers(&caller.headers);
        let options = RequestOptions {
            capabilities: Some(&caller.capabilities),
            forwarded: &forwarded,
            ..binding.request_options()
        };
        let subscribing = Box::pin(async {
            let pool = &self.relay.pool;
            let lease = pool.lease(&binding.session, LeaseKind::KeepOpen).await?;
            let watch = lease.watch(&self.topic, options).await?;
            Ok(Subscription { watch, lease })
        });
        let subscribed = tokio::time::timeout(binding.entry.config.call_timeout, subscribing).await;
        subscribed.unwrap_or_else(|_| {
            let cause = "it did not confirm the subscription in time";
            Err(Failure::not_sent(FailureCode::ToolTimeout, cause).into())
        })
    }

    /// Passes updates on, and subscribes again each time that the session ends.
    async fn run(self, first: Subscription, deliver: impl Fn(Method, Object)) {
        let mut subscription = Some(first);
        let mut backoff = RENEWAL_BACKOFF;
        loop {
            if let Some(mut subscription) = subscription {
                let began = Instant::now();
                while let Some((method, params)) = subscription.next_update().await {
                    if self
                        .task
                        .iter()
                        .any(|it| subscription.lease.check_task(it).is_err())
                    {
                        return;
                    }
                    let memory = &self.relay.services.memory;
                    let params = self.rewrite_update(params);
                    if let Ok(params) = memory.hold_params(params, &self.caller.id.account()) {
                        deliver(method, params);
                    }
                }
                if began.elapsed() > STABLE_AFTER {
                    backoff.reset();
                }
            }
            tokio::time::sleep(backoff.delay()).await;
            backoff.increase();
            subscription = self.renew().await;
        }
    }

    /// The server is looked up again, because a reload may have changed or removed it.
    async fn renew(&self) -> Option<Subscription> {
        let snapshot = self.relay.catalog.snapshot_for(&self.caller.id);
        let binding = snapshot.bind_to(self.caller.requester(), snapshot.entry(&self.server)?);
        let binding = binding.await.ok()?.about(self.task.clone());
        self.subscribe(&binding).await.ok()
    }

    /// Gives an update the URI or task id that the caller knows.
    fn rewrite_update(&self, mut params: Object) -> Object {
        meta::remove(&mut params, |key| key == meta::SUBSCRIPTION_ID);
        match &self.topic {
            Topic::Task(_) => params.set(meta::TASK_ID, self.client_name.as_str()),
            // An alias is a prefix. It is put before the update's own URI, which may name only a
            // part of the resource.
            Topic::Resource(own_uri) => {
                if let Some(prefix) = self.client_name.strip_suffix(own_uri.as_str())
                    && !prefix.is_empty()
                    && let Some(uri) = params.str("uri")
                {
                    let alias = format!("{prefix}{uri}");
                    params.set("uri", alias.as_str());
                }
            }
        }
        params
    }
}

impl Subscription {
    /// `None` once the subscription or its session has ended.
    async fn next_update(&mut self) -> Option<(Method, Object)> {
        tokio::select! {
            update = self.watch.next() => update,
            () = self.lease.evicted() => None,
        }
    }
}
