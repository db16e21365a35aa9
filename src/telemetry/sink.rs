//! Writes lines on a dedicated thread, so that a slow disk or an unread pipe never delays a call.

use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a flush tries again to get into a full queue.
const FLUSH_RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// An instruction for the writer thread.
enum Command {
    Write(Vec<u8>),
    /// The thread drops the sender to signal that it has handled all earlier lines.
    Flush(SyncSender<()>),
}

/// A handle to a writer thread and its bounded queue.
#[derive(Clone)]
pub struct Sink(SyncSender<Command>);

impl Sink {
    /// Starts the writer thread, which ends when the last clone of the sink is dropped. `on_loss`
    /// is called for each line that can't be written to `target`.
    pub fn new(
        mut target: impl Write + Send + 'static,
        capacity: usize,
        on_loss: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, queue) = mpsc::sync_channel(capacity);
        std::thread::Builder::new().spawn(move || {
            for command in queue {
                match command {
                    Command::Write(line) => {
                        if target.write_all(&line).is_err() {
                            on_loss();
                        }
                    }
                    Command::Flush(done) => drop(done),
                }
            }
        })?;
        Ok(Self(sender))
    }

    /// Queues a line without blocking. Returns false if the queue is full and the line is dropped.
    pub fn write(&self, line: Vec<u8>) -> bool {
        self.0.try_send(Command::Write(line)).is_ok()
    }

    /// Blocks until the lines queued so far are written, or for `FLUSH_TIMEOUT` at most.
    pub fn flush(&self) {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        let (done, flushed) = mpsc::sync_channel(0);
        while self.0.try_send(Command::Flush(done.clone())).is_err() && Instant::now() < deadline {
            std::thread::sleep(FLUSH_RETRY_INTERVAL);
        }
        // The wait below ends when the last sender is dropped, which must be the queued one.
        drop(done);
        let _ = flushed.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}
