//! What the token may not do.

use super::*;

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
