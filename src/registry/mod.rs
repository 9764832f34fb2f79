//! Talks to OCI registries as containerd would: its mirrors, CAs and proxies, and credentials for one host only.

mod auth;
mod blob;
pub mod credentials;
mod hosts;
pub mod manifest;
mod repository;
mod transport;

pub use blob::Blob;
pub use hosts::{Endpoint, endpoints};
pub use repository::Repository;
