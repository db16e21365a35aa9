//! Tells whether two calls to a server are from the same caller, who expects the same state.

use std::hash::{Hash, Hasher};

use sha2::{Digest, Sha256};

use super::rows::Row;
use crate::caller::Owner;
use crate::catalog::Binding;
use crate::config::Secret;
use crate::relay::client::Caller;

/// It may be finer than the session's scope. Each conversation that shares a session is then told.
pub struct Identity<'a> {
    pub owner: Owner,
    /// The server, the profile and the thread.
    names: [&'a str; 3],
    /// The window, or the legacy client if nothing else names the caller or the session is its own.
    client: Option<u128>,
    /// Callers who name no user may have nothing but their values to tell them apart.
    values: &'a [Secret],
}

impl<'a> Identity<'a> {
    pub fn of(Caller { id, .. }: &'a Caller, binding: &'a Binding) -> Self {
        let owner = id.owner();
        let client = match &id.window {
            Some(window) => Some(window.lasting_id.into()),
            None if id.is_named() => binding.session.key.scope.client,
            None => id.client,
        };
        let is_stranger = !owner.is_named() && client.is_none();
        Self {
            owner,
            names: [binding.entry.name(), &id.profile, &id.thread],
            client,
            values: if is_stranger {
                binding.instance().values()
            } else {
                &[]
            },
        }
    }

    pub fn is_one_clients(&self) -> bool {
        self.client.is_some()
    }

    /// `None` for a caller whom the next proxy couldn't recognise, or who ends with this one.
    pub fn row(&self, caller: &Caller) -> Option<Row> {
        let is_known = caller.id.is_named() || self.client.is_some();
        let is_sole_client = caller.client.is_some() && caller.id.client.is_none();
        let is_command = caller.id.window.as_ref().is_some_and(|it| it.is_command);
        (is_known && !is_sole_client && !is_command).then(|| {
            let client = self.client.map(|id| id.to_string());
            let values = Vec::from_iter(self.values.iter().map(Secret::expose));
            // This is part of the stored format.
            let digest =
                Sha256::digest(serde_json::json!([self.names, client, values]).to_string());
            Row {
                owner: self.owner.clone(),
                name: hex::encode(&digest[..16]).into(),
            }
        })
    }
}

/// The owner is left out, since each has her own part of the cache.
impl Hash for Identity<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.names, self.client, self.values).hash(state);
    }
}
