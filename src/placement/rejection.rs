//! What keeps a pod off a node. It is data, and `explain` has its words.

use super::{ClaimMiss, DeviceObstacle, Miss, Shortage, VolumeMiss};
use crate::model::{
    catalog::ObjectName,
    neighbour_rules::{HostPort, PodTerm, Spread},
    quantity::Quantity,
    taint::Taint,
};

/// It never names the node, so nodes that fail alike compare equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rejection<'a> {
    /// The API server would not admit the pod, for this reason.
    Refused(&'a str),
    Cordoned,
    OtherNode(&'a str),
    OtherOs {
        wanted: &'a str,
        found: &'a str,
    },
    Taint(&'a Taint),
    Selector(Miss<'a>),
    /// A label that Kueue's ResourceFlavor would add to the pod's `nodeSelector`.
    Flavor(Miss<'a>),
    /// What each term lacks.
    Affinity(Vec<Vec<Miss<'a>>>),
    Resource(Box<Shortfall<'a>>),
    Claim(Box<ClaimMiss>),

    // The rest depend on other pods and on volumes.
    Gated(&'a [String]),
    HostPort(&'a HostPort),
    /// A rule goes by this label, and the node has none.
    NoTopology(&'a str),
    PodAffinity(&'a PodTerm),
    /// With one of the pods that it has to keep away from.
    PodAntiAffinity(&'a PodTerm, Option<&'a ObjectName>),
    /// A running pod keeps it away, within the domain of this label.
    RepelledBy(&'a str, Option<&'a ObjectName>),
    Spread {
        rule: &'a Spread,
        /// The matching pods in the node's domain, and in the emptiest one.
        here: usize,
        least: usize,
    },
    Volume(&'a str, Box<VolumeMiss>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shortfall<'a> {
    pub name: &'a str,
    pub requested: Quantity,
    pub allocatable: Quantity,
    /// By the pods that run there.
    pub used: Quantity,
    /// Devices that the node has and does not offer.
    pub unhealthy: Quantity,
    /// What the node offers in its place, if it has none.
    pub substitute: Option<Substitute<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Substitute<'a> {
    Resource(&'a str),
    /// The devices of this DRA driver.
    Driver(&'a str),
}

impl Shortfall<'_> {
    pub fn free(&self) -> Quantity {
        self.allocatable.less(self.used)
    }

    /// Whether it would fit if other pods left.
    pub fn is_for_now(&self) -> bool {
        self.requested <= self.allocatable
    }
}

impl Shortage {
    /// Whether other pods' claims are in the way.
    pub fn is_for_now(&self) -> bool {
        let obstacle = self.nearest.as_ref().map(|nearest| &nearest.obstacle);
        matches!(
            obstacle,
            Some(DeviceObstacle::InUse | DeviceObstacle::Counters)
        )
    }
}

impl Rejection<'_> {
    /// Whether other pods have what is lacking.
    pub fn is_held(&self) -> bool {
        match self {
            Self::Resource(shortfall) => shortfall.is_for_now(),
            other => matches!(other, Self::HostPort(_)),
        }
    }

    /// How far the node is from taking the pod. What may pass by itself counts below 1.
    pub fn distance(&self) -> f64 {
        const TEMPORARY: f64 = 0.5;
        const PERMANENT: f64 = 2.0;
        let missing_share = |found: f64, wanted: f64| (1.0 - found / wanted).clamp(0.0, 1.0) / 2.0;
        match self {
            Self::Resource(it) => {
                let base = if it.is_for_now() {
                    0.0
                } else {
                    PERMANENT - 1.0
                };
                base + missing_share(it.free().as_float(), it.requested.as_float())
            }
            Self::Claim(miss) => match &**miss {
                ClaimMiss::TooFew { shortages, .. }
                    if shortages.iter().any(Shortage::is_for_now) =>
                {
                    let first = &shortages[0];
                    missing_share(
                        first.usable as f64,
                        first.wanted.unwrap_or(first.usable + 1) as f64,
                    )
                }
                ClaimMiss::TooFew { shortages, .. }
                    if shortages
                        .iter()
                        .all(|it| it.nearest.is_none() && it.usable == 0) =>
                {
                    PERMANENT
                }
                _ => PERMANENT - TEMPORARY,
            },
            Self::Cordoned
            | Self::HostPort(_)
            | Self::PodAffinity(_)
            | Self::PodAntiAffinity(..)
            | Self::RepelledBy(..)
            | Self::Spread { .. } => TEMPORARY,
            _ => PERMANENT,
        }
    }
}
