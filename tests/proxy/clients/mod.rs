//! Serving clients: their transports, credentials and eras.

mod access;
mod alone;
mod fidelity;
mod fronts;
mod own_names;
mod owners;
mod questions;
mod resources;
mod sdk;
mod tls;
