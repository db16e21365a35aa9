//! The state of one session with a remote server, and the headers that its requests carry.

use std::sync::{Arc, OnceLock};

use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::cookies::Cookies;
use crate::backend::endpoints::{Endpoint, Endpoints, Load};
use crate::backend::rpc::RpcClient;
use crate::backend::{Access, Connector};
use crate::http::client::{HttpError, Target};
use crate::wire::{Failure, Message, Revision, headers};

/// A combination of era and transport in which a server may be spoken to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Modern,
    Legacy,
    /// HTTP+SSE: replies come on one standing stream, and requests go to the address that the
    /// stream names.
    Sse,
}

/// The state of one session with a remote server.
pub struct Http {
    pub(super) variant: Variant,
    pub(super) endpoints: Arc<Endpoints>,
    home: Mutex<Home>,
    /// Which of the URLs the handshake was made at.
    home_url: usize,
    /// In the order of the server's URLs.
    targets: Vec<Target>,
    /// Where POSTs to the home's URL go, if an `endpoint` event or a redirect of the handshake has
    /// said so.
    pub(super) post_target: OnceLock<Box<Target>>,
    /// The configured headers that are the same for every caller.
    pub(super) fixed_headers: HeaderMap,
    pub(super) session_id: OnceLock<HeaderValue>,
    pub revision: OnceLock<Revision>,
    pub(super) cookies: Cookies,
    /// Cancelled when there is no standing stream, and there will be none.
    pub(super) stream_gone: CancellationToken,
}

/// Where the handshake was made. In the legacy era, every later request must go there too.
struct Home {
    endpoint: Arc<Endpoint>,
    has_moved: bool,
    /// A legacy session counts in its endpoint's load.
    _load: Option<Load>,
}

impl Http {
    /// Prepares a session with a remote server. Nothing is sent yet.
    pub fn new(
        connector: &Connector,
        endpoints: &Arc<Endpoints>,
        home: Load,
        urls: &[Url],
        variant: Variant,
    ) -> Result<Arc<Self>, Failure> {
        let remote = connector.connection.remote();
        // A legacy session learns its revision from the reply to `initialize`.
        let revision = if variant == Variant::Modern {
            OnceLock::from(Revision::MODERN)
        } else {
            OnceLock::new()
        };
        Ok(Arc::new(Self {
            variant,
            endpoints: endpoints.clone(),
            home_url: home.url_index,
            home: Mutex::new(Home {
                endpoint: Arc::clone(&home),
                has_moved: false,
                _load: (variant != Variant::Modern).then_some(home),
            }),
            targets: urls.iter().map(target).collect::<Result<_, _>>()?,
            post_target: OnceLock::new(),
            fixed_headers: remote.map(|it| it.headers.clone()).unwrap_or_default(),
            session_id: OnceLock::new(),
            cookies: Cookies::default(),
            stream_gone: CancellationToken::new(),
            revision,
        }))
    }

    /// Whether the session is of the kind that has a GET stream and ends with a DELETE.
    pub fn has_standing_stream(&self) -> bool {
        self.variant == Variant::Legacy
    }

    pub fn is_modern(&self) -> bool {
        self.variant == Variant::Modern
    }

    /// Whether any endpoint may serve the connection's next request.
    fn is_balanced(&self, rpc: &RpcClient) -> bool {
        self.is_modern() && rpc.is_established()
    }

    /// Finds the endpoint for a request. A balanced one may have a `preferred` endpoint.
    pub(super) async fn place(
        &self,
        rpc: &RpcClient,
        preferred: Option<&Arc<Endpoint>>,
    ) -> Result<Load, HttpError> {
        if !self.is_balanced(rpc) {
            let home = self.home.lock().endpoint.clone();
            return match self.endpoints.return_to(&home).await {
                Err(error) => Box::pin(self.move_from(&home)).await.ok_or(error),
                reached => reached,
            };
        }
        if let Some(preferred) = preferred
            && let Ok(load) = self.endpoints.return_to(preferred).await
        {
            return Ok(load);
        }
        self.endpoints.choose().await
    }

    /// A name's addresses may be fronts of one server. If they are replicas, the next one refuses the
    /// session's id, and nothing has run.
    async fn move_from(&self, gone: &Arc<Endpoint>) -> Option<Load> {
        self.session_id.get()?;
        let load = self.endpoints.stand_in_for(gone).await?;
        *self.home.lock() = Home {
            endpoint: Arc::clone(&load),
            has_moved: true,
            _load: Some(load.add_load()),
        };
        Some(load)
    }

    pub(super) fn has_moved(&self) -> bool {
        self.home.lock().has_moved
    }

    pub(super) fn target(&self, method: &Method, endpoint: &Endpoint) -> &Target {
        let may_have_moved = method != Method::GET && endpoint.url_index == self.home_url;
        match self.post_target.get() {
            Some(moved) if may_have_moved => moved,
            _ => &self.targets[endpoint.url_index],
        }
    }

    /// Adds the headers that repeat a modern request's method and the name of its subject.
    pub fn add_mirrored_headers(&self, message: &Message, extra: &mut HeaderMap) {
        if self.is_modern()
            && let Message::Request(request) = message
        {
            extra.insert(headers::METHOD, headers::encode(request.method.as_ref()));
            let subject = request
                .method
                .subject_key()
                .and_then(|key| request.params.str(key));
            if let Some(subject) = subject {
                extra.append(headers::NAME, headers::encode(&subject));
            }
        }
    }

    /// Returns the headers for one HTTP request. Those in `extra` replace the session's own.
    pub(super) fn headers(
        &self,
        method: &Method,
        access: Option<&Access>,
        extra: &HeaderMap,
    ) -> HeaderMap {
        const STANDARD_HEADERS: usize = 8;
        let mut all =
            HeaderMap::with_capacity(STANDARD_HEADERS + self.fixed_headers.len() + extra.len());
        if method == Method::POST {
            all.insert(
                CONTENT_TYPE,
                const { HeaderValue::from_static(headers::JSON) },
            );
        }
        if let Some(id) = self.session_id.get() {
            all.insert(headers::SESSION_ID, id.clone());
        }
        if let Some(revision) = self.revision.get() {
            let version = HeaderValue::from_static(revision.as_str());
            all.insert(headers::PROTOCOL_VERSION, version);
        }
        let own = access.into_iter().flat_map(|access| &access.headers);
        for (name, value) in self.fixed_headers.iter().chain(own).chain(extra) {
            all.insert(name, value.clone());
        }
        let accept = if method == Method::GET {
            headers::EVENT_STREAM
        } else {
            headers::ACCEPT_BOTH
        };
        all.insert(ACCEPT, HeaderValue::from_static(accept));
        all
    }

    /// Keeps the session id from a legacy server's response to `initialize`.
    pub(super) fn remember_session_id(&self, response_headers: &HeaderMap) {
        // The revision is unknown only until the reply to `initialize`.
        if self.variant == Variant::Legacy
            && self.revision.get().is_none()
            && let Some(id) = response_headers.get(headers::SESSION_ID)
        {
            // The id is copied, because a clone would keep the HTTP connection's whole read buffer
            // alive for as long as the session lives.
            self.session_id
                .get_or_init(|| HeaderValue::from_bytes(id.as_bytes()).unwrap_or(id.clone()));
        }
    }
}

pub(super) fn target(url: &Url) -> Result<Target, Failure> {
    Target::new(url).map_err(|error| Failure::unavailable(error.to_string()))
}
