//! The routes with which a platform signs a user, or everyone, in to a server and out of it.

use http::StatusCode;
use serde::{Deserialize, Serialize};
use url::Url;

use super::request::named_user;
use super::{ApiRequest, ApiResult, Error, Query, bad_request, ok};
use crate::auth::links::ConfirmError;
use crate::catalog::{Account, AccountError, Entry};
use crate::http::server;
use crate::ops::Ops;

/// The body of each route about sign-ins.
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct SignInRequest {
    tenant: Option<String>,
    /// Without one, it is the sign-in that all callers share.
    user: Option<String>,
    /// For `login`: where the browser is sent with the code.
    return_to: Option<String>,
    /// For `login/confirm`.
    code: Option<String>,
}

#[derive(Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SignInLink {
    sign_in_url: String,
}

impl SignInRequest {
    /// The tenant may also be in the query, as on the routes about users.
    fn parse(request: &ApiRequest) -> Result<Self, Error> {
        let tenant = request.query(Query::Tenant).map(String::from);
        let request: Self = request.decode()?;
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
        let user = match (&request.user, request.tenant.as_deref()) {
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

    pub(super) async fn login(&self, request: &ApiRequest) -> ApiResult {
        let (server, request) = (&self.server_of(request)?, &SignInRequest::parse(request)?);
        let parse = |text: &str| {
            let url = Url::parse(text)
                .ok()
                .filter(|url| matches!(url.scheme(), "http" | "https"));
            url.ok_or_else(|| bad_request("returnTo: expected an http or https URL"))
        };
        let return_to = request.return_to.as_deref().map(parse).transpose()?;
        let link = self.account(server, request)?.link(return_to)?;
        ok(&SignInLink {
            sign_in_url: link.into(),
        })
    }

    pub(super) async fn confirm_login(&self, request: &ApiRequest) -> ApiResult {
        let (server, request) = (&self.server_of(request)?, &SignInRequest::parse(request)?);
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

    pub(super) async fn logout(&self, request: &ApiRequest) -> ApiResult {
        let (server, request) = (&self.server_of(request)?, &SignInRequest::parse(request)?);
        self.account(server, request)?.sign_out().await?;
        Ok(server::empty(StatusCode::NO_CONTENT))
    }
}
