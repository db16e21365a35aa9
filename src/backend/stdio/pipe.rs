//! A child's stdin and stdout. Each has a task of its own, so reading never waits on writing.

use std::io::{self, IoSlice};
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_util::codec::Decoder;

use crate::backend::Credentials;
use crate::backend::rpc::{Delivery, RpcClient, Transport, TransportKind};
use crate::platform::process::{self, Stdin, Stdout};
use crate::wire::{Frame, Framing, LineDecoder, Message, SendSlot};

/// When this many messages wait to be written, the next one waits to get in.
const QUEUE_SIZE: usize = 1024;
/// The most messages that are written in one system call.
const MAX_BATCH: usize = 32;
/// The usual size of a pipe's buffer. A longer line is the cue to widen the pipe.
const DEFAULT_PIPE_CAPACITY: usize = 64 << 10;

const MIN_READ_BYTES: usize = 4 << 10;
/// After reading this much of a large message, the task gives the other calls a turn.
const MAX_READ_BYTES: usize = 256 << 10;

/// The transport to a child, which queues messages for the task that runs [`write`].
pub struct Pipe {
    queue: mpsc::Sender<SendSlot>,
    pid: Option<u32>,
}

impl Pipe {
    pub fn new(pid: Option<u32>) -> (Arc<Self>, mpsc::Receiver<SendSlot>) {
        let (queue, queued) = mpsc::channel(QUEUE_SIZE);
        (Arc::new(Self { queue, pid }), queued)
    }
}

impl Transport for Pipe {
    fn kind(&self) -> TransportKind {
        TransportKind::Stdio { pid: self.pid }
    }

    fn send(
        self: Arc<Self>,
        _: &Arc<RpcClient>,
        message: &Message,
        _: Credentials,
        _: Option<u64>,
    ) -> (SendSlot, Option<Delivery>) {
        let slot = SendSlot::new(message.encode(Framing::Line));
        let Err(refused) = self.queue.try_send(slot.clone()) else {
            return (slot, None);
        };
        let wait_for_room = async move {
            // If the queue is closed, the process is gone, and the router fails the request.
            let _ = self.queue.send(refused.into_inner()).await;
            Ok(())
        };
        (slot, Some(Box::pin(wait_for_room)))
    }
}

/// Passes each line of the child's stdout to the connection, until the output ends.
pub async fn read(rpc: Arc<RpcClient>, mut stdout: Stdout) {
    let mut decoder = LineDecoder::new(rpc.reserve());
    let mut buffer = BytesMut::new();
    let mut widened = None;
    loop {
        buffer.reserve(MIN_READ_BYTES);
        let mut room = (&mut buffer).limit(MAX_READ_BYTES);
        let Ok(length @ 1..) = stdout.read_buf(&mut room).await else {
            break;
        };
        while let Ok(Some(frame)) = decoder.decode(&mut buffer) {
            if widened.is_none()
                && matches!(&frame, Frame::Whole(line) if line.len() > DEFAULT_PIPE_CAPACITY)
            {
                widened = process::widen_pipe(&stdout);
            }
            rpc.receive(frame, None).await;
        }
        if length == MAX_READ_BYTES {
            tokio::task::yield_now().await;
        }
    }
    if let Ok(Some(unterminated)) = decoder.decode_eof(&mut buffer) {
        rpc.receive(unterminated, None).await;
    }
}

/// Writes the queued messages to the child. Ends only when the child has closed its stdin.
pub async fn write(mut queue: mpsc::Receiver<SendSlot>, mut stdin: Stdin) -> io::Result<()> {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, MAX_BATCH).await > 0 {
        while !batch.is_empty() {
            stdin.writable().await?;
            match write_some(&stdin, &mut batch) {
                Ok(mut rest) => stdin.write_all_buf(&mut rest).await?,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}

/// Writes as much of the batch as one system call takes, and returns the rest of a message that was
/// only partly written.
///
/// The send slots stay locked during the write, so a message counts as sent exactly when at least
/// one of its bytes was written.
fn write_some(stdin: &Stdin, batch: &mut Vec<SendSlot>) -> io::Result<Bytes> {
    let mut slots: Vec<_> = batch.iter().map(SendSlot::lock).collect();
    let slices: Vec<IoSlice> = slots
        .iter()
        .filter_map(|slot| slot.waiting())
        .map(|message| IoSlice::new(message))
        .collect();
    let mut written = if slices.is_empty() {
        0
    } else {
        stdin.try_write_vectored(&slices)?
    };

    let mut rest = Bytes::new();
    let mut settled = 0;
    for slot in &mut slots {
        if written == 0 && slot.waiting().is_some() {
            break;
        }
        if let Some(message) = slot.take() {
            let length = message.len().min(written);
            written -= length;
            rest = message;
            rest.advance(length);
        }
        settled += 1;
    }
    drop(slots);
    batch.drain(..settled);
    Ok(rest)
}
