//! Moves a state from its previous key to its current one, while proxies go on using it.
//!
//! [`Store::rekey`] first moves the check record, and then every other value. A proxy with both
//! keys reads the check record again after each write. So a value that it has written under the
//! previous key is moved by one of the two, however long the proxy was held up in between.
//!
//! Until the check record has moved, such a proxy still writes under the previous key. So replicas
//! that lack the new one can read its values, and be restarted one by one.

use futures_util::future::try_join_all;

use super::key::{Owners, RecordKey, RecordKind};
use super::traits::CallKey;
use super::{Store, StoreError, Vault};

/// How many owners' records, or how many results, are in memory at a time.
const PAGE: u32 = 16;

const ENCRYPTED_KINDS: [RecordKind; 5] = [
    RecordKind::Keys,
    RecordKind::Servers,
    RecordKind::Profiles,
    RecordKind::Tokens,
    RecordKind::Secrets,
];

impl Store {
    /// Whether the state has nothing but the check record that opening it has made.
    pub async fn is_unused(&self) -> Result<bool, StoreError> {
        for kind in [RecordKind::Listings].iter().chain(&ENCRYPTED_KINDS[1..]) {
            if !(self.vault.database.owners(*kind, Owners::all(), 1).await?).is_empty() {
                return Ok(false);
            }
        }
        Ok(self.keys.names().await?.len() <= 1)
    }

    /// Returns how many values it has moved. If it is cut short, it can be run again.
    pub async fn rekey(&self) -> Result<usize, StoreError> {
        let (vault, check) = (&self.vault, RecordKey::state_key_check());
        let mark = RecordKey::unfinished_rekey();
        if !vault.cipher.is_current_key_in_force() {
            let under_previous_key = vault.cipher.encode(&mark, b"true".into())?;
            vault.database.put(mark.clone(), under_previous_key).await?;
        }
        let stored = vault.database.get(check.clone()).await?;
        let mut moved = usize::from(vault.move_value(check, &stored.unwrap_or_default()).await?);
        for kind in ENCRYPTED_KINDS {
            moved += vault.move_records(kind).await?;
        }
        moved += vault.move_results().await?;
        vault.database.remove_copies();
        self.keys.remove(&mark.name).await?;
        Ok(moved)
    }

    /// Whether a rekey is under way or was cut short, and this process lacks the key that it is from.
    pub async fn lacks_previous_key(&self) -> bool {
        let (vault, mark) = (&self.vault, RecordKey::unfinished_rekey());
        let stored = vault.database.get(mark.clone()).await.ok().flatten();
        stored.is_some_and(|stored| vault.cipher.decode(&mark, &stored).is_err())
    }
}

impl Vault {
    /// Takes up the key that the state is under now. Fails if this process lacks it.
    pub async fn follow_key(&self) -> Result<(), StoreError> {
        match self.database.get(RecordKey::state_key_check()).await? {
            Some(check) => Ok(self.cipher.follow(&check)?),
            None => Ok(()),
        }
    }

    /// Call this after writing a value. The write stands whether or not this succeeds.
    pub async fn keep_up_with_rekey(&self, key: RecordKey, stored: &[u8]) {
        if self.cipher.has_previous_key()
            && key.kind.is_sensitive()
            && self.follow_key().await.is_ok()
            && self.cipher.is_current_key_in_force()
        {
            let _ = self.move_value(key, stored).await;
        }
    }

    /// Returns whether it had to be moved. If it has been written meanwhile, its writer sees to it.
    async fn move_value(&self, key: RecordKey, stored: &[u8]) -> Result<bool, StoreError> {
        let Some(moved) = self.cipher.under_current_key(&key, stored) else {
            return Ok(false);
        };
        match key.call() {
            Some(call) => self.database.swap_result(call, stored, moved).await,
            None => {
                (self
                    .database
                    .compare_and_swap(key, Some(stored.into()), moved))
                .await
            }
        }
    }

    async fn move_records(&self, kind: RecordKind) -> Result<usize, StoreError> {
        let move_those_of = async |owner: &String| {
            let mut moved = 0;
            for (name, stored) in self.database.all(kind, owner).await? {
                let owner = owner.clone();
                let key = RecordKey { kind, owner, name };
                if key != RecordKey::unfinished_rekey() {
                    moved += usize::from(self.move_value(key, &stored).await?);
                }
            }
            Ok::<_, StoreError>(moved)
        };
        let (mut rest, mut moved) = (Owners::all(), 0);
        loop {
            let owners = self.database.owners(kind, rest, PAGE).await?;
            let Some(last) = owners.last() else {
                return Ok(moved);
            };
            rest = Owners::all().after(last);
            let counts = try_join_all(owners.iter().map(move_those_of)).await?;
            moved += counts.iter().sum::<usize>();
        }
    }

    async fn move_results(&self) -> Result<usize, StoreError> {
        let move_that_of = async |key: &CallKey| {
            let row = self.database.find(*key, 0).await?;
            let stored = row.and_then(|row| row.result).unwrap_or_default();
            self.move_value(RecordKey::of_call(key), &stored).await
        };
        let (mut after, mut moved) = (CallKey::default(), 0);
        loop {
            let keys = self.database.keys_after(after, PAGE).await?;
            let Some(last) = keys.last() else {
                return Ok(moved);
            };
            after = *last;
            let were_moved = try_join_all(keys.iter().map(move_that_of)).await?;
            moved += were_moved.into_iter().map(usize::from).sum::<usize>();
        }
    }
}
