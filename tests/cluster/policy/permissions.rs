//! The agent gets its own patches in, whatever becomes of its config and its state.

use super::*;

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
