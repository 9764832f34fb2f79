//! `images add`, `wait`, `list` and `remove`, with several real agents and runtimes.

mod chart;
mod prune;
mod rollout;

use serde_json::{Value, json};

use crate::support::{
    Ran, api,
    fleet::Member,
    lab::{API, cluster},
    shell,
};

const FLEET: (&str, &str) = ("PARTS", "api runtime");
const CONFIG: &str = "pull: {stageFrom: 0, minFree: 64Mi}
pools: [{name: a, selector: pool=a}, {name: b, selector: pool=b}]";
const LIST: &str = "/api/v1/namespaces/kube-system/configmaps/gpu-node-agent-images";

fn images(arguments: &str) -> Ran {
    shell(&format!("agent images {arguments}"))
}

/// A running node in each of these pools, named after its pool and its place, as in `a0`.
fn fleet<const N: usize>(pools: [&str; N]) -> [Member; N] {
    let mut members: [Member; N] = std::array::from_fn(|index| {
        Member::new(&format!("{}{index}", pools[index]), pools[index], &[])
    });
    for member in &mut members {
        member.start(CONFIG, "");
    }
    members.iter().for_each(Member::await_report);
    members
}

fn write_list(text: &str) {
    api::must("PATCH", LIST, &json!({"data": {"images.yaml": text}}));
}

fn turn_holders() -> Vec<String> {
    let leases = api::get(
        "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases?labelSelector=gpu-node-agent/turn",
    );
    let holder = |lease: &Value| lease["spec"]["holderIdentity"].as_str().unwrap().to_owned();
    leases["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(holder)
        .collect()
}

#[test]
fn add_prints_data_without_waiting_and_refuses_a_timeout_that_would_do_nothing() {
    cluster(&[API], || {
        images("add example.test/app:1 --timeout 1m")
            .exits(2)
            .says("--wait");

        let added = images("add example.test/app:1 --pool a -o json").exits(0);

        assert_eq!(
            added.json(),
            json!({"images": [{"image": "example.test/app:1"}], "pool": "a"})
        );
    });
}
