//! `match`, on files. The verdicts themselves are tested against the real scheduler.

use serde_json::{Value, json};

use crate::support::{Folder, Ran, machine::node, shell_with};

const CONTAINERS: &str = "containers: [{name: a, image: app}]";

fn run(manifests: &str, flags: &str) -> Ran {
    let folder = Folder::new();
    let mut nodes = [
        node("cpu-1", 8, 32, &[]),
        node("cpu-2", 8, 32, &["spot:PreferNoSchedule"]),
        node("gpu", 64, 512, &["group=1:NoSchedule"]),
    ];
    nodes[2]["metadata"]["labels"] = json!({"capability": "gpu", "group": "1", "kubernetes.io/arch": "amd64", "kubernetes.io/os": "linux"});
    nodes[2]["status"]["allocatable"]["nvidia.com/gpu"] = json!(8);
    let nodes = folder.file(
        "nodes.json",
        json!({"kind": "List", "items": nodes}).to_string(),
    );
    shell_with(
        &format!("agent match - --node {nodes} {flags}"),
        manifests.as_bytes(),
    )
}

fn pod(spec: &str) -> String {
    format!(
        "kind: Pod\nmetadata: {{name: p}}\nspec: {{{spec}{} {CONTAINERS}}}",
        if spec.is_empty() { "" } else { "," }
    )
}

/// `workload on node` for each pair that fits.
fn fitting(manifests: &str) -> Vec<String> {
    let results = run(manifests, "-o json").json()["results"]
        .as_array()
        .unwrap()
        .clone();
    let line = |result: &Value| {
        format!(
            "{} on {}",
            result["workload"].as_str().unwrap(),
            result["node"].as_str().unwrap()
        )
    };
    results
        .iter()
        .filter(|result| result["fits"] == true)
        .map(line)
        .collect()
}

#[test]
fn pod_specs_are_found_in_any_kind() {
    let spec = format!("{{nodeName: cpu-1, {CONTAINERS}}}");
    let template = format!("{{template: {{spec: {spec}}}}}");
    let mut documents = [
        "Deployment",
        "ReplicaSet",
        "StatefulSet",
        "DaemonSet",
        "Job",
    ]
    .map(|kind| format!("{{kind: {kind}, metadata: {{name: w}}, spec: {template}}}"))
    .to_vec();
    documents.push(format!("{{kind: List, items: [{{kind: CronJob, metadata: {{name: w}}, spec: {{jobTemplate: {{spec: {template}}}}}}}, {{kind: Service}}]}}"));
    documents.push(format!("{{apiVersion: future.test/v1, kind: Swarm, metadata: {{name: w}}, spec: {{roles: [{template}, {template}]}}, status: {template}}}"));
    let found = fitting(&documents.join("\n---\n"));
    assert_eq!(found.len(), 8, "{found:?}");
    assert_eq!(found[7], "Swarm/w (spec.roles[1].template.spec) on cpu-1");
    run("kind: Service\n---\n", "")
        .exits(2)
        .says("no workload found");
}

#[test]
fn kserve_and_cloud_pak_resources_are_read() {
    let service = "{kind: InferenceService, metadata: {name: s}, spec: {predictor: {minReplicas: 1, tolerations: [{operator: Exists}],
        model: {resources: {limits: {nvidia.com/gpu: 1}}}}}}";
    assert_eq!(
        fitting(service),
        ["InferenceService/s (spec.predictor) on gpu"]
    );
    let cloud_pak = "
apiVersion: icp4a.ibm.com/v1
kind: ICP4ACluster
metadata: {name: c}
spec:
  shared_configuration: {storage_configuration: {class: fast}}
  ecm_configuration:
    node_affinity: {custom_node_selector_match_expression: [{key: group, operator: In, values: ['1']}]}
    cpe: {tolerations: [{key: group, value: '1', effect: NoSchedule}]}
    css: {tolerations: []}
    cmis: {replica_count: 1}
    graphql:
      node_affinity: {custom_node_selector_match_expression: [{key: group, operator: DoesNotExist}]}";
    let on = |component: &str, node: &str| {
        format!("ICP4ACluster/c (ecm_configuration.{component}) on {node}")
    };
    assert_eq!(
        fitting(cloud_pak),
        [
            on("cpe", "gpu"),
            on("graphql", "cpu-1"),
            on("graphql", "cpu-2")
        ]
    );
    assert_eq!(
        run(cloud_pak, "-o json").exits(1).json()["results"]
            .as_array()
            .unwrap()
            .len(),
        12
    );
}

#[test]
fn node_name_meets_only_the_kubelets_checks() {
    assert_eq!(fitting(&pod("nodeName: gpu")), ["Pod/p on gpu"]);
    run(&pod("nodeName: gpu, os: {name: windows}"), "")
        .exits(1)
        .says("the node runs linux");
    let unlisted = "{kind: Pod, spec: {nodeName: cpu-1, containers: [{name: a, resources: {limits: {nvidia.com/gpu: 1}}}]}}";
    run(unlisted, "").exits(0);
}

#[test]
fn controllers_and_admission_add_to_a_pod() {
    let folder = Folder::new();
    let taints = [
        "node.kubernetes.io/disk-pressure:NoSchedule",
        "node.kubernetes.io/not-ready:NoExecute",
        "tier=10:NoSchedule",
    ];
    let node = folder.file("node.json", node("n", 1, 1, &taints).to_string());
    let code = |kind: &str, bound: &str| {
        let manifest = format!(
            "{{kind: {kind}, spec: {{template: {{spec: {{tolerations: [{{key: tier, operator: Gt, value: '{bound}'}}], {CONTAINERS}}}}}}}}}"
        );
        shell_with(&format!("agent match - --node {node}"), manifest.as_bytes()).code
    };
    assert_eq!(
        [
            code("DaemonSet", "9"),
            code("DaemonSet", "10"),
            code("DaemonSet", "09"),
            code("Deployment", "9")
        ],
        [0, 1, 2, 1]
    );
    let class = "{kind: RuntimeClass, metadata: {name: r}, scheduling: {nodeSelector: {group: '1'}, tolerations: [{operator: Exists}]}}";
    assert_eq!(
        fitting(&format!("{}\n---\n{class}", pod("runtimeClassName: r"))),
        ["Pod/p on gpu"]
    );
}

#[test]
fn every_failing_rule_comes_with_its_fix() {
    let spec = "nodeSelector: {capabilty: gpu, kubernetes.io/arch: x86_64, team: a}, tolerations: [{key: group, value: '1', effect: NoExecute}]";
    (run(&pod(spec), "").exits(1))
        .says("did you mean the key capability?")
        .says("did you mean `kubernetes.io/arch: \"amd64\"`?")
        .says("kubectl label node gpu team=a")
        .says("its toleration has the effect NoExecute")
        .says("no  cpu-1, cpu-2\n");
}

#[test]
fn nodes_that_fit_are_ranked_as_the_scheduler_scores_them() {
    let preferred = "preferredDuringSchedulingIgnoredDuringExecution: [{weight: 7, preference: {matchExpressions: [{key: group, operator: Exists}]}}]";
    let manifest = pod(&format!(
        "tolerations: [{{key: group, operator: Exists}}], affinity: {{nodeAffinity: {{{preferred}}}}}"
    ));
    run(&manifest, "")
        .exits(0)
        .says("yes gpu (score 500)\n  yes cpu-1 (score 300)\n  yes cpu-2 (score 0)")
        .says("does not select those nodes");
    run(&pod(""), "").says("no given workload tolerates group=1:NoSchedule on gpu");
}

#[test]
fn what_is_not_evaluated_is_listed() {
    let manifest = "{kind: Pod, spec: {affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: a}]}},
        topologySpreadConstraints: [{}], resourceClaims: [{name: a, resourceClaimName: a}], workloadRef: {},
        runtimeClassName: r, volumes: [{name: v, persistentVolumeClaim: {}}], containers: [{name: a, ports: [{hostPort: 80}]}]}}";
    let listed = run(manifest, "-o json").exits(0).json()["results"][0]["notChecked"].to_string();
    for what in [
        "anti-affinity",
        "topologySpreadConstraints",
        "resource claims",
        "workloadRef",
        "RuntimeClass/r",
        "volumes",
        "host ports",
    ] {
        assert!(listed.contains(what), "{what} is not in {listed}");
    }
}

#[test]
fn typos_are_refused_with_the_place_and_the_right_spelling() {
    let affinity = "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: a, operator: Not In, values: [b]}]}]}}}";
    let cases = [
        (
            pod("nodename: gpu"),
            "standard input: Pod/p: spec.nodename: unknown field; write nodeName",
        ),
        (
            pod(affinity),
            "matchExpressions[0].operator: \"Not In\" is not an operator; write NotIn",
        ),
        (
            pod("resources: {requests: {memory: 1KiB}}"),
            "spec.resources.requests.memory: \"1KiB\" is not a quantity; write 1Ki",
        ),
        (pod("nodeSelector: {group: 1}"), "put it in quotes"),
        ("kind: Pod\nspec:\n\tnodeName: a".into(), "spaces, not tabs"),
        (
            "kind: Deployment\nspec: {nodeSelector: {}}".into(),
            "spec.nodeSelector: misplaced",
        ),
        ("kind: Deploymnet".into(), "write Deployment"),
        ("{\"kind\": \"Pod\",\n\"spec\": ]".into(), "line 2"),
    ];
    for (manifest, words) in cases {
        run(&manifest, "").exits(2).says(words);
    }
}

#[test]
fn a_closed_pipe_is_no_panic_and_output_has_no_colour() {
    assert_eq!(
        run(&vec![pod(""); 3000].join("\n---\n"), "-o json | head -c1")
            .exits(0)
            .err,
        ""
    );
    assert!(
        !run(&pod("").replace("name: p", "name: \"\\e[31m\""), "")
            .out
            .contains('\x1b')
    );
    run(&pod(""), "-o yaml").says("fits: true");
}

#[test]
fn yaml_output_keeps_a_long_reason_on_one_line() {
    let selective = pod("nodeSelector: {capability: gpu}");
    let results = run(&selective, "-o json").json();
    let reason = results["results"][0]["reasons"][0].as_str().unwrap();

    assert!(reason.len() > 100, "{reason}");
    run(&selective, "-o yaml").says(reason);
}

#[test]
fn a_taint_that_the_config_calls_passing_leaves_no_node_idle() {
    let idle = "no given workload tolerates group=1:NoSchedule";
    run(&pod(""), "").says(idle);
    let folder = Folder::new();
    let config = folder.file("config.yaml", "passingTaints: [group]");
    let with_config = run(&pod(""), &format!("--config {config}")).exits(0);
    assert!(!with_config.out.contains(idle), "{}", with_config.out);
}
