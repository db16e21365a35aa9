//! Signing in to a server through the running proxy, and out of it, and what follows for the lists
//! and the sessions.

use std::sync::Arc;

use url::Url;

use crate::auth::Tokens;
use crate::auth::links::{ConfirmError, LinkRequest};
use crate::caller::{Owner, Users};
use crate::catalog::{Catalog, Entry};
use crate::config::Grant;
use crate::pool::Dial;
use crate::store::StoreError;
use crate::telemetry::metrics::Eviction;

/// One user's sign-in to a server, or the one that all its callers share.
pub struct Account<'a> {
    catalog: &'a Catalog,
    server: &'a Entry,
    user: Option<Owner>,
    tokens: Arc<Tokens>,
}

/// Why there is no such sign-in to make.
#[derive(Debug, thiserror::Error)]
pub enum AccountError {
    #[error("it is not an enabled server with `oauth` and the authorization_code grant")]
    NoSignIn,
    #[error("it has `oauth.perUser`, so a `user` must be named")]
    NeedsUser,
    #[error("all its callers share one sign-in, so no `user` may be named; or set `oauth.perUser`")]
    Shared,
    #[error("a browser needs `sidecar.publicUrl` to come back to")]
    NoPublicUrl,
}

impl Catalog {
    pub fn account<'a>(
        &'a self,
        server: &'a Entry,
        user: Option<Owner>,
    ) -> Result<Account<'a>, AccountError> {
        let upstream = server.upstream().ok_or(AccountError::NoSignIn)?;
        let shared = upstream.connector.tokens.as_ref();
        let shared = shared.filter(|tokens| tokens.settings().grant == Grant::AuthorizationCode);
        let shared = shared.ok_or(AccountError::NoSignIn)?;
        let tokens = match (&user, shared.settings().per_user) {
            (Some(user), true) => self.context.services.user_tokens.of_user(shared, user),
            (None, false) => shared.clone(),
            (None, true) => return Err(AccountError::NeedsUser),
            (Some(_), false) => return Err(AccountError::Shared),
        };
        Ok(Account {
            catalog: self,
            server,
            user,
            tokens,
        })
    }
}

impl Account<'_> {
    /// A link at which a person signs in, and is given a code for [`Self::confirm`].
    pub fn link(&self, return_to: Option<Url>) -> Result<Url, AccountError> {
        let public_url = self.catalog.settings().public_url.clone();
        let links = &self.catalog.context.services.sign_in_links;
        Ok(links.issue(LinkRequest {
            tokens: self.tokens.clone(),
            server: self.server.config.display_name.clone(),
            public_url: public_url.ok_or(AccountError::NoPublicUrl)?,
            return_to,
        }))
    }

    pub async fn confirm(&self, code: &str) -> Result<(), ConfirmError> {
        let links = &self.catalog.context.services.sign_in_links;
        links.confirm(&self.tokens, code).await?;
        self.start_afresh("signed in");
        Ok(())
    }

    pub async fn sign_out(&self) -> Result<(), StoreError> {
        if self.tokens.sign_out().await? {
            self.start_afresh("signed out");
        }
        Ok(())
    }

    /// The sessions and the lists were those of whoever was signed in before.
    fn start_afresh(&self, event: &str) {
        let user = self.user.as_ref();
        let tenant = user.and_then(|user| user.tenant.as_deref());
        tracing::info!(
            server = self.server.name(),
            tenant,
            user = user.map(|user| &*user.user),
            "{event}"
        );
        let (controls, pool) = (&self.server.controls, &self.catalog.context.pool);
        pool.evict(Eviction::Config, |it| {
            it.server.server_id() == controls.id && user.is_none_or(|user| it.is_of(user))
        });
        match user {
            Some(user) => self.catalog.credentials_changed(&Users::One(user.clone())),
            None => drop(self.catalog.begin_refresh(controls)),
        }
    }
}
