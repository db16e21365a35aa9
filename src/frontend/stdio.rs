//! MCP's stdio transport: one client, with a message on each line of a byte stream.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio_util::codec::FramedRead;
use tokio_util::sync::CancellationToken;

use super::Frontend;
use super::duplex::Duplex;

use crate::relay::{Client, TransportInfo};
use crate::wire::{Frame, Framing, LineDecoder};

/// The most lines that are written between two flushes.
const MAX_LINES_PER_FLUSH: usize = 64;

/// Serves the client. Cancels `stop` when the stream ends, and returns when the last reply has
/// been written.
pub async fn serve(
    frontend: Arc<Frontend>,
    client: Arc<Client>,
    transport: TransportInfo,
    stream: impl AsyncRead + AsyncWrite,
    stop: &CancellationToken,
) {
    let (stdin, stdout) = tokio::io::split(stream);
    let (duplex, output) = Duplex::new(client.clone(), Framing::Line);
    let read = async {
        // The duplex moves in here so that it drops when the input ends, which lets the output end.
        let connection = duplex;
        let reservation = frontend.services.memory.reserve_upload(&transport.sender());
        let mut lines = FramedRead::new(stdin, LineDecoder::new(reservation));
        while let Some(Ok(frame)) = stop.run_until_cancelled(lines.next()).await.flatten() {
            let is_blank = matches!(&frame, Frame::Whole(line) if line.trim_ascii().is_empty());
            if !is_blank
                && let Err(refusal) = connection
                    .receive(&frontend, transport.clone(), frame)
                    .await
            {
                connection.send(*frontend.record_refusal(refusal)).await;
            }
        }
        client.close_input();
        stop.cancel();
    };
    let write = async {
        // With nobody left to read replies, the calls in flight are cancelled.
        if write_lines(output, stdout).await.is_err() {
            frontend.relay.disconnect_client(&client);
            stop.cancel();
        }
    };
    tokio::join!(read, write);
}

async fn write_lines(
    output: impl Stream<Item = Bytes>,
    stdout: impl AsyncWrite + Unpin,
) -> std::io::Result<()> {
    let mut batches = std::pin::pin!(output.ready_chunks(MAX_LINES_PER_FLUSH));
    let mut stdout = BufWriter::new(stdout);
    while let Some(lines) = batches.next().await {
        for line in lines {
            stdout.write_all(&line).await?;
        }
        stdout.flush().await?;
    }
    Ok(())
}
