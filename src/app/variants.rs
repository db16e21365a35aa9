//! The servers that the background proxy runs: each entry as it reads for the windows that want it.

use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::caller::Window;
use crate::config::{Config, ServerConfig, Sources};

/// The servers of this many windows that have gone are kept, so that their listings end and their
/// shared sessions stay.
const MAX_DEPARTED: usize = 64;

/// A window, and which servers it asks for.
pub struct Demand {
    pub window: Arc<Window>,
    pub profile: Arc<str>,
    pub only_server: Option<Arc<str>>,
}

/// Asks the reloader to run a new window's servers.
pub struct Arrival {
    /// The window is attached for as long as someone else holds this too.
    pub demand: Arc<Demand>,
    pub done: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct Variants {
    /// The newest comes last.
    demands: Vec<Arc<Demand>>,
    servers: Vec<Arc<ServerConfig>>,
}

impl Variants {
    /// In the order of the config, which settles clashes of names.
    pub fn servers(&self, config: &Config) -> Vec<Arc<ServerConfig>> {
        let mut servers = self.servers.clone();
        servers.sort_by_cached_key(|variant| {
            config
                .servers
                .iter()
                .position(|entry| entry.name == variant.name)
        });
        servers
    }

    /// Returns whether the window needs a server that no other has.
    pub async fn add(
        &mut self,
        demand: Arc<Demand>,
        config: &Config,
        sources: &mut Sources,
    ) -> bool {
        let is_departed = |demand: &Arc<Demand>| Arc::strong_count(demand) == 1;
        if self
            .demands
            .iter()
            .filter(|demand| is_departed(demand))
            .count()
            >= MAX_DEPARTED
            && let Some(oldest) = self.demands.iter().position(is_departed)
        {
            self.demands.remove(oldest);
        }
        self.demands.push(demand.clone());
        let is_wanted =
            |server: &Arc<ServerConfig>| self.demands.iter().any(|demand| demand.wants(server));
        self.servers.retain(is_wanted);
        self.read_for(demand, config, sources).await
    }

    /// Reads every window's servers again, from a new config.
    pub async fn reread(&mut self, config: &Config, sources: &mut Sources) {
        self.servers.clear();
        for demand in self.demands.clone().into_iter().rev() {
            self.read_for(demand, config, sources).await;
        }
    }

    async fn read_for(
        &mut self,
        demand: Arc<Demand>,
        config: &Config,
        sources: &mut Sources,
    ) -> bool {
        let (entries, settings, mut read) = (
            config.entries.clone(),
            config.settings.clone(),
            sources.for_reload(),
        );
        let reading = spawn_blocking(move || {
            let profile = settings.profiles.get(&demand.profile);
            let is_wanted = |name: &str| {
                demand.names(name) && profile.is_some_and(|profile| profile.includes(name))
            };
            (
                entries.read_for(&demand.window, is_wanted, &settings, &mut read),
                read,
            )
        });
        let Ok((mut servers, read)) = reading.await else {
            return false;
        };
        sources.absorb(read);
        servers.retain(|server| {
            !self
                .servers
                .iter()
                .any(|known| known.is_same_variant(server))
        });
        for server in &servers {
            if let Some(error) = server.error() {
                tracing::error!(server = server.name, "its entry is invalid: {error}");
            }
        }
        let is_any_new = !servers.is_empty();
        self.servers.append(&mut servers);
        is_any_new
    }
}

impl Demand {
    fn names(&self, server: &str) -> bool {
        self.only_server
            .as_deref()
            .is_none_or(|only| only == server)
    }

    fn wants(&self, server: &ServerConfig) -> bool {
        self.names(&server.name) && server.is_for(&self.window)
    }
}
