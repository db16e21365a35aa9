//! The proxy's parsers, taken in by path so that its own library needs no public items for them.

#[path = "../../src/caller.rs"]
pub mod caller;
#[path = "../../src/config/mod.rs"]
pub mod config;
#[path = "../../src/wire/mod.rs"]
pub mod wire;
