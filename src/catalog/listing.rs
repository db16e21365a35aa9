//! One server's lists, read to their last page and kept as they came.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use crate::backend::{Features, RequestOptions, ServerConnection};
use crate::config::ServerConfig;
use crate::wire::{ErrorCode, Failure, FailureCode, Json, ListKind, Object};

pub const EXTRAS: [ListKind; 3] = [ListKind::Prompts, ListKind::Resources, ListKind::Templates];
const MAX_PAGES: usize = 1000;
const MAX_BYTES: usize = 64 << 20;
/// How long tools that nobody has seen yet wait for a server's other lists.
const FIRST_EXTRAS_WAIT: Duration = Duration::from_secs(5);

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
    /// The lists that it has but that weren't read this time. What an earlier listing had of them stands.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unread: Vec<ListKind>,
}

/// What to read beside the tools.
pub struct ListPlan<'a> {
    pub extras: Vec<ListKind>,
    pub before: Option<&'a Listing>,
    /// Whether somebody is waiting to see the tools at all.
    pub are_tools_awaited: bool,
}

pub struct ListOutcome {
    pub listing: Listing,
    /// The shortest `ttlMs` that the server named.
    pub ttl_ms: Option<u64>,
    /// Trouble with its other lists must not cost a server its tools.
    pub failed: Vec<(ListKind, Failure)>,
    pub is_session_lost: bool,
}

/// Why there is no listing.
pub enum ListError {
    /// The server is there, but answered with an error.
    Refused(String),
    Failed(Failure),
}

impl ListPlan<'_> {
    pub async fn read(
        self,
        connection: &ServerConnection,
        options: RequestOptions<'_>,
        timeout: Duration,
    ) -> Result<ListOutcome, ListError> {
        let (features, deadline) = (connection.negotiated.features, Instant::now() + timeout);
        let listing = Listing {
            instructions: connection.negotiated.instructions.clone(),
            features,
            ..Listing::default()
        };
        let mut reading = ListOutcome {
            listing,
            ttl_ms: None,
            failed: Vec::new(),
            is_session_lost: false,
        };
        let read = async |kind: ListKind, timeout: Duration| {
            let pages = timeout_at(
                deadline.min(Instant::now() + timeout),
                read_pages(connection, kind, options),
            )
            .await;
            pages.unwrap_or_else(|_| {
                let (list, timeout) = (kind.key(), humantime::format_duration(timeout));
                let cause = format!("it did not list its {list} within {timeout}");
                Err(ListError::Failed(Failure::not_sent(
                    FailureCode::ToolTimeout,
                    cause,
                )))
            })
        };
        // Asked for in any case: some servers have tools and forget to say so.
        match read(ListKind::Tools, timeout).await {
            Err(ListError::Refused(_)) if !features.tools => {}
            pages => reading.take(ListKind::Tools, pages?),
        }

        let timeout = if self.are_tools_awaited {
            timeout.min(FIRST_EXTRAS_WAIT)
        } else {
            timeout
        };
        let is_declared = |kind| {
            if kind == ListKind::Prompts {
                features.prompts
            } else {
                features.resources
            }
        };
        let extras = EXTRAS
            .into_iter()
            .filter(|&kind| is_declared(kind))
            .map(async |kind| {
                (
                    kind,
                    if self.extras.contains(&kind) {
                        Some(read(kind, timeout).await)
                    } else {
                        None
                    },
                )
            });
        for (kind, pages) in join_all(extras).await {
            match pages {
                Some(Ok(pages)) => reading.take(kind, pages),
                unread => {
                    reading.failed.extend(
                        unread
                            .and_then(Result::err)
                            .map(|error| (kind, error.into_failure())),
                    );
                    *reading.listing.of_mut(kind) = self
                        .before
                        .map(|it| it.of(kind).to_vec())
                        .unwrap_or_default();
                    reading.listing.unread.push(kind);
                }
            }
        }
        Ok(ListOutcome {
            is_session_lost: connection.is_lost(),
            ..reading
        })
    }
}

impl ListOutcome {
    fn take(&mut self, kind: ListKind, pages: Pages) {
        *self.listing.of_mut(kind) = pages.items;
        self.ttl_ms = self.ttl_ms.into_iter().chain(pages.ttl_ms).min();
    }
}

impl Listing {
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

#[derive(Default)]
struct Pages {
    items: Vec<Json>,
    ttl_ms: Option<u64>,
}

async fn read_pages(
    connection: &ServerConnection,
    kind: ListKind,
    options: RequestOptions<'_>,
) -> Result<Pages, ListError> {
    let (mut pages, mut bytes, mut cursors, mut params) =
        (Pages::default(), 0, HashSet::new(), Object::default());
    let refused =
        |why: &str| ListError::Refused(format!("{} failed: {why}", kind.method().as_ref()));
    loop {
        let reply = connection
            .send(kind.method(), params.clone(), options, None)
            .reply()
            .await
            .map_err(ListError::Failed)?;
        if reply.error_code() == Some(ErrorCode::METHOD_NOT_FOUND) {
            return Ok(pages);
        }
        let page = reply.into_result().map_err(|error| refused(&error))?;
        // Go encodes an empty list as null.
        let list = page
            .get(kind.key())
            .filter(|list| *list != Json::NULL)
            .unwrap_or(Json::literal("[]"))
            .detached();
        bytes += list.text().len();
        if bytes > MAX_BYTES {
            return Err(refused(&format!(
                "the list is larger than {} MiB",
                MAX_BYTES >> 20
            )));
        }
        pages.items.extend(
            list.elements()
                .ok_or_else(|| refused("the result holds no list"))?,
        );
        pages.ttl_ms = page.decode("ttlMs").into_iter().chain(pages.ttl_ms).min();

        let Some(cursor) = page
            .get("nextCursor")
            .filter(|it| it.as_str().is_some_and(|it| !it.is_empty()))
        else {
            return Ok(pages);
        };
        if !cursors.insert(cursor.detached()) || cursors.len() >= MAX_PAGES {
            tracing::warn!(
                method = kind.method().as_ref(),
                "a server's pages don't end; those read so far are served"
            );
            return Ok(pages);
        }
        params.set("cursor", cursor);
    }
}

impl ListError {
    /// Whether other credentials might have got a list.
    pub fn wants_credentials(&self) -> bool {
        matches!(
            self,
            Self::Refused(_)
                | Self::Failed(Failure {
                    code: FailureCode::AuthRequired,
                    ..
                })
        )
    }

    /// What a call that needed the list fails with. That call was not sent.
    pub fn into_failure(self) -> Failure {
        match self {
            Self::Failed(
                failure @ Failure {
                    code: FailureCode::AuthRequired,
                    ..
                },
            ) => failure,
            Self::Failed(Failure { cause, .. }) | Self::Refused(cause) => {
                Failure::unavailable(cause)
            }
        }
    }
}
