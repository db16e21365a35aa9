//! The pool, and how users share it.

mod bounds;
mod controls;
#[cfg(target_os = "linux")]
mod heavy_users;
mod neighbours;
mod pool;
mod room;
mod stateless;
mod tenants;
