//! Outgoing HTTP on kept-alive connections. Nothing is retried or redirected automatically.
//!
//! The module uses hyper's connections directly, because a general-purpose client spends more CPU
//! per call on parsing and copying the URL and headers than all the rest of the proxy does.
//! hyper-util's pool also has one idle timeout for all hosts, and so can't follow `Keep-Alive`.

mod body;
mod connection;
mod dial;
mod host;
mod response;
mod trust;

use std::collections::HashMap;
use std::error::Error;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use http::{Method, StatusCode, Uri};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use tokio_rustls::rustls::ClientConfig;
use url::{Position, Url};

use self::dial::Dialer;
pub use self::dial::FORBIDDEN_ADDRESS;
use self::host::Host;
pub use self::response::Response;
use self::trust::Trust;
use crate::clock;
use crate::config::Remote;
use crate::wire::{MemoryBudget, Priority, SendSlot};

/// An HTTP client that shares connections among all the targets with the same origin.
#[derive(Default)]
pub struct HttpClient {
    dialer: Dialer,
    /// A host lives for as long as it has a target or an idle connection.
    hosts: Mutex<HashMap<url::Origin, Weak<Host>>>,
}

/// A URL made ready for many requests.
#[derive(Clone)]
pub struct Target {
    pub url: Url,
    uri: Uri,
    host: Arc<Host>,
    /// The `Authorization` value made from the URL's user and password, if it has them.
    credentials: Option<HeaderValue>,
}

/// Why an HTTP exchange failed. The text never includes the URL, which could contain a secret.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error("no connection: {0}")]
    Connect(String),
    #[error("the connection broke: {0}")]
    Broke(String),
}

impl HttpClient {
    /// A client with connections of its own, which speaks only to the addresses that are allowed.
    /// Through an HTTP proxy, that is the proxy's business.
    pub fn restricted(&self, is_allowed: impl Fn(IpAddr) -> bool + Send + Sync + 'static) -> Self {
        Self {
            dialer: self.dialer.with_filter(Arc::new(is_allowed)),
            hosts: Mutex::default(),
        }
    }

    /// A client for one peer, which is never reached through an HTTP proxy. With HTTPS, it is asked
    /// for `server_name`.
    pub fn direct(
        tls: Arc<ClientConfig>,
        server_name: &'static str,
        connect_timeout: Duration,
    ) -> Self {
        Self {
            dialer: Dialer::direct(Trust::fixed(tls, server_name), connect_timeout),
            hosts: Mutex::default(),
        }
    }

    /// The client for one server. It has connections of its own if the entry has `tls`.
    pub fn for_server(self: &Arc<Self>, remote: &Remote) -> Arc<Self> {
        let Some(tls) = &remote.tls else {
            return self.clone();
        };
        Arc::new(Self {
            dialer: self.dialer.with_trust(Trust::of_server(&remote.url, tls)),
            hosts: Mutex::default(),
        })
    }

    /// Prepares a URL for requests, without connecting yet.
    pub fn target(&self, url: &Url) -> Result<Target, HttpError> {
        let hosts = &mut *self.hosts.lock();
        let host = match hosts.get(&url.origin()).and_then(Weak::upgrade) {
            Some(host) => host,
            None => {
                let host = Host::new(url, &self.dialer)?;
                hosts.retain(|_, host| host.strong_count() > 0);
                hosts.insert(url.origin(), Arc::downgrade(&host));
                host
            }
        };
        let uri = host.uri(&url[Position::BeforePath..Position::AfterQuery])?;
        let user = percent_decode_str(url.username()).decode_utf8_lossy();
        let password = percent_decode_str(url.password().unwrap_or_default()).decode_utf8_lossy();
        let credentials =
            (!user.is_empty() || !password.is_empty()).then(|| basic_auth(&user, &password));
        Ok(Target {
            url: url.clone(),
            uri,
            host,
            credentials,
        })
    }

    /// Makes one small request, bounded in time and size: a POST if there is a body, or else a GET.
    pub async fn fetch(
        &self,
        url: &Url,
        headers: HeaderMap,
        body: Option<Bytes>,
        limits: FetchLimits,
    ) -> Result<Fetched, FetchError> {
        let method = if body.is_some() {
            Method::POST
        } else {
            Method::GET
        };
        let body = body.map(SendSlot::new);
        let exchange = async {
            let mut response = self
                .target(url)?
                .send(method, headers, body.as_ref())
                .await?;
            let status = response.status;
            let headers = std::mem::take(&mut response.headers);
            let budget = MemoryBudget::with_message_limit(limits.max_bytes);
            match response.read(budget.reserve(Priority::Reply)).await? {
                Ok(body) => Ok(Fetched {
                    status,
                    headers,
                    body: body.into_bytes(),
                }),
                Err(_) => Err(FetchError::TooLarge(limits.max_bytes)),
            }
        };
        let fetched = clock::timeout(limits.timeout, exchange).await;
        fetched.unwrap_or(Err(FetchError::Timeout(limits.timeout)))
    }
}

#[derive(Clone, Copy)]
pub struct FetchLimits {
    pub timeout: Duration,
    pub max_bytes: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error("no answer within {}", humantime::format_duration(*.0))]
    Timeout(Duration),
    #[error("the answer is larger than {0} bytes")]
    TooLarge(usize),
}

/// A response whose body has been read in full.
pub struct Fetched {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Target {
    /// Sends a request. The body is taken from its send slot only as it is written, and no server
    /// can run the request without the body.
    pub async fn send(
        &self,
        method: Method,
        mut headers: HeaderMap,
        body: Option<&SendSlot>,
    ) -> Result<Response, HttpError> {
        if let Some(credentials) = &self.credentials {
            headers
                .entry(AUTHORIZATION)
                .or_insert_with(|| credentials.clone());
        }
        let sent = self.host.send(method, self.uri.clone(), headers, body);
        let (response, connection) = sent.await?;
        Ok(Response::new(response, connection, self.host.clone()))
    }

    /// Like [`Self::send`], to another path of the same origin.
    pub async fn send_to(
        &self,
        method: Method,
        path: Uri,
        headers: HeaderMap,
        body: Option<&SendSlot>,
    ) -> Result<Response, HttpError> {
        let (response, connection) = self.host.send(method, path, headers, body).await?;
        Ok(Response::new(response, connection, self.host.clone()))
    }
}

/// Builds an `Authorization` value for the Basic scheme, marked as sensitive.
pub fn basic_auth(user: &str, password: &str) -> HeaderValue {
    let encoded = format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("{user}:{password}"))
    );
    let mut value = HeaderValue::try_from(encoded).expect("Base64 is a valid header value");
    value.set_sensitive(true);
    value
}

/// Returns the text of an error's innermost cause, which is the most informative one.
fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source())
        .last()
        .unwrap_or(error)
        .to_string()
}
