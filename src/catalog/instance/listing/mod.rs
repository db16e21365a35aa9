//! When and how an instance's lists are read, and where they are kept.

pub mod discovery;
pub mod known;
pub mod read;
pub mod saved;
