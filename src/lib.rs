//! Takes a fresh GPU machine to "ready for its workloads", and keeps that claim true.
//!
//! Imports point down this list only. The command line is the supported interface; this library serves it and the tests.
//!
//! ```text
//! cli                      one file a command, and rendering
//! agent                    observing, and the daemon's tasks
//! pull                     one pull from start to end
//! cluster  extract  hardware  input  registry  runtime  telemetry      I/O; none imports another
//! host                     the host's files
//! plan                     intend and assess
//! health  placement        pure rules
//! config
//! model                    plain data
//! ```

pub mod agent;
pub mod cli;
pub mod cluster;
pub mod config;
pub mod extract;
pub mod hardware;
pub mod health;
pub mod host;
pub mod input;
pub mod model;
pub mod placement;
pub mod plan;
pub mod pull;
pub mod registry;
pub mod runtime;
pub mod telemetry;
