//! The cookies of one session. Load balancers keep a session on one replica with them.
//!
//! A cookie may also stand for a sign-in. So each set of credentials has a jar of its own,
//! which begins as a copy of the handshake's.

use std::sync::OnceLock;

use cookie_store::CookieStore;
use hashlink::LruCache;
use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use url::Url;

use crate::backend::Credentials;
use crate::wire::headers;

/// A caller whose jar is dropped still has the handshake's cookies.
const MAX_JARS: usize = 256;

/// These two are the least that RFC 6265 asks of a client.
const MAX_COOKIES: usize = 50;
const MAX_COOKIE_BYTES: usize = 4096;

/// Most servers set no cookie, and then this stays empty.
#[derive(Default)]
pub struct Cookies(OnceLock<Box<Mutex<Jars>>>);

struct Jars {
    handshake: CookieStore,
    /// By a digest of the callers' headers.
    callers: LruCache<[u8; 32], CookieStore>,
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
        let Jars { handshake, callers } = &mut *jars.lock();
        let store = match jar {
            Jar::Handshake => &*handshake,
            Jar::Caller(credentials) => callers.get(&identify(credentials)).unwrap_or(handshake),
        };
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
                callers: LruCache::new(MAX_JARS),
            }))
        });
        let Jars { handshake, callers } = &mut *jars.lock();
        let store = match jar {
            Jar::Handshake => handshake,
            Jar::Caller(credentials) => callers
                .entry(identify(credentials))
                .or_insert_with(|| handshake.clone()),
        };
        let values = response.get_all(SET_COOKIE).iter();
        for value in values.filter(|value| value.len() <= MAX_COOKIE_BYTES) {
            let _ = store.parse(&String::from_utf8_lossy(value.as_bytes()), url);
            trim(store);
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
fn identify(credentials: &Credentials) -> [u8; 32] {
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
    digest.finalize().into()
}
