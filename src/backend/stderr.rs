//! Drains a child's stderr into the log, and keeps its tail for diagnosis.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;

use tokio::time::Instant;
use tokio_util::codec::FramedRead;

use super::channel::Channel;
use crate::platform::process::Stderr;
use crate::telemetry::logs::printable;
use crate::wire::{Frame, LineDecoder, MemoryBudget, Priority};

const MAX_LINE_BYTES: usize = 4096;
const INITIAL_BUFFER_BYTES: usize = 512;
/// One noisy server must not crowd everything else out of the log.
const LOGGED_PER_SECOND: usize = 100;

/// Logs each line of a child's stderr, with secrets masked, and adds it to the server's tail.
pub async fn drain(channel: Arc<Channel>, stderr: Stderr) {
    let connector = &channel.connector;
    let decoder =
        LineDecoder::new(MemoryBudget::with_message_limit(MAX_LINE_BYTES).reserve(Priority::Reply));
    let mut lines = FramedRead::with_capacity(stderr, decoder, INITIAL_BUFFER_BYTES);
    let mut window_start = Instant::now();
    let mut lines_in_window = 0;
    while let Some(Ok(frame)) = lines.next().await {
        let line = match frame {
            Frame::Whole(line) if line.trim_ascii().is_empty() => continue,
            Frame::Whole(line) => {
                let text = String::from_utf8_lossy(&line);
                let plain = console::strip_ansi_codes(&text);
                channel.mask_secrets(&plain)
            }
            // Truncating the line could cut a secret in two, and leave half of it unmasked.
            Frame::Oversized(..) => format!("(a line of more than {MAX_LINE_BYTES} bytes)"),
        };
        let line = printable(&line.replace('\t', "    "));
        if window_start.elapsed() >= Duration::from_secs(1) {
            window_start = Instant::now();
            lines_in_window = 0;
        }
        lines_in_window += 1;
        match lines_in_window {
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
