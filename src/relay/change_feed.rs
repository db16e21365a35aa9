//! Tells the listening clients that the catalog has changed, a few of them at a time.
//!
//! Waking thousands of streams at once would put them all ahead of the next call.

use std::pin::pin;

use tokio::sync::{Notify, watch};

const LISTENERS_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct ChangeFeed {
    /// Has a receiver for each listener, which tells it whether it has missed a change.
    changes: watch::Sender<()>,
    /// The listeners wait here, and are woken in their order.
    line: Notify,
}

pub struct ChangeListener<'a> {
    feed: &'a ChangeFeed,
    changes: watch::Receiver<()>,
}

impl ChangeFeed {
    pub async fn run(&self, mut catalog_changes: watch::Receiver<()>) {
        while catalog_changes.changed().await.is_ok() {
            self.changes.send_replace(());
            for woken in 1..=self.changes.receiver_count() {
                self.line.notify_one();
                if woken.is_multiple_of(LISTENERS_AT_ONCE) {
                    tokio::task::yield_now().await;
                }
            }
        }
    }

    pub fn listen(&self) -> ChangeListener<'_> {
        ChangeListener {
            feed: self,
            changes: self.changes.subscribe(),
        }
    }
}

impl ChangeListener<'_> {
    /// This is cancel safe.
    pub async fn changed(&mut self) {
        loop {
            // The listener joins the line before it looks, or it could miss a change between the two.
            let mut turn = pin!(self.feed.line.notified());
            turn.as_mut().enable();
            if self.changes.borrow_and_update().has_changed() {
                return;
            }
            turn.await;
        }
    }
}
