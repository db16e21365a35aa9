//! Launches processes on a thread of their own, because a fork and exec would hold up every call.

use std::io;
use std::sync::mpsc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::process::{self, LaunchSpec, Pipes, Process};

type Launched = io::Result<(Process, Pipes)>;
type Job = (LaunchSpec, oneshot::Sender<Launched>);

/// The thread starts with the first launch. When this is dropped the thread ends, and on Linux that
/// kills what it has launched.
#[derive(Default)]
pub struct Launcher {
    jobs: Mutex<Option<mpsc::Sender<Job>>>,
}

impl Launcher {
    /// If the future is dropped, the process is killed or never started.
    pub async fn launch(&self, spec: LaunchSpec) -> Launched {
        let (sender, launched) = oneshot::channel();
        let _ = self.jobs()?.send((spec, sender));
        launched.await.map_err(io::Error::other)?
    }

    fn jobs(&self) -> io::Result<mpsc::Sender<Job>> {
        let mut jobs = self.jobs.lock();
        if let Some(jobs) = &*jobs {
            return Ok(jobs.clone());
        }
        let (sender, queue) = mpsc::channel::<Job>();
        let runtime = Handle::current();
        let run = move || {
            let _context = runtime.enter();
            for (spec, launched) in queue {
                if !launched.is_closed() {
                    let _ = launched.send(process::launch(&spec));
                }
            }
        };
        std::thread::Builder::new()
            .name("launcher".into())
            .spawn(run)?;
        Ok(jobs.insert(sender).clone())
    }
}
