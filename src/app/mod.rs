//! Wires the parts together, keeps them in line with the config, and takes them down in order.

mod descriptors;
mod error;
mod listener;
mod proxy;
mod reloader;
mod replication;
mod serve;
mod setup;

pub use self::error::AppError;
pub use self::proxy::Proxy;
pub use self::serve::Serve;
pub use self::setup::{Setup, StatePlace, default_state_name};
