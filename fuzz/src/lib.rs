//! The proxy's parsers, taken in by path so that its own library needs no public items for them.

#[path = "../../src/caller.rs"]
pub mod caller;
#[path = "../../src/config/mod.rs"]
pub mod config;
#[path = "../../src/wire/mod.rs"]
pub mod wire;
#[path = "../../src/catalog/definition/mod.rs"]
pub mod definition;
#[path = "../../src/import/document/mod.rs"]
pub mod document;
#[path = "../../src/catalog/search/words.rs"]
pub mod words;
#[path = "../../src/platform"]
pub mod platform {
    pub mod files;
}
