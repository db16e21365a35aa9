//! The configuration: from a file in any client's dialect to one typed, immutable shape.
//!
//! `syntax` parses text into nodes that know their position in the file. `dialect` rewrites those
//! nodes into the native shape. `reader` turns them into typed values, and gathers every problem.

mod connection;
mod dialect;
mod env_file;
mod invalid;
mod load;
mod misplaced;
mod node;
mod problem;
mod reader;
mod secret;
mod server;
mod settings;
mod sources;
mod syntax;
#[cfg(test)]
mod tests;
mod values;
mod variables;

pub use connection::{
    ConnectionConfig, Endpoint, Grant, Isolation, OAuth, Program, Protocol, Remote, RemoteKind,
};
pub use invalid::InvalidValue;
pub use load::{ApiEntryError, Config, ConfigError, native_key, schema};
pub use reader::closest;
pub use secret::{Redactor, Secret};
pub use server::{EntryStatus, Origin, ServerConfig, Summary};
pub use settings::{Auth, ExposureError, Hook, Jwt, OnError, Profile, RateLimit, Settings};
pub use sources::Sources;
pub use values::{Globs, NamedHeader, parse_address};

/// The profile, user and thread of a caller that names none.
pub const DEFAULT: &str = "default";
