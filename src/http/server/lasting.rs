//! Writes a response that lasts for as long as its client stays.
//!
//! hyper keeps 24 KiB of buffers for each connection, which is most of what an idle stream costs, and
//! there may be thousands of those. So such a response takes its socket from hyper.

use std::io;
use std::time::SystemTime;

use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Response;

/// An extension of each such response. Its connection is closed after it.
#[derive(Clone)]
pub(super) struct Lasting;

/// Marks an event stream that stays open and is mostly silent.
pub fn lasting(mut response: Response) -> Response {
    response.extensions_mut().insert(Lasting);
    response
}

/// Sends the response in HTTP/1.1's chunks, until it ends or the client hangs up.
pub(super) async fn send(
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
    response: Response,
) -> io::Result<()> {
    let (head, mut body) = response.into_parts();
    write(&mut socket, encode_head(head)).await?;
    let mut ignored = [0; 64];
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame,
            length = socket.read(&mut ignored) => match length? {
                0 => return Ok(()),
                _ => continue,
            },
        };
        let Some(Ok(frame)) = frame else {
            write(&mut socket, chunk(Bytes::new())).await?;
            return socket.shutdown().await;
        };
        // An empty chunk would end the response.
        if let Some(data) = frame.into_data().ok().filter(|data| !data.is_empty()) {
            write(&mut socket, chunk(data)).await?;
        }
    }
}

fn encode_head(head: http::response::Parts) -> Bytes {
    let date = httpdate::fmt_http_date(SystemTime::now());
    let status = head.status;
    let mut text =
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ntransfer-encoding: chunked\r\n")
            .into_bytes();
    if !head.headers.contains_key(http::header::DATE) {
        text.extend(format!("date: {date}\r\n").bytes());
    }
    for (name, value) in &head.headers {
        text.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    text.extend(b"\r\n");
    text.into()
}

fn chunk(data: Bytes) -> impl Buf {
    let size = Bytes::from(format!("{:x}\r\n", data.len()));
    size.chain(data).chain(&b"\r\n"[..])
}

async fn write(socket: &mut (impl AsyncWrite + Unpin), mut bytes: impl Buf) -> io::Result<()> {
    socket.write_all_buf(&mut bytes).await?;
    socket.flush().await
}
