//! Outgoing HTTP. Nothing is retried or redirected behind the caller's back.

use std::error::Error;
use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;
use reqwest::{Client, ClientBuilder, RequestBuilder, Response, StatusCode};
use url::{Host, Url};

use crate::wire::{Claim, Collector, Excess, Frame, Priority, Room};

/// Node and uvicorn close idle connections after 5 s. A request written just then would have an unknown outcome.
const IDLE_CONNECTION_LIFE: Duration = Duration::from_secs(4);

/// The clients are built on first use: the system's root certificates take megabytes.
#[derive(Default)]
pub struct Web {
    loopback: OnceLock<Client>,
    general: OnceLock<Client>,
}

impl Web {
    pub fn client(&self, url: &Url) -> &Client {
        let without_roots = |builder: ClientBuilder| builder.tls_certs_only([]).build().expect("this can't fail");
        if url.scheme() == "http" && is_loopback(url.host()) {
            return self.loopback.get_or_init(|| without_roots(builder().no_proxy()));
        }
        self.general.get_or_init(|| {
            builder().build().unwrap_or_else(|error| {
                tracing::warn!("https will not work: {}", describe(error));
                without_roots(builder())
            })
        })
    }
}

fn builder() -> ClientBuilder {
    Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .pool_idle_timeout(IDLE_CONNECTION_LIFE)
        .user_agent(concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")))
}

pub fn is_loopback(host: Option<Host<impl AsRef<str>>>) -> bool {
    match host {
        Some(Host::Domain(name)) => name.as_ref() == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// One small exchange, bounded in time and size.
pub async fn fetch(request: RequestBuilder, timeout: Duration, limit: usize) -> Result<(StatusCode, Bytes), String> {
    let response = request.timeout(timeout).send().await.map_err(describe)?;
    let status = response.status();
    let body = read_body(response, Room::for_each(limit).claim(Priority::Reply)).await?;
    Ok((status, body.map_err(|_| format!("the answer is larger than {limit} bytes"))?))
}

/// The outer error is a broken connection.
pub async fn read_body(mut response: Response, claim: Claim) -> Result<Result<Bytes, Excess>, String> {
    let length = response.content_length().and_then(|length| usize::try_from(length).ok());
    let (mut body, mut read, mut last) = (Collector::new(claim), 0, Bytes::new());
    while let Some(chunk) = response.chunk().await.map_err(describe)? {
        read += chunk.len();
        if Some(read) == length {
            last = chunk;
            break;
        }
        if let Err(excess) = length.map_or(Ok(()), |length| body.expect(length)).and_then(|()| body.cover(read)) {
            return Ok(Err(excess));
        }
        body.push(&chunk);
    }
    Ok(match body.finish(last) {
        Frame::Whole(body) => Ok(body),
        Frame::Oversized(_, excess) => Err(excess),
    })
}

/// Reads a short body to its end, which leaves the connection fit to be used again.
pub async fn discard(mut response: Response) {
    let mut chunks = 0..16;
    while chunks.next().is_some() && matches!(response.chunk().await, Ok(Some(_))) {}
}

/// The root cause, which is the telling one and has no URL in it that could hold a secret.
pub fn describe(error: reqwest::Error) -> String {
    let error = error.without_url();
    let root = std::iter::successors(Some(&error as &dyn Error), |&error| error.source()).last();
    root.unwrap_or(&error).to_string()
}
