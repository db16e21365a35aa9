//! Idempotency keys, and the calls that they stand for. The step that uses them is
//! `call::deduplicate`.
//!
//! A call that is running here is in `RunningCalls`, where a retry can join it. That no call runs
//! twice rests on the store alone, which has a row for a key from before its call is sent.

mod key;
mod replay;

pub use self::key::{IdempotencyKey, ImpliedKey, header_values, implied_id};
pub use self::replay::{
    Earlier, Replay, STORE_TIMEOUT, different_call, look_up, no_result, no_store, stored_form,
};
