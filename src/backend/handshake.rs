//! The first exchange in each era, and what it tells about the server.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::oneshot;

use super::remote::{self, Http};
use super::rpc::RpcClient;
use super::{Credentials, Exchange, capabilities};
use crate::wire::{
    Era, ErrorCode, Failure, FailureCode, Json, Message, Method, Object, Reply, Revision, meta,
};

/// How long a legacy handshake waits for the standing stream to open. The wait is short because
/// some servers send a stream's headers only with its first event.
const STREAM_WAIT: Duration = Duration::from_millis(250);

/// What a handshake has established about a server.
pub struct Negotiated {
    pub revision: Revision,
    pub features: Features,
    pub instructions: Option<String>,
    /// The server's whole answer.
    pub result: Json,
}

/// The capabilities that the proxy acts on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Features {
    pub tools: bool,
    pub prompts: bool,
    pub resources: bool,
    pub list_changes: bool,
    pub logging: bool,
    pub tasks: bool,
}

/// Why a handshake failed, which decides whether another variant is tried.
pub enum HandshakeError {
    /// The server answered, but not in this era or on this transport.
    Refused(Failure),
    /// The handshake broke off. Another era may still work.
    Broke(Failure),
    /// No other attempt would fare better.
    Final(Failure),
}

impl HandshakeError {
    /// Classifies the failure of a request that was part of a handshake.
    pub fn of(rpc: &RpcClient, failure: Failure) -> Self {
        match failure.code {
            FailureCode::AuthRequired | FailureCode::RateLimited => Self::Final(failure),
            _ if rpc.is_http() && rpc.is_lost() => Self::Final(failure),
            FailureCode::ServerUnavailable if rpc.is_http() => Self::Refused(failure),
            _ => Self::Broke(failure),
        }
    }

    pub fn into_failure(self) -> Failure {
        let (Self::Refused(failure) | Self::Broke(failure) | Self::Final(failure)) = self;
        failure
    }
}

/// Sends one request of a handshake, and waits for the reply.
async fn request(
    rpc: &Arc<RpcClient>,
    method: Method,
    params: Object,
) -> Result<Reply, HandshakeError> {
    Exchange::start(rpc, method, params, Credentials::default(), None)
        .reply()
        .await
        .map_err(|failure| HandshakeError::of(rpc, failure))
}

fn refused(method: &Method, why: impl Display) -> HandshakeError {
    HandshakeError::Refused(Failure::unavailable(format!(
        "it refused {}: {why}",
        method.as_ref()
    )))
}

/// Performs the modern era's handshake, `server/discover`.
pub async fn modern(rpc: &Arc<RpcClient>) -> Result<Negotiated, HandshakeError> {
    let params = rpc.modern_params(Object::default());
    let mut reply = request(rpc, Method::Discover, params.clone()).await?;
    // Version negotiation means trying again with a version that the error lists, even if that
    // version is the one just tried.
    if suggests_modern_revision(&reply) {
        reply = request(rpc, Method::Discover, params).await?;
    }
    let result = reply
        .into_result()
        .map_err(|error| refused(&Method::Discover, error))?;
    if lists_modern_revision(result.decode("supportedVersions")) {
        Ok(Negotiated::read(Revision::MODERN, &result))
    } else {
        Err(refused(
            &Method::Discover,
            "it lists no protocol version that the proxy speaks",
        ))
    }
}

/// Whether a reply refuses the protocol version, but lists the proxy's version as supported.
fn suggests_modern_revision(reply: &Reply) -> bool {
    if reply.error_code() != Some(ErrorCode::UNSUPPORTED_PROTOCOL_VERSION) {
        return false;
    }
    let data = reply.payload().object("data");
    lists_modern_revision(data.and_then(|data| data.decode("supported")))
}

fn lists_modern_revision(versions: Option<Vec<String>>) -> bool {
    versions
        .iter()
        .flatten()
        .any(|version| version == Revision::MODERN.as_str())
}

/// Performs the legacy era's handshake: `initialize`, and then `notifications/initialized`.
pub async fn legacy(
    rpc: &Arc<RpcClient>,
    http: Option<Arc<Http>>,
) -> Result<Negotiated, HandshakeError> {
    let wanted = match &rpc.direct_owner {
        Some(owner) => owner.legacy_revision().await,
        None => Revision::LAST_LEGACY,
    };
    // `_meta` is left out, because some servers take any request that has it for a modern one.
    let params = Object::default()
        .with("protocolVersion", wanted.as_str())
        .with(
            "capabilities",
            capabilities::for_legacy_server(&rpc.capabilities),
        )
        .with("clientInfo", rpc.client_info.clone());
    let (signal_initialized, initialized) = oneshot::channel();
    let (signal_stream_tried, stream_tried) = oneshot::channel();
    match &http {
        Some(http) if http.has_standing_stream() => {
            let keep =
                remote::keep_session(rpc.clone(), http.clone(), initialized, signal_stream_tried);
            rpc.spawn(keep);
        }
        _ => drop(signal_stream_tried),
    }

    let reply = request(rpc, Method::Initialize, params).await?;
    let result = reply
        .into_result()
        .map_err(|error| refused(&Method::Initialize, error))?;
    let revision = result
        .str("protocolVersion")
        .and_then(|version| version.parse().ok())
        .unwrap_or(Revision::Nov2024);
    if revision.era() == Era::Modern {
        return Err(refused(
            &Method::Initialize,
            "it chose a protocol version that has no such handshake",
        ));
    }
    if let Some(http) = &http {
        let _ = http.revision.set(revision);
    }

    let notification = Message::signal(Method::Initialized);
    if let (_, Some(delivery)) = rpc.deliver(&notification, Credentials::default(), None) {
        delivery.await.map_err(HandshakeError::Final)?;
    }
    let _ = signal_initialized.send(());
    let _ = tokio::time::timeout(STREAM_WAIT, stream_tried).await;
    Ok(Negotiated::read(revision, &result))
}

impl Negotiated {
    /// Reads a handshake's result leniently: a malformed capability counts as absent, and doesn't
    /// affect the others.
    fn read(revision: Revision, result: &Object) -> Self {
        let declared: Value = result.decode("capabilities").unwrap_or_default();
        let has = |key: &str| declared[key].is_object();
        let features = Features {
            tools: has("tools"),
            prompts: has("prompts"),
            resources: has("resources"),
            list_changes: ["tools", "prompts", "resources"]
                .iter()
                .any(|key| declared[key]["listChanged"] == true),
            logging: has("logging"),
            tasks: has("tasks") || declared["extensions"][meta::TASKS_EXTENSION].is_object(),
        };
        let result = result.to_json().detached().without_lone_surrogates();
        let instructions = (result.object())
            .and_then(|result| result.decode::<String>("instructions"))
            .filter(|text| !text.trim().is_empty());
        Self {
            revision,
            features,
            instructions,
            result,
        }
    }
}
