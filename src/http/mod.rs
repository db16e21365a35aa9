//! HTTP plumbing that knows nothing of MCP: a client for outgoing requests, and a server for the listeners.

pub mod client;
pub mod server;
