//! Wires the parts together, keeps them in line with the config, and takes them down in order.

mod descriptors;
mod error;
mod proxy;
mod reloader;
mod serve;
mod setup;

pub use self::error::AppError;
pub use self::proxy::Proxy;
pub use self::serve::Serve;
pub use self::setup::{Setup, open_store};
