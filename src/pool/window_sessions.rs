//! The sessions that windows have open to one server.

use parking_lot::Mutex;

use super::SessionKey;
use crate::caller::CallerId;

/// The oldest comes first.
#[derive(Default)]
pub struct WindowSessions(Mutex<Vec<(SessionKey, WindowSession)>>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WindowSession {
    /// It has just started, perhaps in another folder or as a newer version, and is to be listed.
    Unlisted,
    /// Its lists are those that any window would get.
    Ordinary,
    /// It has announced a change, or the shared lists have changed, so its lists may be its own.
    Changed,
}

impl WindowSessions {
    pub(super) fn opened(&self, key: &SessionKey) {
        self.0.lock().push((key.clone(), WindowSession::Unlisted));
    }

    /// Notes that the shared lists have been read from `source`. If they are new, the sessions that
    /// had the old ones keep those.
    pub(super) fn listed(&self, source: &SessionKey, are_lists_new: bool) {
        for (key, session) in self.0.lock().iter_mut() {
            *session = match *session {
                WindowSession::Unlisted if key == source => WindowSession::Ordinary,
                WindowSession::Ordinary if key != source && are_lists_new => WindowSession::Changed,
                unchanged => unchanged,
            };
        }
    }

    pub(super) fn closed(&self, key: &SessionKey) {
        self.0.lock().retain(|(open, _)| open != key);
    }

    pub(super) fn changed(&self, key: &SessionKey) {
        if let Some((_, session)) = self.0.lock().iter_mut().find(|(open, _)| open == key) {
            *session = WindowSession::Changed;
        }
    }

    /// `None` unless the session is open.
    pub fn get(&self, key: &SessionKey) -> Option<WindowSession> {
        let sessions = self.0.lock();
        sessions
            .iter()
            .find(|(open, _)| open == key)
            .map(|(_, session)| *session)
    }

    pub(super) fn has_unlisted(&self) -> bool {
        self.newest_that_is(WindowSession::Unlisted).is_some()
    }

    /// The session that the shared lists are best read from, if a window has one.
    pub(super) fn key_for_listing(&self) -> Option<SessionKey> {
        self.newest_that_is(WindowSession::Unlisted)
            .or_else(|| self.newest_that_is(WindowSession::Ordinary))
    }

    /// If the caller is a command, the session of the newest window in its folder.
    pub(super) fn key_for_guest(&self, caller: &CallerId) -> Option<SessionKey> {
        let guest = caller.window.as_ref().filter(|window| window.is_guest)?;
        self.newest(|key, _| key.scope.project.as_ref() == Some(&guest.folder))
    }

    fn newest_that_is(&self, wanted: WindowSession) -> Option<SessionKey> {
        self.newest(|_, session| session == wanted)
    }

    fn newest(&self, is_fit: impl Fn(&SessionKey, WindowSession) -> bool) -> Option<SessionKey> {
        let sessions = self.0.lock();
        let (key, _) = sessions
            .iter()
            .rfind(|(key, session)| is_fit(key, *session))?;
        Some(key.clone())
    }
}
