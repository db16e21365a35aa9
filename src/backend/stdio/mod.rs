//! Local servers: their processes, and the pipes to them.

pub mod child;
pub mod pipe;
pub mod stderr;
