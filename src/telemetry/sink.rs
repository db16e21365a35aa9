//! Writes lines on a thread of its own, so that a slow disk or an unread pipe never holds up a call.

use std::io::Write;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

enum Order {
    Write(Vec<u8>),
    Flush(SyncSender<()>),
}

#[derive(Clone)]
pub struct Sink(SyncSender<Order>);

impl Sink {
    /// `on_loss` hears of each line that `target` didn't take. The thread ends with the last clone.
    pub fn new(
        mut target: impl Write + Send + 'static,
        capacity: usize,
        on_loss: impl Fn() + Send + 'static,
    ) -> Self {
        let (orders, queue) = mpsc::sync_channel(capacity);
        std::thread::spawn(move || {
            for order in queue {
                match order {
                    Order::Write(line) => target.write_all(&line).unwrap_or_else(|_| on_loss()),
                    Order::Flush(done) => drop(done),
                }
            }
        });
        Self(orders)
    }

    /// False if the queue is full and the line is dropped.
    pub fn write(&self, line: Vec<u8>) -> bool {
        self.0.try_send(Order::Write(line)).is_ok()
    }

    /// Blocks, for a moment at most, until the lines so far are written.
    pub fn flush(&self) {
        let deadline = Instant::now() + Duration::from_secs(1);
        let (done, flushed) = mpsc::sync_channel(0);
        while self.0.try_send(Order::Flush(done.clone())).is_err() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        drop(done);
        let _ = flushed.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}
