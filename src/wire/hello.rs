//! What a client says of itself, for the servers whose sessions it owns.

use super::{Json, Object, meta};

/// A larger part is not kept, since a proxy remembers thousands of clients.
const MAX_PART_BYTES: usize = 4096;

#[derive(Clone)]
pub struct Hello {
    /// Its `clientInfo`.
    pub info: Option<Json>,
    pub capabilities: Json,
    /// Whether it is served one server alone, and so can be passed whatever that server sends.
    pub is_direct: bool,
    /// Whether it has begun in the modern era.
    pub is_modern: bool,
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
        }
    }

    /// For a client of which nothing else is known.
    pub fn of_capabilities(declared: &Json) -> Self {
        Self::read(
            &Object::default().with("capabilities", declared.clone()),
            false,
        )
    }

    /// What a server may go by in making its lists.
    pub fn texts(&self) -> [&str; 2] {
        let info = self.info.as_ref().map_or("", Json::text);
        [info, self.capabilities.text()]
    }
}
