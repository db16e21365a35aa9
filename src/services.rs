//! The process-wide services. `app` makes them once, and hands them to each part that needs them.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::http::client::HttpClient;
use crate::store::Store;
use crate::telemetry::metrics::Metrics;
use crate::wire::MemoryBudget;

pub struct Services {
    pub store: Store,
    pub http_client: Arc<HttpClient>,
    pub memory: Arc<MemoryBudget>,
    pub metrics: Arc<Metrics>,
    /// Cancelled when the proxy begins to shut down.
    pub draining: CancellationToken,
    /// The tasks that shutdown waits for. They end processes and remote sessions, and save lists.
    pub tasks: TaskTracker,
}

impl Services {
    /// The memory budget has no room until it is sized from the settings.
    pub fn new(store: Store, http_client: Arc<HttpClient>) -> Arc<Self> {
        Arc::new(Self {
            store,
            http_client,
            memory: MemoryBudget::with_message_limit(0),
            metrics: Arc::new(Metrics::new()),
            draining: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }
}
