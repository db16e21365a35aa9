//! What an operator allows a model to see and do.

mod confirmation;
mod long_results;
mod policy;
mod read_only;
mod result_hooks;
#[cfg(target_os = "linux")]
mod sandbox;
mod search;
mod secrets;
