//! Drains a child's stderr into the log, and keeps its tail for diagnosis.

use std::sync::Arc;

use futures_util::StreamExt;

use tokio_util::codec::FramedRead;

use crate::backend::Credentials;
use crate::backend::connector::StderrTail;
use crate::backend::rpc::RpcClient;
use crate::platform::process::Stderr;
use crate::scope::{KeySlot, Scope};
use crate::telemetry::logs::{LogRate, printable};
use crate::wire::{Frame, LineDecoder, MemoryBudget, Priority};

const MAX_LINE_BYTES: usize = 4096;
const INITIAL_BUFFER_BYTES: usize = 512;
/// One noisy server must not crowd everything else out of the log.
const LOGGED_PER_SECOND: usize = 100;

/// Logs each line of a child's stderr, with secrets masked, and adds it to the server's tail and to
/// the process's own.
pub async fn drain(rpc: Arc<RpcClient>, stderr: Stderr, key: KeySlot, tail: Arc<StderrTail>) {
    let connector = &rpc.connector;
    let decoder =
        LineDecoder::new(MemoryBudget::with_message_limit(MAX_LINE_BYTES).reserve(Priority::Reply));
    let mut lines = FramedRead::with_capacity(stderr, decoder, INITIAL_BUFFER_BYTES);
    let mut rate = LogRate::per_second(LOGGED_PER_SECOND);
    let pid = rpc.pid();
    while let Some(Ok(frame)) = lines.next().await {
        let line = match frame {
            Frame::Whole(line) if line.trim_ascii().is_empty() => continue,
            Frame::Whole(line) => {
                let text = String::from_utf8_lossy(&line);
                let plain = console::strip_ansi_codes(&text);
                rpc.mask_secrets(&Credentials::default(), &plain)
            }
            // Truncating the line could cut a secret in two, and leave half of it unmasked.
            Frame::Oversized(..) => format!("(a line of more than {MAX_LINE_BYTES} bytes)"),
        };
        let line = printable(&line.replace('\t', "    "));
        let server = &connector.name;
        if rate.admit(|| tracing::warn!(server, pid, "its stderr is too busy to be logged in full"))
        {
            let scope = key.get().map(|key| &key.scope);
            tracing::info!(
                server,
                pid,
                tenant = scope.and_then(Scope::tenant),
                profile = scope.map(Scope::profile),
                user = scope.map(Scope::user),
                thread = scope.map(Scope::thread),
                stream = "stderr",
                "{line}"
            );
        }
        tail.push(line.clone());
        connector.stderr.push(line);
        tokio::task::coop::consume_budget().await;
    }
}
