//! The chart's RBAC and admission policy in a real API server, against the token of a pod on the Node `lab`.

mod permissions;
mod refusals;

use serde_json::{Value, json};

use crate::support::{
    Ran,
    api::{self, await_ready},
    eventually,
    lab::{self, API, Agent, cluster},
    machine::{GATE, Machine, XID_79, gpu_node, node},
    repo, sh, shell, taints,
};

const ACCOUNT: &str = "system:serviceaccount:kube-system:gpu-node-agent";
const STATE: &str = "gpu-node-agent/state";
const ROLE_LABEL: &str = "node-role.kubernetes.io/training";
const ROLE_TAINT: &str = "node-role.kubernetes.io/training=yes:PreferNoSchedule";
const PLAIN_TAINT: &str = "plain:PreferNoSchedule";
const POOL_GATE: &str = "example.com/starting:NoSchedule";
const POOL_FAULT: &str = "node.k8s.io/broken:NoSchedule";
const DEDICATED: &str = "nvidia.com/gpu=present:PreferNoSchedule";

/// A pool with a key of each kind that the policy has to know of.
fn training_config() -> Value {
    json!({"pools": [{
        "name": "training",
        "selector": "team=training",
        "labels": {ROLE_LABEL: "yes"},
        "taints": [ROLE_TAINT, PLAIN_TAINT],
        "faultTaint": {"key": "node.k8s.io/broken", "effect": "NoSchedule"},
        "gate": {"key": "example.com/starting"},
    }]})
}

/// Registers the Node, and writes `$LAB/agent.kubeconfig` with the token of a pod on it.
fn register(taints: &[&str]) {
    api::create_node(&gpu_node("lab", 192, 2000, taints));

    let spec = json!({"nodeName": "lab", "serviceAccountName": "gpu-node-agent"});
    let pod = api::pod("agent", "agent", spec);
    api::must("POST", "/api/v1/namespaces/kube-system/pods", &pod);
    sh("kubectl -n kube-system create token gpu-node-agent \
            --bound-object-kind Pod --bound-object-name agent >$LAB/token
        sed \"s/token: admin/token: $(cat $LAB/token)/\" $KUBECONFIG >$LAB/agent.kubeconfig");

    eventually("the policy is in force", || {
        // This identity is bound to no pod, so the policy refuses it everything.
        let answer = shell(&format!(
            "kubectl --as {ACCOUNT} label node lab a=b --dry-run=server"
        ));
        answer.err.contains("ValidatingAdmissionPolicy")
    });
}

fn helm(command: &str, config: &Value) -> String {
    let values = lab::file("values.json", json!({"config": config}).to_string());
    let chart = repo("deploy/chart");
    format!("helm {command} gpu-node-agent {chart} -n kube-system -f {values}")
}

fn helm_upgrade(config: &Value) {
    sh(&helm("upgrade --install", config));
}

/// As Argo CD does it, with no `lookup`.
fn apply_rendered(config: &Value) {
    let render = helm("template", config);
    sh(&format!("{render} | kubectl apply -f -"));
}

/// Replaces the config with one that has none of the earlier keys, and waits until the API server has taken it in.
fn remove_pools(deploy: fn(&Value), revision: u32) {
    let marker = format!("revision.k8s.io/r{revision}");
    let pool = json!({"name": "marker", "selector": "nowhere", "labels": {&marker: "yes"}});
    deploy(&json!({"pools": [pool]}));
    eventually("the new policy is in force", || {
        attempt(&format!("label node lab {marker}=yes")).code == 0
    });
}

/// Asks whether the token may run a kubectl command, and changes nothing.
fn attempt(arguments: &str) -> Ran {
    shell(&format!(
        "kubectl --kubeconfig $LAB/agent.kubeconfig {arguments} --dry-run=server"
    ))
}

/// Sends a merge patch with the token. kubectl would first read `nodes/status`, which the token may not.
fn patch(path: &str, body: &Value) -> Ran {
    shell(&format!(
        "curl -s --fail-with-body --cacert $LAB/certs/apiserver.crt -X PATCH -d '{body}' \
            -H \"Authorization: Bearer $(cat $LAB/token)\" \
            -H 'Content-Type: application/merge-patch+json' \
            {}/api/v1/nodes/{path}",
        api::SERVER
    ))
}

#[track_caller]
fn assert_refused(arguments: &str, words: &str) {
    attempt(arguments).exits(1).says(words);
}

#[track_caller]
fn assert_patch_refused(path: &str, body: &Value, words: &str) {
    patch(path, body).says("denied request").says(words);
}

/// A Node's metadata can be written through its status too.
#[track_caller]
fn assert_metadata_refused(metadata: Value, words: &str) {
    let body = json!({"metadata": metadata});
    assert_patch_refused("lab", &body, words);
    assert_patch_refused("lab/status", &body, words);
}

fn start_agent(machine: &Machine, config: &Value, flags: &str) -> Agent {
    let flags = format!("--kubeconfig {} {flags}", lab::path("agent.kubeconfig"));
    Agent::run(&machine.root, &config.to_string(), &flags)
}

#[track_caller]
fn await_taints(wanted: &[&str]) {
    let mut wanted = wanted.to_vec();
    wanted.sort_unstable();
    eventually(&format!("the taints are {wanted:?}"), || {
        taints(&api::node()) == wanted
    });
}

fn has_role_label() -> bool {
    api::node()["metadata"]["labels"][ROLE_LABEL] == "yes"
}

#[track_caller]
fn assert_no_patch_was_refused() {
    let log = lab::log();
    assert!(!log.contains("ValidatingAdmissionPolicy"), "{log}");
}
