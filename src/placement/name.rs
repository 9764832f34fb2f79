//! The checks that only a pod with `nodeName` meets, on its way past the scheduler to the kubelet.

use super::Rejection;
use crate::model::{names::label, node::Node, pod::Pod};

pub fn check<'a>(pod: &'a Pod, node: &'a Node) -> Option<Rejection<'a>> {
    let name = pod.node_name.as_deref()?;
    if name != node.name {
        return Some(Rejection::OtherNode(name));
    }
    let (wanted, found) = pod.os.as_deref().zip(node.label(label::OS))?;
    (wanted != found).then_some(Rejection::OtherOs { wanted, found })
}
