//! Reads the entries that a window asks for, in its folder and with its environment.
//!
//! An entry may name a pipe that is never answered. So each reading has a thread of its own, and holds
//! up neither the reloader nor the runtime's few threads for blocking work.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use crate::catalog::WindowSpec;
use crate::config::{Config, Entries, ServerConfig, Settings, Sources};

pub struct WindowReading {
    pub spec: Arc<WindowSpec>,
    /// Set for a new window, which waits.
    pub done: Option<oneshot::Sender<()>>,
    /// The config that it was read under.
    pub entries: Arc<Entries>,
    pub servers: Vec<Arc<ServerConfig>>,
    pub sources: Sources,
}

impl WindowReading {
    pub fn start(
        spec: Arc<WindowSpec>,
        done: Option<oneshot::Sender<()>>,
        sources: Sources,
        config: &Config,
        finished: mpsc::UnboundedSender<Self>,
    ) {
        let mut reading = Self {
            spec,
            done,
            entries: config.entries.clone(),
            servers: Vec::new(),
            sources,
        };
        let settings = config.settings.clone();
        let read = move || {
            reading.read(&settings);
            let _ = finished.send(reading);
        };
        if let Err(error) = std::thread::Builder::new().spawn(read) {
            tracing::error!("can't read a window's entries: {error}");
        }
    }

    fn read(&mut self, settings: &Settings) {
        let spec = &*self.spec;
        let profile = settings.profiles.get(&spec.profile);
        let is_wanted = |name: &str| {
            spec.only_server.as_deref().is_none_or(|only| only == name)
                && profile.is_some_and(|profile| profile.includes(name))
        };
        let (window, wrapped) = (&spec.window, spec.wrapped.as_ref());
        self.servers =
            (self.entries).read_for(window, wrapped, is_wanted, settings, &mut self.sources);
    }
}
