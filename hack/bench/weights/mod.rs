//! Cold pulls of 8 GB of weights, each beside its yardstick in the same run.
//!
//! The hub is a stand-in that lists the files, and redirects to a real registry as its storage.

mod model;

use std::thread;

use model::StoredBlob;

use crate::{
    measured,
    pull::{
        GIGABIT, OBJECT_STORE,
        contender::{Contender, await_listed, pull_arguments},
        disk::{Queue, SlowDisk},
    },
    seconds,
    support::{
        artifact::REGISTRY,
        hub::{Hub, HubFile, REPOSITORY},
        sh,
    },
};

const CASES: [&str; 6] = [
    "image",
    "image-slow-disk",
    "hub",
    "hub-slow-disk",
    "hub-gigabit",
    "hub-capped",
];
const MODEL_NAME: &str = "hf.invalid/org/chat:main";
const DATA: &str = "/var/lib/containerd";

/// The rows of one case. The agent goes first, and each ratio is to its time.
struct Comparison<'a> {
    case: &'a str,
    agent_seconds: f64,
}

impl<'a> Comparison<'a> {
    /// Has the agent pull `source`, which CRI then lists as `name`.
    fn start(case: &'a str, source: &str, name: &str, blobs: &[StoredBlob]) -> Self {
        Contender::Agent.prepare();
        model::warm(blobs);

        let mut agent_seconds = 0.0;
        let mut run = None;
        let synced_seconds = seconds(|| {
            thread::scope(|scope| {
                let pulling = scope.spawn(|| run = Some(measured(&pull_arguments(source))));
                agent_seconds = seconds(|| await_listed(name, || pulling.is_finished()));
            });
        });
        let run = run.unwrap();
        assert!(run.output.contains("staged"), "{}", run.output);

        let stored = stored_gigabytes();
        let peak = run.peak_mebibytes;
        println!(
            "| {case} | agent | {agent_seconds:.1} | | {synced_seconds:.1} | {stored:.1} | {peak:.0} |"
        );
        Self {
            case,
            agent_seconds,
        }
    }

    fn add(&self, yardstick: &str, seconds: f64) {
        let ratio = seconds / self.agent_seconds;
        println!(
            "| {} | {yardstick} | {seconds:.1} | {ratio:.2} | | | |",
            self.case
        );
    }

    /// Times a script that starts with an empty disk.
    fn add_script(&self, yardstick: &str, blobs: &[StoredBlob], script: &str) {
        Contender::Agent.prepare();
        model::warm(blobs);
        self.add(yardstick, seconds(|| _ = sh(script)));
    }
}

fn stored_gigabytes() -> f64 {
    let bytes: f64 = sh(&format!("du -s -B1 {DATA} | cut -f 1")).parse().unwrap();
    bytes / 1e9
}

fn image(case: &str) {
    let layers = model::image_layers();
    let source = format!("oci://{}", model::IMAGE);
    let comparison = Comparison::start(case, &source, model::IMAGE, &layers);

    let peer = Contender::Tuned;
    peer.prepare();
    model::warm(&layers);
    let sample = peer.pull(model::IMAGE);
    println!(
        "| {case} | {} | {:.1} | {:.2} | {:.1} | {:.1} | {:.0} |",
        peer.name(),
        sample.ready_seconds,
        sample.ready_seconds / comparison.agent_seconds,
        sample.synced_seconds,
        stored_gigabytes(),
        sample.peak_mebibytes,
    );
}

/// A hub that has the model, with its storage at some address of the registry.
struct ModelOnHub {
    hub: Hub,
    shards: Vec<StoredBlob>,
}

impl ModelOnHub {
    fn behind(storage: &str) -> Self {
        let shards = model::shards();
        let file = |shard: &StoredBlob| HubFile {
            path: shard.name.clone(),
            size: shard.size,
            hash: shard.hash.clone(),
            location: shard.url(storage),
        };
        let hub = Hub::start();
        hub.commit_stored(shards.iter().map(file).collect());
        Self { hub, shards }
    }

    fn pull<'a>(&self, case: &'a str) -> Comparison<'a> {
        let source = format!("--hub-endpoint {} hf://{REPOSITORY}", self.hub.url());
        Comparison::start(case, &source, MODEL_NAME, &self.shards)
    }

    /// A script that runs what `command` gives for all shards at once.
    fn side_by_side(&self, command: impl Fn(&StoredBlob) -> String) -> String {
        let start = |shard| format!("{} & jobs+=($!)\n", command(shard));
        let started = String::from_iter(self.shards.iter().map(start));
        started + "for job in \"${jobs[@]}\"; do wait $job; done"
    }

    fn add_the_disk(&self, comparison: &Comparison) {
        let copy = self.side_by_side(|shard| {
            let file = shard.file();
            let flags = "bs=8M oflag=direct conv=fsync status=none";
            format!("dd if={file} of={DATA}/{} {flags}", shard.name)
        });
        comparison.add_script("the disk alone", &self.shards, &copy);
    }
}

fn hub(case: &str) {
    let model = ModelOnHub::behind(REGISTRY);
    let comparison = model.pull(case);
    model.add_the_disk(&comparison);
    let fetch =
        model.side_by_side(|shard| format!("curl -sf -o /dev/null {}", shard.url(REGISTRY)));
    comparison.add_script("the wire alone", &model.shards, &fetch);
}

fn hub_over_gigabit(case: &str) {
    let model = ModelOnHub::behind(&GIGABIT.start(REGISTRY));
    let bytes: u64 = model.shards.iter().map(|shard| shard.size).sum();
    let on_the_wire = bytes as f64 / GIGABIT.bytes_per_second;
    model.pull(case).add("the wire alone", on_the_wire);
}

fn hub_with_capped_connections(case: &str) {
    let model = ModelOnHub::behind(&OBJECT_STORE.start(REGISTRY));
    let comparison = model.pull(case);
    let download = format!(
        "HF_ENDPOINT={} HF_HOME={DATA}/hf $HF download --quiet {REPOSITORY}",
        model.hub.url()
    );
    comparison.add_script("hf download", &model.shards, &download);
    assert!(stored_gigabytes() > 8.0);
}

/// The case `build` only makes the model, which the first run does in any case.
pub fn run(cases: &[String]) {
    model::build();
    let mut cases: Vec<&str> = cases.iter().map(String::as_str).collect();
    if cases.is_empty() {
        cases = CASES.into();
    }
    println!("{}", sh("containerd --version; $HF version"));
    println!("| Case | Puller | Ready, s | Ratio | Synced, s | GB on disk | Peak MiB |");
    println!("|---|---|---|---|---|---|---|");
    for case in cases {
        let _disk = case
            .ends_with("-slow-disk")
            .then(|| SlowDisk::mount(Queue::Bounded));
        match case {
            "build" => {}
            "image" | "image-slow-disk" => image(case),
            "hub" | "hub-slow-disk" => hub(case),
            "hub-gigabit" => hub_over_gigabit(case),
            "hub-capped" => hub_with_capped_connections(case),
            _ => panic!("there is no case {case:?}; choose from {CASES:?}"),
        }
    }
}
