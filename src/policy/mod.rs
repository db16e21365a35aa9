//! The steps that may refuse a call, or withhold its result.

pub mod hooks;
mod rate;

pub use rate::RateLimiter;
