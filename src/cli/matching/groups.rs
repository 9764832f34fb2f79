//! Sorts the nodes of one row into groups that fare alike.

use std::hash::Hash;

use foldhash::HashMap;

use super::row::Outcome;
use crate::placement::{Cause, Rejection};

/// Nodes that fare alike.
pub type Group<'r, 'a> = Vec<&'r Outcome<'a>>;

pub fn by_doubts<'r, 'a>(outcomes: Group<'r, 'a>) -> Vec<Group<'r, 'a>> {
    grouped(outcomes, |it| &it.judgement.doubts)
}

/// The nearest group comes first, and within each the nearest node.
pub fn by_cause<'r, 'a>(
    outcomes: Group<'r, 'a>,
    rejections: impl Fn(&'r Outcome<'a>) -> &'r [Rejection<'a>],
) -> Vec<Group<'r, 'a>> {
    let measure = |it| Measured {
        distance: rejections(it).iter().map(Rejection::distance).sum(),
        outcome: it,
    };
    let causes = |it: &Measured<'r, 'a>| rejections(it.outcome).iter().map(Cause::of);
    let mut groups = grouped(outcomes.into_iter().map(measure), causes);

    for group in &mut groups {
        let numbered = group.iter().enumerate();
        let nearest = numbered.min_by(|a, b| a.1.distance.total_cmp(&b.1.distance));
        let index = nearest.map_or(0, |(index, _)| index);
        group[..=index].rotate_right(1);
    }
    groups.sort_by(|a, b| {
        let nearer = a[0].distance.total_cmp(&b[0].distance);
        nearer.then(b.len().cmp(&a.len()))
    });
    let outcomes_of = |group: Vec<Measured<'r, 'a>>| group.iter().map(|it| it.outcome).collect();
    groups.into_iter().map(outcomes_of).collect()
}

/// A large row does not fit the CPU's cache, so distances are taken in the pass that groups it.
struct Measured<'r, 'a> {
    outcome: &'r Outcome<'a>,
    distance: f64,
}

/// Groups the items whose lists of keys are equal, in the order in which each list first appears.
fn grouped<T, Keys: IntoIterator<Item: Clone + Eq + Hash>>(
    items: impl IntoIterator<Item = T>,
    keys_of: impl Fn(&T) -> Keys,
) -> Vec<Vec<T>> {
    let mut indexes = HashMap::<Vec<Keys::Item>, usize>::default();
    let mut groups = Vec::<Vec<T>>::new();
    // One list serves every item, since thousands of nodes make only a few groups.
    let mut keys = Vec::new();
    for item in items {
        keys.clear();
        keys.extend(keys_of(&item));
        match indexes.get(&keys) {
            Some(&index) => groups[index].push(item),
            None => {
                indexes.insert(keys.clone(), groups.len());
                groups.push(vec![item]);
            }
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_and_their_members_keep_the_order_of_first_appearance() {
        let groups = grouped(["ba", "b", "BA", "", "B"], |word| {
            word.to_lowercase().into_bytes()
        });

        assert_eq!(groups, [vec!["ba", "BA"], vec!["b", "B"], vec![""]]);
    }
}
