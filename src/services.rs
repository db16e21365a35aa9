//! The process-wide services. `app` makes them, and hands them to each part that needs them. Only a
//! trial of an entry has a set of its own.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::auth::links::SignInLinks;
use crate::auth::{UserSecrets, UserTokens};
use crate::http::client::HttpClient;
use crate::memory::Memory;
use crate::platform::files::VolumeUse;
use crate::platform::launcher::Launcher;
use crate::platform::process_limit::ProcessLimit;
use crate::replicas;
use crate::sandbox::Sandboxes;
use crate::store::Store;
use crate::telemetry::metrics::Metrics;

pub struct Services {
    pub replica_id: String,
    pub store: Store,
    pub user_secrets: UserSecrets,
    pub user_tokens: UserTokens,
    pub sign_in_links: SignInLinks,
    pub http_client: Arc<HttpClient>,
    pub memory: Memory,
    pub metrics: Arc<Metrics>,
    pub launcher: Launcher,
    pub sandboxes: Arc<Sandboxes>,
    pub processes: Arc<ProcessLimit>,
    /// Why the config file is not the one in force, until it is mended.
    pub config_error: Mutex<Option<String>>,
    /// What is ignored of the config in use, or hidden by it.
    pub config_warnings: Mutex<Vec<String>>,
    /// Why the state can't be used, as of the latest check.
    pub store_error: Mutex<Option<String>>,
    /// As of the latest check. `None` without workspaces.
    pub workspace_volume: Mutex<Option<VolumeUse>>,
    /// Set while this is a replica that another may not know of. It can then be nobody's home.
    pub is_outsider: Arc<AtomicBool>,
    /// Cancelled when the proxy begins to shut down.
    pub draining: CancellationToken,
    /// The tasks that shutdown waits for. They end processes and remote sessions, and save lists.
    pub tasks: TaskTracker,
    /// Names the first of the vital tasks that has panicked.
    dead_task: Arc<OnceLock<&'static str>>,
}

impl Services {
    /// The memory budget has no room until it is sized from the settings.
    pub fn new(store: Store, http_client: Arc<HttpClient>, sandboxes: Arc<Sandboxes>) -> Arc<Self> {
        let replica_id = replicas::new_id();
        Arc::new(Self {
            user_secrets: UserSecrets::new(store.secrets.clone()),
            user_tokens: UserTokens::new(store.tokens.clone()),
            sign_in_links: SignInLinks::new(replica_id.clone()),
            replica_id,
            store_error: Mutex::new(store.error().map(|error| error.to_string())),
            store,
            http_client,
            memory: Memory::new(),
            metrics: Arc::new(Metrics::new()),
            config_error: Mutex::default(),
            config_warnings: Mutex::default(),
            workspace_volume: Mutex::default(),
            is_outsider: Arc::default(),
            draining: CancellationToken::new(),
            tasks: TaskTracker::new(),
            launcher: Launcher::default(),
            sandboxes,
            processes: ProcessLimit::unlimited(),
            dead_task: Arc::default(),
        })
    }

    /// Spawns a task that the proxy can't do without. If it panics, `/healthz` fails from then on,
    /// so that the proxy is restarted.
    pub fn spawn_vital(
        &self,
        name: &'static str,
        task: impl Future + Send + 'static,
    ) -> JoinHandle<()> {
        let dead_task = self.dead_task.clone();
        tokio::spawn(async move {
            if AssertUnwindSafe(task).catch_unwind().await.is_err() {
                tracing::error!("the {name} task has died; restart the proxy");
                dead_task.get_or_init(|| name);
            }
        })
    }

    pub fn dead_task(&self) -> Option<&'static str> {
        self.dead_task.get().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_panic_marks_a_vital_task_as_dead() {
        let services = Services::new(Store::none(), Arc::default(), Arc::default());
        services.spawn_vital("finished", async {}).await.unwrap();
        assert_eq!(services.dead_task(), None);
        services
            .spawn_vital("broken", async { panic!("on purpose") })
            .await
            .unwrap();
        assert_eq!(services.dead_task(), Some("broken"));
    }
}
