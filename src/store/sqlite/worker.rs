//! The thread that owns the SQLite connection.
//!
//! SQLite blocks on the disk and on other processes' locks. On a thread of its own, it can't hold
//! up a call or use up tokio's blocking threads.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{mpsc, oneshot};

use super::file::StateFile;
use super::migrations::MIGRATIONS;
use crate::store::error::{Cause, StoreError};

/// When this many queries are queued, the next one waits to get in.
const QUEUE_SIZE: usize = 64;

/// How long the proxy's start waits for another process's lock. It serves without the store then.
const FIRST_OPEN_WAIT: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce(Result<&mut Connection, StoreError>) + Send>;

/// The thread ends when this is dropped.
pub struct Worker {
    jobs: mpsc::Sender<Job>,
    open_error: Arc<Mutex<Option<StoreError>>>,
}

/// The state of the thread.
struct Database {
    file: StateFile,
    connection: Option<Connection>,
    open_error: Arc<Mutex<Option<StoreError>>>,
}

impl Worker {
    /// Fails if the file can't be opened, unless it is only locked. Each query then tries again.
    pub fn start(file: StateFile) -> Result<Self, StoreError> {
        let open_error = Arc::default();
        let mut database = Database {
            file,
            connection: None,
            open_error: Arc::clone(&open_error),
        };
        if let Err(error) = database.open(FIRST_OPEN_WAIT)
            && !error.is_locked()
        {
            return Err(error);
        }
        let (jobs, mut queue) = mpsc::channel::<Job>(QUEUE_SIZE);
        let run_jobs = move || {
            while let Some(job) = queue.blocking_recv() {
                job(database.open(Duration::ZERO));
            }
        };
        std::thread::Builder::new()
            .name("store".into())
            .spawn(run_jobs)?;
        Ok(Self { jobs, open_error })
    }

    pub fn open_error(&self) -> Option<StoreError> {
        self.open_error.lock().clone()
    }

    /// Once a query is queued it runs, even if its caller stops waiting.
    pub async fn run<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (sender, result) = oneshot::channel();
        let job: Job = Box::new(move |connection| {
            let _ = sender.send(connection.and_then(|connection| Ok(query(connection)?)));
        });
        self.jobs.send(job).await.map_err(|_| Cause::ThreadEnded)?;
        result.await.map_err(|_| Cause::ThreadEnded)?
    }
}

impl Database {
    /// Returns the connection, and opens it first if need be.
    fn open(&mut self, lock_wait: Duration) -> Result<&mut Connection, StoreError> {
        if let Some(connection) = self.connection.take() {
            return Ok(self.connection.insert(connection));
        }
        let opened = self
            .file
            .connect(MIGRATIONS, lock_wait)
            .map_err(|cause| StoreError::Open {
                path: self.file.path(),
                cause: Arc::new(cause),
            });
        *self.open_error.lock() = opened.as_ref().err().cloned();
        Ok(self.connection.insert(opened?))
    }
}
