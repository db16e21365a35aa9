//! One server's lists, read to their last page and kept as they came.

use std::collections::HashSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::ServerConfig;
use crate::link::{Behalf, Features, Link};
use crate::wire::{Code, ErrorCode, Failure, Json, ListKind, Object};

const MAX_PAGES: usize = 1000;
const MAX_BYTES: usize = 64 << 20;

/// Also the stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Listing {
    pub tools: Vec<Json>,
    pub prompts: Vec<Json>,
    pub resources: Vec<Json>,
    pub templates: Vec<Json>,
    pub instructions: Option<String>,
    pub features: Features,
}

/// Why there is no listing.
pub enum Unlisted {
    /// The server is there, but answered with an error.
    Refused(String),
    Failed(Failure),
}

impl Listing {
    /// Also gives the shortest `ttlMs` that the server named.
    pub async fn read(
        link: &Link,
        behalf: Behalf<'_>,
        before: Option<&Self>,
        patience: Duration,
    ) -> Result<(Self, Option<u64>), Unlisted> {
        let features = link.terms.features;
        let mut listing = Self { instructions: link.terms.instructions.clone(), features, ..Self::default() };
        let (deadline, mut ttl_ms) = (tokio::time::Instant::now() + patience, None);
        let timed_out = || {
            let cause = format!("it did not list its tools within {}", humantime::format_duration(patience));
            Unlisted::Failed(Failure::not_sent(Code::ToolTimeout, cause))
        };
        for kind in ListKind::ALL {
            let is_declared = match kind {
                ListKind::Tools => features.tools,
                ListKind::Prompts => features.prompts,
                ListKind::Resources | ListKind::Templates => features.resources,
            };
            // Some servers have tools and forget to say so.
            if !is_declared && kind != ListKind::Tools {
                continue;
            }
            let pages = tokio::time::timeout_at(deadline, read_pages(link, kind, behalf, &mut ttl_ms)).await;
            *listing.of_mut(kind) = match pages.unwrap_or_else(|_| Err(timed_out())) {
                Ok(items) => items,
                Err(Unlisted::Refused(_)) if !is_declared => Vec::new(),
                Err(error) if kind == ListKind::Tools => return Err(error),
                // Trouble with its other lists must not cost a server its tools.
                Err(_) => before.map(|before| before.of(kind).to_vec()).unwrap_or_default(),
            };
        }
        Ok((listing, ttl_ms))
    }

    pub fn of(&self, kind: ListKind) -> &[Json] {
        match kind {
            ListKind::Tools => &self.tools,
            ListKind::Prompts => &self.prompts,
            ListKind::Resources => &self.resources,
            ListKind::Templates => &self.templates,
        }
    }

    fn of_mut(&mut self, kind: ListKind) -> &mut Vec<Json> {
        match kind {
            ListKind::Tools => &mut self.tools,
            ListKind::Prompts => &mut self.prompts,
            ListKind::Resources => &mut self.resources,
            ListKind::Templates => &mut self.templates,
        }
    }

    /// Whether the server shows its tools only to callers who bring credentials of their own.
    pub fn is_per_caller(&self, config: &ServerConfig) -> bool {
        self.tools.is_empty() && !config.forward_headers.is_empty()
    }
}

async fn read_pages(
    link: &Link,
    kind: ListKind,
    behalf: Behalf<'_>,
    ttl_ms: &mut Option<u64>,
) -> Result<Vec<Json>, Unlisted> {
    let (mut items, mut bytes, mut cursors, mut params) = (Vec::new(), 0, HashSet::new(), Object::default());
    let refused = |why: &str| Unlisted::Refused(format!("{} failed: {why}", kind.method().as_ref()));
    loop {
        let reply = link.send(kind.method(), params.clone(), behalf).reply().await.map_err(Unlisted::Failed)?;
        if reply.error_code() == Some(ErrorCode::METHOD_NOT_FOUND) {
            return Ok(items);
        }
        let page = reply.into_result().map_err(|error| refused(&error))?;
        // Go encodes an empty list as null.
        let list = page.get(kind.key()).filter(|list| *list != Json::NULL).unwrap_or(Json::literal("[]")).detached();
        bytes += list.text().len();
        if bytes > MAX_BYTES {
            return Err(refused(&format!("the list is larger than {} MiB", MAX_BYTES >> 20)));
        }
        items.extend(list.elements().ok_or_else(|| refused("the result holds no list"))?);
        *ttl_ms = page.decode("ttlMs").into_iter().chain(*ttl_ms).min();

        let Some(cursor) = page.get("nextCursor").filter(|it| it.as_str().is_some_and(|it| !it.is_empty())) else {
            return Ok(items);
        };
        if !cursors.insert(cursor.detached()) || cursors.len() >= MAX_PAGES {
            tracing::warn!(method = kind.method().as_ref(), "a server's pages don't end; those read so far are served");
            return Ok(items);
        }
        params.set("cursor", cursor);
    }
}

impl Unlisted {
    /// Whether other credentials might have got a list.
    pub fn wants_credentials(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::Failed(Failure { code: Code::AuthRequired, .. }))
    }

    /// What a call that needed the list fails with. That call was not sent.
    pub fn into_failure(self) -> Failure {
        match self {
            Self::Failed(failure @ Failure { code: Code::AuthRequired, .. }) => failure,
            Self::Failed(Failure { cause, .. }) | Self::Refused(cause) => Failure::unavailable(cause),
        }
    }
}
