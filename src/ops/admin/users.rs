//! The routes about users and tenants: listing them, their secrets, and forgetting them.

use std::sync::Arc;

use http::StatusCode;
use serde::Serialize;
use serde_json::{Map, Value};

use super::request::{named_user, scope_name, tenant_name};
use super::{ApiRequest, ApiResult, Error, Query, bad_request, conflict, not_found, ok};
use crate::backend::remove_workspaces;
use crate::caller::{Owner, Users};
use crate::config::{ServerConfig, check_secret_name};
use crate::http::server;
use crate::ops::Ops;

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;
/// Linux takes no larger variable than 128 KiB.
const MAX_SECRET_BYTES: usize = 64 << 10;
const MAX_SECRETS_PER_USER: usize = 256;

#[derive(Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "User")]
pub struct UserReport {
    tenant: Option<Arc<str>>,
    user: Arc<str>,
    /// Their names.
    secrets: Vec<String>,
    sign_ins: Vec<SignIn>,
}

#[derive(Serialize, schemars::JsonSchema)]
struct SignIn {
    server: String,
    /// Set if the server is an added profile's own.
    profile: Option<String>,
}

impl Ops {
    pub(super) async fn list_users(&self, request: &ApiRequest) -> ApiResult {
        let tenant = tenant_name(request.query(Query::Tenant))?;
        let after = request.query(Query::After).map(|user| Owner {
            tenant: tenant.clone(),
            user: user.into(),
        });
        let limit = request.count(Query::Limit)?.unwrap_or(DEFAULT_PAGE);
        if !(1..=MAX_PAGE).contains(&limit) {
            return Err(bad_request(format!("limit: expected 1 to {MAX_PAGE}")));
        }
        let users = self.store().users(&tenant, after.as_ref(), limit as u32);
        let mut reports = Vec::new();
        // One at a time, since calls need the store too.
        for owner in users.await? {
            reports.push(self.report_user(&owner).await?);
        }
        ok(&reports)
    }

    async fn report_user(&self, owner: &Owner) -> Result<UserReport, Error> {
        let sign_ins = self.services.user_tokens.sign_ins(owner).await?;
        let sign_ins = sign_ins.iter().map(|name| {
            let (profile, server) = ServerConfig::split_state_name(name);
            SignIn {
                server: server.into(),
                profile: profile.map(String::from),
            }
        });
        Ok(UserReport {
            tenant: owner.tenant.clone(),
            user: owner.user.clone(),
            secrets: self.store().secrets.of(owner).names().await?,
            sign_ins: sign_ins.collect(),
        })
    }

    pub(super) async fn list_secrets(&self, request: &ApiRequest) -> ApiResult {
        ok(&self.store().secrets.of(&user_of(request)?).names().await?)
    }

    pub(super) async fn put_secret(&self, request: &ApiRequest) -> ApiResult {
        let (owner, name, body) = (
            &user_of(request)?,
            request.segment("secret"),
            request.object()?,
        );
        check_secret_name(name).map_err(|error| bad_request(format!("name: {error}")))?;
        let value = read_value(&body)?;
        let secrets = self.store().secrets.of(owner);
        let known = secrets.names().await?;
        if known.len() >= MAX_SECRETS_PER_USER && !known.iter().any(|it| it == name) {
            return Err(conflict(format!(
                "a user may have {MAX_SECRETS_PER_USER} secrets; delete one"
            )));
        }
        // Platforms store a secret again before each run, and that must close no session.
        let old = secrets.get::<String>(name).await;
        if !old.is_ok_and(|old| old.as_deref() == Some(value)) {
            secrets.put(name, &value).await?;
            self.publish().await?;
        }
        Ok(server::empty(StatusCode::NO_CONTENT))
    }

    pub(super) async fn delete_secret(&self, request: &ApiRequest) -> ApiResult {
        let (owner, name) = (&user_of(request)?, request.segment("secret"));
        if !self.store().secrets.of(owner).remove(name).await? {
            return Err(not_found(format!("this user has no secret {name:?}")));
        }
        self.publish().await?;
        Ok(server::empty(StatusCode::NO_CONTENT))
    }

    pub(super) async fn forget_user(&self, request: &ApiRequest) -> ApiResult {
        let user = Users::One(user_of(request)?);
        self.forget(user, request.flag(Query::Workspaces)?).await
    }

    pub(super) async fn forget_tenant(&self, request: &ApiRequest) -> ApiResult {
        let with_workspaces = request.flag(Query::Workspaces)?;
        let tenant = scope_name("tenant", Some(request.segment("tenant")))?;
        // Another replica may have added a profile a moment ago.
        self.follow_store().await?;
        for (profile, its_tenant) in self.catalog.added_profile_names() {
            if its_tenant.as_ref() == Some(&tenant) {
                self.catalog.remove_profile(&profile).await?;
            }
        }
        self.forget(Users::OfTenant(tenant), with_workspaces).await
    }

    async fn forget(&self, users: Users, with_workspaces: bool) -> ApiResult {
        let store = self.store();
        // First, so that no sign-in or call that is under way writes to the store afterwards.
        store.log_forgotten(&users).await?;
        self.publish().await?;
        store.remove_users(&users).await?;
        // A request may have opened a session with their secrets meanwhile.
        store.log_forgotten(&users).await?;
        self.publish().await?;

        let settings = self.catalog.settings();
        if let Some(workspaces) = settings.workspaces.as_ref().filter(|_| with_workspaces) {
            // A process that is ending may still write to its workspace.
            self.sync_everywhere("/processes").await?;
            let removed = remove_workspaces(workspaces.layout.clone(), users).await;
            removed.map_err(|error| {
                let message =
                    format!("all else is forgotten, but a workspace can't be removed: {error}");
                Error(StatusCode::INTERNAL_SERVER_ERROR, message)
            })?;
        }
        Ok(server::empty(StatusCode::NO_CONTENT))
    }
}

fn user_of(request: &ApiRequest) -> Result<Owner, Error> {
    named_user(request.query(Query::Tenant), request.segment("user"))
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
