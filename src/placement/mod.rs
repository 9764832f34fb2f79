//! The scheduler's verdict on a pod and a node. One rule a file; a rejection is data.
//!
//! A [`Judge`] takes a node as if it were empty. [`Neighbours`] adds what depends on the pods and
//! volumes of a live cluster.

pub mod advice;
mod affinity;
mod cause;
mod cordon;
mod devices;
pub mod explain;
mod name;
mod neighbours;
mod rejection;
mod resources;
pub mod score;
mod taints;

pub use affinity::{Miss, admits as has_labels_for};
pub use cause::Cause;
use devices::DeviceJudge;
pub use devices::{ClaimMiss, DeviceObstacle, NearestDevice, Shortage};
pub use neighbours::{Neighbours, Occupancy, VolumeMiss};
pub use rejection::{Rejection, Shortfall, Substitute};
use resources::Usage;
use serde::Serialize;

use crate::model::{
    catalog::{ApiKind, Catalog},
    names::taint::is_built_in_passing,
    node::Node,
    pod::{Flavor, Pod},
    text,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Fits,
    /// Nothing that was checked keeps the pod off, and something was not checked.
    Unknown,
    No,
}

/// Something that was not checked on one node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Doubt {
    pub what: String,
    /// False where it depends on other pods, volumes or another scheduler.
    pub affects_readiness: bool,
}

impl Doubt {
    fn of_this_node(what: impl AsRef<str>) -> Self {
        Self {
            what: text::printable(what.as_ref()),
            affects_readiness: true,
        }
    }

    fn of_the_pod(what: impl AsRef<str>) -> Self {
        Self {
            affects_readiness: false,
            ..Self::of_this_node(what)
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Judgement<'a> {
    pub rejections: Vec<Rejection<'a>>,
    /// Beside those that hold on every node, which [`not_checked`] has.
    pub doubts: Vec<Doubt>,
}

impl Judgement<'_> {
    /// `not_checked` is what holds on every node.
    pub fn verdict(&self, not_checked: &[String]) -> Verdict {
        if !self.rejections.is_empty() {
            Verdict::No
        } else if self.doubts.is_empty() && not_checked.is_empty() {
            Verdict::Fits
        } else {
            Verdict::Unknown
        }
    }

    /// Adds something that depends on other pods or on volumes.
    pub fn doubt(&mut self, what: &str) {
        self.doubts.push(Doubt::of_the_pod(what));
    }

    /// The error on which the scheduler gives the pod up. It gets that far only past every other rule.
    pub fn scheduler_error(&self) -> Option<&str> {
        match &self.rejections[..] {
            [Rejection::Claim(miss)] => match &**miss {
                ClaimMiss::StopsScheduler(cause) => Some(cause),
                _ => None,
            },
            _ => None,
        }
    }
}

/// What is not checked on any node. With `has_neighbours`, the rules about other pods and volumes are.
pub fn not_checked(pod: &Pod, catalog: &Catalog, has_neighbours: bool) -> Vec<String> {
    let mut unchecked = pod.unchecked.clone();
    if let Some(name) = &pod.runtime_class {
        let why = catalog.why_unseen(ApiKind::RUNTIME_CLASS);
        unchecked.push(text::printable(&format!("RuntimeClass/{name}: {why}")));
    }
    if pod.has_own_scheduler {
        unchecked.push("the rules of its own scheduler (schedulerName)".into());
    }
    if !has_neighbours {
        unchecked.extend(pod.neighbour_rules.kinds().map(String::from));
    }
    unchecked
}

pub struct Judge<'a> {
    catalog: &'a Catalog,
    devices: DeviceJudge<'a>,
}

impl<'a> Judge<'a> {
    /// A pool of devices may span several of `nodes`.
    pub fn new(catalog: &'a Catalog, nodes: &'a [Node]) -> Self {
        Self {
            catalog,
            devices: DeviceJudge::new(catalog, nodes),
        }
    }

    /// Every rule that keeps `pod` off `node`, were the node empty.
    pub fn judge<'r>(&self, pod: &'r Pod, node: &'r Node) -> Judgement<'r> {
        let mut judgement = self.judge_without_claims(pod, node, &Usage::default());
        self.devices.judge(pod, node, true, &mut judgement);
        judgement
    }

    /// For a node whose DRA drivers may have yet to start.
    pub fn judge_before_drivers<'r>(&self, pod: &'r Pod, node: &'r Node) -> Judgement<'r> {
        self.judge_without_claims(pod, node, &Usage::default())
    }

    /// If Kueue may admit the pod with several flavors, the one with the fewest rejections counts.
    fn judge_without_claims<'r>(
        &self,
        pod: &'r Pod,
        node: &'r Node,
        usage: &Usage,
    ) -> Judgement<'r> {
        let with_flavor = |flavor| judge_labels_and_taints(pod, Some(flavor), node);
        let nearest = pod
            .flavors
            .iter()
            .map(with_flavor)
            .min_by_key(|it| it.rejections.len());
        let mut judgement = nearest.unwrap_or_else(|| judge_labels_and_taints(pod, None, node));
        resources::check(pod, node, usage, self.catalog, &mut judgement);
        judgement
    }
}

fn judge_labels_and_taints<'r>(
    pod: &'r Pod,
    flavor: Option<&'r Flavor>,
    node: &'r Node,
) -> Judgement<'r> {
    let mut judgement = Judgement::default();
    let found = &mut judgement.rejections;
    found.extend(pod.refusal.as_deref().map(Rejection::Refused));
    found.extend(cordon::check(pod, node));
    found.extend(name::check(pod, node));

    let added = flavor.map_or(&[][..], |flavor| &flavor.tolerations);
    for taint in taints::untolerated(pod, added, node) {
        let what =
            || format!("the taint {taint}, which only what is added to the pod could tolerate");
        // Nothing adds a toleration for a fault, or for a node that is not ready.
        let may_be_added = || !is_built_in_passing(&taint.key);
        if pod.has_unseen_additions && may_be_added() {
            judgement.doubts.push(Doubt::of_the_pod(what()));
        } else if pod.runtime_class.is_some() && may_be_added() {
            judgement.doubts.push(Doubt::of_this_node(what()));
        } else {
            found.push(Rejection::Taint(taint));
        }
    }

    found.extend(affinity::check(pod, node));
    if let Some(flavor) = flavor {
        found.extend(affinity::check_flavor(flavor, node));
    }
    judgement
}
