//! Each command as a whole process, on small and large input.

use std::process::{Command, Stdio};

use gpu_node_agent::{agent::observe, config::Config, model::node::Node};
use serde_json::{Value, json};

use crate::{
    measured, median, seconds,
    support::{
        Folder, binary,
        machine::{DRIVER_LOADED, Machine, xid},
    },
};

/// Nodes as a cloud's kubelets and the agent leave them, with 50 images and some 60 labels each.
fn fleet(count: usize, machine: &Machine) -> Value {
    let planned = observe::decide(&Config::default(), &machine.hardware(), &Node::default()).node;
    let node = |index: usize| {
        let (name, is_gpu) = (
            format!("ip-10-{}-{}.internal", index / 250, index % 250),
            !index.is_multiple_of(3),
        );
        let mut labels = if is_gpu {
            json!(planned.labels)
        } else {
            json!({"node-type": "worker"})
        };
        (0..35).for_each(|feature| {
            labels[format!("feature.node.kubernetes.io/cpu-cpuid.F{feature}")] = json!("true")
        });
        (
            labels["kubernetes.io/hostname"],
            labels["topology.kubernetes.io/zone"],
        ) = (json!(name), json!(format!("zone-{}", index % 4)));
        let resources = json!({"cpu": "191450m", "memory": format!("{}Ki", 2_000_000_000 + index), "pods": "110", "nvidia.com/gpu": if is_gpu { "8" } else { "0" }});
        let image = |it: usize| json!({"names": [format!("example.test/team/image-{it}@sha256:{it:064x}"), format!("example.test/team/image-{it}:v1.{it}")], "sizeBytes": it << 24});
        let condition = |kind: &str| {
            json!({"type": kind, "status": "False", "reason": "AllIsWell", "message": "kubelet has enough of it",
            "lastHeartbeatTime": "2027-01-01T00:00:00Z", "lastTransitionTime": "2027-01-01T00:00:00Z"})
        };
        // Every node then has a problem, which is the most that `status` can have to print.
        let conditions = [
            "MemoryPressure",
            "DiskPressure",
            "PIDPressure",
            "Ready",
            "WorkloadsReady",
        ];
        json!({"apiVersion": "v1", "kind": "Node",
            "metadata": {"name": name, "labels": labels, "annotations": {"gpu-node-agent/state": planned.state.as_deref().filter(|_| is_gpu).unwrap_or("{\"version\":1}")}},
            "spec": {"taints": if is_gpu { json!([{"key": "group", "value": format!("{}", index % 5), "effect": "NoSchedule"}]) } else { json!([]) }},
            "status": {"allocatable": resources, "capacity": resources, "images": (0..50).map(image).collect::<Vec<_>>(),
                "conditions": conditions.map(condition)}})
    };
    json!({"apiVersion": "v1", "kind": "List", "items": (0..count).map(node).collect::<Vec<_>>()})
}

fn workloads(count: usize) -> String {
    let workload = |index: usize| {
        let terms = json!([{"matchExpressions": [{"key": "topology.kubernetes.io/zone", "operator": "NotIn", "values": [format!("zone-{}", index % 4)]}]}]);
        let spec = json!({"nodeSelector": {"capability": "gpu"}, "tolerations": [{"key": "group", "value": format!("{}", index % 5)}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}},
            "containers": [{"name": "a", "image": "app", "resources": {"limits": {"nvidia.com/gpu": 1 + index % 8, "memory": format!("{}Gi", 20 * (index + 1))}}}]});
        serde_saphyr::to_string(&json!({"kind": "Deployment", "metadata": {"name": format!("w{index}")}, "spec": {"template": {"spec": spec}}})).unwrap()
    };
    (0..count).map(workload).collect::<Vec<_>>().join("---\n")
}

/// Prints a row of the table. The arguments are split at spaces.
pub fn time(title: &str, arguments: &str) {
    let once = || {
        seconds(|| {
            _ = Command::new(binary())
                .args(arguments.split(' '))
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .status()
                .unwrap()
        })
    };
    let runs = if once() > 0.2 { 3 } else { 31 };
    let took = median((0..runs).map(|_| once()).collect());
    println!(
        "| {title} | {:.1} ms | {:.0} MiB |",
        took * 1e3,
        measured(&format!("{arguments} >/dev/null")).peak_mebibytes
    );
}

/// As `dmesg` prints it, from a driver that has loaded and then logs a harmless Xid in every hundredth line.
fn kernel_log(lines: usize) -> String {
    let line = |index: usize| {
        let message = match index {
            0 => DRIVER_LOADED.to_owned(),
            _ if index.is_multiple_of(100) => xid(13),
            _ => format!("IPv6: ADDRCONF(NETDEV_CHANGE): veth{index:08x}: link becomes ready"),
        };
        format!("[{:5}.{:06}] {message}\n", index / 10, index % 10)
    };
    (0..lines).map(line).collect()
}

/// Each pool has a label, a taint and ten images.
fn pools(count: usize) -> String {
    let pool = |index: usize| {
        let images =
            Vec::from_iter((0..10).map(|it| format!("example.test/team-{index}/app:{it}")));
        json!({"name": format!("p{index}"), "selector": format!("team=t{index}"), "labels": {"owner": format!("t{index}")},
            "taints": [format!("owner=t{index}:NoSchedule")], "images": images})
    };
    serde_saphyr::to_string(&json!({"pools": Vec::from_iter((0..count).map(pool))})).unwrap()
}

/// The commands that read only files, and no Nodes.
fn time_saved_evidence(folder: &Folder, machine: &Machine) {
    time("`schema`", "schema");
    time("`completions bash`", "completions bash");
    let hardware = folder.file("hardware.json", machine.run("probe -o json", "").out);
    for lines in [1000, 500_000] {
        let log = folder.file("dmesg.txt", kernel_log(lines));
        time(
            &format!("`check`, a saved probe and {lines} lines of `dmesg`"),
            &format!("check --hardware {hardware} --kernel-log {log}"),
        );
    }
    for count in [10, 1000] {
        let config = folder.file("pools.yaml", pools(count));
        time(
            &format!("`plan`, {count} pools"),
            &format!("plan --hardware {hardware} --config {config}"),
        );
    }
}

pub fn run() {
    let (folder, machine) = (Folder::new(), Machine::h100(8));
    machine.infiniband(9);
    for gpu in 0..8 {
        machine.pcie(gpu, 16, "32.0");
    }
    println!("| Command | Time | Peak memory |\n|---|---|---|");
    time("`plan`, this host", "plan");
    for command in ["plan", "probe", "check"] {
        time(
            &format!("`{command}`, 8 simulated GPUs and 9 ports"),
            &format!("{command} --host-root {}", machine.root),
        );
    }
    time_saved_evidence(&folder, &machine);
    let (one, hundred) = (
        folder.file("one.yaml", workloads(1)),
        folder.file("hundred.yaml", workloads(100)),
    );
    time(
        "`match`, 1 workload, 1 node",
        &format!(
            "match {one} --node {}",
            folder.file("node.json", fleet(1, &machine).to_string())
        ),
    );
    for count in [500, 5000] {
        let nodes = fleet(count, &machine);
        let text = serde_json::to_string_pretty(&nodes).unwrap();
        let (json, size) = (folder.file("nodes.json", &text), text.len() >> 20);
        let yaml = folder.file("nodes.yaml", serde_saphyr::to_string(&nodes).unwrap());
        time(
            &format!("`match`, 100 workloads, {count} nodes as JSON ({size} MiB)"),
            &format!("match {hundred} --node {json}"),
        );
        time(
            "the same with `-o json`",
            &format!("match {hundred} --node {json} -o json"),
        );
        time(
            "the same with `-o yaml`",
            &format!("match {hundred} --node {json} -o yaml"),
        );
        time(
            "the same with the nodes as YAML",
            &format!("match {hundred} --node {yaml}"),
        );
        time(
            &format!("`plan --all`, {count} nodes"),
            &format!("plan --all --node {json}"),
        );
        time(
            &format!("`status`, {count} nodes"),
            &format!("status --node {json}"),
        );
    }
}
