//! The first exchange in each era, and what it tells about the server.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::oneshot;

use super::channel::Channel;
use super::{Exchange, OWN_CAPABILITIES, remote};
use crate::wire::{
    Era, ErrorCode, Failure, FailureCode, Json, Message, Method, Object, Reply, Revision, era, meta,
};

/// Some servers send a stream's headers only with its first event, so the wait for them is short.
const STREAM_WAIT: Duration = Duration::from_millis(250);

pub struct Negotiated {
    pub revision: Revision,
    pub features: Features,
    pub instructions: Option<String>,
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

pub enum HandshakeError {
    /// The server answered, but not in this era or on this transport.
    Refused(Failure),
    /// It broke off. Another era may still work.
    Broke(Failure),
    /// No other attempt would fare better.
    Final(Failure),
}

impl HandshakeError {
    pub fn of(channel: &Channel, failure: Failure) -> Self {
        match failure.code {
            FailureCode::AuthRequired | FailureCode::RateLimited => Self::Final(failure),
            _ if channel.has_headers() && channel.is_lost() => Self::Final(failure),
            FailureCode::ServerUnavailable if channel.has_headers() => Self::Refused(failure),
            _ => Self::Broke(failure),
        }
    }

    pub fn into_failure(self) -> Failure {
        let (Self::Refused(failure) | Self::Broke(failure) | Self::Final(failure)) = self;
        failure
    }
}

async fn ask(
    channel: &Arc<Channel>,
    method: Method,
    params: Object,
) -> Result<Reply, HandshakeError> {
    Exchange::start(channel, method, params, HeaderMap::new(), None)
        .reply()
        .await
        .map_err(|it| HandshakeError::of(channel, it))
}

fn refused(method: &Method, why: &str) -> HandshakeError {
    HandshakeError::Refused(Failure::unavailable(format!(
        "it refused {}: {why}",
        method.as_ref()
    )))
}

pub async fn modern(channel: &Arc<Channel>) -> Result<Negotiated, HandshakeError> {
    let mut params = Object::default();
    era::adapt_request(&mut params, Era::Modern, &OWN_CAPABILITIES, None);
    let lists_ours = |versions: Option<Vec<String>>| {
        versions.is_some_and(|all| all.iter().any(|it| it == Revision::MODERN.as_str()))
    };
    let mut reply = ask(channel, Method::Discover, params.clone()).await?;
    // The negotiation is to try again with a version that the error lists, even if it is the one just tried.
    if reply.error_code() == Some(ErrorCode::UNSUPPORTED_PROTOCOL_VERSION)
        && lists_ours(
            reply
                .payload()
                .object("data")
                .and_then(|data| data.decode("supported")),
        )
    {
        reply = ask(channel, Method::Discover, params).await?;
    }
    let result = reply
        .into_result()
        .map_err(|error| refused(&Method::Discover, &error))?;
    if lists_ours(result.decode("supportedVersions")) {
        Ok(Negotiated::read(Revision::MODERN, &result))
    } else {
        Err(refused(
            &Method::Discover,
            "it lists no protocol version that the proxy speaks",
        ))
    }
}

pub async fn legacy(
    channel: &Arc<Channel>,
    offer_roots: bool,
) -> Result<Negotiated, HandshakeError> {
    let mut capabilities = OWN_CAPABILITIES.object().unwrap_or_default();
    if offer_roots {
        capabilities.set("roots", Json::literal(r#"{"listChanged":true}"#));
    }
    // No `_meta` here: some servers take any for the mark of a modern request.
    let params = Object::default()
        .with("protocolVersion", Revision::LAST_LEGACY.as_str())
        .with("capabilities", capabilities)
        .with("clientInfo", Json::of(&crate::wire::identity()));
    let ((initialized, may_listen), (tried_stream, listening)) =
        (oneshot::channel(), oneshot::channel());
    channel.spawn(remote::keep_session(
        channel.clone(),
        may_listen,
        tried_stream,
    ));

    let result = ask(channel, Method::Initialize, params)
        .await?
        .into_result();
    let result = result.map_err(|error| refused(&Method::Initialize, &error))?;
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
    if let Some(http) = channel.http() {
        let _ = http.revision.set(revision);
    }

    let note = Message::Notification {
        method: Method::Initialized,
        params: Object::default(),
    };
    if let (_, Some(delivery)) = channel.deliver(&note, HeaderMap::new(), None) {
        delivery.await.map_err(HandshakeError::Final)?;
    }
    let _ = initialized.send(());
    let _ = tokio::time::timeout(STREAM_WAIT, listening).await;
    Ok(Negotiated::read(revision, &result))
}

impl Negotiated {
    /// Lenient: a capability in an odd shape costs only itself.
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
        let instructions = result
            .decode::<String>("instructions")
            .filter(|text| !text.trim().is_empty());
        Self {
            revision,
            features,
            instructions,
        }
    }
}
