//! The thread that owns the SQLite connection.
//!
//! SQLite blocks on the disk and on other processes' locks. On a thread of its own, it can't hold
//! up a call or use up tokio's blocking threads.

use rusqlite::Connection;
use tokio::sync::{mpsc, oneshot};

use crate::store::error::{Cause, StoreError};

/// When this many queries are queued, the next one waits to get in.
const QUEUE_SIZE: usize = 64;

type Job = Box<dyn FnOnce(&mut Connection) + Send>;

/// The thread ends when this is dropped.
pub struct Worker {
    jobs: mpsc::Sender<Job>,
}

impl Worker {
    pub fn start(mut connection: Connection) -> Result<Self, Cause> {
        let (jobs, mut queue) = mpsc::channel::<Job>(QUEUE_SIZE);
        let run_jobs = move || {
            while let Some(job) = queue.blocking_recv() {
                job(&mut connection);
            }
        };
        std::thread::Builder::new()
            .name("store".into())
            .spawn(run_jobs)?;
        Ok(Self { jobs })
    }

    /// Once a query is queued it runs, even if its caller stops waiting.
    pub async fn run<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (sender, result) = oneshot::channel();
        let job: Job = Box::new(move |connection| {
            let _ = sender.send(query(connection));
        });
        self.jobs.send(job).await.map_err(|_| Cause::ThreadEnded)?;
        Ok(result.await.map_err(|_| Cause::ThreadEnded)??)
    }
}
