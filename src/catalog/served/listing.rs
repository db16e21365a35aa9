//! One server's lists, read to their last page and kept as they came.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::backend::{Features, RequestOptions, ServerConnection};
use crate::clock::timeout_at;
use crate::wire::{ErrorCode, Failure, FailureCode, Json, ListKind, Object, Reply, meta};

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
    /// The server's whole answer to the handshake, for those who are served it alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handshake: Option<Json>,
    /// The lists that the server has but that have never been read, or failed the last time. They
    /// keep any items that they had.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unread: Vec<ListKind>,
}

/// The result of reading some of a server's lists, unless the tools were among them and failed.
#[derive(Default)]
pub struct ListOutcome {
    pub lists: [Option<Vec<Json>>; 4],
    instructions: Option<String>,
    features: Features,
    handshake: Option<Json>,
    /// The shortest `ttlMs` that the server named.
    pub ttl: Option<Duration>,
    /// The other lists that couldn't be read. Their failure must not cost a server its tools.
    pub failed: Vec<(ListKind, Failure)>,
}

/// Why there is no listing.
pub enum ListError {
    /// The server is there, but its answer was an error, was no list, or was too large.
    Refused(String),
    Failed(Failure),
}

/// Reads the tools and then the other lists, all within `timeout`. `are_tools_awaited` says that
/// somebody is waiting to see the tools at all.
pub async fn read(
    connection: &ServerConnection,
    kinds: &[ListKind],
    are_tools_awaited: bool,
    options: RequestOptions<'_>,
    timeout: Duration,
) -> Result<ListOutcome, ListError> {
    let features = connection.negotiated.features;
    let deadline = Instant::now() + timeout;
    let mut outcome = ListOutcome {
        instructions: connection.negotiated.instructions.clone(),
        features,
        handshake: Some(connection.negotiated.result.clone()),
        ..ListOutcome::default()
    };
    let read_list = async |kind: ListKind, timeout| {
        let deadline = deadline.min(Instant::now() + timeout);
        let read = timeout_at(deadline, read_pages(connection, kind, options)).await;
        read.unwrap_or_else(|_| Err(timed_out(kind, timeout)))
    };

    // Tools are always requested, because some servers have tools and forget to declare them.
    if kinds.contains(&ListKind::Tools) {
        let pages = match read_list(ListKind::Tools, timeout).await {
            Err(ListError::Refused(_)) if !features.tools => Pages::default(),
            pages => pages?,
        };
        outcome.record(ListKind::Tools, pages);
    }

    let read_extra = async |&kind: &ListKind| match is_declared(features, kind) {
        true if are_tools_awaited => read_list(kind, timeout.min(FIRST_EXTRAS_WAIT)).await,
        true => read_list(kind, timeout).await,
        false => Ok(Pages::default()),
    };
    let extras = kinds.iter().filter(|&&kind| kind != ListKind::Tools);
    let results = join_all(extras.clone().map(read_extra)).await;
    for (&kind, pages) in extras.zip(results) {
        match pages {
            Ok(pages) => outcome.record(kind, pages),
            Err(error) => outcome.failed.push((kind, error.into_failure())),
        }
    }
    Ok(outcome)
}

pub fn is_subset(items: &[Json], of: &[Json]) -> bool {
    items == of || {
        let all: foldhash::HashSet<_> = of.iter().collect();
        items.iter().all(|item| all.contains(item))
    }
}

fn is_declared(features: Features, kind: ListKind) -> bool {
    match kind {
        ListKind::Tools => features.tools,
        ListKind::Prompts => features.prompts,
        ListKind::Resources | ListKind::Templates => features.resources,
    }
}

impl ListOutcome {
    fn record(&mut self, kind: ListKind, pages: Pages) {
        self.lists[kind] = Some(pages.items);
        self.ttl = shorter_ttl(self.ttl, pages.ttl);
    }

    pub fn has_failed(&self, kind: ListKind) -> bool {
        self.failed.iter().any(|(failed, _)| *failed == kind)
    }

    /// The listing that `before` becomes with the lists of the kinds that are taken. The
    /// handshake goes with the tools.
    pub fn applied_to(&self, before: Option<&Listing>, is_taken: [bool; 4]) -> Listing {
        let mut listing = before.cloned().unwrap_or_default();
        if is_taken[ListKind::Tools] && self.lists[ListKind::Tools].is_some() {
            listing.instructions.clone_from(&self.instructions);
            listing.handshake.clone_from(&self.handshake);
            listing.features = self.features;
        }
        listing.unread.clear();
        for kind in ListKind::ALL {
            let is_unread = before.is_none_or(|it| it.unread.contains(&kind))
                || (is_taken[kind] && self.has_failed(kind));
            if let Some(items) = self.lists[kind].as_ref().filter(|_| is_taken[kind]) {
                // Some servers list in another order each time, which is no change.
                let known = listing.of_mut(kind);
                if known.len() != items.len() || !is_subset(known, items) {
                    known.clone_from(items);
                }
            } else if is_unread && is_declared(listing.features, kind) {
                listing.unread.push(kind);
            }
        }
        listing
    }
}

impl Listing {
    /// Whether it declares a capability of which the proxy knows nothing.
    pub fn may_speak_unasked(&self) -> bool {
        let handshake = self.handshake.as_ref().and_then(Json::object);
        let declared = handshake.and_then(|mut it| it.take_object("capabilities"));
        let part = |key| declared.as_ref().and_then(|it| it.object(key));
        let is_known = |name: &str| [meta::APPS_EXTENSION, meta::TASKS_EXTENSION].contains(&name);
        part("experimental").is_some_and(|it| !it.is_empty())
            || (part("extensions").iter()).any(|it| !it.keys().all(is_known))
    }

    pub fn items(&self) -> impl Iterator<Item = &Json> {
        ListKind::ALL.into_iter().flat_map(|kind| self.of(kind))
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
}

/// The items of one list, gathered from all of its pages.
#[derive(Default)]
struct Pages {
    items: Vec<Json>,
    ttl: Option<Duration>,
}

fn shorter_ttl(first: Option<Duration>, second: Option<Duration>) -> Option<Duration> {
    first.into_iter().chain(second).min()
}

fn timed_out(kind: ListKind, timeout: Duration) -> ListError {
    let timeout = humantime::format_duration(timeout);
    let cause = format!("it did not list its {} within {timeout}", kind.key());
    ListError::Failed(Failure::not_sent(FailureCode::ToolTimeout, cause))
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
            let limit = MAX_BYTES >> 20;
            return Err(refused(&format!("the list is larger than {limit} MiB")));
        }
        let items = list.elements();
        let items = items.ok_or_else(|| refused("the result holds no list"))?;
        let begins_again = may_have_ended
            && !items.is_empty()
            && same_item(kind, items.first(), pages.items.first());
        if begins_again {
            return Ok(pages);
        }
        pages.items.extend(items);
        pages.ttl = shorter_ttl(pages.ttl, page.decode("ttlMs").map(Duration::from_millis));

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
    pub fn map_cause(mut self, edit: impl FnOnce(&str) -> String) -> Self {
        let (Self::Refused(cause) | Self::Failed(Failure { cause, .. })) = &mut self;
        *cause = edit(cause);
        self
    }

    /// The failure to report for a call that needed the list. Such a call was never sent.
    pub fn into_failure(self) -> Failure {
        match self {
            Self::Failed(failure) if failure.code == FailureCode::AuthRequired => failure,
            Self::Failed(Failure { cause, .. }) | Self::Refused(cause) => {
                Failure::unavailable(cause)
            }
        }
    }
}
