//! What the proxy tells its operator: logs, metrics, traces and the audit log.

pub mod audit;
pub mod call;
pub mod capture;
pub mod id;
pub mod logs;
pub mod metrics;
pub mod recent_calls;
pub mod record;
mod sink;
pub mod traces;
