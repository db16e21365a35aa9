//! The clients that this process knows, and their session ids.
//!
//! A session id is signed, and holds all that `initialize` agreed. So the clients here are only a
//! cache: an idle one can be dropped, and made again by any process that has the same signing key.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;
use rmcp::model::SealOptions;

use super::known::KnownClient;
use super::state::Client;
use super::transport::TransportInfo;
use crate::relay::sealer::Sealer;
use crate::wire::{Hello, Json, Revision};

const SESSION_ID_TTL: Duration = Duration::from_secs(30 * 24 * 3600);
/// Most clients never delete their session, and their subscriptions keep pooled sessions busy.
const IDLE_LIMIT: Duration = Duration::from_secs(30 * 60);
const MAX_CLIENTS: usize = 50_000;
const MAX_DELETED: usize = 100_000;

/// No JSON has this in it.
const HELLO_MARK: char = '\0';
/// The id goes in a header of every request.
const MAX_HELLO_BYTES: usize = 2048;

/// Checking a signature is a twelfth of a small call, so a good result is kept for a moment.
const VERIFIED_TTL: Duration = Duration::from_secs(5);
const MAX_VERIFIED: usize = 1024;

pub struct ClientRegistry {
    sealer: Arc<Sealer>,
    known: Mutex<LruCache<u128, Arc<Client>>>,
    /// The ids of deleted sessions, whose signatures are still good.
    deleted: Mutex<LruCache<u128, ()>>,
    /// By binding and session id.
    verified: Mutex<LruCache<(Vec<u8>, String), VerifiedId>>,
    sole: OnceLock<Arc<Client>>,
}

struct VerifiedId {
    payload: Arc<[u8]>,
    until: Instant,
}

impl ClientRegistry {
    pub fn new(sealer: Arc<Sealer>) -> Self {
        Self {
            sealer,
            known: Mutex::new(LruCache::new_unbounded()),
            deleted: Mutex::new(LruCache::new(MAX_DELETED)),
            verified: Mutex::new(LruCache::new(MAX_VERIFIED)),
            sole: OnceLock::new(),
        }
    }

    /// Makes a client that has not sent `initialize`. It isn't registered yet.
    pub fn create(&self) -> Arc<Client> {
        Client::new(u128::from_le_bytes(crate::platform::random()), None, None)
    }

    /// Makes and registers a client that has a connection of its own.
    pub fn connect(&self) -> Arc<Client> {
        self.register(self.create())
    }

    /// The one client of `serve --stdio` or of a command, which owns every pooled session.
    pub fn sole(&self) -> Arc<Client> {
        self.sole.get_or_init(|| self.create()).clone()
    }

    pub fn is_sole(&self, client: &Client) -> bool {
        self.sole.get().is_some_and(|sole| sole.id == client.id)
    }

    /// If a client with the same id is already known, that one is returned instead.
    pub fn register(&self, client: Arc<Client>) -> Arc<Client> {
        let mut known = self.known.lock();
        if known.len() >= MAX_CLIENTS {
            let mut least_recent_first = known.iter().map(|(_, client)| client);
            let idle = least_recent_first.find(|client| client.idle_time().is_some());
            if let Some(idle) = idle.cloned() {
                known.remove(&idle.id);
                idle.close();
            }
        }
        known.entry(client.id).or_insert(client).clone()
    }

    /// An id of `None` stands for the sole client, if there is one.
    pub fn find(&self, id: Option<u128>) -> Option<Arc<Client>> {
        match id {
            Some(id) => self.known.lock().peek(&id).cloned(),
            None => self.sole.get().cloned(),
        }
    }

    /// Makes the client's `Mcp-Session-Id`. `None` before its `initialize`. The id holds its hello too
    /// if it `may_own_sessions`.
    pub fn issue_session_id(
        &self,
        client: &Client,
        transport: &TransportInfo,
        may_own_sessions: bool,
    ) -> Option<String> {
        let terms = client.terms()?;
        let hello = client.known_hello().filter(|_| may_own_sessions);
        let hello = hello.map(|it| format!("{HELLO_MARK}{}", it.to_params().to_json().text()));
        let hello = hello
            .filter(|it| it.len() <= MAX_HELLO_BYTES)
            .unwrap_or_default();
        let payload = [
            &client.id.to_le_bytes(),
            terms.revision.as_str().as_bytes(),
            client.known_as().map_or("", |it| it.name).as_bytes(),
            terms.capabilities.text().as_bytes(),
            hello.as_bytes(),
        ];
        let binding = binding(transport);
        let options = SealOptions::new()
            .associated_data(&binding)
            .ttl(SESSION_ID_TTL);
        Some(self.sealer.seal(&payload.concat(), &options))
    }

    /// Returns the client that a session id stands for. `None` if the id is forged, expired or
    /// deleted, or if it is another credential's or profile's.
    pub fn resume(&self, session_id: &str, transport: &TransportInfo) -> Option<Arc<Client>> {
        let payload = self.verify(session_id, transport)?;
        let (id, terms) = payload.split_first_chunk()?;
        let id = u128::from_le_bytes(*id);
        if let Some(client) = self.known.lock().get(&id) {
            client.touch();
            return Some(client.clone());
        }
        if self.deleted.lock().contains_key(&id) {
            return None;
        }
        // A revision is a date, so all of them have the same length.
        let revision_length = Revision::MODERN.as_str().len();
        let terms = str::from_utf8(terms).ok()?;
        let (terms, hello) = terms.split_once(HELLO_MARK).unwrap_or((terms, ""));
        let (revision, rest) = terms.split_at_checked(revision_length)?;
        let (name, capabilities) = rest.split_at(rest.find('{')?);
        let revision = revision.parse().ok()?;
        let capabilities = Json::parse(capabilities.to_owned()).ok()?;
        let client = Client::new(id, Some((revision, capabilities)), KnownClient::named(name));
        if let Some(params) = Json::parse(hello.to_owned())
            .ok()
            .and_then(|it| it.object())
        {
            client.introduce(
                Hello::read(&params, transport.only_server.is_some()),
                revision,
            );
        }
        Some(self.register(client))
    }

    /// Returns what a session id holds, if its signature is good.
    fn verify(&self, session_id: &str, transport: &TransportInfo) -> Option<Arc<[u8]>> {
        let key = (binding(transport), session_id.to_owned());
        let now = Instant::now();
        if let Some(verified) = self.verified.lock().get(&key)
            && now < verified.until
        {
            return Some(verified.payload.clone());
        }
        let (binding, _) = &key;
        let payload: Arc<[u8]> = self.sealer.open(session_id, binding)?.into();
        let verified = VerifiedId {
            payload: payload.clone(),
            until: now + VERIFIED_TTL,
        };
        self.verified.lock().insert(key, verified);
        Some(payload)
    }

    /// Closes a client for good, so that its session id no longer works.
    pub fn remove(&self, client: &Client) {
        self.deleted.lock().insert(client.id, ());
        self.known.lock().remove(&client.id);
        client.close();
    }

    /// Drops the clients that have been idle for too long. Their session ids still work.
    pub fn sweep(&self) {
        let mut known = self.known.lock();
        let expired: Vec<Arc<Client>> = known
            .iter()
            .map(|(_, client)| client)
            .filter(|client| client.idle_time().is_some_and(|time| time > IDLE_LIMIT))
            .cloned()
            .collect();
        for client in expired {
            known.remove(&client.id);
            client.close();
        }
    }
}

/// Ties a session id to its profile, credential and tenant. This is part of the format of session
/// ids. It is unambiguous because a profile's name has no space in it, and a tenant's is quoted.
fn binding(transport: &TransportInfo) -> Vec<u8> {
    let holder = transport.credential.session_holder();
    let credential = holder.as_deref().unwrap_or_default();
    let tenant = transport.credential.tenant.as_ref().map(Json::of);
    let tenant = tenant.as_ref().map_or("", Json::text);
    let parts = [tenant, "session ", &transport.profile, " ", credential];
    parts.concat().into_bytes()
}
