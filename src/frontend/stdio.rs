//! One client on the proxy's own stdin and stdout.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::io::{AsyncWrite, AsyncWriteExt, BufWriter};
use tokio_util::codec::FramedRead;
use tokio_util::sync::CancellationToken;

use super::Frontend;
use super::duplex::Duplex;
use crate::platform;
use crate::relay::{Client, TransportInfo};
use crate::wire::{Frame, Framing, LineDecoder};

/// Fires `stop` at the end of either stream, and returns when the last reply has been written.
pub async fn serve(
    frontend: Arc<Frontend>,
    client: Arc<Client>,
    profile: Arc<str>,
    stop: CancellationToken,
) {
    let _modes = platform::StreamModes::save();
    let (stdin, stdout) = platform::standard_streams();
    let (duplex, output) = Duplex::new(client.clone(), Framing::Line);
    let transport = TransportInfo {
        credential: Default::default(),
        profile,
        headers: Default::default(),
        client: None,
    };
    let read = async {
        let (duplex, mut lines) = (
            duplex,
            FramedRead::new(stdin, LineDecoder::new(frontend.admission.reserve())),
        );
        while let Some(Ok(frame)) = stop.run_until_cancelled(lines.next()).await.flatten() {
            let is_blank = matches!(&frame, Frame::Whole(line) if line.trim_ascii().is_empty());
            if !is_blank
                && let Err(refusal) = duplex.receive(&frontend, transport.clone(), frame).await
            {
                duplex.send(frontend.refused(refusal)).await;
            }
        }
        client.close_input();
        stop.cancel();
    };
    let write = async {
        // With nobody left to read replies, the calls in flight are cancelled.
        if write(output, stdout).await.is_err() {
            frontend.relay.disconnect_client(&client);
            stop.cancel();
        }
    };
    tokio::join!(read, write);
}

async fn write(
    output: impl Stream<Item = Bytes>,
    stdout: impl AsyncWrite + Unpin,
) -> std::io::Result<()> {
    let (mut batches, mut stdout) = (
        std::pin::pin!(output.ready_chunks(64)),
        BufWriter::new(stdout),
    );
    while let Some(lines) = batches.next().await {
        for line in lines {
            stdout.write_all(&line).await?;
        }
        stdout.flush().await?;
    }
    Ok(())
}
