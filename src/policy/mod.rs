//! The steps that may refuse a call before it is sent.

pub mod hooks;
mod rate;

pub use rate::RateLimiter;
