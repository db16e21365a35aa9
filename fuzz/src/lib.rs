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
#[path = "../../src/platform/mod.rs"]
pub mod platform;
#[path = "../../src/catalog/view/tool_filter.rs"]
pub mod tool_filter;
#[path = "../../src/relay/rewrite/mount/prefix.rs"]
pub mod prefix;
#[path = "../../src/backend/incoming.rs"]
pub mod incoming;
#[path = "../../src/http/client/safe_age.rs"]
pub mod safe_age;

#[path = "../../src/install"]
pub mod install {
    pub mod npm;
    pub mod own_files;
    pub mod recipe;
    pub mod uv;

    /// How many of the arguments a recipe takes for its launcher's, and the packages that it installs.
    pub fn parts(recipe: &recipe::Recipe) -> (usize, Vec<String>) {
        (recipe.own_words, recipe.specs().collect())
    }
}
