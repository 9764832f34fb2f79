//! Cold pulls, beside containerd in the same run.

mod archive;
pub mod contender;
pub mod disk;
pub mod headline;

use std::{fs, process::Command, time::Duration};

use contender::{Contender, Sample, pull_arguments};
use disk::{Neighbour, Queue, SlowDisk};

use crate::{
    link::Link,
    median, seconds,
    support::{
        artifact::REGISTRY, binary, images::pull_through_cri, lab, setting, sh, shell, write,
    },
};

/// About what one connection to an object store gives.
pub const OBJECT_STORE: Link = Link {
    bytes_per_second: 30e6,
    is_shared: false,
    round_trip: Duration::ZERO,
};
pub const GIGABIT: Link = Link {
    bytes_per_second: 1e9 / 8.0,
    is_shared: true,
    round_trip: Duration::ZERO,
};
const DISTANT: Link = Link {
    round_trip: Duration::from_millis(50),
    ..GIGABIT
};

fn name(tag: &str) -> String {
    format!("127.0.0.1:5000/bench:{tag}")
}

/// Brings its files into the page cache, so that it is never the one that waits for a disk.
fn warm_the_registry() {
    sh("cat $REGISTRY_DATA/docker/registry/v2/blobs/sha256/*/*/data >/dev/null");
}

/// Prints a row for the agent, for the baseline if there is one, and for each of `peers`.
fn compare(case: &str, name: &str, peers: &[Contender]) {
    compare_beside(case, name, peers, || ());
}

/// What `start_beside` returns lives for the time of one pull.
fn compare_beside<T>(case: &str, name: &str, peers: &[Contender], start_beside: impl Fn() -> T) {
    let mut contenders = vec![Contender::Agent];
    contenders.extend(std::env::var("BASELINE").map(Contender::Baseline));
    contenders.extend_from_slice(peers);

    warm_the_registry();

    let mut samples: Vec<Vec<Sample>> = contenders.iter().map(|_| Vec::new()).collect();
    let mut order: Vec<usize> = (0..contenders.len()).collect();
    for _ in 0..setting("ROUNDS", 3) {
        order.reverse();
        for &index in &order {
            contenders[index].prepare();
            let _beside = start_beside();
            samples[index].push(contenders[index].pull(name));
        }
    }

    let agent_seconds = median_of(&samples[0], |sample| sample.ready_seconds);
    for (contender, samples) in contenders.iter().zip(&samples) {
        let ready = median_of(samples, |sample| sample.ready_seconds);
        let rounds: Vec<String> = samples
            .iter()
            .map(|sample| format!("{:.1}", sample.ready_seconds))
            .collect();
        println!(
            "| {case} | {} | {ready:.1} ({}) | {:.2} | {:.1} | {:.1} | {:.0} |",
            contender.name(),
            rounds.join(", "),
            ready / agent_seconds,
            median_of(samples, |sample| sample.synced_seconds),
            median_of(samples, |sample| sample.cpu_seconds),
            median_of(samples, |sample| sample.peak_mebibytes),
        );
    }
}

fn median_of(samples: &[Sample], figure: fn(&Sample) -> f64) -> f64 {
    median(samples.iter().map(figure).collect())
}

fn compare_over(link: Link, case: &str, peers: &[Contender]) {
    compare(
        case,
        &format!("{}/bench:several", link.start(REGISTRY)),
        peers,
    );
    if link.is_shared {
        let manifest = format!(
            "skopeo inspect --raw --tls-verify=false docker://{}",
            name("several")
        );
        let bytes: f64 = sh(&format!("{manifest} | jq '[.layers[].size] | add'"))
            .parse()
            .unwrap();
        println!(
            "| {case} | the wire alone | {:.1} | | | | |",
            bytes / link.bytes_per_second
        );
    }
}

fn small() {
    let name = name("tiny");
    let arguments = pull_arguments(&name);
    Contender::Stock.prepare();
    let agent = || {
        let ran = Command::new(binary()).args(arguments.split(' ')).output();
        assert!(ran.unwrap().status.success());
    };
    for (case, is_cold) in [("2 MB image", true), ("already present", false)] {
        let milliseconds = |work: &dyn Fn()| {
            if is_cold {
                lab::remove_images();
            }
            seconds(work) * 1e3
        };
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for _ in 0..21 {
            ours.push(milliseconds(&agent));
            theirs.push(milliseconds(&|| pull_through_cri(&name)));
        }
        println!(
            "{case}: the whole `pull` process {:.1} ms, the CRI call alone {:.1} ms",
            median(ours),
            median(theirs)
        );
    }
}

/// Under a memory limit, which counts the page cache too.
fn confined() {
    let is_v1 = fs::exists("/sys/fs/cgroup/memory").unwrap();
    let (group, limit) = if is_v1 {
        ("/sys/fs/cgroup/memory/benchmark", "memory.limit_in_bytes")
    } else {
        ("/sys/fs/cgroup/benchmark", "memory.max")
    };
    write(format!("{group}/{limit}"), "512M");
    for tag in ["several", "files"] {
        Contender::Agent.prepare();
        let took = seconds(|| {
            _ = shell(&format!(
                "echo $$ >{group}/cgroup.procs; agent {}",
                pull_arguments(&name(tag))
            ))
            .exits(0)
            .says("staged")
        });
        println!("{tag}, in a 512 MiB cgroup: {took:.1} s, and not killed");
    }
    fs::remove_dir(group).unwrap();
}

/// The CPU time of each thread that works on the dominant layer.
fn threads() {
    Contender::Agent.prepare();
    let arguments = pull_arguments(&name("dominant"));
    let log = sh(&format!(
        "agent --log-level debug --log-format json {arguments} 2>&1 | grep 'a stage ended' | tail -n 3"
    ));
    for line in log.lines() {
        let fields: serde_json::Value = serde_json::from_str(line).unwrap();
        let cpu_seconds = fields["cpu_seconds"].as_f64().unwrap();
        println!(
            "the thread {}: {cpu_seconds:.1} CPU seconds",
            fields["stage"]
        );
    }
}

const CASES: [&str; 15] = [
    "several",
    "stock",
    "dominant",
    "zstd",
    "files",
    "capped",
    "gigabit",
    "distant",
    "slow-disk",
    "unbounded-queue",
    "neighbour",
    "archive",
    "threads",
    "small",
    "confined",
];

pub fn run(cases: &[String]) {
    use Contender::{Ranged, Stock, Tuned};

    let mut cases: Vec<&str> = cases.iter().map(String::as_str).collect();
    if cases.is_empty() {
        cases = CASES.into();
    }
    println!("{}", sh("containerd --version"));
    println!("| Case | Puller | Ready, s | Ratio | Synced, s | CPU, s | Peak MiB |");
    println!("|---|---|---|---|---|---|---|");
    for case in cases {
        match case {
            "stock" => compare(case, &name("several"), &[Stock]),
            "several" | "dominant" | "zstd" | "files" => compare(case, &name(case), &[Tuned]),
            "capped" => compare_over(
                OBJECT_STORE,
                case,
                &[Ranged {
                    connections: 16,
                    mebibytes: 8,
                }],
            ),
            "gigabit" => compare_over(GIGABIT, case, &[Tuned]),
            "distant" => compare_over(DISTANT, case, &[Tuned]),
            "slow-disk" => {
                let _disk = SlowDisk::mount(Queue::Bounded);
                compare(case, &name("dominant"), &[Tuned]);
            }
            "unbounded-queue" => {
                let _disk = SlowDisk::mount(Queue::Unbounded);
                compare(case, &name("dominant"), &[Tuned]);
            }
            "neighbour" => {
                let _disk = SlowDisk::mount(Queue::Bounded);
                compare_beside(case, &name("dominant"), &[Tuned], Neighbour::start);
            }
            "archive" => archive::run(&name("dominant")),
            "threads" => threads(),
            "small" => small(),
            "confined" => confined(),
            _ => panic!("there is no case {case:?}; choose from {CASES:?}"),
        }
    }
}
