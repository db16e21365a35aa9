//! Which servers and tools each caller gets.

mod instances;
mod lists;
mod odd_servers;
mod profiles;
mod reload;
mod templates;
mod workspaces;
