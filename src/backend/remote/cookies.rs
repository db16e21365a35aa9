//! The cookies of one connection. Load balancers keep a session on one replica with them.
//!
//! A cookie may also stand for a sign-in. So each set of credentials has a jar of its own,
//! which begins as a copy of the handshake's. Where scopes share a connection, each has its own
//! jars too, and those begin empty.

use std::sync::{Arc, OnceLock};

use cookie_store::CookieStore;
use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use url::Url;

use crate::backend::Credentials;
use crate::caller::Owner;
use crate::fairness::FairCache;
use crate::scope::Scope;
use crate::wire::headers;

/// For all jars together. A caller whose jar is dropped begins anew.
const MAX_BYTES: usize = 16 << 20;
/// Roughly what a jar, or a cookie in it, takes beside the text.
const OVERHEAD: usize = 512;

/// These two are the least that RFC 6265 asks of a client.
const MAX_COOKIES: usize = 50;
const MAX_COOKIE_BYTES: usize = 4096;

/// Most servers set no cookie, and then this stays empty.
#[derive(Default)]
pub struct Cookies(OnceLock<Box<Mutex<Jars>>>);

struct Jars {
    handshake: CookieStore,
    callers: FairCache<JarKey, CookieStore>,
}

/// A caller's scope, and a digest of her headers.
type JarKey = (Option<Arc<Scope>>, [u8; 32]);

impl Jars {
    /// `None` for a scope that has no cookies.
    fn get(&mut self, jar: Jar) -> Option<&CookieStore> {
        let Jar::Caller(credentials) = jar else {
            return Some(&self.handshake);
        };
        let (owner, key) = identify(credentials);
        let inherited = key.0.is_none().then_some(&self.handshake);
        self.callers.get(&owner, &key).or(inherited)
    }

    fn set(&mut self, jar: Jar, store: CookieStore) {
        match jar {
            Jar::Handshake => self.handshake = store,
            Jar::Caller(credentials) => {
                let (owner, key) = identify(credentials);
                let sizes = store
                    .iter_any()
                    .map(|it| it.name().len() + it.value().len() + OVERHEAD);
                let size = OVERHEAD + sizes.sum::<usize>();
                self.callers.insert(&owner, key, store, size);
            }
        }
    }
}

/// Whose cookies a request carries.
#[derive(Clone, Copy)]
pub enum Jar<'a> {
    Handshake,
    Caller(&'a Credentials),
}

impl Cookies {
    /// Adds the cookies for `url` after any that the config or the caller has given.
    pub fn add_to_request(&self, jar: Jar, url: &Url, request: &mut HeaderMap) {
        let Some(jars) = self.0.get() else { return };
        let mut jars = jars.lock();
        let Some(store) = jars.get(jar) else { return };
        let given = request.get(COOKIE).map(|given| given.as_bytes().to_vec());
        let stored = store
            .get_request_values(url)
            .map(|(name, value)| format!("{name}={value}").into_bytes());
        let cookies: Vec<Vec<u8>> = given.into_iter().chain(stored).collect();
        if !cookies.is_empty()
            && let Ok(mut value) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
        {
            value.set_sensitive(true);
            request.insert(COOKIE, value);
        }
    }

    pub fn take_from_response(&self, jar: Jar, url: &Url, response: &HeaderMap) {
        if !response.contains_key(SET_COOKIE) {
            return;
        }
        let jars = self.0.get_or_init(|| {
            Box::new(Mutex::new(Jars {
                handshake: CookieStore::default(),
                callers: FairCache::new(MAX_BYTES),
            }))
        });
        let mut jars = jars.lock();
        let mut store = jars.get(jar).cloned().unwrap_or_default();
        let values = response.get_all(SET_COOKIE).iter();
        for value in values.filter(|value| value.len() <= MAX_COOKIE_BYTES) {
            let _ = store.parse(&String::from_utf8_lossy(value.as_bytes()), url);
            trim(&mut store);
        }
        jars.set(jar, store);
    }

    pub fn forget_scopes(&self, choose: &dyn Fn(&Scope) -> bool) {
        if let Some(jars) = self.0.get() {
            let callers = &mut jars.lock().callers;
            callers.retain(|(scope, _), _| !scope.as_deref().is_some_and(choose));
        }
    }
}

/// Makes room by dropping expired cookies, and then any past the limit.
fn trim(store: &mut CookieStore) {
    if store.iter_any().count() > MAX_COOKIES {
        let kept = store.iter_unexpired().take(MAX_COOKIES).cloned();
        *store = CookieStore::from_cookies(kept.map(Ok::<_, ()>), false).unwrap_or_default();
    }
}

/// The headers that the protocol adds differ from call to call, and say nothing of who is calling.
fn identify(credentials: &Credentials) -> (Owner, JarKey) {
    let mut digest = Sha256::new();
    let tokens = credentials
        .access
        .as_ref()
        .and_then(|it| it.tokens.as_ref());
    digest.update(tokens.and_then(|it| it.exchanged_jwt()).unwrap_or_default());
    let own = credentials.access.iter().flat_map(|it| &it.headers);
    for (name, value) in own.chain(&credentials.headers) {
        if !headers::is_reserved(name) && !name.as_str().starts_with("mcp-param-") {
            digest.update([name.as_ref(), &b":"[..], value.as_bytes(), b"\n"].concat());
        }
    }
    let scope = credentials.scope.clone();
    (credentials.owner(), (scope, digest.finalize().into()))
}
