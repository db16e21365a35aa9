//! The configuration: from a file in any client's dialect to one typed, immutable shape.
//!
//! `syntax` parses text into nodes that know their position in the file. `dialect` rewrites those
//! nodes into the native shape. `reader` turns them into typed values, and gathers every problem.

mod added;
mod client_file;
mod dialect;
mod entry;
mod entry_checks;
mod load;
mod misplaced;
mod read;
mod schema;
mod server;
mod settings;
#[cfg(test)]
mod tests;
mod tls;
mod workspaces;
mod wrapped;

pub use self::read::invalid::InvalidValue;
pub use self::read::node::normalize_key;
pub use self::read::problem::ConfigError;
pub use self::read::reader::closest;
pub use self::read::secret::{Redactor, Secret};
pub use self::read::sources::Sources;
pub use self::read::syntax::is_toml;
pub use self::read::template::{CallerVariable, check_secret_name};
pub use self::read::values::{Globs, NamedHeader, parse_address, parse_timeout};
pub use self::read::variables::{own_path, read_callers_file};
pub use self::server::confirmation::{Confirmation, Confirmer};
pub use self::server::connection::{ConnectionConfig, Endpoint, Isolation, Protocol};
pub use self::server::fill::{CallerValues, UnfitValue};
pub use self::server::oauth::{AuthMethod, Grant, OAuth, Resource};
pub use self::server::pin::{Pin, ToolHash};
pub use self::server::program::{Install, Program};
pub use self::server::remote::{Remote, RemoteKind};
pub use self::server::sandbox::Sandbox;
pub use self::settings::auth::{Auth, Jwt};
pub use self::settings::embeddings::Embeddings;
pub use self::settings::hook::{Hook, HookPoint, OnError};
pub use self::settings::name_source::NameSource;
pub use self::settings::profile::{Profile, RateLimit};
pub use self::settings::store_url::{CertificateCheck, StoreUrl};
pub use added::{AddedProfile, ApiEntryError};
pub use client_file::{ClientEntry, ClientFile, Keys};
pub use load::{Config, Entries, default_path};
pub use schema::{native_key, schema};
pub use server::{EntryStatus, OnReset, Origin, ServerConfig, Summary};
pub use settings::{Allowance, ExposureError, Idempotency, Settings};
pub use tls::{ClientTls, Identity, crypto_provider, explain_tls_error};
pub use workspaces::WorkspaceLayout;
pub use wrapped::Wrapped;

/// The top-level key of the proxy's own settings.
const SECTION: &str = "sidecar";
