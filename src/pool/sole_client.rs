//! The one client of `serve --stdio` or of a command, which owns every session.

use std::time::Duration;

use tokio::sync::SetOnce;

use crate::wire::Json;

/// Servers start with the proxy, a moment before the client's first message can be read. If none
/// has come by now, they are greeted as for a shared session.
const FIRST_MESSAGE_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct SoleClient {
    capabilities: SetOnce<Json>,
}

impl SoleClient {
    /// The first declaration stands.
    pub fn declare(&self, capabilities: &Json) {
        if !self.capabilities.initialized() {
            let _ = self.capabilities.set(capabilities.detached());
        }
    }

    pub async fn capabilities(&self) -> Option<Json> {
        let declared = tokio::time::timeout(FIRST_MESSAGE_WAIT, self.capabilities.wait());
        declared.await.ok().cloned()
    }
}
