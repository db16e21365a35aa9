//! The address that the browser comes back to after a sign-in.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tokio::net::TcpListener;
use url::{Host, Url};

use crate::config::OAuth;
use crate::wire::headers::is_loopback;

const DEFAULT_URI: &str = "http://127.0.0.1/callback";

#[derive(Debug, thiserror::Error)]
pub enum RedirectError {
    #[error(
        "`oauth.redirectUri` must be an http URL on this machine, or else be forwarded to `oauth.redirectPort`"
    )]
    Unreachable,
    #[error("can't listen for the redirect: {0}")]
    Listen(#[from] io::Error),
}

/// Listens on loopback, and returns the redirect URI that leads to the listener.
pub async fn listen_for_redirect(oauth: &OAuth) -> Result<(TcpListener, String), RedirectError> {
    let written = oauth.redirect_uri.as_deref().unwrap_or(DEFAULT_URI);
    let mut url = Url::parse(written).or(Err(RedirectError::Unreachable))?;
    let is_local = url.scheme() == "http" && url.host_str().is_some_and(is_loopback);
    if !is_local {
        let port = oauth.redirect_port.ok_or(RedirectError::Unreachable)?;
        return Ok((
            TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?,
            written.into(),
        ));
    }

    let address: IpAddr = match url.host() {
        Some(Host::Ipv4(address)) => address.into(),
        Some(Host::Ipv6(_)) => Ipv6Addr::LOCALHOST.into(),
        _ => Ipv4Addr::LOCALHOST.into(),
    };
    let port = oauth.redirect_port.or(url.port()).unwrap_or(0);
    let listener = TcpListener::bind((address, port)).await?;
    if url.port().is_some() {
        return Ok((listener, written.into()));
    }
    // Providers let a program choose the port of a loopback address (RFC 8252).
    let _ = url.set_port(Some(listener.local_addr()?.port()));
    Ok((listener, url.into()))
}
