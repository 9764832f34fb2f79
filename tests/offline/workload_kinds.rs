//! The custom resources that people run, and what a pool makes of a workload with several parts.

use serde_json::{Value, json};

use crate::{
    life::Life,
    support::{
        Folder, Ran,
        machine::{Machine, gpu_node, node},
        shell_with,
    },
};

const TOLERATES: &str = "tolerations: [{key: gpu, operator: Exists}]";

pub fn run(manifests: &str, nodes: &[Value], flags: &str) -> Ran {
    let folder = Folder::new();
    let file = folder.file(
        "nodes.json",
        json!({"kind": "List", "items": nodes}).to_string(),
    );
    shell_with(
        &format!("agent match - --node {file} {flags}"),
        manifests.as_bytes(),
    )
}

fn fleet() -> [Value; 2] {
    let mut gpu = gpu_node("gpu", 64, 512, &["gpu=yes:NoSchedule"]);
    gpu["metadata"]["labels"]["pool"] = json!("large");
    [node("cpu", 8, 32, &[]), gpu]
}

/// For each part in turn, its verdicts on the CPU node and the GPU node.
fn verdicts(manifests: &str) -> String {
    let results = run(manifests, &fleet(), "-o json").json();
    let words = results["results"].as_array().unwrap().iter();
    Vec::from_iter(words.map(|it| it["verdict"].as_str().unwrap())).join(" ")
}

fn object(group: &str, kind: &str, spec: &str) -> String {
    format!("---\napiVersion: {group}/v1\nkind: {kind}\nmetadata: {{name: x}}\nspec: {{{spec}}}\n")
}

fn gpus(count: &str) -> String {
    format!("resources: {{limits: {{nvidia.com/gpu: {count}}}}}")
}

#[test]
fn an_argo_template_is_a_pod_whose_fields_replace_the_workflows() {
    let one = gpus("1");
    let defaults = format!("templateDefaults: {{container: {{{}}}}}", gpus("9"));
    let cases = [
        (format!("{TOLERATES}, {defaults}, templates: [{{name: a, container: {{image: a}}}}]"), "no no"),
        (format!("{TOLERATES}, templates: [{{name: a, container: {{image: a, {one}}}}}]"), "no fits"),
        (format!("{TOLERATES}, templates: [{{name: a, tolerations: [{{key: b}}], script: {{image: a}}}}]"), "fits no"),
        ("templates: [{name: a, nodeSelector: {pool: large}, containerSet: {containers: [{name: a}]}}]".into(), "no no"),
        (format!("templates: [{{name: a, container: {{image: a, {}}}}}]", gpus("'{{inputs.n}}'")), "unknown no"),
        ("templates: [{name: a, container: {image: a}}, {name: b, steps: [[{templateRef: {name: c}}]]}]".into(), "fits no unknown unknown"),
    ];
    for (spec, expected) in cases {
        assert_eq!(
            verdicts(&object("argoproj.io", "Workflow", &spec)),
            expected,
            "{spec}"
        );
    }
}

#[test]
fn a_train_job_is_its_runtimes_jobs_and_without_the_runtime_it_is_unknown() {
    let job = |count| {
        let trainer = gpus(count).replace("resources", "resourcesPerNode");
        object(
            "trainer.kubeflow.org",
            "TrainJob",
            &format!("runtimeRef: {{name: x}}, trainer: {{{trainer}}}"),
        )
    };
    let template = format!(
        "{{metadata: {{labels: {{trainer.kubeflow.org/trainjob-ancestor-step: trainer}}}}, \
         spec: {{template: {{spec: {{{TOLERATES}, containers: [{{name: node, image: a}}]}}}}}}}}"
    );
    let jobs =
        format!("template: {{spec: {{replicatedJobs: [{{name: node, template: {template}}}]}}}}");
    let runtime = object("trainer.kubeflow.org", "ClusterTrainingRuntime", &jobs);

    assert_eq!(verdicts(&(job("8") + &runtime)), "no fits");
    assert_eq!(verdicts(&(job("9") + &runtime)), "no no");
    assert_eq!(verdicts(&job("8")), "no unknown");
    run(&runtime, &fleet(), "").exits(2).says("runs nothing");
}

#[test]
fn nim_and_dynamo_ask_for_gpus_in_their_own_ways() {
    let nim = |more: &str| {
        object(
            "apps.nvidia.com",
            "NIMService",
            &format!("{TOLERATES}, image: {{repository: a, tag: b}}, {more}"),
        )
    };
    let dynamo = |count: &str| {
        let worker = format!(
            "resources: {{limits: {{gpu: '{count}'}}}}, extraPodSpec: {{{TOLERATES}, mainContainer: {{image: a}}}}"
        );
        object(
            "nvidia.com",
            "DynamoGraphDeployment",
            &format!("services: {{Frontend: {{}}, Worker: {{{worker}}}}}"),
        )
    };
    assert_eq!(verdicts(&nim(&gpus("8"))), "no fits");
    assert_eq!(verdicts(&nim(&gpus("9"))), "no no");
    assert_eq!(verdicts(&nim("")), "no unknown");
    assert_eq!(verdicts(&dynamo("8")), "fits no no fits");
    assert_eq!(verdicts(&dynamo("9")), "fits no no no");
}

#[test]
fn a_dynamo_claim_that_its_pod_does_not_define_is_unknown() {
    let worker = "resources: {claims: [{name: gpu}]}, extraPodSpec: {mainContainer: {image: a}}";
    let graph = object(
        "nvidia.com",
        "DynamoGraphDeployment",
        &format!("services: {{Worker: {{{worker}}}}}"),
    );

    assert_eq!(verdicts(&graph), "unknown no");
    run(&graph, &fleet(), "").says("resource claims (resources.claims)");
}

/// The images that a pool with these workloads wants on a GPU node.
fn wanted_images(manifests: &str) -> String {
    let folder = Folder::new();
    let file = folder.file("workloads.yaml", manifests);
    let plan = Machine::h100(1).plan(&format!("pools: [{{name: a, workloads: [{file}]}}]"));
    plan["images"].to_string()
}

#[test]
fn a_nim_services_tag_may_be_a_digest() {
    let digest = format!("sha256:{}", "a".repeat(64));
    for (tag, suffix) in [("1.2", ":1.2"), (&digest, &format!("@{digest}"))] {
        let spec = format!(
            "image: {{repository: example.test/nim, tag: '{tag}'}}, {}",
            gpus("1")
        );

        let images = wanted_images(&object("apps.nvidia.com", "NIMService", &spec));

        assert!(
            images.contains(&format!("example.test/nim{suffix}")),
            "{images}"
        );
    }
}

#[test]
fn a_serving_runtimes_image_is_not_pulled_for_a_service_that_wants_another_version() {
    let runtime = "supportedModelFormats: [{name: vLLM, autoSelect: true}], \
        containers: [{name: kserve-container, image: 'example.test/server:1'}]";
    let runtime = object("serving.kserve.io", "ClusterServingRuntime", runtime);
    for (version, is_pulled) in [("", true), (", runtimeVersion: '2'", false)] {
        let spec = format!(
            "predictor: {{model: {{modelFormat: {{name: vLLM}}, {}{version}}}}}",
            gpus("1")
        );
        let service = object("serving.kserve.io", "InferenceService", &spec);

        let images = wanted_images(&(service + &runtime));

        assert_eq!(
            images.contains("example.test/server:1"),
            is_pulled,
            "{images}"
        );
    }
}

#[test]
fn a_serving_runtime_gives_its_service_a_selector_and_tolerations_and_is_no_workload() {
    let runtime = format!(
        "{TOLERATES}, nodeSelector: {{pool: large}}, supportedModelFormats: [{{name: vLLM, autoSelect: true}}], \
         containers: [{{name: kserve-container, image: a}}]"
    );
    let runtime = object("serving.kserve.io", "ClusterServingRuntime", &runtime);
    let service = object(
        "serving.kserve.io",
        "InferenceService",
        "predictor: {model: {modelFormat: {name: vLLM}}}",
    );
    assert_eq!(verdicts(&(service.clone() + &runtime)), "no unknown");
    assert_eq!(verdicts(&service), "unknown unknown");
}

#[test]
fn kueues_flavors_are_applied_where_they_are_given() {
    let pod = format!(
        "kind: Pod\nmetadata: {{name: p, labels: {{kueue.x-k8s.io/queue-name: x}}}}\nspec: {{containers: [{{name: a, {}}}]}}\n",
        gpus("1")
    );
    let queues = |pool: &str| {
        let kueue = |kind, spec: &str| object("kueue.x-k8s.io", kind, spec);
        kueue("LocalQueue", "clusterQueue: x")
            + &kueue(
                "ClusterQueue",
                "resourceGroups: [{coveredResources: [nvidia.com/gpu], flavors: [{name: x}]}]",
            )
            + &kueue(
                "ResourceFlavor",
                &format!("nodeLabels: {{pool: {pool}}}, {TOLERATES}"),
            )
    };
    assert_eq!(verdicts(&pod), "no unknown");
    assert_eq!(verdicts(&(pod.clone() + &queues("large"))), "no fits");

    // A pod with no namespace looks for its queue in the one that is named.
    let of_team = queues("large").replacen("{name: x}", "{name: x, namespace: team}", 1);
    for (namespace, expected) in [("team", "fits 1 of 2"), ("other", "unknown on 1 of 2")] {
        run(
            &(pod.clone() + &of_team),
            &fleet(),
            &format!("-n {namespace}"),
        )
        .says(expected);
    }

    let of_other_nodes = pod + &queues("small");
    assert_eq!(verdicts(&of_other_nodes), "no no");
    run(&of_other_nodes, &fleet(), "").says("its queue's ResourceFlavor needs pool=small");
}

#[test]
fn what_looks_like_a_workload_is_unknown_and_never_skipped_or_called_a_fit() {
    let pod = "kind: Pod\nspec: {containers: [{name: a}]}\n".to_owned();
    let opaque = object("example.com", "Model", "gpuCount: 4");
    let nested = object(
        "example.com",
        "Step",
        "nodeSelector: {a: b}, set: {containers: [{name: a}]}",
    );
    let harmless = object("cert-manager.io", "Certificate", "dnsNames: [a]");

    assert_eq!(
        verdicts(&(pod.clone() + &opaque + &harmless)),
        "fits no unknown unknown"
    );
    let ran = run(&nested, &fleet(), "")
        .exits(0)
        .says("spec.nodeSelector, which stands outside");
    assert!(!ran.out.contains("fits"), "{}", ran.out);
    run(&nested, &fleet(), "--strict").exits(1);
    run(&opaque, &fleet(), "")
        .exits(2)
        .says("Model/x holds no pod");
}

#[test]
fn in_a_pool_only_the_parts_that_are_meant_for_the_node_can_block_it() {
    let group = |selector: &str, count| {
        format!(
            "{{template: {{spec: {{nodeSelector: {{{selector}}}, containers: [{{name: a, image: a, {}}}]}}}}}}",
            gpus(count)
        )
    };
    let head = "{template: {spec: {nodeSelector: {pool: cpu}, containers: [{name: a, image: a}]}}}";
    let cases = [
        (group("", "1"), "False"),
        (
            format!("{}, {}", group("", "1"), group("pool: other", "1")),
            "False",
        ),
        (format!("{}, {}", group("", "1"), group("", "9")), "True"),
        (group("pool: other", "1"), "True"),
    ];
    for (workers, expected) in cases {
        let cluster = format!(
            "{{apiVersion: ray.io/v1, kind: RayCluster, spec: {{headGroupSpec: {head}, workerGroupSpecs: [{workers}]}}}}"
        );
        let life = Life::new(&format!("pools: [{{name: a, workloads: [{cluster}]}}]"));
        let condition = life.condition("PlacementBlocked");
        assert!(condition.starts_with(expected), "{workers}: {condition}");
    }
}

#[test]
fn no_fix_tolerates_a_warning_hides_a_dead_gpu_or_changes_a_fact() {
    let pod = |more: &str| {
        format!(
            "kind: Pod\nspec: {{{more} containers: [{{name: a, {}}}]}}",
            gpus("8")
        )
    };
    for key in [
        "readiness.k8s.io/gpu-node-agent",
        "gpu-node-agent/fault",
        "node.cloudprovider.kubernetes.io/uninitialized",
    ] {
        let out = run(
            &pod(""),
            &[gpu_node("n", 8, 32, &[&format!("{key}=a:NoSchedule")])],
            "",
        )
        .exits(1)
        .out;
        assert!(!out.contains("tolerations"), "{out}");
    }
    let mut sick = gpu_node("n", 8, 32, &[]);
    sick["status"]["capacity"]["nvidia.com/gpu"] = json!(8);
    sick["status"]["allocatable"]["nvidia.com/gpu"] = json!(7);
    run(&pod(""), &[sick], "").says("unhealthy");

    let out = run(
        &pod("nodeSelector: {kubernetes.io/arch: arm64},"),
        &fleet(),
        "",
    )
    .out;
    assert!(!out.contains("kubectl label"), "{out}");
}

#[test]
fn a_described_node_is_refused_with_the_command_to_use() {
    let folder = Folder::new();
    let file = folder.file(
        "node.txt",
        "Name:     n\nRoles:    <none>\nLabels:   a=b\n          c=d\n",
    );
    let pod = b"kind: Pod\nspec: {containers: [{name: a}]}";
    shell_with(&format!("agent match - --node {file}"), pod)
        .exits(2)
        .says("kubectl get node NAME -o yaml");
}

#[test]
fn a_pool_is_not_blocked_by_what_runs_no_known_pod_or_asks_for_no_gpu() {
    let pod = |count| {
        format!(
            "{{spec: {{containers: [{{name: a, image: a, {}}}]}}}}",
            gpus(count)
        )
    };
    let tolerant = pod("1").replace(
        "containers",
        "tolerations: [{operator: Exists}], containers",
    );
    let ray = format!(
        "{{apiVersion: ray.io/v1, kind: RayCluster, spec: {{head: {}, workers: {tolerant}}}}}",
        pod("0")
    );
    let scaler = "{apiVersion: keda.sh/v1, kind: ScaledObject, spec: {fallback: {replicas: 1}}}";
    let runtime = "{kind: ServingRuntime, spec: {containers: [{name: a, image: a}]}}";
    for workloads in [
        format!("{ray}, {scaler}"),
        format!("{runtime}, {{kind: ConfigMap}}"),
    ] {
        let life = Life::new(&format!(
            "pools: [{{name: a, taints: ['team=a:NoSchedule'], workloads: [{workloads}]}}]"
        ));
        assert_eq!(
            life.condition("PlacementBlocked"),
            "False/WorkloadsFit",
            "{workloads}"
        );
    }
}
