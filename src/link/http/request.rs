//! One HTTP request, sent again only on proof that it didn't run: a redirect, or a token that was refused.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::{AUTHORIZATION, LOCATION};
use http::{HeaderMap, Method, StatusCode};
use hyper::body::{Body, Frame, SizeHint};
use reqwest::Response;
use url::Url;

use super::Http;
use crate::link::channel::Channel;
use crate::link::ticket::Ticket;
use crate::web;
use crate::wire::{Failure, Outcome};

const MAX_REDIRECTS: usize = 3;

pub struct Outgoing<'a> {
    pub method: Method,
    pub url: &'a Url,
    pub headers: HeaderMap,
    pub ticket: Option<&'a Ticket>,
}

pub async fn send(channel: &Channel, http: &Http, outgoing: Outgoing<'_>) -> Result<Response, Failure> {
    let Outgoing { method, url, mut headers, ticket } = outgoing;
    let message = ticket.and_then(|ticket| ticket.lock().waiting().cloned()).unwrap_or_default();
    // A caller's own credential wins over the proxy's token.
    let tokens = channel.connector.tokens.as_ref().filter(|_| !headers.contains_key(AUTHORIZATION));
    if let Some(tokens) = tokens {
        headers.extend(Box::pin(tokens.bearer()).await?.map(|bearer| (AUTHORIZATION, bearer)));
    }
    let (mut moved, mut redirects, mut may_renew) = (None, 0, tokens);
    loop {
        let mut request =
            http.client.request(method.clone(), moved.as_ref().unwrap_or(url).clone()).headers(headers.clone());
        if let Some(ticket) = ticket {
            request = request.body(reqwest::Body::wrap(TicketBody { ticket: ticket.clone(), length: message.len() }));
        }
        let response = request.send().await.map_err(|error| broken(channel, error, ticket))?;
        let status = response.status();
        let is_redirect = matches!(status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
        if !is_redirect && status != StatusCode::UNAUTHORIZED {
            if let Some(moved) = moved.filter(|_| status.is_success() && ticket.is_some()) {
                http.endpoint.get_or_init(|| moved);
            }
            return Ok(response);
        }
        ticket.inspect(|ticket| ticket.hand_back(message.clone()));
        if is_redirect {
            redirects += 1;
            moved = Some(destination(&response, redirects)?);
            continue;
        }
        let Some(tokens) = may_renew.take() else { return Ok(response) };
        match Box::pin(tokens.renew(headers.remove(AUTHORIZATION))).await? {
            Some(bearer) => headers.insert(AUTHORIZATION, bearer),
            None => return Ok(response),
        };
    }
}

fn destination(response: &Response, redirects: usize) -> Result<Url, Failure> {
    let location = response.headers().get(LOCATION).and_then(|value| response.url().join(value.to_str().ok()?).ok());
    match location {
        Some(url) if url.origin() != response.url().origin() => {
            let origin = url.origin().ascii_serialization();
            Err(Failure::unavailable(format!(
                "it redirects to another origin, {origin}; if that is right, put it in `url`"
            )))
        }
        Some(url) if redirects <= MAX_REDIRECTS => Ok(url),
        _ => Err(Failure::unavailable("its redirects lead nowhere")),
    }
}

fn broken(channel: &Channel, error: reqwest::Error, ticket: Option<&Ticket>) -> Failure {
    let outcome = ticket.map_or(Outcome::NotSent, Ticket::withdraw);
    if !error.is_connect() {
        return Failure::disconnected(outcome, format!("the connection broke: {}", web::describe(error)));
    }
    channel.lose();
    Failure::disconnected(outcome, format!("can't connect: {}", web::describe(error)))
}

/// A body that is taken from its ticket only as it is written. Without it, no server can run the request.
struct TicketBody {
    ticket: Ticket,
    length: usize,
}

impl Body for TicketBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let is_due = std::mem::take(&mut self.length) > 0;
        let take = || self.ticket.take().map(Frame::data).ok_or_else(|| io::Error::other("the request was withdrawn"));
        Poll::Ready(is_due.then(take))
    }

    fn is_end_stream(&self) -> bool {
        self.length == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.length as u64)
    }
}
