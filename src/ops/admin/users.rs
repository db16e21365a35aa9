//! The routes about one user: her secrets, and forgetting her.

use http::StatusCode;
use serde_json::{Map, Value};

use super::{ApiResult, Error, bad_request, conflict, not_found, ok};
use crate::caller::Owner;
use crate::catalog::SessionInfo;
use crate::config::{CallerVariable, check_secret_name};
use crate::http::server;
use crate::ops::Ops;
use crate::pool::Dial;
use crate::telemetry::metrics::Eviction;

/// Linux takes no larger variable than 128 KiB.
const MAX_SECRET_BYTES: usize = 64 << 10;
const MAX_SECRETS_PER_USER: usize = 256;

impl Ops {
    pub(super) async fn list_secrets(&self, owner: &Owner) -> ApiResult {
        let secrets = self.services.user_secrets.of(owner).await?;
        ok(&secrets.keys().collect::<Vec<_>>())
    }

    pub(super) async fn put_secret(
        &self,
        owner: &Owner,
        name: &str,
        body: Map<String, Value>,
    ) -> ApiResult {
        check_secret_name(name).map_err(|error| bad_request(format!("name: {error}")))?;
        let value = read_value(&body)?;
        let secrets = &self.services.user_secrets;
        let known = secrets.of(owner).await?;
        if known.len() >= MAX_SECRETS_PER_USER && !known.contains_key(name) {
            return Err(conflict(format!(
                "a user may have {MAX_SECRETS_PER_USER} secrets; delete one"
            )));
        }
        if secrets.put(owner, name, value).await? {
            // A remote session gets the new value with its next request, but a process can't.
            self.pool.evict(Eviction::Config, |session| {
                holds_secret(session, owner, name) && session.server.starts_processes()
            });
            self.catalog.credentials_changed(owner);
        }
        Ok(server::empty(StatusCode::NO_CONTENT))
    }

    pub(super) async fn delete_secret(&self, owner: &Owner, name: &str) -> ApiResult {
        if !self.services.user_secrets.remove(owner, name).await? {
            return Err(not_found(format!("this user has no secret {name:?}")));
        }
        self.pool.evict(Eviction::Config, |session| {
            holds_secret(session, owner, name)
        });
        self.catalog.credentials_changed(owner);
        Ok(server::empty(StatusCode::NO_CONTENT))
    }

    pub(super) async fn forget_user(&self, owner: &Owner) -> ApiResult {
        self.relay.forget_user(owner).await?;
        Ok(server::empty(StatusCode::NO_CONTENT))
    }
}

fn holds_secret(session: &SessionInfo, owner: &Owner, name: &str) -> bool {
    let is_that_secret =
        |variable: &CallerVariable| matches!(variable, CallerVariable::Secret(own) if own == name);
    let variables = &session.server.connection().caller_variables;
    session.is_of(owner) && variables.iter().any(is_that_secret)
}

/// A value that is pasted or piped in often ends in a line break, which no server expects of a token.
fn read_value(body: &Map<String, Value>) -> Result<&str, Error> {
    let value = body
        .get("value")
        .and_then(Value::as_str)
        .filter(|_| body.len() == 1);
    let value = value.ok_or_else(|| bad_request(r#"expected {"value": "…"}"#))?;
    let value = if value.trim().contains('\n') {
        value
    } else {
        value.trim()
    };
    if value.is_empty() || value.len() > MAX_SECRET_BYTES || value.contains('\0') {
        return Err(bad_request(format!(
            "value: expected text of 1 to {MAX_SECRET_BYTES} bytes, with no NUL"
        )));
    }
    Ok(value)
}
