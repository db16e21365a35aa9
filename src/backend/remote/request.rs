//! Sends one HTTP request. The request is sent again only on proof that it didn't run: no
//! connection, a redirect, or a refused token.

use std::sync::Arc;

use http::header::{AUTHORIZATION, LOCATION};
use http::{Method, StatusCode};

use super::cookies::Jar;
use super::{Http, session};
use crate::backend::Credentials;
use crate::backend::endpoints::{Endpoint, Load};
use crate::backend::rpc::RpcClient;
use crate::http::client::{HttpError, Response, Target};
use crate::wire::{Failure, Outcome, SendSlot};

const MAX_REDIRECTS: usize = 10;
/// How often an endpoint may turn out to be gone just after it was chosen.
const MAX_MOVES: usize = 2;

/// One HTTP request within a session.
pub struct HttpRequest<'a> {
    pub method: Method,
    /// The endpoint that a balanced request should go back to.
    pub preferred: Option<&'a Arc<Endpoint>>,
    pub credentials: &'a Credentials,
    /// The send slot that holds the body, if there is one.
    pub slot: Option<&'a SendSlot>,
}

pub struct Answered {
    pub response: Response,
    /// The endpoint that has answered.
    pub load: Load,
    pub redirected_to: Option<Box<Target>>,
}

/// Sends a request, following redirects and renewing a refused token once.
pub async fn send(
    rpc: &RpcClient,
    http: &Http,
    http_request: HttpRequest<'_>,
) -> Result<Answered, Failure> {
    let HttpRequest {
        method,
        preferred,
        credentials,
        slot,
    } = http_request;
    let message = slot.and_then(SendSlot::waiting);
    let access = rpc.access_for(credentials);
    let headers = || http.headers(&method, access.as_deref(), &credentials.headers);
    let tokens = rpc.connector.tokens_for(access.as_deref());
    // A caller's own credential wins over the proxy's token.
    let mut tokens = tokens.filter(|_| !headers().contains_key(AUTHORIZATION));
    let mut bearer = match tokens {
        Some(tokens) => Box::pin(tokens.bearer()).await?,
        None => None,
    };
    let jar = if rpc.is_established() {
        Jar::Caller(credentials)
    } else {
        Jar::Handshake
    };
    let failure = |error| transport_failure(rpc, &error, slot);
    let mut load = http.place(rpc, preferred).await.map_err(failure)?;
    let mut redirected_to: Option<Box<Target>> = None;
    let (mut redirects, mut moves) = (0, 0);
    let response = loop {
        let target = redirected_to.as_deref();
        let target = target.unwrap_or_else(|| http.target(&method, &load));
        let mut headers = headers();
        if let Some(bearer) = &bearer {
            headers.append(AUTHORIZATION, bearer.clone());
        }
        http.cookies.add_to_request(jar, &target.url, &mut headers);
        let response = match load.send(method.clone(), target, headers, slot).await {
            Ok(response) => response,
            Err(HttpError::Connect(_)) if moves < MAX_MOVES => {
                moves += 1;
                redirected_to = None;
                load = http.place(rpc, None).await.map_err(failure)?;
                continue;
            }
            Err(error) => return Err(failure(error)),
        };
        http.cookies
            .take_from_response(jar, &target.url, &response.headers);

        let is_redirect = is_redirect(&method, response.status);
        if !is_redirect && response.status != StatusCode::UNAUTHORIZED {
            break response;
        }
        // The server has not run the message, so it counts as unsent again.
        if let Some(slot) = slot
            && let Some(message) = &message
        {
            slot.mark_unsent(message.clone());
        }
        if is_redirect {
            redirects += 1;
            let next_target = redirect_target(target, &response, redirects)?;
            redirected_to = Some(Box::new(next_target));
            continue;
        }
        let Some(tokens) = tokens.take() else {
            break response;
        };
        bearer = Box::pin(tokens.renew(bearer)).await?;
        if bearer.is_none() {
            break response;
        }
    };
    Ok(Answered {
        response,
        load,
        redirected_to,
    })
}

/// Whether the request is to be repeated elsewhere. A 301, 302 or 303 may follow the work of a POST.
fn is_redirect(method: &Method, status: StatusCode) -> bool {
    match status {
        StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT => true,
        StatusCode::MOVED_PERMANENTLY | StatusCode::FOUND | StatusCode::SEE_OTHER => {
            method == Method::GET
        }
        _ => false,
    }
}

/// Returns where a redirect leads. Only a few redirects are followed, all within one origin.
fn redirect_target(
    from: &Target,
    response: &Response,
    redirects: usize,
) -> Result<Target, Failure> {
    let location = response
        .headers
        .get(LOCATION)
        .and_then(|value| from.url.join(str::from_utf8(value.as_bytes()).ok()?).ok());
    match location {
        Some(url) if url.origin() != from.url.origin() => {
            let origin = url.origin().ascii_serialization();
            Err(Failure::unavailable(format!(
                "it redirects to another origin, {origin}; if that is right, put it in `url`"
            )))
        }
        Some(url) if redirects <= MAX_REDIRECTS => session::target(&url),
        _ => Err(Failure::unavailable("its redirects lead nowhere")),
    }
}

/// Turns an HTTP error into a failure, and marks the connection as lost if connecting failed.
fn transport_failure(rpc: &RpcClient, error: &HttpError, slot: Option<&SendSlot>) -> Failure {
    if let HttpError::Connect(_) = error {
        rpc.mark_lost();
    }
    let outcome = slot.map_or(Outcome::NotSent, SendSlot::withdraw);
    Failure::disconnected(outcome, error.to_string())
}
