//! What becomes of a call that fails, is retried or takes long.

mod changed_tools;
mod failures;
mod idempotency;
mod long_calls;
mod overload;
mod resets;
mod stored_keys;
