//! `match pod/NAME` and the other live commands in a large cluster.
//!
//! A command's own processor time leaves the API server's out.

use std::{thread, time::Duration};

use serde_json::{Value, json};

use crate::{
    link::Link,
    measured, median, seconds,
    support::{
        api::{self, PODS},
        lab,
        machine::gpu_node,
        setting, sh,
    },
};

const WRITERS: usize = 8;
const PODS_A_NODE: usize = 10;
const WORKLOADS: usize = 2000;
/// From an operator's laptop to a cloud's API server.
const OFFICE: Link = Link {
    bytes_per_second: 100e6 / 8.0,
    is_shared: true,
    round_trip: Duration::from_millis(30),
};

fn pod(index: usize, node: &str, gpus: usize) -> Value {
    let workload = index % WORKLOADS;
    let app = format!("app-{workload}");
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}});
    let spec = json!({"nodeName": node, "volumes": [{"name": "config", "configMap": {"name": app}}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}});
    let mut pod = api::pod(&format!("pod-{index}"), "example.test/team/app:1", spec);
    pod["metadata"]["labels"] = json!({"app": app, "pod-template-hash": "5d41402abc"});
    let container = &mut pod["spec"]["containers"][0];
    container["resources"] = json!({"limits": {"cpu": "2", "memory": format!("{}Mi", 1000 + workload), "nvidia.com/gpu": gpus}});
    container["env"] = (0..10)
        .map(|it| json!({"name": format!("SETTING_{it}"), "value": app}))
        .collect();
    pod
}

fn fill(index: usize) {
    let name = format!("node-{index}");
    let mut node = gpu_node(&name, 192, 2000, &[]);
    node["metadata"]["labels"]["kubernetes.io/hostname"] = json!(name);
    api::create_node(&node);
    for own in 0..PODS_A_NODE {
        let gpus = usize::from(own < 5 + index % 4);
        api::must("POST", PODS, &pod(index * PODS_A_NODE + own, &name, gpus));
    }
}

pub fn run() {
    let nodes = setting("NODES", 5000);
    thread::scope(|scope| {
        for first in 0..WRITERS {
            scope.spawn(move || (first..nodes).step_by(WRITERS).for_each(fill));
        }
    });
    let pending = nodes * PODS_A_NODE;
    api::must("POST", PODS, &pod(pending, "", 4));

    let manifest = lab::file("pod.json", pod(0, "", 4).to_string());
    println!("| {nodes} nodes, {pending} pods | Seconds | Own CPU seconds | Peak MiB |");
    println!("|---|---|---|---|");
    for command in [
        &format!("match pod/pod-{pending}"),
        &format!("match {manifest}"),
        "status",
        "status node-1",
        "plan --all",
        "cleanup --all --dry-run",
        "images add example.test/team/app:2",
        "images list",
        "acknowledge --node-name node-1 --no-wait",
    ] {
        time(command, 3);
    }
    time("images remove example.test/team/app:2", 1);

    let address = OFFICE.start("10.99.0.1:443");
    for (name, is_plain) in [("distant", false), ("distant-uncompressed", true)] {
        let config = lab::path(name);
        sh(&format!(
            "cp $KUBECONFIG {config}; export KUBECONFIG={config}
            kubectl config set-cluster lab --server https://{address} --tls-server-name 10.99.0.1
            kubectl config set clusters.lab.disable-compression {is_plain}"
        ));
        time(&format!("match pod/pod-{pending} --kubeconfig {config}"), 1);
    }
}

fn time(command: &str, runs: usize) {
    let (mut wall, mut cpu, mut peak) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..runs {
        wall.push(seconds(|| {
            let run = measured(&format!("{command} >/dev/null"));
            cpu.push(run.cpu_seconds);
            peak.push(run.peak_mebibytes);
        }));
    }
    let [wall, cpu, peak] = [wall, cpu, peak].map(median);
    println!("| `{command}` | {wall:.2} | {cpu:.2} | {peak:.0} |");
}
