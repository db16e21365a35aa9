//! Opens a connection to a server, and finds out which protocol the server speaks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use url::Url;

use super::endpoints::Load;
use super::handshake::{self, HandshakeError, Negotiated};
use super::remote::{self, Http, Variant};
use super::rpc::RpcClient;
use super::stdio::child;
use super::{ConnectOptions, Connector, KnownProtocol, ServerConnection, Target, watch};
use crate::config::{Protocol, RemoteKind};
use crate::telemetry::logs::printable;
use crate::wire::{Era, Failure, FailureCode};

/// A legacy server may never answer `server/discover`, so the wait for an answer is limited while
/// there are other variants left to try.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// That wait is also at most the time allowed for connecting, divided by this number.
const PROBE_TIMEOUT_DIVISOR: u32 = 3;

/// Opens a connection, trying each allowed variant of the protocol until one works.
///
/// This is cancel safe: dropping the future ends any process or session that it started.
pub async fn connect(
    connector: &Arc<Connector>,
    options: &ConnectOptions,
) -> Result<ServerConnection, Failure> {
    if is_probed_in_place(connector, options)
        && let Ok(connection) = attempt(connector, None, options).await
    {
        *connector.known_protocol.lock() = match connection.era() {
            Era::Legacy => KnownProtocol::Legacy,
            Era::Modern => KnownProtocol::Modern,
        };
        return Ok(connection);
    }
    let mut remaining = VecDeque::from(variants_to_try(connector, options));
    let mut errors: Vec<(Variant, HandshakeError)> = Vec::new();
    while let Some(variant) = remaining.pop_front() {
        let is_probe = variant == Variant::Modern && !remaining.is_empty();
        let timeout = if is_probe {
            PROBE_TIMEOUT.min(options.timeout / PROBE_TIMEOUT_DIVISOR)
        } else {
            Duration::MAX
        };
        let attempting = attempt(connector, Some(variant), options);
        let error = match tokio::time::timeout(timeout, attempting).await {
            Ok(Ok(connection)) => {
                let refused_legacy = errors
                    .iter()
                    .any(|failed| matches!(failed, (Variant::Legacy, HandshakeError::Refused(_))));
                remember(connector, variant, options, refused_legacy);
                return Ok(connection);
            }
            // A gateway may refuse the method that it doesn't know, and let `initialize` through.
            Ok(Err(HandshakeError::Final(failure)))
                if is_probe && failure.code == FailureCode::AuthRequired =>
            {
                HandshakeError::Final(failure)
            }
            Ok(Err(HandshakeError::Final(failure))) => {
                return Err(connect_failure(connector, options, failure));
            }
            Ok(Err(error)) => error,
            Err(_) => {
                // The server may just be slow to start, so the modern era gets the rest of the
                // time if nothing else works.
                remaining.push_back(variant);
                continue;
            }
        };
        errors.push((variant, error));
    }
    let failure = most_informative(errors).into_failure();
    Err(connect_failure(connector, options, failure))
}

/// A client that begins in the modern era would have got that from a program that speaks both.
fn is_probed_in_place(connector: &Connector, options: &ConnectOptions) -> bool {
    options.owner.as_ref().is_some_and(|owner| owner.probes())
        && options.launch.command().is_some()
        && connector.connection.protocol == Protocol::Auto
        && *connector.known_protocol.lock() == KnownProtocol::Unknown
}

/// Returns the variants that the config allows, the most promising first.
fn variants_to_try(connector: &Connector, options: &ConnectOptions) -> Vec<Variant> {
    use Variant::{Legacy, Modern, Sse};
    let remote = connector.connection.remote();
    let order = match *connector.known_protocol.lock() {
        KnownProtocol::Sse => [Sse, Modern, Legacy],
        KnownProtocol::Legacy => [Legacy, Modern, Sse],
        // On stdio, `server/discover` crashes or stalls some legacy servers.
        KnownProtocol::Unknown if remote.is_none() => [Legacy, Modern, Sse],
        KnownProtocol::Modern if options.prefers_legacy() => [Legacy, Modern, Sse],
        KnownProtocol::Unknown | KnownProtocol::Modern | KnownProtocol::ModernOnly => {
            [Modern, Legacy, Sse]
        }
    };
    // A stdio server has the same variants as a Streamable HTTP one.
    let kind = remote.map_or(Some(RemoteKind::Http), |remote| remote.kind);
    let is_allowed = |variant: &Variant| match variant {
        Modern => {
            connector.connection.protocol != Protocol::Legacy && kind != Some(RemoteKind::Sse)
        }
        Legacy => {
            connector.connection.protocol != Protocol::Modern && kind != Some(RemoteKind::Sse)
        }
        Sse => connector.connection.protocol != Protocol::Modern && kind != Some(RemoteKind::Http),
    };
    order.into_iter().filter(is_allowed).collect()
}

/// Connects and shakes hands in one variant. Each attempt starts a process of its own, since
/// some servers keep to the era of their first message. With no variant, one process is asked in
/// the modern era and then in the legacy one, as clients do.
async fn attempt(
    connector: &Arc<Connector>,
    variant: Option<Variant>,
    options: &ConnectOptions,
) -> Result<ServerConnection, HandshakeError> {
    let (urls, endpoints) = match (&options.launch.target, &connector.endpoints) {
        (Target::Command(command), _) => {
            let rpc = child::spawn(connector, command, options).await;
            let rpc = rpc.map_err(HandshakeError::Final)?;
            return shake_hands(rpc, None, variant, options).await;
        }
        (Target::Urls(urls), endpoints) => (urls, endpoints.as_ref().expect("it is remote")),
    };
    let first = endpoints.choose().await;
    let first = first.map_err(|it| HandshakeError::Final(Failure::unavailable(it.to_string())))?;
    let at_endpoint = async |home: Load| {
        let http = Http::new(
            connector,
            endpoints,
            home,
            urls,
            variant.unwrap_or(Variant::Modern),
        );
        let http = http.map_err(HandshakeError::Final)?;
        let rpc = RpcClient::new(connector, options, http.clone());
        shake_hands(rpc, Some(http), variant, options).await
    };
    let is_final = |error: &HandshakeError| holds_at_every_endpoint(connector, urls, error);
    endpoints.shake_hands(first, at_endpoint, is_final).await
}

fn holds_at_every_endpoint(connector: &Connector, urls: &[Url], error: &HandshakeError) -> bool {
    match error {
        // That most likely means the wrong era, unless one of several URLs is mistyped.
        HandshakeError::Refused(_) => {
            urls.len() == 1 && *connector.known_protocol.lock() == KnownProtocol::Unknown
        }
        HandshakeError::Broke(_) => false,
        HandshakeError::Final(failure) => failure.code == FailureCode::RateLimited,
    }
}

async fn shake_hands(
    rpc: Arc<RpcClient>,
    http: Option<Arc<Http>>,
    variant: Option<Variant>,
    options: &ConnectOptions,
) -> Result<ServerConnection, HandshakeError> {
    let closer = rpc.closing.clone().drop_guard();
    if let (Some(Variant::Sse), Some(http)) = (variant, &http) {
        remote::connect_sse(&rpc, http)
            .await
            .map_err(|failure| HandshakeError::of(&rpc, failure))?;
    }
    let negotiated = match variant {
        Some(Variant::Modern) => handshake::modern(&rpc).await?,
        Some(Variant::Legacy | Variant::Sse) => handshake::legacy(&rpc, http).await?,
        None => probe_in_place(&rpc).await?,
    };
    if negotiated.revision.era() == Era::Modern && negotiated.features.list_changes {
        watch::follow_lists(&rpc, options.on_unsolicited.clone()).await;
    }
    Ok(ServerConnection {
        id: fastrand::u64(..),
        rpc,
        negotiated,
        log_level: Mutex::default(),
        unsubscribing: Arc::default(),
        probing: Arc::default(),
        _closer: closer,
    })
}

/// The probe is given up when its client gives it up.
async fn probe_in_place(rpc: &Arc<RpcClient>) -> Result<Negotiated, HandshakeError> {
    let given_up = OptionFuture::from(rpc.direct_owner.as_ref().map(|it| it.turned_legacy()));
    tokio::select! {
        probed = tokio::time::timeout(PROBE_TIMEOUT, handshake::modern(rpc)) => {
            if let Ok(Ok(negotiated)) = probed {
                return Ok(negotiated);
            }
        }
        Some(()) = given_up => {}
    }
    handshake::legacy(rpc, None).await
}

/// Updates what is known of the server's protocol after a handshake in `variant` succeeded.
fn remember(
    connector: &Connector,
    variant: Variant,
    options: &ConnectOptions,
    refused_legacy: bool,
) {
    let mut known_protocol = connector.known_protocol.lock();
    *known_protocol = match variant {
        Variant::Sse => KnownProtocol::Sse,
        Variant::Legacy if options.prefers_legacy() => *known_protocol,
        Variant::Legacy => KnownProtocol::Legacy,
        Variant::Modern if refused_legacy || *known_protocol == KnownProtocol::ModernOnly => {
            KnownProtocol::ModernOnly
        }
        Variant::Modern => KnownProtocol::Modern,
    };
}

/// Turns a handshake's failure into the one that callers see. Whatever went wrong in the
/// handshake, no caller's request was sent.
fn connect_failure(connector: &Connector, options: &ConnectOptions, failure: Failure) -> Failure {
    let is_specific = matches!(
        failure.code,
        FailureCode::AuthRequired | FailureCode::RateLimited
    );
    let code = if is_specific {
        failure.code
    } else {
        FailureCode::ServerUnavailable
    };
    let mut cause = connector.mask_secrets(options.access.as_deref(), &failure.cause);
    if connector.connection.is_sandboxed() && !cause.contains("sandbox") {
        cause += " (it is sandboxed, and may need more in `sandbox.read`)";
    }
    Failure {
        retry_after: failure.retry_after,
        wants_sign_in: failure.wants_sign_in,
        ..Failure::not_sent(code, printable(&cause))
    }
}

/// Chooses which error to report when every attempt has failed.
///
/// A refusal may only mean that the era was wrong, so a handshake that broke off says more, and a
/// demand for credentials more still. Among errors of one kind, the legacy era's is the plainest.
fn most_informative(errors: Vec<(Variant, HandshakeError)>) -> HandshakeError {
    let best = errors.into_iter().min_by_key(|(variant, error)| {
        let rank = match error {
            HandshakeError::Final(_) => 0,
            HandshakeError::Broke(_) => 1,
            HandshakeError::Refused(_) => 2,
        };
        (rank, *variant != Variant::Legacy)
    });
    let (_, error) = best.expect("there is always an attempt");
    error
}
