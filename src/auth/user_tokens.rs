//! Finds a caller's own tokens for a server, with a cache that keeps calls away from the store.

use std::sync::Arc;

use http::HeaderMap;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::clients::bearer_token;
use super::credential::JWT_ID_PREFIX;
use super::record::Record;
use super::tokens::{Holder, Tokens};
use crate::caller::{CallerId, Owner, UserData, Users};
use crate::config::Secret;
use crate::fairness::FairCache;
use crate::store::{StoreError, Table};
use crate::wire::{Failure, FailureCode};

/// Tokens that are dropped are read from the store again, or exchanged again.
const MAX_CACHED: usize = 10_000;

/// The address of the server's OAuth client, which the entry keeps alive, and a digest of the JWT
/// that the tokens are exchanged for. Two JWTs of one user may grant different things.
type Key = (usize, Option<[u8; 32]>);

pub struct UserTokens {
    table: Table,
    cache: Mutex<FairCache<Key, Arc<Tokens>>>,
}

impl UserTokens {
    pub fn new(table: Table) -> Self {
        Self {
            table,
            cache: Mutex::new(FairCache::new(MAX_CACHED)),
        }
    }

    /// The tokens to send for a caller. `shared` are those of the server as a whole.
    pub async fn for_caller(
        &self,
        shared: &Tokens,
        caller: &CallerId,
        headers: &HeaderMap,
    ) -> Result<Arc<Tokens>, Failure> {
        let refusal = |cause| Failure::not_sent(FailureCode::AuthRequired, cause);
        let owner = caller.owner();
        if shared.settings().grant.exchanges_jwt() {
            // A static key is the proxy's own secret, and must not be sent to a provider.
            let credential = caller.credential.as_deref();
            let has_jwt = credential.is_some_and(|id| id.starts_with(JWT_ID_PREFIX));
            let jwt = bearer_token(headers).filter(|_| has_jwt);
            let jwt = jwt.ok_or_else(|| refusal("it needs a caller who has a JWT to exchange"))?;
            let digest = Sha256::digest(jwt).into();
            return Ok(self.cached(shared, &owner, Some(digest), || {
                Holder::Bearer(Secret::new(jwt))
            }));
        }
        if !owner.is_named() {
            return Err(refusal(
                "it needs a sign-in, and only a named user can sign in",
            ));
        }
        let tokens = self.of_user(shared, &owner);
        match tokens.is_signed_in().await {
            Ok(true) => Ok(tokens),
            Ok(false) => Err(Failure::sign_in_wanted("this user has not signed in")),
            Err(_) => Err(Failure::unavailable(
                "it needs a stored sign-in, and the state store is unavailable",
            )),
        }
    }

    /// A user's tokens, whether or not she has signed in.
    pub fn of_user(&self, shared: &Tokens, owner: &Owner) -> Arc<Tokens> {
        self.cached(shared, owner, None, || Holder::User(owner.clone()))
    }

    fn cached(
        &self,
        shared: &Tokens,
        owner: &Owner,
        jwt_digest: Option<[u8; 32]>,
        holder: impl FnOnce() -> Holder,
    ) -> Arc<Tokens> {
        let key = (Arc::as_ptr(&shared.client).addr(), jwt_digest);
        let mut cache = self.cache.lock();
        if let Some(tokens) = cache.get(owner, &key) {
            return tokens.clone();
        }
        let tokens = shared.for_holder(holder());
        cache.insert(owner, key, tokens.clone(), 1);
        tokens
    }

    /// The state names of the servers that a user is signed in to.
    pub async fn sign_ins(&self, owner: &Owner) -> Result<Vec<String>, StoreError> {
        let records: Vec<(String, Record)> = self.table.of(owner).all().await?;
        let usable = records.into_iter().filter(|(_, it)| it.is_signed_in());
        Ok(usable.map(|(server, _)| server).collect())
    }

    /// For when the record of a user's tokens for a server has been written.
    pub fn reload(&self, owner: &Owner, server: &str) {
        let cache = self.cache.lock();
        for tokens in cache.values_of(owner).filter(|it| it.server() == server) {
            let tokens = tokens.clone();
            // This gets a task of its own, because it waits for any renewal that is under way.
            tokio::spawn(async move { tokens.reload_from_store().await });
        }
    }

    /// For when it isn't known whose tokens have changed.
    pub fn forget_all(&self) {
        self.cache
            .lock()
            .retain(|_, tokens| !tokens.can_be_reloaded());
    }
}

impl UserData for UserTokens {
    fn forget(&self, users: &Users) {
        self.cache.lock().forget(users);
    }
}
