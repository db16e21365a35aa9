//! A window, and which servers it asks for.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::caller::Window;
use crate::config::{ConnectionConfig, Isolation, Sources, Wrapped};
use crate::platform::process::Delegate;
use crate::wire::Hello;

pub struct WindowSpec {
    pub window: Arc<Window>,
    pub profile: Arc<str>,
    pub only_server: Option<Arc<str>>,
    /// Set if that server is not the config's, but a command that the window stands in for.
    pub wrapped: Option<Wrapped>,
    /// Whether its servers start with it, and not with their first call.
    pub is_eager: bool,
    /// Starts the processes that are its own.
    pub delegate: Option<Arc<Delegate>>,
    /// What its entries were last read from. `None` until they have been, and during a reading.
    pub sources: Mutex<Option<Sources>>,
}

/// A window whose client has introduced itself.
#[derive(Clone, Copy)]
pub struct Introduced<'a> {
    pub spec: &'a WindowSpec,
    pub hello: &'a Arc<Hello>,
}

impl Introduced<'_> {
    /// Whether the window has this server's sessions to itself.
    pub fn owns(&self, connection: &ConnectionConfig) -> bool {
        connection.isolation >= Isolation::Thread
    }
}
