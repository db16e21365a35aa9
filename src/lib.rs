mod auth;
mod config;
mod link;
mod platform;
mod store;
mod telemetry;
mod web;
mod wire;
