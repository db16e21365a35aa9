//! A pooling proxy for the Model Context Protocol.
//!
//! This crate is a program, and its interface is its command line, config, routes and metrics. The library
//! has just the one function that the binary calls.

// From the top down: a module imports only from those below it.
mod cli;

mod app;

mod front;
mod ops;

mod httpd;
mod relay;

mod catalog;

mod pool;

mod link;

mod auth;
mod policy;

mod store;
mod telemetry;
mod web;

mod config;

mod platform;
mod wire;

pub use cli::run;
