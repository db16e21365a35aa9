//! A child's stdin and stdout. Each has a task of its own, so reading never waits on writing.

use std::io::{self, IoSlice};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::process::ChildStdout;
use tokio::sync::mpsc;
use tokio_util::codec::FramedRead;

use super::channel::Channel;
use crate::platform;
use crate::wire::{Frame, LineDecoder, SendSlot};

const MAX_BATCH: usize = 32;
const FILLS_A_PIPE: usize = 64 << 10;

pub async fn read(channel: Arc<Channel>, stdout: ChildStdout) {
    let mut lines = FramedRead::new(stdout, LineDecoder::new(channel.reserve()));
    let mut widened = None;
    while let Some(Ok(frame)) = lines.next().await {
        if widened.is_none() && matches!(&frame, Frame::Whole(line) if line.len() > FILLS_A_PIPE) {
            widened = platform::widen_pipe(lines.get_ref());
        }
        channel.receive(frame, None).await;
    }
}

/// Ends only when the child has closed its stdin.
pub async fn write(mut queue: mpsc::Receiver<SendSlot>, mut stdin: pipe::Sender) -> io::Result<()> {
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

/// Writes as much of the batch as one system call takes, and returns the rest of a message that was cut.
///
/// The tickets stay locked meanwhile, so exactly those messages count as sent that had a byte written.
fn write_some(stdin: &pipe::Sender, batch: &mut Vec<SendSlot>) -> io::Result<Bytes> {
    let mut stages: Vec<_> = batch.iter().map(SendSlot::lock).collect();
    let slices: Vec<IoSlice> = stages
        .iter()
        .filter_map(|stage| stage.waiting())
        .map(|it| IoSlice::new(it))
        .collect();
    let mut written = if slices.is_empty() {
        0
    } else {
        stdin.try_write_vectored(&slices)?
    };
    let (mut rest, mut settled) = (Bytes::new(), 0);
    for stage in &mut stages {
        if written == 0 && stage.waiting().is_some() {
            break;
        }
        if let Some(message) = stage.take() {
            let length = message.len().min(written);
            (rest, written) = (message, written - length);
            rest.advance(length);
        }
        settled += 1;
    }
    drop(stages);
    batch.drain(..settled);
    Ok(rest)
}
