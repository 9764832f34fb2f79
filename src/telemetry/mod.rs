//! What the agent says of itself: logs, metrics, liveness and readiness.

pub mod logs;
mod metrics;
mod server;
mod vitals;

pub use metrics::Metrics;
pub use server::serve;
pub use vitals::Vitals;
