//! What follows for the sessions and the lists when stored secrets or tokens have changed.

use std::sync::Arc;

use crate::auth::SecretChange;
use crate::caller::{Owner, Users};
use crate::catalog::{Catalog, SessionInfo};
use crate::config::CallerVariable;
use crate::pool::Dial;
use crate::telemetry::metrics::Eviction;

impl Catalog {
    pub async fn reload_secret(&self, owner: Owner, name: &str) {
        let secrets = &self.context.services.user_secrets;
        let Some(change) = secrets.reload(&owner, name).await else {
            return;
        };
        self.context.pool.evict(Eviction::Config, |session| {
            // A remote session gets a new value with its next request, but a process can't.
            holds_secret(session, &owner, name)
                && (change == SecretChange::Removed || session.server.starts_processes())
        });
        self.credentials_changed(&Users::One(owner));
    }

    /// Takes up the tokens that all callers share, for the server of one state name or for all.
    pub fn reload_shared_tokens(self: &Arc<Self>, name: Option<&str>) {
        for instance in self.base_instances() {
            let tokens = instance.upstream.connector.tokens.clone();
            let Some(tokens) = tokens.filter(|it| name.is_none_or(|name| it.server() == name))
            else {
                continue;
            };
            let catalog = self.clone();
            // This gets a task of its own, because it waits for any renewal that is under way.
            tokio::spawn(async move {
                if tokens.reload_from_store().await {
                    catalog.begin_refresh(&instance.upstream.controls);
                }
            });
        }
    }

    /// Drops the lists that users' secrets or sign-ins have brought them, and tells their clients.
    pub fn credentials_changed(&self, users: &Users) {
        self.context.instances.forget(users);
        self.context.user_changes.credentials_changed(users);
    }
}

fn holds_secret(session: &SessionInfo, owner: &Owner, name: &str) -> bool {
    let is_that_secret =
        |variable: &CallerVariable| matches!(variable, CallerVariable::Secret(own) if own == name);
    let variables = &session.server.connection().caller_variables;
    session.is_of(owner) && variables.iter().any(is_that_secret)
}
