//! Drains a child's stderr into the log, and keeps its tail for diagnosis.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::process::ChildStderr;
use tokio::time::Instant;
use tokio_util::codec::FramedRead;

use super::Connector;
use crate::telemetry::logs::printable;
use crate::wire::{Frame, LineDecoder, MemoryBudget, Priority};

const TAIL_LINES: usize = 30;
const MAX_LINE_BYTES: usize = 4096;
/// One noisy server must not crowd everything else out of the log.
const LOGGED_PER_SECOND: usize = 100;

/// The last lines of all of a server's processes.
#[derive(Default)]
pub struct Tail(Mutex<VecDeque<String>>);

impl Tail {
    pub fn lines(&self) -> Vec<String> {
        self.0.lock().iter().cloned().collect()
    }

    fn push(&self, line: String) {
        let mut lines = self.0.lock();
        if lines.len() == TAIL_LINES {
            lines.pop_front();
        }
        lines.push_back(line);
    }
}

pub async fn drain(connector: Arc<Connector>, stderr: ChildStderr) {
    let mut lines = FramedRead::with_capacity(
        stderr,
        LineDecoder::new(MemoryBudget::for_each(MAX_LINE_BYTES).reserve(Priority::Reply)),
        512,
    );
    let (mut second, mut count) = (Instant::now(), 0);
    while let Some(Ok(frame)) = lines.next().await {
        let line = match frame {
            Frame::Whole(line) if line.trim_ascii().is_empty() => continue,
            Frame::Whole(line) => connector
                .secrets
                .redact(&console::strip_ansi_codes(&String::from_utf8_lossy(&line))),
            // Cutting it could cut a secret in two, and leave half of it unmasked.
            Frame::Oversized(..) => format!("(a line of more than {MAX_LINE_BYTES} bytes)"),
        };
        let line = printable(&line.replace('\t', "    "));
        if second.elapsed() >= Duration::from_secs(1) {
            (second, count) = (Instant::now(), 0);
        }
        count += 1;
        match count {
            ..LOGGED_PER_SECOND => {
                tracing::info!(server = connector.name, stream = "stderr", "{line}")
            }
            LOGGED_PER_SECOND => tracing::warn!(
                server = connector.name,
                "its stderr is too busy to be logged in full"
            ),
            _ => {}
        }
        connector.stderr.push(line);
        tokio::task::coop::consume_budget().await;
    }
}
