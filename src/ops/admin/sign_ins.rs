//! The routes with which a platform signs a user, or everyone, in to a server and out of it.

use http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use url::Url;

use super::{ApiResult, Error, bad_request, named_user, ok};
use crate::auth::links::ConfirmError;
use crate::catalog::{Account, AccountError, Entry};
use crate::http::server;
use crate::ops::Ops;

/// The body of each of these routes.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct SignInRequest {
    tenant: Option<String>,
    /// Without one, it is the sign-in that all callers share.
    user: Option<String>,
    return_to: Option<String>,
    code: Option<String>,
}

impl SignInRequest {
    /// The tenant may also be in the query, as on the routes about users.
    pub fn parse(body: Map<String, Value>, tenant: Option<String>) -> Result<Self, Error> {
        let request: Self = serde_json::from_value(body.into()).map_err(bad_request)?;
        if request.tenant.is_some() && tenant.is_some() {
            return Err(bad_request("tenant: given twice"));
        }
        Ok(Self {
            tenant: request.tenant.or(tenant),
            ..request
        })
    }
}

impl From<AccountError> for Error {
    fn from(error: AccountError) -> Self {
        Self(StatusCode::CONFLICT, error.to_string())
    }
}

impl Ops {
    fn account<'a>(
        &'a self,
        server: &'a Entry,
        request: &SignInRequest,
    ) -> Result<Account<'a>, Error> {
        let user = match (request.user.clone(), request.tenant.clone()) {
            (Some(user), tenant) => Some(named_user(tenant, user)?),
            (None, Some(_)) => {
                return Err(bad_request(
                    "tenant: a tenant has no sign-in of its own; name a `user`",
                ));
            }
            (None, None) => None,
        };
        Ok(self.catalog.account(server, user)?)
    }

    pub(super) fn login(&self, server: &Entry, request: &SignInRequest) -> ApiResult {
        let parse = |text: &str| {
            let url = Url::parse(text)
                .ok()
                .filter(|url| matches!(url.scheme(), "http" | "https"));
            url.ok_or_else(|| bad_request("returnTo: expected an http or https URL"))
        };
        let return_to = request.return_to.as_deref().map(parse).transpose()?;
        let link = self.account(server, request)?.link(return_to)?;
        ok(&json!({"signInUrl": link.as_str()}))
    }

    pub(super) async fn confirm_login(&self, server: &Entry, request: &SignInRequest) -> ApiResult {
        let code = request
            .code
            .as_deref()
            .ok_or_else(|| bad_request("code: missing"))?;
        match self.account(server, request)?.confirm(code).await {
            Ok(()) => Ok(server::empty(StatusCode::NO_CONTENT)),
            Err(ConfirmError::Store(error)) => Err(error.into()),
            Err(error @ ConfirmError::WrongCode) => Err(bad_request(format!("code: {error}"))),
        }
    }

    pub(super) async fn logout(&self, server: &Entry, request: &SignInRequest) -> ApiResult {
        self.account(server, request)?.sign_out().await?;
        Ok(server::empty(StatusCode::NO_CONTENT))
    }
}
