//! One JSON line for each tool call.

use std::io;
use std::path::Path;

use prometheus::IntCounter;
use serde::Serialize;

use super::sink::Sink;
use crate::platform;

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

pub struct AuditLog {
    sink: Sink,
    dropped: IntCounter,
}

impl AuditLog {
    pub fn open(path: &Path, dropped: IntCounter) -> io::Result<Self> {
        const QUEUE: usize = 16_384;
        let lost = dropped.clone();
        let sink = if path == "stderr" {
            Sink::new(io::stderr(), QUEUE, move || lost.inc())
        } else {
            Sink::new(platform::open_to_append(path)?, QUEUE, move || lost.inc())
        };
        Ok(Self { sink, dropped })
    }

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
