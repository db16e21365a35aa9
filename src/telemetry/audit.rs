//! The audit log, which has one JSON line for each tool call.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use prometheus::IntCounter;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::call::CallFinished;
use super::sink::Sink;
use crate::platform::files;
use crate::wire::Json;

/// How many lines may wait to be written before new ones are dropped.
const QUEUE_CAPACITY: usize = 16_384;

/// What only the audit log wants to know about a call. It costs too much to gather for every call.
pub struct AuditDetails {
    /// The tool's name as the client gave it.
    pub requested_name: String,
    pub arguments: Json,
    pub result_bytes: usize,
}

/// One line of the audit log.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct AuditRecord<'a> {
    time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<&'a str>,
    profile: &'a str,
    user: &'a str,
    thread: &'a str,
    credential: Option<&'a str>,
    server: Option<&'a str>,
    tool: &'a str,
    outcome: &'static str,
    code: Option<&'static str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    replay: bool,
    duration_ms: f64,
    arguments_bytes: usize,
    result_bytes: usize,
    arguments_sha256: &'a str,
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
            Sink::new(files::open_to_append(path)?, QUEUE_CAPACITY, on_loss)
        };
        Ok(Self {
            sink: sink?,
            dropped,
        })
    }

    /// Queues a record without blocking. If the queue is full, the record is dropped and counted.
    pub fn record(&self, call: &CallFinished, details: &AuditDetails) {
        let arguments = details.arguments.text();
        let record = AuditRecord {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            tenant: call.caller.tenant.as_deref(),
            profile: &call.caller.profile,
            user: &call.caller.user,
            thread: &call.caller.thread,
            credential: call.caller.credential.as_deref(),
            server: call.server,
            tool: &details.requested_name,
            outcome: call.outcome.into(),
            code: call.code.map(<&str>::from),
            replay: call.is_replay,
            duration_ms: call.duration.as_micros() as f64 / 1000.0,
            arguments_bytes: arguments.len(),
            result_bytes: details.result_bytes,
            arguments_sha256: &hex::encode(Sha256::digest(arguments)),
        };
        let mut line = serde_json::to_vec(&record).unwrap_or_default();
        line.push(b'\n');
        if !self.sink.write(line) {
            self.dropped.inc();
        }
    }

    pub fn flush(&self) {
        self.sink.flush();
    }
}
