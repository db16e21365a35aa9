//! Where connections come from. HTTP is served on any kind of stream.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::STALL_TIMEOUT;
use crate::platform::net;

/// The usual backlog of 128 drops connections when thousands of clients come back after a restart.
const BACKLOG: u32 = 4096;

pub trait Listener: Send + 'static {
    type Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static;

    /// Waits for a connection, and returns it with a name for its peer. This is cancel safe.
    fn accept(&self) -> impl Future<Output = io::Result<(Self::Stream, String)>> + Send;

    /// Stops listening, and returns the connections that were still waiting to be accepted.
    fn into_backlog(self) -> Vec<(Self::Stream, String)>;
}

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl Listener for TcpListener {
    type Stream = TcpStream;

    async fn accept(&self) -> io::Result<(TcpStream, String)> {
        let (socket, peer) = TcpListener::accept(self).await?;
        net::tune_client_socket(&socket, STALL_TIMEOUT);
        Ok((socket, peer.to_string()))
    }

    fn into_backlog(self) -> Vec<(TcpStream, String)> {
        let Ok(listener) = self.into_std() else {
            return Vec::new();
        };
        let accept_waiting = || -> io::Result<_> {
            let (socket, peer) = listener.accept()?;
            socket.set_nonblocking(true)?;
            let socket = TcpStream::from_std(socket)?;
            net::tune_client_socket(&socket, STALL_TIMEOUT);
            Ok((socket, peer.to_string()))
        };
        std::iter::repeat_with(accept_waiting)
            .map_while(Result::ok)
            .collect()
    }
}
