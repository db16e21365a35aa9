//! Remote servers: connections, replicas and OAuth.

mod connections;
mod endpoints;
mod oauth;
mod odd_http;
mod odd_providers;
mod sign_ins;
