//! The proxy as its users see it: real processes, real sockets, and a file for each topic.

#![allow(clippy::unwrap_used)]

mod rig;

mod calls;
mod catalog;
mod clients;
mod laptop;
mod operations;
mod policies;
mod remote;
mod sessions;
