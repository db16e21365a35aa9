//! How records are told apart. All of this is part of the stored format.

use std::sync::Arc;

use serde_json::json;

use crate::caller::{Owner, Users};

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
    Detached,
    Pauses,
    /// Only in the log of changes. Its owner is a user or a tenant, and it has no name.
    Forgotten,
    /// The results of idempotent calls. They have a table of their own.
    Calls,
}

impl RecordKind {
    /// Whether such a record may hold a secret, and so is encrypted if there is a state key.
    pub fn is_sensitive(self) -> bool {
        !matches!(
            self,
            Self::Listings
                | Self::Vectors
                | Self::Pins
                | Self::Sessions
                | Self::Detached
                | Self::Pauses
        )
    }
}

#[derive(Clone, PartialEq)]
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

    /// It is there while some values may still be under the previous key, and is under that itself.
    pub fn unfinished_rekey() -> Self {
        Self {
            name: "unfinished-rekey".into(),
            ..Self::state_key_check()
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

    /// The reverse of [`Self::of_call`].
    pub fn call(&self) -> Option<[u8; 32]> {
        let name = (self.kind == RecordKind::Calls).then_some(&self.name)?;
        hex::decode(name).ok()?.try_into().ok()
    }

    /// What a replica's secret is encrypted as.
    pub fn of_replica(id: &str) -> Self {
        Self {
            kind: RecordKind::Keys,
            owner: String::new(),
            name: format!("replica-{id}"),
        }
    }

    /// What the log of changes says of users who have been forgotten.
    pub fn of_forgotten(users: &Users) -> Self {
        Self {
            kind: RecordKind::Forgotten,
            owner: match users {
                Users::One(owner) => owner_text(owner),
                Users::OfTenant(tenant) => json!([tenant, null]).to_string(),
            },
            name: String::new(),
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

pub fn parse_owner(text: &str) -> Option<Owner> {
    let (tenant, user) = serde_json::from_str(text).ok()?;
    Some(Owner { tenant, user })
}

/// Reads the owner of [`RecordKey::of_forgotten`].
pub fn parse_users(text: &str) -> Option<Users> {
    let of_tenant = || serde_json::from_str::<(Arc<str>, ())>(text).ok();
    let one = parse_owner(text).map(Users::One);
    one.or_else(|| Some(Users::OfTenant(of_tenant()?.0)))
}

/// The owners whose texts lie between two others, byte by byte. A tenant's users are next to each
/// other in that order, so an index finds them.
#[derive(Clone)]
pub struct Owners {
    pub first: String,
    pub last: String,
}

impl Owners {
    /// This includes the records that are no one user's.
    pub fn all() -> Self {
        Self {
            first: String::new(),
            last: "~".into(),
        }
    }

    pub fn only(text: &str) -> Self {
        Self {
            first: text.into(),
            last: text.into(),
        }
    }

    pub fn of_tenant(tenant: Option<&str>) -> Self {
        // A user's name follows in quotes, and `#` is the next character after a quote.
        let start = format!("[{},", json!(tenant));
        Self {
            first: format!("{start}\""),
            last: format!("{start}#"),
        }
    }

    pub fn of(users: &Users) -> Self {
        match users {
            Users::One(owner) => Self::only(&owner_text(owner)),
            Users::OfTenant(tenant) => Self::of_tenant(Some(tenant)),
        }
    }

    /// Those of them who come after this one.
    pub fn after(self, text: &str) -> Self {
        Self {
            first: format!("{text} "),
            ..self
        }
    }
}
