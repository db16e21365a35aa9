//! One server's lists, read to their last page and kept as they came.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::task::JoinError;
use tokio::time::Instant;

use crate::backend::{Features, RequestOptions, ServerConnection};
use crate::clock::timeout_at;
use crate::config::ServerConfig;
use crate::wire::{ErrorCode, Failure, FailureCode, Json, ListKind, Object, Reply};

/// The lists that a server may have beside its tools.
pub const EXTRAS: [ListKind; 3] = [ListKind::Prompts, ListKind::Resources, ListKind::Templates];
const MAX_PAGES: usize = 1000;
const MAX_BYTES: usize = 64 << 20;
/// In a server's first listing, its tools are held back at most this long for its other lists.
const FIRST_EXTRAS_WAIT: Duration = Duration::from_secs(5);

/// Everything that one server lists. This is also the stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Listing {
    pub tools: Vec<Json>,
    pub prompts: Vec<Json>,
    pub resources: Vec<Json>,
    pub templates: Vec<Json>,
    pub instructions: Option<String>,
    pub features: Features,
    /// The lists that the server has but that weren't read this time. They keep the items of the
    /// previous listing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unread: Vec<ListKind>,
}

/// What to read beside the tools.
pub struct ListPlan<'a> {
    pub extras: Vec<ListKind>,
    /// The previous listing, which supplies the lists that aren't read this time.
    pub before: Option<&'a Listing>,
    /// Whether somebody is waiting to see the tools at all.
    pub are_tools_awaited: bool,
}

/// The result of reading a server's lists, when at least its tools could be read.
pub struct ListOutcome {
    pub listing: Listing,
    /// The shortest `ttlMs` that the server named.
    pub ttl_ms: Option<u64>,
    /// The other lists that couldn't be read. Their failure must not cost a server its tools.
    pub failed: Vec<(ListKind, Failure)>,
    pub is_session_lost: bool,
}

/// Why there is no listing.
pub enum ListError {
    /// The server is there, but its answer was an error, was no list, or was too large.
    Refused(String),
    Failed(Failure),
}

impl ListPlan<'_> {
    /// Reads the tools and then the planned other lists, all within `timeout`.
    pub async fn read(
        self,
        connection: &ServerConnection,
        options: RequestOptions<'_>,
        timeout: Duration,
    ) -> Result<ListOutcome, ListError> {
        let features = connection.negotiated.features;
        let deadline = Instant::now() + timeout;
        let mut outcome = ListOutcome {
            listing: Listing {
                instructions: connection.negotiated.instructions.clone(),
                features,
                ..Listing::default()
            },
            ttl_ms: None,
            failed: Vec::new(),
            is_session_lost: false,
        };

        // Tools are always requested, because some servers have tools and forget to declare them.
        match read_list(connection, ListKind::Tools, options, timeout, deadline).await {
            Ok(pages) => outcome.record(ListKind::Tools, pages),
            Err(ListError::Refused(_)) if !features.tools => {}
            Err(error) => return Err(error),
        }

        let extras_timeout = if self.are_tools_awaited {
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
                if !self.extras.contains(&kind) {
                    return (kind, None);
                }
                let pages = read_list(connection, kind, options, extras_timeout, deadline).await;
                (kind, Some(pages))
            });
        for (kind, pages) in join_all(extras).await {
            match pages {
                Some(Ok(pages)) => outcome.record(kind, pages),
                Some(Err(error)) => {
                    outcome.failed.push((kind, error.into_failure()));
                    outcome.carry_over(kind, self.before);
                }
                None => outcome.carry_over(kind, self.before),
            }
        }
        outcome.is_session_lost = connection.is_lost();
        Ok(outcome)
    }
}

impl ListOutcome {
    fn record(&mut self, kind: ListKind, pages: Pages) {
        *self.listing.of_mut(kind) = pages.items;
        self.ttl_ms = shorter_ttl(self.ttl_ms, pages.ttl_ms);
    }

    /// Marks a list as unread, and fills it from the previous listing.
    fn carry_over(&mut self, kind: ListKind, previous: Option<&Listing>) {
        *self.listing.of_mut(kind) = previous
            .map(|listing| listing.of(kind).to_vec())
            .unwrap_or_default();
        self.listing.unread.push(kind);
    }
}

impl Listing {
    /// Runs `work` with the listing, on a blocking thread if it is long. Checking a definition takes
    /// about 5 µs, so a long list would hold up every call on this thread.
    pub async fn offload<T: Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(Arc<Self>) -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        const MAX_INLINE_ITEMS: usize = 100;
        let items: usize = ListKind::ALL.iter().map(|&kind| self.of(kind).len()).sum();
        if items <= MAX_INLINE_ITEMS {
            return Ok(work(self));
        }
        tokio::task::spawn_blocking(move || work(self)).await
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

    /// Whether the server shows its tools only to callers. Either its entry says so, or it gets
    /// callers' headers and has shown the proxy no tools.
    pub fn is_per_caller(&self, config: &ServerConfig) -> bool {
        self.tools.is_empty() && (config.is_per_caller() || !config.forward_headers.is_empty())
    }
}

/// The items of one list, gathered from all of its pages.
#[derive(Default)]
struct Pages {
    items: Vec<Json>,
    ttl_ms: Option<u64>,
}

fn shorter_ttl(first: Option<u64>, second: Option<u64>) -> Option<u64> {
    first.into_iter().chain(second).min()
}

/// Reads one list, and gives up after `timeout` or at `deadline`, whichever comes first.
async fn read_list(
    connection: &ServerConnection,
    kind: ListKind,
    options: RequestOptions<'_>,
    timeout: Duration,
    deadline: Instant,
) -> Result<Pages, ListError> {
    let deadline = deadline.min(Instant::now() + timeout);
    if let Ok(pages) = timeout_at(deadline, read_pages(connection, kind, options)).await {
        return pages;
    }
    let list = kind.key();
    let timeout = humantime::format_duration(timeout);
    let cause = format!("it did not list its {list} within {timeout}");
    let failure = Failure::not_sent(FailureCode::ToolTimeout, cause);
    Err(ListError::Failed(failure))
}

/// Follows a list's cursors to the last page. An unknown method counts as the end of the list.
async fn read_pages(
    connection: &ServerConnection,
    kind: ListKind,
    options: RequestOptions<'_>,
) -> Result<Pages, ListError> {
    let mut pages = Pages::default();
    let mut bytes = 0;
    let mut cursors = HashSet::new();
    let mut params = Object::default();
    let refused =
        |why: &str| ListError::Refused(format!("{} failed: {why}", kind.method().as_ref()));
    loop {
        let exchange = connection.send(kind.method(), params.clone(), options, None);
        let end = exchange.reply().await;
        connection.check_session_after(&end, options);
        let reply = end.map_err(ListError::Failed)?;
        // An empty cursor is a cursor, but some servers mean the end by it. Asked for that page,
        // they refuse, or begin again.
        let may_have_ended = params.str("cursor").is_some_and(|cursor| cursor.is_empty());
        let is_refused = matches!(reply, Reply::Error(_));
        if reply.error_code() == Some(ErrorCode::METHOD_NOT_FOUND) || (may_have_ended && is_refused)
        {
            return Ok(pages);
        }
        let page = reply
            .into_result()
            .map_err(|error| refused(&error.to_string()))?;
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
        let Some(items) = list.elements() else {
            return Err(refused("the result holds no list"));
        };
        let begins_again = may_have_ended
            && !items.is_empty()
            && same_item(kind, items.first(), pages.items.first());
        if begins_again {
            return Ok(pages);
        }
        pages.items.extend(items);
        pages.ttl_ms = shorter_ttl(pages.ttl_ms, page.decode("ttlMs"));

        let Some(cursor) = page.get("nextCursor").filter(Json::is_string) else {
            return Ok(pages);
        };
        if !cursors.insert(cursor.detached()) || cursors.len() >= MAX_PAGES {
            if !may_have_ended {
                tracing::warn!(
                    method = kind.method().as_ref(),
                    "a server's pages don't end; those read so far are served"
                );
            }
            return Ok(pages);
        }
        params.set("cursor", cursor);
    }
}

fn same_item(kind: ListKind, one: Option<&Json>, other: Option<&Json>) -> bool {
    let name = |item: Option<&Json>| item?.object()?.get(kind.name_key());
    name(one) == name(other)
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

    pub fn map_cause(mut self, edit: impl FnOnce(&str) -> String) -> Self {
        let (Self::Refused(cause) | Self::Failed(Failure { cause, .. })) = &mut self;
        *cause = edit(cause);
        self
    }

    /// The failure to report for a call that needed the list. Such a call was never sent.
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
