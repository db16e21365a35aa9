//! The status page's files, built into the binary.

use http::StatusCode;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};

use crate::http::server::{self, Response, ResponseExt};

/// The page shows text from servers and holds the admin token, so it may run only its own script
/// and connect only to its own origin.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// The response for the page's file at `path`, if there is such a file.
pub fn file(path: &str) -> Option<Response> {
    let (content_type, content) = match path {
        "/" => ("text/html; charset=utf-8", include_str!("page/index.html")),
        "/style.css" => ("text/css; charset=utf-8", include_str!("page/style.css")),
        _ => ("text/javascript; charset=utf-8", script(path)?),
    };
    let response = server::with_body(StatusCode::OK, content_type, content)
        .with(CONTENT_SECURITY_POLICY, POLICY)
        .with(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .with(REFERRER_POLICY, "no-referrer")
        .with(CACHE_CONTROL, "no-cache");
    Some(response)
}

/// The source of the JavaScript module at `path`.
fn script(path: &str) -> Option<&'static str> {
    Some(match path {
        "/actions.js" => include_str!("page/actions.js"),
        "/api.js" => include_str!("page/api.js"),
        "/app.js" => include_str!("page/app.js"),
        "/approval.js" => include_str!("page/approval.js"),
        "/calls.js" => include_str!("page/calls.js"),
        "/confirmations.js" => include_str!("page/confirmations.js"),
        "/decision.js" => include_str!("page/decision.js"),
        "/diff.js" => include_str!("page/diff.js"),
        "/dom.js" => include_str!("page/dom.js"),
        "/editor.js" => include_str!("page/editor.js"),
        "/entry-form.js" => include_str!("page/entry-form.js"),
        "/feedback.js" => include_str!("page/feedback.js"),
        "/format.js" => include_str!("page/format.js"),
        "/json.js" => include_str!("page/json.js"),
        "/login.js" => include_str!("page/login.js"),
        "/overview.js" => include_str!("page/overview.js"),
        "/patch.js" => include_str!("page/patch.js"),
        "/servers.js" => include_str!("page/servers.js"),
        "/sessions.js" => include_str!("page/sessions.js"),
        "/tabs.js" => include_str!("page/tabs.js"),
        "/tools.js" => include_str!("page/tools.js"),
        "/trial.js" => include_str!("page/trial.js"),
        "/widgets.js" => include_str!("page/widgets.js"),
        _ => return None,
    })
}
