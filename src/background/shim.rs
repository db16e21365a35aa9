//! Relays a client's stdin and stdout to the background proxy, line for line and unchanged.
//! It also starts the window's own servers, when the proxy says so.
//!
//! If the proxy ends, the requests in flight fail, and the client's next request starts a new one.
//! No request that may run anything is ever sent twice.

use std::io::{self, BufRead, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Condvar, Mutex};

use super::conversation::{Conversation, parse_line};
use super::protocol::ControlRequest;
use super::{ConnectError, Connection, Starter};
use crate::platform;
use crate::platform::local_socket::BlockingStream;
use crate::platform::process::Parent;
use crate::wire::{Failure, Message};

/// How long a client that has closed its end may still wait for replies.
const LAST_REPLIES_WAIT: Duration = Duration::from_secs(25);
/// The allocator would keep the memory of such a line for as long as the window is open.
const LARGE_LINE_BYTES: usize = 64 << 10;

/// What the thread that reads the client shares with the one that reads the proxy.
struct Shared {
    parent: Arc<Parent>,
    state: Mutex<State>,
    replied: Condvar,
}

#[derive(Default)]
struct State {
    conversation: Conversation,
    is_connected: bool,
}

struct Shim {
    starter: Starter,
    request: ControlRequest,
    shared: Arc<Shared>,
    proxy: BlockingStream,
}

/// Returns when the client has closed its end and has its replies, and its servers have ended. It fails
/// only before it has read anything.
pub fn run(starter: Starter, request: ControlRequest) -> Result<(), ConnectError> {
    let shared = Arc::new(Shared {
        parent: Parent::new(starter.is_stand_in)?,
        state: Mutex::default(),
        replied: Condvar::new(),
    });
    let proxy = shared.follow(starter.connect(&request)?)?;
    let mut shim = Shim {
        starter,
        request,
        shared,
        proxy,
    };
    let mut stdin = io::stdin().lock();
    while let Some(mut line) = read_line(&mut stdin) {
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        let length = line.len();
        shim.send(line.into());
        release_memory_after(length);
    }
    let Shared {
        parent,
        state,
        replied,
    } = &*shim.shared;
    replied.wait_while_for(
        &mut state.lock(),
        |state| state.conversation.awaits_replies(),
        LAST_REPLIES_WAIT,
    );
    let _ = shim.proxy.shutdown(Shutdown::Write);
    parent.wait_for_children();
    // The last reply may still be being written.
    drop(io::stdout().lock());
    Ok(())
}

impl Shim {
    fn send(&mut self, line: Bytes) {
        let messages = parse_line(&line);
        let has_request = messages
            .iter()
            .any(|message| matches!(message, Message::Request(_)));
        let is_connected = || self.shared.state.lock().is_connected;
        if has_request
            && !is_connected()
            && let Err(error) = self.reconnect()
        {
            return self.refuse(messages, &error);
        }

        let mut state = self.shared.state.lock();
        if has_request && !state.is_connected {
            drop(state);
            return self.refuse(messages, &ConnectError::NotRunning);
        }
        for message in &messages {
            state.conversation.note_from_client(message);
        }
        drop(state);
        // If this fails, the other thread finds the connection ended, and fails the request.
        let _ = self.proxy.write_all(&line);
    }

    fn reconnect(&mut self) -> Result<(), ConnectError> {
        self.proxy = self.shared.follow(self.starter.connect(&self.request)?)?;
        let lines = self.shared.state.lock().conversation.lines_to_resume();
        let notice = self.shared.state.lock().conversation.notice_of_resuming();
        notice.inspect(|line| write_to_client(&mut io::stdout().lock(), line));
        Ok(self.proxy.write_all(&lines.concat())?)
    }

    fn refuse(&self, messages: Vec<Message>, error: &ConnectError) {
        for message in messages {
            if let Message::Request(request) = message {
                let failure = Failure::unavailable(error.to_string());
                let state = &self.shared.state;
                let line = state.lock().conversation.fail((&request).into(), failure);
                write_to_client(&mut io::stdout().lock(), &line);
            }
        }
    }
}

impl Shared {
    /// Starts a thread that relays what the proxy says. Returns the end to write to.
    fn follow(self: &Arc<Self>, connection: Connection) -> io::Result<BlockingStream> {
        if let Some(orders) = connection.orders {
            self.parent.take_orders(orders)?;
        }
        self.state.lock().is_connected = true;
        let shared = self.clone();
        std::thread::Builder::new().spawn(move || shared.relay_from(connection.reader))?;
        Ok(connection.writer)
    }

    /// Stdout is locked before a reply is noted, so that the shim can't exit in between.
    fn relay_line(&self, line: Bytes) {
        let messages = parse_line(&line);
        let mut stdout = io::stdout().lock();
        let mut is_for_client = true;
        for message in &messages {
            is_for_client &= self.state.lock().conversation.note_from_proxy(message);
        }
        if is_for_client {
            write_to_client(&mut stdout, &line);
        }
        self.replied.notify_one();
    }

    fn relay_from(&self, mut proxy: impl BufRead) {
        // A line that the proxy's death has cut short is no message.
        while let Some(line) = read_line(&mut proxy).filter(|line| line.ends_with(b"\n")) {
            let length = line.len();
            self.relay_line(line.into());
            release_memory_after(length);
        }

        let mut stdout = io::stdout().lock();
        let mut state = self.state.lock();
        state.is_connected = false;
        let lines = state.conversation.end_all();
        drop(state);
        write_to_client(&mut stdout, &lines.concat());
        self.replied.notify_one();
    }
}

/// Each line has a buffer of its own, so that a large one leaves nothing behind.
fn read_line(reader: &mut impl BufRead) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    let length = reader.read_until(b'\n', &mut line).ok()?;
    (length > 0).then_some(line)
}

fn release_memory_after(line_length: usize) {
    if line_length >= LARGE_LINE_BYTES {
        platform::release_free_memory();
    }
}

/// A client that no longer reads has gone, and its servers must end.
fn write_to_client(stdout: &mut impl Write, line: &[u8]) {
    if stdout.write_all(line).is_err() || stdout.flush().is_err() {
        std::process::exit(0);
    }
}
