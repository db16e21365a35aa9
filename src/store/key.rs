//! How records are told apart. All of this is part of the stored format.

use serde_json::json;

use crate::caller::Owner;

#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum RecordKind {
    Servers,
    Profiles,
    Listings,
    Vectors,
    Pins,
    Tokens,
    Secrets,
    Keys,
    Sessions,
    /// The results of idempotent calls. They have a table of their own.
    Calls,
}

impl RecordKind {
    /// Whether such a record may hold a secret, and so is encrypted if there is a state key.
    pub fn is_sensitive(self) -> bool {
        !matches!(
            self,
            Self::Listings | Self::Vectors | Self::Pins | Self::Sessions
        )
    }
}

#[derive(Clone)]
pub struct RecordKey {
    pub kind: RecordKind,
    /// Empty for a record that is no one user's.
    pub owner: String,
    pub name: String,
}

impl RecordKey {
    /// The record whose presence shows that the state is encrypted, and under which key.
    pub fn state_key_check() -> Self {
        Self {
            kind: RecordKind::Keys,
            owner: String::new(),
            name: "state-key-check".into(),
        }
    }

    /// What the result of a call is encrypted as.
    pub fn of_call(key: &[u8]) -> Self {
        Self {
            kind: RecordKind::Calls,
            owner: String::new(),
            name: hex::encode(key),
        }
    }

    /// What a replica's secret is encrypted as.
    pub fn of_replica(id: &str) -> Self {
        Self {
            kind: RecordKind::Keys,
            owner: String::new(),
            name: format!("replica-{id}"),
        }
    }

    /// A text that no other key has.
    pub fn identity(&self) -> String {
        json!([<&str>::from(self.kind), self.owner, self.name]).to_string()
    }
}

pub fn owner_text(owner: &Owner) -> String {
    json!([owner.tenant, owner.user]).to_string()
}
