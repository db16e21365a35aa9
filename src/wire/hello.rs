//! What a client says of itself, for the servers whose sessions it owns.

use tokio::sync::SetOnce;

use super::{Json, Object, Revision, meta};

/// A larger part is not kept, since a proxy remembers thousands of clients.
const MAX_PART_BYTES: usize = 4096;

/// How a client has introduced itself. A server that it has to itself is told the same, since that
/// may change what the server lists.
pub struct Hello {
    /// Its `clientInfo`.
    pub info: Option<Json>,
    pub capabilities: Json,
    /// Whether it is served one server alone, and so can be passed whatever that server sends.
    pub is_direct: bool,
    /// Whether it has begun in the modern era.
    is_modern: bool,
    /// That of its `initialize`, which may come only after a probe for the modern era. `None` if it has
    /// gone on in that era.
    legacy_revision: SetOnce<Option<Revision>>,
    is_revision_wanted: SetOnce<()>,
}

impl Hello {
    /// From the params of `initialize`, or of any modern request.
    pub fn read(params: &Object, is_direct: bool) -> Self {
        let is_modern = meta::has(params, meta::PROTOCOL_VERSION);
        let [info, capabilities] = match is_modern {
            true => [meta::CLIENT_INFO, meta::CLIENT_CAPABILITIES].map(|it| meta::get(params, it)),
            false => ["clientInfo", "capabilities"].map(|key| params.get(key)),
        };
        let is_fit = |part: &Json| part.is_object() && part.text().len() <= MAX_PART_BYTES;
        let capabilities = match capabilities {
            Some(all) if is_direct && is_fit(&all) => all,
            all => meta::portable_capabilities(all.and_then(|it| it.object()).unwrap_or_default()),
        };
        Self {
            info: info.filter(is_fit).map(|it| it.detached()),
            capabilities: capabilities.detached(),
            is_direct,
            is_modern,
            legacy_revision: SetOnce::new(),
            is_revision_wanted: SetOnce::new(),
        }
    }

    /// For a client of which nothing else is known.
    pub fn of_capabilities(declared: &Json) -> Self {
        Self::read(
            &Object::default().with("capabilities", declared.clone()),
            false,
        )
    }

    /// The params that [`Self::read`] makes it of again.
    pub fn to_params(&self) -> Object {
        let params = Object::default().with("capabilities", self.capabilities.clone());
        params.with("clientInfo", self.info.clone().unwrap_or(Json::NULL))
    }

    /// What a server may go by in making its lists.
    pub fn texts(&self) -> [&str; 2] {
        let info = self.info.as_ref().map_or("", Json::text);
        [info, self.capabilities.text()]
    }

    /// Whether a program that speaks both eras is asked in the modern one first.
    pub fn probes(&self) -> bool {
        self.is_direct && self.is_modern
    }

    /// The first one stands.
    pub fn name_legacy_revision(&self, revision: Option<Revision>) {
        let _ = self.legacy_revision.set(revision);
    }

    /// Waits until it is known which revision a legacy server is to be asked for.
    pub async fn legacy_revision(&self) -> Revision {
        let _ = self.is_revision_wanted.set(());
        self.legacy_revision
            .wait()
            .await
            .unwrap_or(Revision::LAST_LEGACY)
    }

    /// Completes when the client has sent `initialize`.
    pub async fn turned_legacy(&self) {
        if self.legacy_revision.wait().await.is_none() {
            std::future::pending().await
        }
    }

    /// Completes when a handshake with one of its servers has turned to the legacy era.
    pub async fn legacy_revision_wanted(&self) {
        self.is_revision_wanted.wait().await;
    }
}
