//! What the answer to a handshake says of a server or of the proxy, in either era's form.

use crate::catalog::View;
use crate::wire::{self, Era, Json, ListKind, Object, Reply, Revision, era, meta};

const SUPPORTED_VERSIONS: &str = "supportedVersions";

/// The members that say how the answer was given, and not who gave it.
const FORM_KEYS: [&str; 7] = [
    "protocolVersion",
    SUPPORTED_VERSIONS,
    "serverInfo",
    "capabilities",
    era::RESULT_TYPE,
    "ttlMs",
    "cacheScope",
];

pub struct Introduction {
    /// The era that it was first given in.
    pub era: Era,
    info: Option<Json>,
    capabilities: Object,
    /// The instructions, and any members that the proxy doesn't know.
    rest: Object,
}

impl Introduction {
    pub fn of_proxy(capabilities: Object, instructions: Option<String>) -> Self {
        let mut rest = Object::default();
        if let Some(instructions) = instructions {
            rest.set("instructions", instructions.as_str());
        }
        Self {
            era: Era::Modern,
            info: None,
            capabilities,
            rest,
        }
    }

    pub fn of_server(handshake: &Json) -> Self {
        let mut rest = handshake.object().unwrap_or_default();
        let (era, info) = match rest.has(SUPPORTED_VERSIONS) && !rest.has("protocolVersion") {
            true => (Era::Modern, meta::get(&rest, meta::SERVER_INFO)),
            false => (Era::Legacy, rest.get("serverInfo")),
        };
        let capabilities = rest.take_object("capabilities").unwrap_or_default();
        rest.retain(|key| !FORM_KEYS.contains(&key));
        // Clients reject these if they are null, which some servers write for "none".
        if rest.str("instructions").is_none() {
            rest.remove("instructions");
        }
        meta::remove(&mut rest, |key| key == meta::SERVER_INFO);
        Self {
            era,
            info: info.filter(Json::is_object),
            capabilities,
            rest,
        }
    }

    /// Makes a server's capabilities true for a client of `era` that is served `view`. `is_direct`
    /// says that methods which the proxy doesn't know are passed on.
    pub fn fit(&mut self, view: &View, era: Era, is_direct: bool) {
        let capabilities = &mut self.capabilities;
        capabilities.filter_map(|_, value| (value != Json::NULL).then_some(value));
        // The proxy may have tools of its own, and some servers forget to declare theirs.
        if view.list(ListKind::Tools, era, None).text() != "[]" {
            capabilities.object_or_insert("tools");
        }
        for kind in ListKind::ANNOUNCED {
            let is_exposed = view.servers.iter().all(|it| it.config.exposes(kind));
            if !is_exposed && kind != ListKind::Tools {
                capabilities.remove(kind.key());
            } else if let Some(list) = capabilities.object_mut(kind.key()) {
                // A saved list may turn out to be out of date.
                list.set("listChanged", Json::TRUE);
            }
        }
        if let Some(tasks) = capabilities.object_mut("tasks").filter(|_| !is_direct) {
            tasks.remove("list");
        }
        // Tasks don't cross from one era to the other.
        if era != self.era {
            capabilities.remove("tasks");
            if let Some(extensions) = capabilities.object_mut("extensions") {
                extensions.remove(meta::TASKS_EXTENSION);
            }
        }
    }

    pub fn reply(self, revision: Revision) -> Reply {
        let info = self.info.unwrap_or_else(|| Json::of(&wire::identity()));
        let mut result = self.rest.with("capabilities", self.capabilities);
        match revision.era() {
            Era::Modern => {
                result.set(SUPPORTED_VERSIONS, Json::of(&Revision::supported()));
                result
                    .object_or_insert(meta::META)
                    .set(meta::SERVER_INFO, info);
            }
            Era::Legacy => {
                result.set("protocolVersion", revision.as_str());
                result.set("serverInfo", info);
            }
        }
        Reply::Result(result)
    }
}
