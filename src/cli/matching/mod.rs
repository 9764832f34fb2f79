//! `match`: which workloads fit which nodes, and why not.
//!
//! ```text
//! files, or a live pod ─ scene ─> pods, nodes and neighbours ─ row ─> verdicts ─> table, or data
//! ```
//!
//! Only a few workloads' rows are held at a time, so memory follows the input.

mod data;
mod groups;
mod row;
mod scene;
mod table;

use std::{io::Write, path::PathBuf};

use anyhow::{Result, ensure};
use row::Matcher;
use scene::Scene;

use super::{
    Answer,
    flags::{self, ClusterFlags, ConfigFlag},
    output::{OutputFlag, plain},
    render,
};
use crate::{
    input::workload::{Admission, Manifests},
    model::{catalog::ObjectName, label},
    placement::Verdict,
};

/// Say which nodes these workloads fit, or why a pod is Pending, as kube-scheduler would
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpu-node-agent match pod/trainer-0 -n research
  gpu-node-agent match vllm.yaml
  gpu-node-agent match manifests/ --node nodes.json
  helm template ./chart | gpu-node-agent match -

Exit codes:
  0  no workload is ruled out on every node; with --strict, each is known to fit some node
  1  some workload is ruled out on every node; with --strict, one is not known to fit any
  2  bad usage or input, or an error")]
pub struct MatchArgs {
    /// Manifests, folders of them, - for standard input, or pod/NAME for a pod in the cluster
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Saved Nodes, with any ResourceSlices and classes [default: the cluster's]
    #[arg(long, value_name = "FILE")]
    node: Vec<PathBuf>,
    /// The namespace of pod/NAME, and of manifests that have none [default: the context's]
    #[arg(short, long, value_name = "NAME", value_parser = flags::namespace)]
    namespace: Option<String>,
    /// Exit with 1 unless each workload is known to fit some node
    #[arg(long)]
    strict: bool,
    /// Assume the API server's ExtendedResourceToleration plugin, as GKE and EKS have it
    #[arg(long)]
    extended_resource_toleration: bool,
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    cluster: ClusterFlags,
}

impl MatchArgs {
    pub async fn run(self) -> Result<Answer> {
        let config = self.config.read()?;
        let admission = Admission {
            extended_resource_toleration: config.extended_resource_toleration
                || self.extended_resource_toleration,
        };
        // The process ends with this command, and freeing a large fleet label by label would only delay that.
        let scene = Box::leak(Box::new(self.scene(&admission).await?));
        ensure!(!scene.nodes.is_empty(), "the cluster has no nodes");

        let of_pools = config.pools.iter().map(|pool| pool.settings());
        let settings = Vec::from_iter(of_pools.chain([config.settings()]));
        let matcher = Matcher::new(scene, &settings);
        self.output.show(&data::MatchData(&matcher), |out| {
            for (index, row) in matcher.rows().enumerate() {
                out.write_all(if index == 0 { b"" } else { b"\n" })?;
                table::write(out, &matcher, &row)?;
            }
            render::section(out, "Advice", matcher.general_advice().map(plain).collect())
        })?;

        let least_wanted = if self.strict {
            Verdict::Fits
        } else {
            Verdict::Unknown
        };
        Ok((matcher.worst_verdict() <= least_wanted).into())
    }

    async fn scene(&self, admission: &Admission) -> Result<Scene> {
        if let Some(name) = self.live_pod_name()? {
            let cluster = self.cluster.connect().await?;
            let namespace = self
                .namespace
                .as_deref()
                .unwrap_or(cluster.default_namespace());
            return Scene::of_live_pod(&cluster, &ObjectName::new(namespace, name)).await;
        }

        let mut manifests = Manifests::default();
        for path in &self.files {
            manifests.add_path(path)?;
        }
        if !self.node.is_empty() {
            return Scene::of_files(manifests, admission, &self.node, self.namespace.as_deref());
        }
        // A mistake in the files is reported ahead of a failure to connect.
        let connected = self.cluster.connect().await;
        if connected.is_err() {
            manifests.pods(admission)?;
        }
        Scene::of_cluster(manifests, admission, &connected?, self.namespace.as_deref()).await
    }

    /// If a file named `pod/NAME` exists, the argument means that file.
    fn live_pod_name(&self) -> Result<Option<&str>> {
        let missing = self.files.iter().filter(|path| !path.exists());
        let mut references = missing.filter_map(|path| path.to_str()?.split_once('/'));
        let is_pod =
            |(kind, _): &(&str, &str)| ["pod", "pods", "po"].contains(&&*kind.to_lowercase());
        let Some((_, name)) = references.find(is_pod) else {
            return Ok(None);
        };
        ensure!(
            label::is_domain(name),
            "pod/{} is no file, and no pod's name",
            plain(name)
        );
        ensure!(
            self.files.len() == 1 && self.node.is_empty(),
            "pod/{name} is judged against its own cluster, so give no other file and no --node"
        );
        Ok(Some(name))
    }
}
