//! Containers that many users share. When one is full, the tenant that holds the most gives way,
//! and within it the user who holds the most.

mod cache;
mod queue;
mod quota;
mod shared_cache;
mod tally;

pub use self::cache::FairCache;
pub use self::queue::FairQueue;
pub use self::quota::{Permit, Quota};
pub use self::shared_cache::SharedCache;
pub use self::tally::Tally;
