//! Idempotency keys, and the calls that they stand for. The step that uses them is
//! `call::deduplicate`.

mod call;
mod key;
mod table;
#[cfg(test)]
mod tests;

pub use self::call::IdempotentCall;
pub use self::key::IdempotencyKey;
pub use self::table::{Claim, EarlierCall, IdempotencyTable};
