//! Wires the parts together, keeps them in line with the config, and takes them down in order.

mod background;
mod descriptors;
mod error;
mod listener;
mod proxy;
mod reloader;
mod replication;
mod serve;
mod setup;
mod waking;
mod window_reading;

pub use self::background::run_in_background;
pub use self::error::AppError;
pub use self::proxy::Proxy;
pub use self::serve::{Serve, admin_token, random_token};
pub use self::setup::{Setup, StateLocation, default_state_name, state_keys};
