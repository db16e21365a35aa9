//! The proxy as its users see it: real processes, real sockets, and a file for each topic.

#![allow(clippy::unwrap_used)]

mod access;
mod admin;
mod background;
mod bounds;
mod calls;
mod changed_tools;
mod cli;
mod confirmation;
mod controls;
mod failures;
mod fidelity;
mod fronts;
mod idempotency;
mod import;
mod instances;
mod lists;
mod long_results;
mod neighbours;
mod oauth;
mod odd_http;
mod odd_providers;
mod odd_servers;
mod operating;
mod overload;
mod own_names;
mod owners;
mod policy;
mod pool;
mod postgres;
mod profiles;
mod projects;
mod questions;
mod read_only;
mod reload;
mod replicas;
mod resets;
mod resources;
mod result_hooks;
mod rig;
mod room;
#[cfg(target_os = "linux")]
mod sandbox;
mod sdk;
mod search;
mod secrets;
mod sign_ins;
mod state;
mod stateless;
mod stored_keys;
mod templates;
mod tenants;
mod tls;
mod windows;
mod workspaces;
