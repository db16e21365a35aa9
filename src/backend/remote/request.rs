//! One HTTP request, sent again only on proof that it didn't run: a redirect, or a token that was refused.

use http::header::{AUTHORIZATION, LOCATION};
use http::{HeaderMap, Method, StatusCode};

use super::Http;
use crate::backend::channel::Channel;
use crate::http::client::{HttpError, Response, Target};
use crate::wire::{Failure, Outcome, SendSlot};

const MAX_REDIRECTS: usize = 3;

pub struct HttpRequest<'a> {
    pub method: Method,
    pub target: &'a Target,
    /// Headers beyond the session's own, which they win over.
    pub headers: &'a HeaderMap,
    pub slot: Option<&'a SendSlot>,
}

/// Also gives where the request ended up, if it was redirected.
pub async fn send(
    channel: &Channel,
    http: &Http,
    outgoing: HttpRequest<'_>,
) -> Result<(Response, Option<Box<Target>>), Failure> {
    let HttpRequest {
        method,
        target,
        headers: extra,
        slot,
    } = outgoing;
    let message = slot.and_then(SendSlot::waiting);
    // A caller's own credential wins over the proxy's token.
    let has_own =
        || extra.contains_key(AUTHORIZATION) || http.fixed_headers.contains_key(AUTHORIZATION);
    let mut tokens = channel.connector.tokens.as_ref().filter(|_| !has_own());
    let mut bearer = if let Some(tokens) = tokens {
        Box::pin(tokens.bearer()).await?
    } else {
        None
    };
    let (mut moved, mut redirects) = (None::<Box<Target>>, 0);
    loop {
        let (target, mut headers) = (
            moved.as_deref().unwrap_or(target),
            http.headers(&method, extra),
        );
        headers.extend(bearer.clone().map(|bearer| (AUTHORIZATION, bearer)));
        let response = target
            .send(method.clone(), headers, slot)
            .await
            .map_err(|it| failure(channel, &it, slot))?;
        let is_redirect = matches!(
            response.status,
            StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT
        );
        if !is_redirect && response.status != StatusCode::UNAUTHORIZED {
            return Ok((response, moved));
        }
        if let Some((slot, message)) = slot.zip(message.clone()) {
            slot.hand_back(message);
        }
        if is_redirect {
            redirects += 1;
            moved = Some(Box::new(destination(
                channel, target, &response, redirects,
            )?));
            continue;
        }
        let Some(tokens) = tokens.take() else {
            return Ok((response, moved));
        };
        bearer = Box::pin(tokens.renew(bearer)).await?;
        if bearer.is_none() {
            return Ok((response, moved));
        }
    }
}

fn destination(
    channel: &Channel,
    from: &Target,
    response: &Response,
    redirects: usize,
) -> Result<Target, Failure> {
    let location = response
        .headers
        .get(LOCATION)
        .and_then(|value| from.url.join(value.to_str().ok()?).ok());
    match location {
        Some(url) if url.origin() != from.url.origin() => {
            let origin = url.origin().ascii_serialization();
            Err(Failure::unavailable(format!(
                "it redirects to another origin, {origin}; if that is right, put it in `url`"
            )))
        }
        Some(url) if redirects <= MAX_REDIRECTS => super::target(&channel.connector, &url),
        _ => Err(Failure::unavailable("its redirects lead nowhere")),
    }
}

fn failure(channel: &Channel, error: &HttpError, slot: Option<&SendSlot>) -> Failure {
    if let HttpError::Connect(_) = error {
        channel.lose();
    }
    Failure::disconnected(
        slot.map_or(Outcome::NotSent, SendSlot::withdraw),
        error.to_string(),
    )
}
