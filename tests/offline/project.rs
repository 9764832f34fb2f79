//! The code keeps to its layers, and the docs keep up with the code.

use std::{fs, path::Path};

use gpu_node_agent::model::{condition::Reason, fault::Problem};
use regex_lite::Regex;

use crate::support::{machine::Machine, repo, shell};

/// Lowest first. Modules of one layer may not import each other.
const LAYERS: [&[&str]; 9] = [
    &["model"],
    &["config"],
    &["health", "placement"],
    &["plan"],
    &["host"],
    &[
        "cluster",
        "extract",
        "hardware",
        "input",
        "registry",
        "runtime",
        "telemetry",
    ],
    &["pull"],
    &["agent"],
    &["cli"],
];

const OWN_CRATES: [(&str, &[&str]); 9] = [
    ("kube", &["cluster"]),
    ("k8s_openapi", &["cluster"]),
    ("nvml_wrapper", &["hardware"]),
    ("sysinfo", &["hardware"]),
    ("reqwest", &["registry"]),
    ("oci_spec", &["registry"]),
    ("tonic", &["runtime"]),
    ("flate2", &["cluster", "extract"]),
    ("axum", &["telemetry"]),
];

fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .map(|entry| source(&entry.unwrap().path()))
            .collect(),
        Err(_) => fs::read_to_string(path.with_extension("rs")).unwrap_or_default(),
    }
}

#[test]
fn imports_point_down() {
    // rustfmt puts each module of `use crate::{...}` on a line of its own, or all on one.
    let blocks = Regex::new(r"(?s)crate::(\{.*?\};|\w+)").unwrap();
    let inner = Regex::new(r"(?m)(?:^\{|^ {4}|^|\A\{.*, )(\w+)").unwrap();
    for (level, module) in LAYERS
        .iter()
        .enumerate()
        .flat_map(|(level, modules)| modules.iter().map(move |module| (level, *module)))
    {
        let text = source(Path::new(&repo(&format!("src/{module}"))));
        assert!(!text.is_empty(), "{module} is gone");
        for block in blocks.captures_iter(&text) {
            for used in inner.captures_iter(&block[1]) {
                let is_above = LAYERS[level..]
                    .iter()
                    .any(|layer| layer.contains(&&used[1]));
                assert!(
                    &used[1] == module || !is_above,
                    "{module} imports {}",
                    &used[1]
                );
            }
        }
        for (name, owners) in OWN_CRATES {
            assert!(
                owners.contains(&module) || !text.contains(&format!("{name}::")),
                "{module} uses {name}"
            );
        }
        let impure = ["tokio", "std::fs", "Timestamp::now", "Instant::now"]
            .into_iter()
            .find(|name| text.contains(name));
        assert!(level > 3 || impure.is_none(), "{module} uses {impure:?}");
    }
}

/// flate2 prefers any other backend to sirocco, so one dependency's features could slow every pull.
#[test]
fn no_dependency_gives_flate2_another_backend() {
    let manifest = repo("Cargo.toml");
    let flags = "--locked --package flate2 --depth 1 --prefix none";
    let tree = shell(&format!("cargo tree --manifest-path {manifest} {flags}")).exits(0);

    let names = Vec::from_iter(tree.out.lines().filter_map(|it| it.split(' ').next()));
    assert_eq!(names, ["flate2", "crc32fast", "sirocco"]);
}

/// The names in the first column of a page's tables, below `heading`.
fn documented(heading: &str) -> Vec<String> {
    let page = fs::read_to_string(repo("docs/node.md")).unwrap();
    let section = page
        .split(&format!("\n## {heading}\n"))
        .nth(1)
        .unwrap()
        .split("\n## ")
        .next()
        .unwrap();
    let cells = section
        .lines()
        .filter_map(|line| line.strip_prefix("| ")?.split(" | ").next());
    let mut names: Vec<String> = cells
        .flat_map(|cell| cell.split('`').skip(1).step_by(2))
        .map(String::from)
        .collect();
    names.sort();
    names
}

#[test]
fn the_docs_list_every_reason_and_no_other() {
    let mut reasons: Vec<String> = Reason::ALL
        .iter()
        .map(ToString::to_string)
        .chain(Problem::ALL.iter().map(ToString::to_string))
        .collect();
    reasons.sort();
    assert_eq!(documented("Reasons"), reasons);
}

#[test]
fn the_docs_list_every_label_and_no_other() {
    let gpu = Machine::h100(2);
    let tpu = Machine::without_driver(0);
    gpu.nvml("1.name=MODEL; fabric=3 0 1 1 aa; mig=1; slice.0=16 1 1 9984");
    tpu.pci("0000:00:04.0", "1ae0:0063:ff0000", "");
    let plans = [
        gpu.plan("migStrategy: single"),
        gpu.plan("migStrategy: mixed"),
        tpu.plan("role: shared"),
    ];
    let general = |key: &String| match key {
        _ if key.contains("/mig-") => "nvidia.com/mig-PROFILE.*".into(),
        _ if key.contains("/count.") => "gpu-node-agent/count.MODEL".into(),
        _ => key.clone(),
    };
    let mut keys: Vec<String> = plans
        .iter()
        .flat_map(|plan| plan["changes"].as_array().unwrap())
        .filter(|change| change["subject"] == "label")
        .map(|change| {
            general(
                &change["entry"]
                    .as_str()
                    .unwrap()
                    .split('=')
                    .next()
                    .unwrap()
                    .to_owned(),
            )
        })
        .collect();
    keys.sort();
    keys.dedup();
    assert_eq!(documented("Labels"), keys);
}

#[test]
fn the_docs_config_is_valid_and_has_every_key() {
    let page = fs::read_to_string(repo("docs/configuration.md")).unwrap();
    let example = page
        .split("```yaml\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let machine = Machine::h100(8);
    machine.folder.file(
        "vllm.yaml",
        "{kind: Pod, spec: {tolerations: [{operator: Exists}], containers: [{name: a, image: app}]}}",
    );
    machine.run("plan", example).exits(0);
    let schema = shell("agent schema").json();
    for owner in schema["definitions"]
        .as_object()
        .unwrap()
        .values()
        .chain([&schema])
    {
        for key in owner["properties"]
            .as_object()
            .into_iter()
            .flat_map(|properties| properties.keys())
        {
            assert!(
                example.contains(&format!("{key}:")),
                "{key} is not in the docs' config"
            );
        }
    }
}

#[test]
fn the_command_line_describes_itself() {
    shell("agent --version").says(env!("CARGO_PKG_VERSION"));
    shell("agent completions bash").says("acknowledge");
    shell("agent plan --help").says("Examples:");
    shell("agent frobnicate").exits(2);
}
