//! Idempotency keys, and the calls that they stand for. The step that uses them is
//! `call::deduplicate`.
//!
//! A call that is running here is in `RunningCalls`, where a retry can join it. That no call runs
//! twice rests on the store alone, which has a row for a key from before its call is sent.

mod call;
mod key;
mod replay;
mod running;

pub use self::call::IdempotentCall;
pub use self::key::IdempotencyKey;
pub use self::replay::{
    Earlier, Replay, STORE_TIMEOUT, different_call, look_up, no_result, no_store, stored_form,
};
pub use self::running::{NotEntered, RunningCalls};
