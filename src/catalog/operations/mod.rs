//! What operators and users do to servers from outside a request, and what they see of them.

pub mod approval;
pub mod condition;
pub mod credentials;
pub mod pauses;
pub mod restart;
pub mod sign_in;
