//! Containers that many users share. When one is full, the user who holds the most gives way.

mod cache;
mod queue;
mod quota;
mod shared_cache;

pub use self::cache::FairCache;
pub use self::queue::FairQueue;
pub use self::quota::{Permit, Quota};
pub use self::shared_cache::SharedCache;
