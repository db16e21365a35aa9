//! Recognizes a server's word that it doesn't know a session.

use http::StatusCode;

use crate::wire::{ErrorCode, Reply};

/// The codes with which a transport refuses a request before any method sees it.
const TRANSPORT_ERRORS: [ErrorCode; 3] = [
    ErrorCode(-32000),
    ErrorCode(-32001),
    ErrorCode::INVALID_REQUEST,
];

/// What a refusal of an unknown session says somewhere.
const PHRASES: [&str; 8] = [
    "no valid session",
    "invalid session",
    "missing session",
    "unknown session",
    "session not found",
    "session expired",
    "mcp-session-id",
    "server not initialized",
];

/// The whole plain-text bodies with which the SDKs and their examples refuse an unknown session.
const SDK_BODIES: [&str; 7] = [
    "no valid session id provided",
    "invalid or missing session id",
    "invalid session id",
    "missing session id",
    "session not found",
    "mcp-session-id header is required",
    "server not initialized",
];

/// How much of a body is looked at.
const MAX_SEARCHED_BYTES: usize = 1024;

/// How strongly a response says that the session is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    None,
    /// Enough to drop the session. But a gateway may have written it after the request ran.
    Mention,
    /// The transport itself has refused the request, so the request may be sent again.
    Proof,
}

/// `own` is a JSON-RPC reply in the body that has the request's id, and `stray` is any other.
pub fn evidence(
    status: StatusCode,
    body: &[u8],
    own: Option<&Reply>,
    stray: Option<&Reply>,
) -> Evidence {
    // A reply from the method itself shows that the request got past the session check.
    if own.is_some_and(|reply| !is_transport_error(reply)) {
        return Evidence::None;
    }
    if status == StatusCode::NOT_FOUND {
        return Evidence::Proof;
    }
    if status != StatusCode::BAD_REQUEST {
        return Evidence::None;
    }
    if !is_mentioned(body) {
        return Evidence::None;
    }
    let text = searched_text(body);
    let sentence = text.trim_start_matches("bad request:").trim();
    let is_sdk_body = SDK_BODIES.contains(&sentence.trim_end_matches('.'));
    if is_sdk_body || own.or(stray).is_some_and(is_transport_error) {
        Evidence::Proof
    } else {
        Evidence::Mention
    }
}

pub fn is_mentioned(body: &[u8]) -> bool {
    let text = searched_text(body);
    PHRASES.iter().any(|phrase| text.contains(phrase))
}

fn searched_text(body: &[u8]) -> String {
    String::from_utf8_lossy(&body[..body.len().min(MAX_SEARCHED_BYTES)]).to_lowercase()
}

pub fn is_transport_error(reply: &Reply) -> bool {
    reply
        .error_code()
        .is_some_and(|code| TRANSPORT_ERRORS.contains(&code))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_transports_own_words_are_proof() {
        for (body, expected) in [
            (
                "Bad Request: No valid session ID provided\n",
                Evidence::Proof,
            ),
            ("<h1>Invalid session</h1>", Evidence::Mention),
            ("the database says: session expired", Evidence::Mention),
            ("Bad Request", Evidence::None),
        ] {
            let found = evidence(StatusCode::BAD_REQUEST, body.as_bytes(), None, None);
            assert_eq!(found, expected, "{body}");
        }
    }
}
