//! Puts a rejection into words: what was asked, what the node has, and what fixes it.

mod claims;
mod labels;
mod neighbours;
mod resources;
mod taints;

use std::{borrow::Cow, collections::BTreeSet};

use taints::WarningTaints;

use super::{Miss, Rejection};
use crate::{
    config::Settings,
    model::{node::Node, pod::Pod, taint::Taint, text},
};

/// Stands in a fix for the node's name, so that one explanation serves every node that fails alike.
const NODE: &str = "<node>";

#[derive(Clone, Debug, PartialEq)]
pub struct Explanation {
    pub problem: String,
    fix: String,
    /// Whether `fix` has the placeholder. Most do not, and a fleet's results ask for millions of lines.
    names_node: bool,
}

impl Explanation {
    fn new(problem: impl AsRef<str>, fix: impl AsRef<str>) -> Self {
        Self {
            problem: text::printable(problem.as_ref()),
            fix: text::printable(fix.as_ref()),
            names_node: fix.as_ref().contains(NODE),
        }
    }

    /// With `None`, a placeholder stands for the node.
    pub fn fix(&self, node: Option<&str>) -> Cow<'_, str> {
        match node {
            Some(name) if self.names_node => self.fix.replace(NODE, name).into(),
            _ => self.fix.as_str().into(),
        }
    }

    pub fn line(&self, node: &str) -> String {
        [self.problem.as_str(), "; ", &self.fix(Some(node))].concat()
    }
}

/// Knows the label keys and resource names of the nodes at hand, to spot slips.
pub struct Explainer<'a> {
    keys: BTreeSet<&'a str>,
    resources: BTreeSet<&'a str>,
    warnings: WarningTaints<'a>,
}

impl<'a> Explainer<'a> {
    /// `settings` are those of every pool that a node may be in.
    pub fn new(nodes: &'a [Node], settings: &[Settings]) -> Self {
        Self {
            keys: distinct(nodes.iter().flat_map(|node| node.labels.keys())),
            resources: distinct(nodes.iter().flat_map(|node| node.allocatable.keys())),
            warnings: WarningTaints::new(nodes, settings),
        }
    }

    /// Whether the taint keeps pods off for good, and so dedicates its node to those that tolerate it.
    pub fn dedicates(&self, taint: &Taint) -> bool {
        taint.effect.is_hard() && !self.warnings.contains(taint)
    }

    pub fn explain(&self, pod: &Pod, rejection: &Rejection) -> Explanation {
        match rejection {
            Rejection::Refused(why) => Explanation::new(
                format!("the API server would refuse the pod: {why}"),
                "correct the pod, or its RuntimeClass",
            ),
            Rejection::Cordoned => Explanation::new(
                "the node is cordoned",
                format!("wait, or once the work on it is done, run `kubectl uncordon {NODE}`"),
            ),
            Rejection::OtherNode(name) => Explanation::new(
                format!("nodeName binds it to the node {name}"),
                format!("remove it, or write `nodeName: {NODE}`"),
            ),
            Rejection::OtherOs { wanted, found } => Explanation::new(
                format!("os.name is {wanted}, and the node runs {found}"),
                format!("write `os: {{name: {found}}}`"),
            ),
            Rejection::Taint(taint) => Explanation::new(
                format!("the taint {taint} is not tolerated"),
                self.warnings.fix(pod, taint),
            ),
            Rejection::Selector(miss) => Explanation::new(
                format!("nodeSelector {}", labels::describe(miss)),
                labels::fix(miss, &self.keys),
            ),
            Rejection::Flavor(miss) => Explanation::new(
                format!("its queue's ResourceFlavor {}", labels::describe(miss)),
                "use another node, or give the ClusterQueue a flavor for this one",
            ),
            Rejection::Affinity(terms) => self.affinity(terms),
            Rejection::Resource(shortfall) => resources::explain(shortfall, &self.resources),
            Rejection::Claim(miss) => claims::explain(miss),
            Rejection::Gated(gates) => neighbours::gated(gates),
            Rejection::HostPort(port) => neighbours::host_port(port),
            Rejection::NoTopology(key) => neighbours::no_topology(key, &self.keys),
            Rejection::PodAffinity(term) => neighbours::affinity(term),
            Rejection::PodAntiAffinity(term, other) => neighbours::anti_affinity(term, *other),
            Rejection::RepelledBy(key, other) => neighbours::repelled(key, *other),
            Rejection::Spread { rule, here, least } => neighbours::spread(rule, *here, *least),
            Rejection::Volume(claim, miss) => neighbours::volume(claim, miss),
        }
    }

    fn affinity(&self, terms: &[Vec<Miss>]) -> Explanation {
        let describe =
            |misses: &Vec<Miss>| text::join(misses.iter().map(labels::describe), ", and ");
        let described = text::join(terms.iter().map(describe), "; or else ");
        let nearest = terms.iter().min_by_key(|misses| misses.len());
        let fixes = nearest
            .into_iter()
            .flatten()
            .map(|miss| labels::fix(miss, &self.keys));
        Explanation::new(
            format!("required node affinity {described}"),
            text::join(fixes, ", and "),
        )
    }
}

/// A fleet repeats a few words thousands of times, so only those few are sorted.
fn distinct<'a>(words: impl Iterator<Item = &'a String>) -> BTreeSet<&'a str> {
    let unsorted = foldhash::HashSet::from_iter(words.map(String::as_str));
    BTreeSet::from_iter(unsorted)
}

/// A known word that an unknown one is probably a slip for.
fn slip<'a>(typed: &str, known: &BTreeSet<&'a str>) -> Option<&'a str> {
    (!known.contains(typed))
        .then(|| text::near_miss(typed, known.iter().copied()))
        .flatten()
}
