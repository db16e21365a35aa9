//! How commands find, start and talk to the background proxy, which serves all of one user's windows.
//!
//! The proxy's own side is in `app`. Nothing here needs a runtime, so that `attach` starts quickly
//! and stays small.

mod connection;
mod conversation;
mod place;
pub mod protocol;
pub mod shim;

pub use self::connection::{ConnectError, Connection, START_COMMAND, Starter};
pub use self::place::{Place, runtime_folder};
