//! The pages that a person's browser passes through while signing in to a server.

use html_escape::encode_text;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, COOKIE, LOCATION, REFERRER_POLICY, SET_COOKIE,
    X_CONTENT_TYPE_OPTIONS,
};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use url::{Position, Url, form_urlencoded};

use super::{Frontend, Router};
use crate::auth::links::{CALLBACK_PATH, LINK_PATH, Link, LinkError, STAGE_TTL, link_id};
use crate::http::server::{self, Response, ResponseExt};
use crate::telemetry::logs::printable;

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; frame-ancestors 'none'";

enum Step {
    Show,
    Open,
    Callback,
}

impl Frontend {
    /// `None` if the request is for none of these pages.
    pub(super) async fn sign_in_page(
        &self,
        request: &Parts,
        router: Option<&Router<'_>>,
    ) -> Option<Response> {
        let settings = self.relay.settings();
        // A gateway in front may or may not have removed the path of `publicUrl`.
        let path = request.uri.path();
        let path = path
            .strip_prefix(settings.public_url.as_ref()?.path())
            .or(path.strip_prefix('/'))?;
        let (step, id_or_state) = match (path.strip_prefix(LINK_PATH), &request.method) {
            (Some(id), &Method::GET) => (Step::Show, id.into()),
            (Some(id), &Method::POST) => (Step::Open, id.into()),
            (None, &Method::GET) if path == CALLBACK_PATH => {
                (Step::Callback, callback_state(request))
            }
            _ => return None,
        };
        if let Some(router) = router
            && let Some(page) = router
                .route_page(link_id(&id_or_state), &request.headers)
                .await
        {
            return Some(page);
        }
        let served = match step {
            Step::Show => self.show_link(&id_or_state).await,
            Step::Open => self.open_link(&id_or_state).await,
            Step::Callback => self.take_callback(request, &id_or_state).await,
        };
        let response = served.unwrap_or_else(|error| {
            let status = match error {
                LinkError::Spent => StatusCode::GONE,
                LinkError::OtherBrowser => StatusCode::FORBIDDEN,
                LinkError::SignIn(_) => {
                    tracing::warn!("a sign-in failed: {}", printable(&error.to_string()));
                    StatusCode::BAD_GATEWAY
                }
            };
            page(
                status,
                "This sign-in can't go on",
                &format!("<p>Sorry: {}.</p>", encode_text(&error.to_string())),
            )
        });
        Some(
            response
                .with(CACHE_CONTROL, "no-store")
                .with(REFERRER_POLICY, "same-origin"),
        )
    }

    /// Asks for consent. A chat that fetches the link for a preview doesn't use it up.
    async fn show_link(&self, id: &str) -> Result<Response, LinkError> {
        let link = self.services.sign_in_links.find(id)?;
        if link.request.return_to.is_some() {
            // The platform has asked on a page of its own.
            return self.open_link(id).await;
        }
        let (provider_url, scope) = link.preview().await?;
        let user = link
            .user()
            .map_or("everyone who uses this proxy", |owner| &owner.user);
        let redirect_uri = link.redirect_uri();
        let facts = [
            ("For the agents of", user),
            (
                "You sign in at",
                &provider_url[Position::BeforeHost..Position::AfterPort],
            ),
            (
                "Access",
                scope
                    .as_deref()
                    .unwrap_or("whatever the provider gives by default"),
            ),
            ("You come back to", redirect_uri.as_str()),
        ];
        let facts: String = facts
            .iter()
            .map(|(name, value)| format!("<dt>{name}</dt><dd>{}</dd>", encode_text(value)))
            .collect();
        let body = format!(
            "<p>An agent wants to use your account. Go on only if you asked for this link yourself.</p>\
             <dl>{facts}</dl><form method=\"post\"><button>Continue</button></form>"
        );
        Ok(page(
            StatusCode::OK,
            &format!("Sign in to {}", link.request.server),
            &body,
        ))
    }

    /// Sends the browser to the provider, with a cookie by which it is known when it comes back.
    async fn open_link(&self, id: &str) -> Result<Response, LinkError> {
        let link = self.services.sign_in_links.find(id)?;
        let departure = link.open().await?;
        let mut cookie = format!(
            "{}={}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax",
            cookie_name(&link),
            departure.cookie,
            STAGE_TTL.as_secs()
        );
        if is_secure(&link) {
            cookie += "; Secure";
        }
        let mut response = redirect(&departure.provider_url);
        response
            .headers_mut()
            .extend(HeaderValue::try_from(cookie).map(|cookie| (SET_COOKIE, cookie)));
        Ok(response)
    }

    async fn take_callback(&self, request: &Parts, state: &str) -> Result<Response, LinkError> {
        let query = request.uri.query().unwrap_or_default();
        let link = self.services.sign_in_links.find(state)?;
        let cookie = find_cookie(request, &cookie_name(&link)).unwrap_or_default();
        let redeemed = link.redeem(query, state, cookie).await;

        let Some(mut return_to) = link.request.return_to.clone() else {
            let body = format!(
                "<p>To finish, give this code to the agent or app that you got the link from:</p><p id=\"code\">{}</p>\
                 <p>If a person sent you the link, close this page. With the code, they could use your account.</p>",
                redeemed?
            );
            return Ok(page(
                StatusCode::OK,
                &format!("Your code for {}", link.request.server),
                &body,
            ));
        };
        match redeemed {
            Ok(code) => return_to.query_pairs_mut().append_pair("code", &code),
            Err(LinkError::SignIn(error)) => return_to
                .query_pairs_mut()
                .append_pair("error", &error.to_string()),
            Err(error) => return Err(error),
        };
        Ok(redirect(&return_to))
    }
}

fn callback_state(request: &Parts) -> String {
    let query = request.uri.query().unwrap_or_default();
    let state = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "state");
    state.map(|(_, value)| value.into()).unwrap_or_default()
}

fn is_secure(link: &Link) -> bool {
    link.request.public_url.scheme() == "https"
}

fn cookie_name(link: &Link) -> String {
    let prefix = if is_secure(link) { "__Host-" } else { "" };
    format!("{prefix}mcp-sidecar-sign-in-{}", link.short_id())
}

fn find_cookie<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    // Another application's cookie on the same host need not be ASCII.
    let lines = request
        .headers
        .get_all(COOKIE)
        .iter()
        .filter_map(|line| str::from_utf8(line.as_bytes()).ok());
    lines
        .flat_map(|line| line.split(';'))
        .find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}

fn redirect(url: &Url) -> Response {
    let mut response = server::empty(StatusCode::SEE_OTHER);
    response
        .headers_mut()
        .extend(HeaderValue::from_str(url.as_str()).map(|url| (LOCATION, url)));
    response
}

/// `body` is HTML, and `title` is text.
fn page(status: StatusCode, title: &str, body: &str) -> Response {
    let html = format!(
        include_str!("sign_in.html"),
        title = encode_text(title),
        body = body
    );
    server::with_body(status, "text/html; charset=utf-8", html)
        .with(CONTENT_SECURITY_POLICY, POLICY)
        .with(X_CONTENT_TYPE_OPTIONS, "nosniff")
}
