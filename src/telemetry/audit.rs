//! The audit log, which has one JSON line for each tool call, each consent to one, and each change by
//! the admin API.

use std::io;
use std::path::Path;
use std::time::SystemTime;

use prometheus::IntCounter;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::record::{CallDetails, CallRecord, Consent};
use super::sink::Sink;
use crate::platform::files;
use crate::wire::Json;

/// How many lines may wait to be written before new ones are dropped.
const QUEUE_CAPACITY: usize = 16_384;

/// What only the audit log wants to know about a call. It costs too much to gather for every call.
pub struct AuditDetails {
    pub arguments: Json,
    pub result_bytes: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CallLine<'a> {
    time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<&'a str>,
    credential: Option<&'a str>,
    #[serde(flatten)]
    call: CallDetails,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    replay: bool,
    arguments_bytes: usize,
    result_bytes: usize,
    arguments_sha256: &'a str,
}

/// A call with an idempotency key may be agreed to after its own line, which is written when its caller leaves.
#[derive(Serialize)]
struct ConsentLine<'a> {
    time: String,
    /// The call's id.
    confirmed: String,
    #[serde(flatten)]
    consent: &'a Consent,
}

/// A request's body may hold secrets, so it is no part of this.
#[derive(Serialize)]
struct AdminLine<'a> {
    time: String,
    /// The method, the path and the query.
    admin: &'a str,
    status: u16,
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

    pub fn record_call(
        &self,
        record: &CallRecord,
        credential: Option<&str>,
        details: &AuditDetails,
    ) {
        let arguments = details.arguments.text();
        let mut progress = record.progress();
        self.write(&CallLine {
            time: now(),
            tenant: record.owner.tenant.as_deref(),
            credential,
            call: progress.details(record),
            replay: progress.is_replay,
            arguments_bytes: arguments.len(),
            result_bytes: details.result_bytes,
            arguments_sha256: &hex::encode(Sha256::digest(arguments)),
        });
    }

    pub fn record_consent(&self, record: &CallRecord, consent: &Consent) {
        self.write(&ConsentLine {
            time: now(),
            confirmed: record.id.to_string(),
            consent,
        });
    }

    pub fn record_admin_request(&self, request: &str, status: http::StatusCode) {
        self.write(&AdminLine {
            time: now(),
            admin: request,
            status: status.as_u16(),
        });
    }

    /// Queues a line without blocking. If the queue is full, the line is dropped and counted.
    fn write(&self, line: &impl Serialize) {
        let mut line = serde_json::to_vec(line).unwrap_or_default();
        line.push(b'\n');
        if !self.sink.write(line) {
            self.dropped.inc();
        }
    }

    pub fn flush(&self) {
        self.sink.flush();
    }
}

fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}
