//! The commands that look at a whole cluster.

use serde_json::json;

use crate::support::{
    api::{self, PODS},
    lab::{self, API, cluster},
    machine::{Machine, gpu_node, node},
    proxy::Proxy,
    sh, shell,
};

#[test]
fn previews_status_match_and_cleanup_see_the_whole_fleet() {
    cluster(&[API], || {
        let machine = Machine::h100(8);
        // More than one page.
        (0..520).for_each(|index| _ = api::create_node(&node(&format!("cpu-{index}"), 1, 1, &[])));
        for name in ["z-gpu-1", "z-gpu-2"] {
            api::create_node(&gpu_node(
                name,
                192,
                2000,
                &["readiness.k8s.io/gpu-node-agent:NoSchedule"],
            ));
            machine
                .run(&format!("run --once --node-name {name}"), "")
                .exits(0);
        }
        let mut web = api::pod("web", "app", json!({"nodeName": "z-gpu-1"}));
        web["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "190"}});
        api::must("POST", PODS, &web);
        api::must(
            "POST",
            PODS,
            &api::pod(
                "old",
                "app",
                json!({"nodeName": "z-gpu-2", "nodeSelector": {"gone": "yes"}}),
            ),
        );

        let evicting = lab::file(
            "evict.yaml",
            "pools: [{name: a, taints: ['team=a:NoExecute']}]",
        );
        (shell(&format!("agent plan --all --config {evicting}")).exits(0))
            .says("2 nodes: z-gpu-1, z-gpu-2")
            .says("- node-type=worker")
            .says("default/web would be evicted by team=a:NoExecute")
            .says("520 nodes: cpu-0");
        let dedicated = lab::file("dedicated.yaml", "role: dedicated");
        shell(&format!(
            "agent plan --node-name z-gpu-1 --config {dedicated}"
        ))
        .says("default/web would keep running, but could not come back");
        assert_eq!(
            shell("agent plan --node-name z-gpu-1 -o json").json()["changes"],
            json!([])
        );

        let old = json!({"status": {"conditions": [{"type": "WorkloadsReady", "lastHeartbeatTime": "2020-01-01T00:00:00Z"}]}});
        api::must("PATCH", "/api/v1/nodes/z-gpu-2/status", &old);
        let rows = shell("agent status -o json").json()["nodes"].clone();
        assert_eq!(
            (
                &rows[520]["ready"],
                &rows[521]["ready"],
                &rows[521]["stale"]
            ),
            (&json!(true), &json!(false), &json!(true))
        );
        shell("agent status")
            .says("8 x NVIDIA H100")
            .says("True (stale)");

        sh("kubectl create -f - <<<'{\"apiVersion\": \"node.k8s.io/v1\", \"kind\": \"RuntimeClass\", \"metadata\": {\"name\": \"gpu\"},
            \"handler\": \"runc\", \"scheduling\": {\"nodeSelector\": {\"capability\": \"gpu\"}}}'");
        let mut job = api::pod("job", "app", json!({"runtimeClassName": "gpu"}));
        job["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "100"}});
        (shell(&format!(
            "agent match {}",
            lab::file("job.json", job.to_string())
        ))
        .exits(0))
        .says("fits 2 of 522 nodes")
        .says("needs capability=gpu")
        .says("no room on z-gpu-1\n")
        .says("default/old runs on z-gpu-2, which no longer has the labels");

        let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": api::pod("x", "app", json!({"nodeSelector": {"capability": "gpu"}}))["spec"]});
        let plugin = json!({"metadata": {"name": "plugin"}, "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}});
        api::must(
            "POST",
            "/apis/apps/v1/namespaces/default/daemonsets",
            &plugin,
        );
        shell("agent cleanup --all --dry-run")
            .exits(0)
            .says("DaemonSet/plugin in default selects")
            .says("register with the gate");
        assert_ne!(sh("kubectl get nodes -l capability -o name"), "");
        sh("agent cleanup --all");
        assert_eq!(sh("kubectl get nodes -l capability -o name"), "");
    });
}

#[test]
fn a_large_list_travels_compressed_unless_the_kubeconfig_says_otherwise() {
    cluster(&[API], || {
        // The API server compresses only an answer of more than 128 KiB.
        for index in 0..4 {
            let mut large = node(&format!("n{index}"), 1, 1, &[]);
            large["metadata"]["annotations"] = json!({"filler": "x".repeat(100_000)});
            api::create_node(&large);
        }
        let proxy = Proxy::start();
        let is_compressed = || {
            shell(&format!("agent cleanup --all --dry-run {}", proxy.flag))
                .says("n3: would remove");
            proxy.take().iter().any(|call| call.is_compressed)
        };

        assert!(is_compressed());
        sh(&format!(
            "kubectl {} config set clusters.proxy.disable-compression true",
            proxy.flag
        ));
        assert!(!is_compressed());
    });
}
