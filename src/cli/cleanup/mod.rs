//! `cleanup`: removes all that the agent put on a node, or on every Node.

mod dependents;

use std::io::{self, Write};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use serde::Serialize;

use super::{
    Answer,
    flags::{self, ClusterFlags, HostFlag, RuntimeFlag},
    output::{Out, OutputFlag, plain},
};
use crate::{
    agent::{
        observe, reboot_file,
        undo::{UndoError, undo},
    },
    cluster::Cluster,
    host::Host,
    model::{node::Node, text},
    plan::cleanup::{Cleanup, cleanup},
    pull,
    runtime::Runtime,
};

const NODES_AT_ONCE: usize = 16;

/// Remove the agent's labels, taints, conditions and state. On the node, also unpin its images
#[derive(clap::Args)]
#[command(after_help = "A running agent puts everything back, so stop it first.

Examples:
  gpu-node-agent cleanup --all --dry-run     See what would go, and what depends on it
  gpu-node-agent cleanup --node-name gpu-7

Exit codes:
  0  every Node is cleaned, even if one keeps a taint for a hardware fault
  1  a Node could not be cleaned
  2  unpinning failed; also bad usage or input, or an error")]
pub struct CleanupArgs {
    /// The Node to clean
    #[arg(long, value_name = "NAME", env = "NODE_NAME", value_parser = flags::node_name, required_unless_present = "all")]
    node_name: Option<String>,
    /// Clean every Node in the cluster
    #[arg(long)]
    all: bool,
    /// Show what would be removed, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    host: HostFlag,
    #[command(flatten)]
    runtime: RuntimeFlag,
    #[command(flatten)]
    cluster: ClusterFlags,
}

#[derive(Default, Serialize)]
struct Report<'a> {
    /// It leaves out the Nodes that could not be cleaned.
    nodes: Vec<NodeRemovals<'a>>,
    /// How many images were unpinned, if a runtime was asked and did so.
    unpinned: Option<usize>,
    /// Why it did not.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct NodeRemovals<'a> {
    node: &'a str,
    /// Its labels and taints.
    removed: Vec<String>,
}

impl CleanupArgs {
    pub async fn run(self) -> Result<Answer> {
        let cluster = self.cluster.connect().await?;
        let host = self.host.host()?;
        let nodes = match &self.node_name {
            Some(name) if !self.all => vec![cluster.node(name).await?],
            _ => cluster.nodes().await?,
        };
        let mut report = Report::default();
        for warning in dependents::warnings(&cluster, &nodes).await {
            report.warn(warning);
        }

        let mut is_here = false;
        for node in nodes.iter().filter(|it| observe::is_this_host(it, &host)) {
            is_here = true;
            if !self.dry_run {
                reboot_file::withdraw(&host, node).context("the reboot file")?;
            }
        }

        let outcomes = self.clean_all(&cluster, &nodes).await;
        for (node, outcome) in nodes.iter().zip(&outcomes) {
            match outcome {
                Ok(cleaned) => report.add(node, cleaned),
                Err(error) => tracing::error!("{}: {error}", node.name),
            }
        }

        let endpoint = self.runtime.runtime_endpoint.as_deref();
        let unpinned = if !self.dry_run && (is_here || endpoint.is_some()) {
            unpin(&host, endpoint).await
        } else {
            Ok(None)
        };
        // The Nodes have been changed by now, so that is reported even if unpinning failed.
        match &unpinned {
            Ok(count) => report.unpinned = *count,
            Err(error) => report.error = Some(format!("{error:#}")),
        }
        self.output
            .show(&report, |out| report.write(out, self.dry_run))?;
        unpinned?;
        Ok(outcomes.iter().all(Result::is_ok).into())
    }

    /// Returns an outcome for each of `nodes`, in their order.
    async fn clean_all(
        &self,
        cluster: &Cluster,
        nodes: &[Node],
    ) -> Vec<Result<Cleanup, UndoError>> {
        let work = nodes.iter().map(async |node| {
            if self.dry_run {
                Ok(cleanup(node)?)
            } else {
                undo(cluster, node.clone()).await
            }
        });
        stream::iter(work).buffered(NODES_AT_ONCE).collect().await
    }
}

impl<'a> Report<'a> {
    /// Logs the warning at once, and keeps it for `-o json`.
    fn warn(&mut self, warning: String) {
        tracing::warn!("{}", plain(&warning));
        self.warnings.push(warning);
    }

    fn add(&mut self, node: &'a Node, cleaned: &Cleanup) {
        for warning in cleaned.warnings() {
            self.warn(warning);
        }
        let entries = cleaned.changes.iter().map(|change| change.entry.clone());
        self.nodes.push(NodeRemovals {
            node: &node.name,
            removed: entries.collect(),
        });
    }

    fn write(&self, out: Out, is_dry_run: bool) -> io::Result<()> {
        let verb = if is_dry_run {
            "would remove"
        } else {
            "removed"
        };
        for NodeRemovals { node, removed } in &self.nodes {
            let entries = if removed.is_empty() {
                "no label or taint".into()
            } else {
                text::some_of(removed, 3, ", ")
            };
            writeln!(out, "{}", plain(format!("{node}: {verb} {entries}")))?;
        }
        if let Some(count) = self.unpinned {
            writeln!(out, "unpinned {}", text::count(count, "image"))?;
        }
        Ok(())
    }
}

/// Returns how many images were unpinned. A host need not have a runtime unless one was named.
async fn unpin(host: &Host, endpoint: Option<&str>) -> Result<Option<usize>> {
    let runtime = match Runtime::connect(host, endpoint).await {
        Err(error) if endpoint.is_none() => {
            tracing::warn!("no image was unpinned: {error}");
            return Ok(None);
        }
        runtime => runtime?,
    };
    let count = pull::withdraw(&runtime, host)
        .await
        .context("the node's images could not all be unpinned")?;
    Ok(Some(count))
}
