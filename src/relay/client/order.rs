//! Keeps a window's calls in the order in which it has sent them, as a pipe to its server would.
//! They would otherwise overtake each other while they wait for that server to start.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::Client;

/// One call's place in that order. The default has none, and never waits.
#[derive(Clone, Default)]
pub struct CallOrder(Option<Arc<Place>>);

struct Place {
    line: Arc<tokio::sync::Mutex<()>>,
    front: Mutex<Option<OwnedMutexGuard<()>>>,
}

impl CallOrder {
    pub fn among_calls_of(client: &Client) -> Self {
        Self(Some(Arc::new(Place {
            line: client.calls_in_order.clone(),
            front: Mutex::default(),
        })))
    }

    /// Waits until the earlier calls have been released, or ended.
    pub async fn wait_for_earlier(&self) {
        if let Some(place) = &self.0 {
            let front = place.line.clone().lock_owned().await;
            *place.front.lock() = Some(front);
        }
    }

    /// Call it when the call is sent, and when it has to wait for something that the next may not.
    pub fn release(&self) {
        if let Some(place) = &self.0 {
            place.front.lock().take();
        }
    }
}
