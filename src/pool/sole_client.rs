//! The one client of `serve --stdio` or of a command, which owns every session.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::SetOnce;

use crate::wire::Hello;

/// Servers start with the proxy, a moment before the client's first message can be read. If none
/// has come by now, they are greeted as for a shared session.
const FIRST_MESSAGE_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct SoleClient {
    hello: SetOnce<Arc<Hello>>,
}

impl SoleClient {
    /// The first declaration stands.
    pub fn declare(&self, hello: &Arc<Hello>) {
        if !self.hello.initialized() {
            let _ = self.hello.set(hello.clone());
        }
    }

    pub async fn hello(&self) -> Option<Arc<Hello>> {
        let declared = tokio::time::timeout(FIRST_MESSAGE_WAIT, self.hello.wait());
        declared.await.ok().cloned()
    }
}
