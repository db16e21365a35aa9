mod auth;
mod config;
mod platform;
mod store;
mod telemetry;
mod web;
mod wire;
