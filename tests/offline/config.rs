//! Files as people save them, and mistakes in them.

use crate::support::{Folder, machine::Machine, shell};

#[test]
fn a_mistake_names_the_file_the_place_and_the_cause() {
    let machine = Machine::without_driver(1);
    let cases = [
        ("role: auto\npool: []", "line 2", "write pools"),
        ("worker:\n  minMemory: 4GB", "line 2", "write 4G"),
        (
            "pools:\n- name: a\n  taints: ['a=b:NoShedule']",
            "line 3",
            "write NoSchedule",
        ),
        ("pools:\n- name: a\n  selector: a>=1", "line 3", "no >="),
        (
            "pools:\n- name: a\n  labels: {a b: c}",
            "line 3",
            "not a valid key",
        ),
        (
            "pools:\n- name: a\n  images: [Nginx]",
            "line 3",
            "lowercase",
        ),
        ("gate: {timeout: 10}", "line 1", "10m"),
        ("role: auto\nrole: shared", "line 2", "duplicate"),
        (
            "pools: [{name: a, workloads: [absent.yaml]}]",
            "pools[0].workloads[0]",
            "absent.yaml: No such file",
        ),
        (
            "pools: [{name: a, workloads: [{kind: Pod, spec: {nodename: x}}]}]",
            "pools[0].workloads[0]",
            "write nodeName",
        ),
        (
            "pools: [{name: a, selector: node-type=worker, role: dedicated}]",
            "pools[0]",
            "may not change the role",
        ),
        (
            "pools: [{name: a, role: shared}, {name: b, role: dedicated}]",
            "\"a\" and \"b\"",
            "disagree on role",
        ),
    ];
    for (config, place, cause) in cases {
        assert_eq!(
            machine
                .run("plan", config)
                .exits(2)
                .says("config.yaml: ")
                .says(place)
                .says(cause)
                .out,
            ""
        );
    }
    shell("agent plan --config /absent.yaml")
        .exits(2)
        .says("/absent.yaml: No such file");
    machine
        .run("plan --hardware $(dirname $(mktemp))", "")
        .exits(2)
        .says("directory");
}

#[test]
fn a_workload_that_cannot_be_reached_is_not_called_missing() {
    let folder = Folder::new();
    std::os::unix::fs::symlink("loop", folder.at("loop")).unwrap();
    let config = folder.file(
        "config.yaml",
        "pools: [{name: a, workloads: [loop/pod.yaml]}]",
    );

    shell(&format!("agent plan --config {config}"))
        .exits(2)
        .says("pod.yaml: Too many levels of symbolic links");
}

#[test]
fn files_give_one_result_however_they_are_saved() {
    let config = "role: dedicated\npools:\n- name: a\n  labels: {group: \"1\", version: \"1.10\"}\n  workloads: [pod.yaml]\n";
    let pod = "kind: Pod\nmetadata: {name: p}\nspec:\n  nodeSelector: {group: \"1\"}\n  containers:\n  - {name: a, image: app, resources: {requests: {cpu: \"0.5\"}}}\n";
    let node =
        "kind: Node\nmetadata: {name: n1}\nstatus:\n  allocatable: {cpu: \"8\", pods: \"110\"}\n";
    let machine = Machine::h100(1);
    let plan = |change: &dyn Fn(&str) -> String| {
        machine.folder.file("pod.yaml", change(pod));
        machine
            .run(
                &format!(
                    "plan -o json --node {}",
                    machine.folder.file("node.yaml", change(node))
                ),
                &change(config),
            )
            .json()
    };
    let variants: [&dyn Fn(&str) -> String; 5] = [
        &|text| text.replace('\n', "\r\n"),
        &|text| format!("\u{feff}{text}"),
        &|text| {
            format!(
                "---\n# nothing\n---\n{}---\n",
                text.replace('\n', " # note\n")
            )
        },
        &|text| {
            text.replace(
                "labels: {group: \"1\", version: \"1.10\"}",
                "labels: {group: 1, version: 1.10}",
            )
            .replace("\"0.5\"", "0.5")
            .replace("\"8\"", "8")
        },
        &|text| {
            text.replace("name: a\n", "name: &a a\n").replace(
                "requests: {cpu: \"0.5\"}",
                "limits: &r {cpu: \"0.5\"}, requests: {<<: *r}",
            )
        },
    ];
    let clean = plan(&str::to_owned);
    for (index, variant) in variants.into_iter().enumerate() {
        assert_eq!(plan(variant), clean, "variant {index}");
    }
    assert_eq!(machine.plan("# empty\n"), machine.plan("pools:\n"));
}

#[test]
fn input_past_a_limit_is_refused() {
    let folder = Folder::new();
    let bomb: String = (1..12)
        .map(|level| {
            format!(
                "a{level}: &a{level} [{}]\n",
                format!("*a{},", level - 1).repeat(9)
            )
        })
        .collect();
    let files = [
        folder.file("bomb.yaml", format!("a0: &a0 [x]\n{bomb}")),
        folder.file("deep.yaml", "- ".repeat(100_000)),
        folder.file("deep.json", format!("{{\"a\": {}", "[".repeat(100_000))),
    ];
    for file in files {
        shell(&format!("agent match {file} --node {file}"))
            .exits(2)
            .says(&file)
            .says("limit");
        shell(&format!("agent plan --node {file}"))
            .exits(2)
            .says(&file);
    }
    shell("agent match /dev/zero")
        .exits(2)
        .says("limit of 32 MiB");
    shell(&format!(
        "agent plan --hardware {}",
        folder.file("deep.xml", "<a>".repeat(100_000))
    ))
    .exits(2)
    .says("limit");
}

#[test]
fn a_broken_kubeconfig_is_not_quoted() {
    let folder = Folder::new();
    let file = folder.file(
        "kubeconfig",
        "users:\n- name: a\n  user: {token: hunter2, x: [}\n",
    );
    assert!(
        !shell(&format!("agent status --kubeconfig {file}"))
            .exits(2)
            .err
            .contains("hunter2")
    );
}

#[test]
fn a_quoted_number_or_boolean_is_read_as_a_bare_one() {
    let config = |count: &str, flag: &str| {
        crate::life::config(&format!(
            "pools: [{{name: a, accelerators: {count}}}]\nrequireDevicePlugin: {flag}"
        ))
    };
    assert_eq!(config("'8'", "\"false\""), config("8", "false"));
}
