//! What the proxy tells its operator: logs, metrics, traces and the audit log.

pub mod audit;
pub mod call;
pub mod logs;
pub mod metrics;
mod sink;
pub mod traces;
