//! The chart's RBAC and admission policy in a real API server, against the token of a pod on the Node `lab`.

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

#[test]
fn the_token_may_list_resource_slices_only_where_devices_are_required() {
    cluster(&[API], || {
        let pool = json!({"name": "a", "requireDevicePlugin": true});
        let cases = [
            (json!({}), "yes"),
            (json!({"requireDevicePlugin": false}), "no"),
            (
                json!({"requireDevicePlugin": false, "pools": [pool]}),
                "yes",
            ),
        ];
        for (config, answer) in cases {
            helm_upgrade(&config);
            for verb in ["list", "watch"] {
                let question = format!("kubectl auth can-i {verb} resourceslices --as {ACCOUNT}");
                eventually(&format!("{verb} is {answer} under {config}"), || {
                    shell(&question).out.trim() == answer
                });
            }
        }
    });
}

#[test]
fn the_token_cannot_change_another_node() {
    cluster(&[API], || {
        helm_upgrade(&json!({}));
        register(&[]);
        api::create_node(&node("other", 1, 1, &[]));

        let label = json!({"metadata": {"labels": {"a": "b"}}});
        for path in ["other", "other/status"] {
            assert_patch_refused(path, &label, "only the Node that its pod runs on");
        }
        patch("lab/status", &label).exits(0);
    });
}

#[test]
fn the_token_cannot_touch_reserved_keys_or_other_peoples_taints() {
    cluster(&[API], || {
        helm_upgrade(&training_config());
        register(&[
            GATE,
            POOL_GATE,
            "node-role.kubernetes.io/control-plane:NoSchedule",
            "tenant=a:NoSchedule",
        ]);
        api::label("node-restriction.kubernetes.io/tenant", Some("a"));

        let label_changes = [
            json!({"node-restriction.kubernetes.io/pci": "true"}),
            json!({"node-restriction.kubernetes.io/tenant": "b"}),
            json!({"node-restriction.kubernetes.io/tenant": null}),
            json!({"k8s.io/a": ""}),
            json!({"a.b.k8s.io/c": "d"}),
            json!({"kubernetes.io/arch": "s390x"}),
            json!({"kubernetes.io/arch": null}),
            Value::Null,
        ];
        for labels in label_changes {
            assert_metadata_refused(json!({"labels": labels}), "the reserved label");
        }

        let taint_changes = [
            ("node.kubernetes.io/out-of-service:NoExecute", "not set"),
            ("readiness.k8s.io/gpu-node-agent:NoExecute", "not set"),
            ("node-role.kubernetes.io/control-plane-", "not remove"),
            ("tenant-", "not remove the taint tenant"),
            ("tenant=b:NoSchedule --overwrite", "not remove"),
        ];
        for (change, words) in taint_changes {
            assert_refused(&format!("taint node lab {change}"), words);
        }

        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "1"});
        assert_metadata_refused(json!({"ownerReferences": [owner]}), "owners");
        assert_metadata_refused(json!({"finalizers": ["a.b/c"]}), "finalizers");
        assert_patch_refused("lab", &json!({"spec": {"taints": null}}), "not remove");
        assert_patch_refused(
            "lab",
            &json!({"spec": {"providerID": "a://b"}}),
            "but its taints",
        );
        sh("kubectl cordon lab");
        let uncordon = json!({"spec": {"unschedulable": null}});
        assert_patch_refused("lab", &uncordon, "but its taints");

        api::label("kubernetes.io/arch", None);
        let rightful = [
            "label node lab kubernetes.io/arch=amd64",
            "label node lab cluster.x-k8s.io/not-reserved=yes",
            &format!("label node lab {ROLE_LABEL}=yes"),
            &format!("taint node lab {ROLE_TAINT} {POOL_FAULT}"),
            &format!("taint node lab {GATE}- {POOL_GATE}-"),
        ];
        for arguments in rightful {
            attempt(arguments).exits(0);
        }
    });
}

#[test]
fn the_token_cannot_claim_what_it_did_not_write() {
    cluster(&[API], || {
        helm_upgrade(&json!({}));
        register(&["example.com/tenant=a:NoSchedule"]);

        let forgeries = [
            r#"{"labels":{"node-restriction.kubernetes.io/pci":"true"}}"#,
            r#"{"taints":[{"key":"example.com/tenant","value":"a","effect":"NoSchedule"}]}"#,
            r#"{"taints":[{"key":"set-later","value":"","effect":"NoSchedule"}]}"#,
            r#"{"gate":"example.com/tenant"}"#,
        ];
        for state in forgeries {
            assert_metadata_refused(json!({"annotations": {STATE: state}}), "as its own");
        }

        // A taint that the token adds is its own, but the claim cannot be kept for the day that someone else sets it.
        let claim = r#"{"taints":[{"key":"mine","value":"","effect":"NoSchedule"}]}"#;
        let tenant = &api::node()["spec"]["taints"][0];
        let write = |state: &str, taints: Value| {
            json!({
                "metadata": {"annotations": {STATE: state}},
                "spec": {"taints": taints},
            })
        };
        let mine = json!({"key": "mine", "effect": "NoSchedule"});
        patch("lab", &write(claim, json!([tenant, mine]))).exits(0);
        assert_patch_refused("lab", &write(claim, json!([tenant])), "not remove");
        patch("lab", &write("{}", json!([tenant]))).exits(0);
    });
}

#[test]
fn after_helm_removes_a_pool_old_and_new_agents_both_get_their_patches_in() {
    cluster(&[API], || {
        let machine = Machine::h100(8);
        helm_upgrade(&training_config());
        register(&[POOL_GATE]);
        // No controller runs here, so the first rollout is still unfinished at the second upgrade.
        remove_pools(helm_upgrade, 2);
        remove_pools(helm_upgrade, 3);

        // The node joins the pool only now, so nothing on it says that these keys are the agent's.
        api::label("team", Some("training"));
        let old = start_agent(&machine, &training_config(), "");
        await_taints(&[DEDICATED, ROLE_TAINT, PLAIN_TAINT]);
        assert!(has_role_label());
        machine.log(XID_79);
        await_taints(&[DEDICATED, ROLE_TAINT, PLAIN_TAINT, POOL_FAULT]);
        old.terminate();

        let _new = start_agent(&machine, &json!({}), "");
        await_taints(&[DEDICATED, "gpu-node-agent/fault=GpuFallenOffBus:NoSchedule"]);
        assert!(!has_role_label());
        assert_no_patch_was_refused();

        // Once a rollout has finished, the next upgrade takes the pool's keys away.
        let daemon_set = "/apis/apps/v1/namespaces/kube-system/daemonsets/gpu-node-agent";
        let generation = &api::get(daemon_set)["metadata"]["generation"];
        let finished = json!({"status": {
            "observedGeneration": generation,
            "desiredNumberScheduled": 1,
            "updatedNumberScheduled": 1,
        }});
        api::must("PATCH", &format!("{daemon_set}/status"), &finished);
        remove_pools(helm_upgrade, 4);
        assert_refused(
            &format!("label node lab {ROLE_LABEL}=yes"),
            "the reserved label",
        );
    });
}

#[test]
fn an_agent_that_loses_its_state_or_its_node_gets_its_patches_in() {
    cluster(&[API], || {
        let machine = Machine::h100(8);
        machine.log(XID_79);
        helm_upgrade(&training_config());
        register(&[]);
        api::label("team", Some("training"));
        let _agent = start_agent(&machine, &training_config(), "");
        await_taints(&[DEDICATED, ROLE_TAINT, PLAIN_TAINT, POOL_FAULT]);

        sh(&format!("kubectl annotate node lab {STATE}-"));
        eventually("the state is written again", || {
            api::node()["metadata"]["annotations"][STATE].is_string()
        });

        let mut fresh = gpu_node("lab", 192, 2000, &[POOL_GATE]);
        fresh["metadata"]["labels"]["team"] = json!("training");
        api::must("DELETE", api::NODE, &Value::Null);
        api::create_node(&fresh);
        eventually("the fault taint is back", || {
            taints(&api::node()).contains(&POOL_FAULT.to_owned())
        });
        assert!(has_role_label());
        assert_no_patch_was_refused();
    });
}

/// Removes the pool under a running agent, which then has to restore the pool's entries and lift its gate.
fn remove_a_pool_without_lookup(machine: &Machine) {
    apply_rendered(&training_config());
    register(&[POOL_GATE]);
    api::label("team", Some("training"));

    // This workload fits only after the upgrade, so the gate holds until then.
    let workload = api::pod("a", "a", json!({"nodeSelector": {"fits": "yes"}}));
    let mut held = training_config();
    held["pools"][0]["workloads"] = json!([workload]);
    held["pull"] = json!({"enabled": false});
    let old = start_agent(machine, &held, "");
    await_taints(&[DEDICATED, ROLE_TAINT, PLAIN_TAINT, POOL_GATE]);

    remove_pools(apply_rendered, 2);
    sh(&format!(
        "kubectl label node lab {ROLE_LABEL}- fits=yes; kubectl taint node lab {ROLE_TAINT}-"
    ));
    await_taints(&[DEDICATED, ROLE_TAINT, PLAIN_TAINT]);
    assert!(has_role_label());
    old.terminate();
}

#[test]
fn without_lookup_a_new_agent_takes_off_a_removed_pools_entries() {
    cluster(&[API], || {
        let machine = Machine::h100(8);
        remove_a_pool_without_lookup(&machine);

        let _new = start_agent(&machine, &json!({}), "");
        await_taints(&[DEDICATED]);
        assert!(!has_role_label());
        assert_no_patch_was_refused();
        assert_refused(
            &format!("label node lab {ROLE_LABEL}=yes"),
            "the reserved label",
        );
    });
}

#[test]
fn without_lookup_cleanup_takes_off_a_removed_pools_entries() {
    cluster(&[API], || {
        let machine = Machine::h100(8);
        remove_a_pool_without_lookup(&machine);

        let _cleaner = start_agent(&machine, &json!({}), "--cleanup");
        await_taints(&[]);
        assert!(!has_role_label());
        assert_no_patch_was_refused();
    });
}

#[test]
fn the_plain_manifest_permits_an_ordinary_config_and_the_keys_that_are_listed() {
    cluster(&[API], || {
        let machine = Machine::h100(8);
        let autoscaler_gate = "startup-taint.cluster-autoscaler.kubernetes.io/gpu-node-agent";
        sh(&format!(
            "cp -r {} $LAB/manifest; kubectl apply -k $LAB/manifest",
            repo("deploy/manifest")
        ));
        register(&[&format!("{autoscaler_gate}:NoSchedule"), POOL_GATE]);

        let pool = json!({"name": "a", "labels": {"gate": "a"}, "taints": ["a:PreferNoSchedule"]});
        let ordinary = json!({"gate": {"key": autoscaler_gate}, "pools": [pool]});
        let first = start_agent(&machine, &ordinary, "");
        await_ready();
        await_taints(&["a:PreferNoSchedule", POOL_GATE]);
        first.terminate();

        let role_label = format!("label node lab {ROLE_LABEL}=yes");
        assert_refused(&role_label, "list it in the admission policy");
        let lists = [
            json!([ROLE_LABEL]),
            json!([ROLE_LABEL, "node.k8s.io/broken"]),
            json!(["example.com/starting"]),
        ];
        let mut kustomization = sh("cat $LAB/manifest/kustomization.yaml");
        for list in lists {
            kustomization = kustomization.replacen("'[]'", &format!("'{list}'"), 1);
        }
        lab::file("manifest/kustomization.yaml", kustomization);
        sh("kubectl apply -k $LAB/manifest");
        eventually("the keys are permitted", || attempt(&role_label).code == 0);

        api::label("team", Some("training"));
        let _second = start_agent(&machine, &training_config(), "");
        await_taints(&[DEDICATED, ROLE_TAINT, PLAIN_TAINT]);
        assert!(has_role_label());
        assert_no_patch_was_refused();
    });
}
