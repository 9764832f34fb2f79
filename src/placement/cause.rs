//! What nodes that fail for one reason have in common, so that they can be shown as a group.

use super::{ClaimMiss, DeviceObstacle, Miss, Rejection, Substitute};
use crate::model::{
    neighbour_rules::{PodTerm, Spread},
    quantity::Quantity,
};

/// A rejection without the amounts and values that differ from node to node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Cause<'a> {
    Selector(Miss<'a>),
    Flavor(Miss<'a>),
    Affinity,
    Resource {
        name: &'a str,
        is_for_now: bool,
        has_unhealthy: bool,
        substitute: Option<Substitute<'a>>,
    },
    Claim(Box<ClaimMiss>),
    PodAntiAffinity(&'a PodTerm),
    RepelledBy(&'a str),
    Spread(&'a Spread),
    /// Nothing in this rejection can be left out.
    Whole(&'a Rejection<'a>),
}

impl<'a> Cause<'a> {
    pub fn of(rejection: &'a Rejection<'a>) -> Self {
        match rejection {
            Rejection::Selector(miss) => Self::Selector(without_value(miss)),
            Rejection::Flavor(miss) => Self::Flavor(without_value(miss)),
            Rejection::Affinity(_) => Self::Affinity,
            Rejection::Resource(shortfall) => Self::Resource {
                name: shortfall.name,
                is_for_now: shortfall.is_for_now(),
                has_unhealthy: shortfall.unhealthy > Quantity::ZERO,
                substitute: shortfall.substitute,
            },
            Rejection::Claim(miss) => Self::Claim(without_devices(miss.clone())),
            Rejection::PodAntiAffinity(term, _) => Self::PodAntiAffinity(term),
            Rejection::RepelledBy(key, _) => Self::RepelledBy(key),
            Rejection::Spread { rule, .. } => Self::Spread(rule),
            other => Self::Whole(other),
        }
    }
}

/// It keeps whether the node has the label at all.
fn without_value<'a>(miss: &Miss<'a>) -> Miss<'a> {
    match miss {
        Miss::Label { wanted, found } => Miss::Label {
            wanted,
            found: found.map(|_| ""),
        },
        other => other.clone(),
    }
}

fn without_devices(mut miss: Box<ClaimMiss>) -> Box<ClaimMiss> {
    match &mut *miss {
        ClaimMiss::TooFew { shortages, .. } => {
            for shortage in shortages {
                shortage.usable = 0;
                if let Some(nearest) = &mut shortage.nearest {
                    nearest.name.clear();
                    nearest.holders.clear();
                    if let DeviceObstacle::Selector { found, .. } = &mut nearest.obstacle {
                        found.clear();
                    }
                }
            }
        }
        ClaimMiss::Constraint { found, .. } | ClaimMiss::Defective(found, _) => found.clear(),
        _ => {}
    }
    miss
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::selector::Requirement, placement::Shortfall};

    fn lacks_gpus(allocatable: u64, unhealthy: u64) -> Rejection<'static> {
        Rejection::Resource(Box::new(Shortfall {
            name: "nvidia.com/gpu",
            requested: Quantity::whole(8),
            allocatable: Quantity::whole(allocatable),
            unhealthy: Quantity::whole(unhealthy),
            ..Shortfall::default()
        }))
    }

    #[test]
    fn too_small_nodes_share_a_cause_that_full_and_broken_ones_do_not() {
        let (small, smaller) = (lacks_gpus(4, 0), lacks_gpus(2, 0));
        let (full, broken) = (lacks_gpus(8, 0), lacks_gpus(7, 1));

        assert_eq!(Cause::of(&small), Cause::of(&smaller));
        assert_ne!(Cause::of(&small), Cause::of(&full));
        assert_ne!(Cause::of(&small), Cause::of(&broken));
    }

    #[test]
    fn other_values_of_a_label_share_a_cause_that_its_absence_does_not() {
        let wanted = &Requirement::equals("zone", "a");
        let [in_b, in_c, nowhere] = [Some("b"), Some("c"), None]
            .map(|found| Rejection::Selector(Miss::Label { wanted, found }));

        assert_eq!(Cause::of(&in_b), Cause::of(&in_c));
        assert_ne!(Cause::of(&in_b), Cause::of(&nowhere));
    }
}
