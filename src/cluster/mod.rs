//! The Kubernetes API. Nothing outside this module knows kube's types.
//!
//! No request waits without a limit, and a connection that has silently died is noticed within a
//! minute.

mod error;
mod events;
mod image_list;
mod kinds;
mod lists;
mod node;
mod page;
mod turns;
mod watch;
mod workloads;

use std::{path::Path, time::Duration};

pub use error::ClusterError;
pub use events::Publisher;
pub use image_list::StoredList;
pub use kinds::{ListAnswer, on_node};
use kube::{
    api::PatchParams,
    config::{KubeConfigOptions, Kubeconfig},
};
pub use turns::{TurnLease, TurnLeases};
pub use watch::{NodeUpdate, WatchUpdate};

use crate::model::names::AGENT;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Past this a request counts as stalled, and is made again on a new connection.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// The API server is asked to end each watch after this long, so a live connection is never silent
/// for longer.
const WATCH_SECONDS: u32 = 40;
/// A connection that stays silent for longer than a watch lasts is dead. This also closes those
/// that idle in the pool, which most likely died with it.
const READ_TIMEOUT: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 4);

#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
    /// False where the kubeconfig says `disable-compression`.
    may_compress: bool,
}

impl Cluster {
    /// With neither argument: `KUBECONFIG`, `~/.kube/config`, or the pod's service account.
    pub async fn connect(
        kubeconfig: Option<&Path>,
        context: Option<&str>,
    ) -> Result<Self, ClusterError> {
        let mut config = read_config(kubeconfig, context).await?;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.read_timeout = Some(READ_TIMEOUT);
        let may_compress = !config.disable_compression;
        let client = kube::Client::try_from(config).map_err(ClusterError::connecting)?;
        Ok(Self {
            client,
            may_compress,
        })
    }
}

async fn read_config(
    kubeconfig: Option<&Path>,
    context: Option<&str>,
) -> Result<kube::Config, ClusterError> {
    let file = match kubeconfig {
        Some(path) => Kubeconfig::read_from(path),
        None if context.is_some() => Kubeconfig::read(),
        None => {
            return kube::Config::infer()
                .await
                .map_err(ClusterError::connecting);
        }
    };
    let options = KubeConfigOptions {
        context: context.map(String::from),
        ..KubeConfigOptions::default()
    };
    kube::Config::from_custom_kubeconfig(file.map_err(ClusterError::connecting)?, &options)
        .await
        .map_err(ClusterError::connecting)
}

fn as_agent() -> PatchParams {
    PatchParams {
        field_manager: Some(AGENT.into()),
        ..PatchParams::default()
    }
}

/// `action` finishes the sentence "cannot …" in an error.
async fn request<T>(
    action: &'static str,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, ClusterError> {
    match tokio::time::timeout(REQUEST_TIMEOUT, call).await {
        Ok(outcome) => outcome.map_err(|error| ClusterError::requesting(action, error)),
        Err(_elapsed) => Err(ClusterError::Timeout {
            action,
            limit: REQUEST_TIMEOUT,
        }),
    }
}
