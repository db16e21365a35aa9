//! Socket options, and this host's name.

use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::TcpStream;

/// Has the kernel drop a client that has vanished or stopped reading. This is best effort.
pub fn tune_client_socket(socket: &TcpStream, stall_limit: Duration) {
    let _ = socket.set_nodelay(true);
    let _ = sockopt::set_socket_keepalive(socket, true);
    #[cfg(target_os = "linux")]
    let _ = sockopt::set_tcp_user_timeout(socket, stall_limit.as_millis() as u32);
    #[cfg(not(target_os = "linux"))]
    let _ = stall_limit;
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}
