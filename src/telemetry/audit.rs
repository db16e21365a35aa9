//! The audit log, which has one JSON line for each tool call.

use std::io;
use std::path::Path;

use prometheus::IntCounter;
use serde::Serialize;

use super::sink::Sink;
use crate::platform;

/// How many lines may wait to be written before new ones are dropped.
const QUEUE_CAPACITY: usize = 16_384;

/// One line of the audit log.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AuditRecord<'a> {
    pub time: String,
    pub profile: &'a str,
    pub user: &'a str,
    pub thread: &'a str,
    pub credential: Option<&'a str>,
    pub server: Option<&'a str>,
    pub tool: &'a str,
    pub outcome: &'static str,
    pub code: Option<&'static str>,
    pub duration_ms: f64,
    pub arguments_bytes: usize,
    pub result_bytes: usize,
    pub arguments_sha256: &'a str,
}

/// Writes audit records in the background, and counts those that are lost.
pub struct AuditLog {
    sink: Sink,
    dropped: IntCounter,
}

impl AuditLog {
    /// Opens `path` for appending. The path `stderr` means standard error.
    pub fn open(path: &Path, dropped: IntCounter) -> io::Result<Self> {
        let failed_writes = dropped.clone();
        let on_loss = move || failed_writes.inc();
        let sink = if path == "stderr" {
            Sink::new(io::stderr(), QUEUE_CAPACITY, on_loss)
        } else {
            Sink::new(platform::open_to_append(path)?, QUEUE_CAPACITY, on_loss)
        };
        Ok(Self { sink, dropped })
    }

    /// Queues a record without blocking. If the queue is full, the record is dropped and counted.
    pub fn record(&self, record: &AuditRecord) {
        let mut line = serde_json::to_vec(record).unwrap_or_default();
        line.push(b'\n');
        if !self.sink.write(line) {
            self.dropped.inc();
        }
    }

    pub fn flush(&self) {
        self.sink.flush();
    }
}
