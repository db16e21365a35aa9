//! Tool calls that outlive their requests. Each runs in a task of its own, and requests only wait
//! for it.
//!
//! A call is shared from its start if it has an idempotency key or a `detachAfter`. Any other
//! becomes shared if its caller leaves it. The steps that do this are `call::keyed`,
//! `call::outlast` and `call::rejoin`.

mod call;
mod detached;
mod left;
mod running;

pub use self::call::{SharedCall, Sharing, Waiter};
pub use self::detached::DetachedCalls;
pub use self::left::{Claim, LeftCalls};
pub use self::running::{NotEntered, RunningCalls, no_room};
