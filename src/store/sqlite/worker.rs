//! The thread that owns the SQLite connection.
//!
//! SQLite blocks on the disk and on other processes' locks. On a thread of its own, it can't hold
//! up a call or use up tokio's blocking threads.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::{mpsc, oneshot};

use super::file::StateFile;
use super::migrations::MIGRATIONS;
use crate::store::error::{Cause, StoreError};

/// When this many queries are queued, the next one waits to get in. It also bounds a group.
const QUEUE_SIZE: usize = 512;

/// How long the proxy's start waits for another process's lock. It serves without the store then.
const FIRST_OPEN_WAIT: Duration = Duration::from_secs(2);

enum Job {
    Alone(Query),
    InGroup(GroupedWrite),
}

type Query = Box<dyn FnOnce(Result<&mut Connection, StoreError>) + Send>;

/// It is run inside a transaction, and returns what is to be told of that transaction's end.
type GroupedWrite = Box<dyn FnOnce(Result<&Connection, StoreError>) -> OnCommit + Send>;
type OnCommit = Box<dyn FnOnce(Result<(), StoreError>)>;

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
    /// Fails if the file can't be opened, unless that may pass. Each query then tries again.
    pub fn start(file: StateFile) -> Result<Self, StoreError> {
        let mut database = Database {
            file,
            connection: None,
            open_error: Arc::default(),
        };
        if let Err(error) = database.open(FIRST_OPEN_WAIT)
            && !error.may_pass()
        {
            return Err(error);
        }
        Self::spawn(database)
    }

    /// A worker whose database is in no file.
    pub fn in_memory() -> Result<Self, StoreError> {
        let file = StateFile::default();
        Self::spawn(Database {
            connection: Some(file.connect_in_memory(MIGRATIONS)?),
            file,
            open_error: Arc::default(),
        })
    }

    fn spawn(mut database: Database) -> Result<Self, StoreError> {
        let open_error = database.open_error.clone();
        let (jobs, mut queue) = mpsc::channel::<Job>(QUEUE_SIZE);
        let run_jobs = move || {
            let mut jobs = Vec::new();
            while queue.blocking_recv_many(&mut jobs, QUEUE_SIZE) > 0 {
                database.run(jobs.drain(..));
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
        let job = Job::Alone(Box::new(move |connection| {
            let _ = sender.send(connection.and_then(|connection| Ok(query(connection)?)));
        }));
        self.jobs.send(job).await.map_err(|_| Cause::ThreadEnded)?;
        result.await.map_err(|_| Cause::ThreadEnded)?
    }

    /// Like [`Self::run`], but all the writes that are queued by then share one transaction, and so
    /// one wait for the disk. This returns once that is committed.
    pub async fn write_in_group<T: Send + 'static>(
        &self,
        write: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (sender, result) = oneshot::channel();
        let job = Job::InGroup(Box::new(move |transaction| {
            let written = transaction.and_then(|transaction| Ok(write(transaction)?));
            Box::new(move |committed| {
                drop(sender.send(written.and_then(|it| committed.and(Ok(it)))))
            })
        }));
        self.jobs.send(job).await.map_err(|_| Cause::ThreadEnded)?;
        result.await.map_err(|_| Cause::ThreadEnded)?
    }
}

impl Database {
    fn run(&mut self, jobs: impl Iterator<Item = Job>) {
        let mut group = Vec::new();
        for job in jobs {
            match job {
                Job::Alone(query) => query(self.open(Duration::ZERO)),
                Job::InGroup(write) => group.push(write),
            }
        }
        if !group.is_empty() {
            self.write_group(group);
        }
    }

    fn write_group(&mut self, group: Vec<GroupedWrite>) {
        let connection = self.open(Duration::ZERO);
        let transaction = connection.and_then(|connection| {
            Ok(connection.transaction_with_behavior(TransactionBehavior::Immediate)?)
        });
        let run = |write: GroupedWrite| match &transaction {
            // An error such as a full disk rolls the transaction back. What followed it would be
            // committed by itself, though its writer is told that it failed.
            Ok(transaction) if transaction.is_autocommit() => write(Err(Cause::RolledBack.into())),
            Ok(transaction) => write(Ok(transaction)),
            Err(error) => write(Err(error.clone())),
        };
        let waiting: Vec<OnCommit> = group.into_iter().map(run).collect();
        let committed = transaction.and_then(|transaction| match transaction.is_autocommit() {
            true => Err(Cause::RolledBack.into()),
            false => Ok(transaction.commit()?),
        });
        for on_commit in waiting {
            on_commit(committed.clone());
        }
    }

    /// Returns the connection, and opens it first if need be.
    fn open(&mut self, lock_wait: Duration) -> Result<&mut Connection, StoreError> {
        if let Some(connection) = self.connection.take() {
            return Ok(self.connection.insert(connection));
        }
        let opened = self
            .file
            .connect(MIGRATIONS, lock_wait)
            .map_err(|cause| StoreError::Open {
                place: self.file.path().display().to_string(),
                cause: Arc::new(cause),
            });
        *self.open_error.lock() = opened.as_ref().err().cloned();
        Ok(self.connection.insert(opened?))
    }
}
