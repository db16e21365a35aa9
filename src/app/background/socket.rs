//! The background proxy's hold on its place: its lock, its socket, its token and its log.

use std::fs::{self, File};
use std::io;
use std::time::Duration;

use tokio::time::{Interval, interval, sleep};

use crate::background::Place;
use crate::config::Secret;
use crate::platform::local_socket::{Listener, Stream};
use crate::platform::{files, stdio};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(2);
/// The pause after a failed `accept`, which keeps a lasting error from spinning the loop.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// A proxy that is stopping gives its place up within moments.
const PLACE_POLL_INTERVAL: Duration = Duration::from_millis(10);
const PLACE_POLLS: usize = 300;

/// A new proxy may start once this is dropped.
pub struct OwnedSocket {
    listener: Listener,
    lock: File,
    place: Place,
    /// What each client must give.
    token: Secret,
    upkeep: Interval,
}

/// Makes this process the place's proxy, and returns the lock for [`OwnedSocket::open`].
pub async fn occupy(place: &Place) -> io::Result<File> {
    for _ in 0..PLACE_POLLS {
        if let Some(lock) = place.occupy()? {
            return Ok(lock);
        }
        sleep(PLACE_POLL_INTERVAL).await;
    }
    Err(io::Error::other(
        "a background proxy for this config is running, but takes no connections",
    ))
}

impl OwnedSocket {
    pub fn open(place: Place, lock: File, token: Secret) -> io::Result<Self> {
        let mut upkeep = interval(UPKEEP_INTERVAL);
        upkeep.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        Ok(Self {
            listener: listen(&place, &token)?,
            lock,
            place,
            token,
            upkeep,
        })
    }

    /// Waits for a connection, and looks after the files meanwhile.
    pub async fn accept(&mut self) -> Stream {
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((stream, _)) => return stream,
                    Err(error) => {
                        tracing::warn!("can't accept a connection: {error}");
                        sleep(ACCEPT_RETRY_DELAY).await;
                    }
                },
                _ = self.upkeep.tick() => {
                    if let Err(error) = self.renew().and_then(|()| self.place.rotate_log()) {
                        tracing::debug!("can't look after the proxy's files: {error}");
                    }
                }
            }
        }
    }

    /// Makes the files again that a cleaner of `/tmp` has removed.
    fn renew(&mut self) -> io::Result<()> {
        let place = &self.place;
        let is_reachable = place.socket().exists() && place.token_file().exists();
        let has_lock = !files::is_removed(&self.lock)?;
        if is_reachable && has_lock && place.log().exists() {
            return Ok(());
        }
        place.create()?;
        stdio::redirect_stderr(&files::open_private(&place.log())?)?;
        if !has_lock {
            // If a window has been quicker, its proxy keeps the place, and this one its windows.
            self.lock = place.occupy()?.ok_or(io::ErrorKind::AddrInUse)?;
        }
        if !is_reachable || !has_lock {
            self.listener = listen(place, &self.token)?;
        }
        Ok(())
    }
}

fn listen(place: &Place, token: &Secret) -> io::Result<Listener> {
    files::replace_private(&place.token_file(), token.expose().as_bytes())?;
    // The last proxy has left its socket behind.
    let _ = fs::remove_file(place.socket());
    Listener::bind(place.socket())
}
