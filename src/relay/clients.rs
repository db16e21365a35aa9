//! The clients that this process knows, and their session ids.
//!
//! A session id is sealed and holds all that `initialize` agreed, so the entries here are only a cache of what
//! is in flight: one can be dropped while idle and made again by any process that has the same key.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;
use rmcp::model::{RequestStateCodec, SealOptions};

use super::caller::ClientTerms;
use super::{Client, TransportInfo};
use crate::wire::{Json, Revision};

const SESSION_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);
/// Most clients never say goodbye, and their subscriptions keep sessions busy.
const IDLE_LIFE: Duration = Duration::from_secs(30 * 60);
const MAX_CLIENTS: usize = 50_000;
const MAX_DELETED: usize = 100_000;

pub struct Clients {
    sealer: Arc<RequestStateCodec>,
    known: Mutex<LruCache<u128, Arc<Client>>>,
    deleted: Mutex<LruCache<u128, ()>>,
    opened: Mutex<Opened>,
    sole: OnceLock<Arc<Client>>,
}

/// By binding and session id: what the id holds, and until when that is taken on trust.
type Opened = LruCache<(Vec<u8>, String), (Arc<[u8]>, Instant)>;

impl Clients {
    pub(super) fn new(sealer: Arc<RequestStateCodec>) -> Self {
        let (known, deleted) = (
            LruCache::new_unbounded().into(),
            LruCache::new(MAX_DELETED).into(),
        );
        Self {
            sealer,
            known,
            deleted,
            opened: LruCache::new(1024).into(),
            sole: OnceLock::new(),
        }
    }

    /// A client that has yet to say `initialize`, if it ever does.
    pub fn create(&self) -> Arc<Client> {
        Client::new(u128::from_le_bytes(crate::platform::random()), None)
    }

    /// The one client of `serve --stdio`, or of a command.
    pub fn sole(&self) -> Arc<Client> {
        self.sole.get_or_init(|| self.create()).clone()
    }

    pub(super) fn is_sole(&self, client: &Client) -> bool {
        self.sole.get().is_some_and(|sole| sole.id == client.id)
    }

    /// Returns the client that is known by that id from now on.
    pub fn register(&self, client: Arc<Client>) -> Arc<Client> {
        let known = &mut *self.known.lock();
        if known.len() >= MAX_CLIENTS
            && let Some(idle) = known
                .iter()
                .find(|(_, client)| client.idle_time().is_some())
                .map(|(id, _)| *id)
            && let Some(client) = known.remove(&idle)
        {
            client.close();
        }
        known.entry(client.id).or_insert(client).clone()
    }

    /// No id stands for the sole client, if there is one.
    pub(super) fn find(&self, id: Option<u128>) -> Option<Arc<Client>> {
        match id {
            Some(id) => self.known.lock().peek(&id).cloned(),
            None => self.sole.get().cloned(),
        }
    }

    /// `None` before the client's `initialize`.
    pub fn session_id(&self, client: &Client, transport: &TransportInfo) -> Option<String> {
        let ClientTerms {
            revision,
            capabilities,
            ..
        } = client.terms()?;
        let payload = [
            &client.id.to_le_bytes(),
            revision.as_str().as_bytes(),
            capabilities.text().as_bytes(),
        ]
        .concat();
        Some(
            self.sealer.seal_with(
                &payload,
                &SealOptions::new()
                    .associated_data(&binding(transport))
                    .ttl(SESSION_LIFE),
            ),
        )
    }

    /// `None` if the id is forged, expired, deleted, or another credential's or profile's.
    pub fn resume(&self, session_id: &str, transport: &TransportInfo) -> Option<Arc<Client>> {
        let payload = self.open(session_id, transport)?;
        let (id, terms) = payload.split_first_chunk()?;
        let id = u128::from_le_bytes(*id);
        if let Some(client) = self.known.lock().get(&id) {
            client.touch();
            return Some(client.clone());
        }
        let (revision, capabilities) = str::from_utf8(terms)
            .ok()?
            .split_at_checked(Revision::MODERN.as_str().len())?;
        let greeting = (
            revision.parse().ok()?,
            Json::parse(capabilities.to_owned()).ok()?,
        );
        let is_deleted = self.deleted.lock().contains_key(&id);
        (!is_deleted).then(|| self.register(Client::new(id, Some(greeting))))
    }

    /// Checking the signature was a twelfth of a small call, so its result is kept for a moment.
    fn open(&self, session_id: &str, transport: &TransportInfo) -> Option<Arc<[u8]>> {
        let (key, now) = ((binding(transport), session_id.to_owned()), Instant::now());
        if let Some((payload, _)) = self
            .opened
            .lock()
            .get(&key)
            .filter(|(_, until)| now < *until)
        {
            return Some(payload.clone());
        }
        let payload: Arc<[u8]> = self.sealer.open_with(session_id, &key.0).ok()?.into();
        self.opened
            .lock()
            .insert(key, (payload.clone(), now + Duration::from_secs(5)));
        Some(payload)
    }

    pub(super) fn remove(&self, client: &Client) {
        self.deleted.lock().insert(client.id, ());
        self.known.lock().remove(&client.id);
        client.close();
    }

    /// For a drain: no answer can get in any more, so no call may wait for one.
    pub fn close_input(&self) {
        self.known
            .lock()
            .iter()
            .for_each(|(_, client)| client.close_input());
    }

    pub(super) fn sweep(&self) {
        let known = &mut *self.known.lock();
        let has_left = |(_, client): &(_, &Arc<Client>)| {
            client.idle_time().is_some_and(|time| time > IDLE_LIFE)
        };
        for id in known
            .iter()
            .filter(has_left)
            .map(|(id, _)| *id)
            .collect::<Vec<_>>()
        {
            if let Some(client) = known.remove(&id) {
                client.close();
            }
        }
    }
}

/// Part of the format of session ids. A profile's name has no space in it.
fn binding(transport: &TransportInfo) -> Vec<u8> {
    [
        "session ",
        &transport.profile,
        " ",
        transport.credential.id.as_deref().unwrap_or_default(),
    ]
    .concat()
    .into_bytes()
}
