//! The scheduler's verdict on a pod and a node. One rule a file; a rejection is data.

pub mod advice;
mod affinity;
mod cordon;
pub mod explain;
pub mod grid;
mod name;
mod resources;
pub mod score;
mod taints;

pub use affinity::Miss;
pub use resources::Usage;

use crate::model::{node::Node, pod::Pod, quantity::Quantity, taint::Taint};

/// It never names the node, so nodes that fail alike compare equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rejection<'a> {
    Cordoned,
    OtherNode(&'a str),
    OtherOs {
        wanted: &'a str,
        found: &'a str,
    },
    Taint(&'a Taint),
    Selector(Miss<'a>),
    /// What each term lacks.
    Affinity(Vec<Vec<Miss<'a>>>),
    Resource {
        name: &'a str,
        requested: Quantity,
        available: Quantity,
    },
}

/// Every rule that keeps `pod` off `node`, were the node empty.
pub fn rejections<'a>(pod: &'a Pod, node: &'a Node) -> Vec<Rejection<'a>> {
    let mut found = Vec::new();
    found.extend(cordon::check(pod, node));
    found.extend(name::check(pod, node));
    found.extend(taints::check(pod, node));
    found.extend(affinity::check(pod, node));
    found.extend(resources::check(pod, node, &Usage::default()));
    found
}

pub fn fits(pod: &Pod, node: &Node) -> bool {
    rejections(pod, node).is_empty()
}

/// What `pod` would lack beside the pods that run on `node` now.
pub fn shortfalls<'a>(pod: &'a Pod, node: &'a Node, usage: &Usage) -> Vec<Rejection<'a>> {
    resources::check(pod, node, usage)
}
