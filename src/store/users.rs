//! What the store has of users, across its tables.

use std::collections::BTreeSet;

use super::key::{Owners, RecordKind, owner_text, parse_owner};
use super::{Store, StoreError};
use crate::caller::{Owner, Tenant, Users};

/// The kinds of record that belong to a user.
const USERS_KINDS: [RecordKind; 4] = [
    RecordKind::Secrets,
    RecordKind::Tokens,
    RecordKind::Sessions,
    RecordKind::Detached,
];

impl Store {
    /// One page of a tenant's users who have a record. `after` is the last of the page before.
    pub async fn users(
        &self,
        tenant: &Tenant,
        after: Option<&Owner>,
        limit: u32,
    ) -> Result<Vec<Owner>, StoreError> {
        let mut among = Owners::of_tenant(tenant.as_deref());
        if let Some(after) = after {
            among = among.after(&owner_text(after));
        }
        let mut texts = BTreeSet::new();
        for kind in USERS_KINDS {
            // One more, in case the callers with no name are among them.
            let found = self.vault.database.owners(kind, among.clone(), limit + 1);
            texts.extend(found.await?);
        }
        let owners = texts.iter().filter_map(|text| parse_owner(text));
        Ok(owners
            .filter(Owner::is_named)
            .take(limit as usize)
            .collect())
    }

    /// Their idempotency keys stay, so that none of their calls can run twice.
    pub async fn remove_users(&self, users: &Users) -> Result<(), StoreError> {
        let database = &self.vault.database;
        for kind in USERS_KINDS {
            database.remove(kind, Owners::of(users), None).await?;
        }
        // A call that is under way, even in a frozen process, then has nowhere to put its result.
        database.close_open(Owners::of(users)).await?;
        database.trim_results(Owners::of(users), 0).await
    }
}
