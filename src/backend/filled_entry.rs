//! A server's entry as it is filled in for one caller. This decides what the caller may share.

use std::io;
use std::sync::Arc;

use http::{HeaderMap, HeaderName};
use sha2::{Digest, Sha256};

use crate::auth::Tokens;
use crate::caller::CallerId;
use crate::config::{
    self, CallerValues, CallerVariable, ConnectionConfig, FilledEndpoint, Redactor, Secret,
};
use crate::services::Services;
use crate::wire::{Failure, FailureCode};

pub type ValuesDigest = [u8; 32];

pub struct FilledEntry {
    pub endpoint: FilledEndpoint,
    /// Callers share a list only if this is equal.
    pub list_digest: ValuesDigest,
    /// Callers share a session only if this is equal.
    pub session_digest: ValuesDigest,
    /// Set if each user has OAuth tokens of her own.
    pub tokens: Option<Arc<Tokens>>,
    pub(super) secrets: Redactor,
}

impl FilledEntry {
    /// Gathers the values of the entry's variables, and puts them in. `headers` are those of the
    /// caller's request.
    pub(super) async fn new(
        connection: &ConnectionConfig,
        per_user_oauth: Option<&Tokens>,
        services: &Services,
        caller: &CallerId,
        headers: &HeaderMap,
    ) -> Result<Arc<Self>, Failure> {
        let mut values = CallerValues::default();
        for variable in &connection.caller_variables {
            let value = match variable {
                CallerVariable::Tenant => caller.tenant.as_deref().map(Secret::new),
                CallerVariable::User => Some(Secret::new(&*caller.user)),
                CallerVariable::Thread => Some(Secret::new(&*caller.thread)),
                CallerVariable::Header(name) => header_value(headers, name)?,
                CallerVariable::Secret(name) => stored_secret(services, caller, name).await?,
                CallerVariable::File(path) => {
                    file_content(values.fill_path(path).map_err(denied)?).await?
                }
            };
            let value = value.filter(|value| !value.expose().is_empty());
            values.insert(
                variable.clone(),
                value.ok_or_else(|| missing(variable, caller))?,
            );
        }
        let endpoint = values.fill_endpoint(&connection.endpoint).map_err(denied)?;
        let tokens = match per_user_oauth {
            Some(shared) => Some(
                services
                    .user_tokens
                    .for_caller(shared, caller, headers)
                    .await?,
            ),
            None => None,
        };

        let exchanged_jwt = tokens.as_ref().and_then(|tokens| tokens.exchanged_jwt());
        let list_digest = digest(values.iter().chain(exchanged_jwt));
        // Headers go with each request, so a user's session can outlast her token. Callers with no
        // name have only their values to tell them apart.
        let outlasts_headers =
            endpoint.program.is_none() && caller.owner().is_named() && connection.is_per_user();
        let session_digest = if outlasts_headers {
            digest(endpoint.url.iter().map(url::Url::as_str))
        } else {
            list_digest
        };
        Ok(Arc::new(Self {
            endpoint,
            list_digest,
            session_digest,
            tokens,
            secrets: values.redactor(),
        }))
    }
}

fn digest<'a>(values: impl Iterator<Item = &'a str>) -> ValuesDigest {
    let mut digest = Sha256::new();
    for value in values {
        digest.update(value.len().to_le_bytes());
        digest.update(value);
    }
    digest.finalize().into()
}

fn denied(cause: impl ToString) -> Failure {
    Failure::not_sent(FailureCode::Denied, cause.to_string())
}

fn missing(variable: &CallerVariable, caller: &CallerId) -> Failure {
    let cause = match variable {
        CallerVariable::Header(name) => format!("the request needs the header {name}"),
        CallerVariable::Secret(name) if caller.owner().is_named() => {
            format!("this user has no secret {name:?}")
        }
        CallerVariable::Secret(name) => {
            format!("it needs the secret {name:?}, and only a named user has secrets")
        }
        _ => format!("{variable} has no value for this caller"),
    };
    Failure::not_sent(FailureCode::AuthRequired, cause)
}

/// A repeated header is refused. If a gateway in front appends one, the client's own copy must not
/// be the one that counts.
fn header_value(headers: &HeaderMap, name: &HeaderName) -> Result<Option<Secret>, Failure> {
    let mut values = headers
        .get_all(name)
        .iter()
        .map(|value| str::from_utf8(value.as_bytes()));
    match (values.next(), values.next()) {
        (None, _) => Ok(None),
        (Some(Ok(text)), None) => Ok(Some(Secret::new(text))),
        _ => Err(denied(format!(
            "the header {name} must be given once, as text"
        ))),
    }
}

async fn stored_secret(
    services: &Services,
    caller: &CallerId,
    name: &str,
) -> Result<Option<Secret>, Failure> {
    let owner = caller.owner();
    if !owner.is_named() {
        return Ok(None);
    }
    match services.user_secrets.of(&owner).await {
        Ok(secrets) => Ok(secrets.get(name).cloned()),
        Err(_) => Err(Failure::unavailable(
            "it needs a stored secret, and the state store is unavailable",
        )),
    }
}

/// The file is read for each request, so that a change to it counts at once.
async fn file_content(path: std::path::PathBuf) -> Result<Option<Secret>, Failure> {
    let reading = tokio::task::spawn_blocking(move || match path.is_file() {
        true => config::read_callers_file(&path).map(Some),
        false => Ok(None),
    });
    let read = reading
        .await
        .unwrap_or_else(|error| Err(io::Error::other(error)));
    read.map_err(|error| Failure::unavailable(format!("can't read this caller's file: {error}")))
}
