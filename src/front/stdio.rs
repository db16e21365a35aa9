//! One client on the proxy's own stdin and stdout.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::io::{AsyncWrite, AsyncWriteExt, BufWriter};
use tokio_util::codec::FramedRead;
use tokio_util::sync::CancellationToken;

use super::duplex::Duplex;
use super::{Front, body};
use crate::platform;
use crate::relay::{Arrival, Client};
use crate::wire::{Frame, Framing, LineDecoder};

/// Fires `stop` at the end of either stream, and returns when the last reply has been written.
pub async fn serve(front: Arc<Front>, client: Arc<Client>, profile: Arc<str>, stop: CancellationToken) {
    let (stdin, stdout) = platform::standard_streams();
    let (duplex, output) = Duplex::new(client.clone(), Framing::Line);
    let arrival = Arrival { credential: Default::default(), profile, headers: Default::default(), client: None };
    let read = async {
        let (duplex, mut lines) = (duplex, FramedRead::new(stdin, LineDecoder::new(0)));
        loop {
            let limit = front.relay.catalog.settings().max_message_bytes;
            lines.decoder_mut().set_limit(limit);
            let taken = match stop.run_until_cancelled(lines.next()).await.flatten() {
                Some(Ok(Frame::Whole(line))) if line.trim_ascii().is_empty() => continue,
                Some(Ok(Frame::Whole(line))) => {
                    let charge = front.budget.charge(line.len());
                    duplex.take_in(&front, arrival.clone(), line, charge).await
                }
                Some(Ok(outline)) => Err(body::too_large(outline, limit)),
                Some(Err(_)) | None => break,
            };
            if let Err(refusal) = taken {
                duplex.send(front.refused(refusal)).await;
            }
        }
        client.fall_silent();
        stop.cancel();
    };
    let write = async {
        // With nobody left to read replies, the calls in flight are cancelled.
        if write(output, stdout).await.is_err() {
            front.relay.dismiss(&client);
            stop.cancel();
        }
    };
    tokio::join!(read, write);
}

async fn write(output: impl Stream<Item = Bytes>, stdout: impl AsyncWrite + Unpin) -> std::io::Result<()> {
    let (mut batches, mut stdout) = (std::pin::pin!(output.ready_chunks(64)), BufWriter::new(stdout));
    while let Some(lines) = batches.next().await {
        for line in lines {
            stdout.write_all(&line).await?;
        }
        stdout.flush().await?;
    }
    Ok(())
}
