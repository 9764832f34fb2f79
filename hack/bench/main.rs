//! The benchmarks. `hack/benchmark` builds the agent, starts the cluster and runs one of them.

mod commands;
mod daemon;
mod hot_code;
mod link;
mod pending;
mod pull;
mod rollout;
#[path = "../../tests/support/mod.rs"]
mod support;
mod weights;

use std::{fs, time::Instant};

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.first().map(String::as_str) {
        Some("commands") => commands::run(),
        Some("daemon") => daemon::one(),
        Some("fleet") => daemon::fleet(),
        Some("headline") => pull::headline::run(&arguments[1..]),
        Some("hot-code") => hot_code::run(),
        Some("pending") => pending::run(),
        Some("pull") => pull::run(&arguments[1..]),
        Some("rollout") => rollout::run(),
        Some("weights") => weights::run(&arguments[1..]),
        _ => eprintln!("run this through hack/benchmark"),
    }
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    (samples[samples.len() / 2] + samples[(samples.len() - 1) / 2]) / 2.0
}

fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// CPU time of a process and of the children that it has waited for.
fn cpu_seconds(pid: impl std::fmt::Display) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit(')')
        .next()
        .unwrap()
        .split_whitespace()
        .skip(11)
        .take(4)
        .map(|ticks| ticks.parse::<f64>().unwrap())
        .sum::<f64>()
        / 100.0
}

/// A line of `/proc/PID/status`.
fn mebibytes(pid: impl std::fmt::Display, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .split(field)
        .nth(1)
        .unwrap()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<f64>()
        .unwrap()
        / 1024.0
}

struct MeasuredRun {
    cpu_seconds: f64,
    peak_mebibytes: f64,
    output: String,
}

/// Runs the agent under GNU time.
fn measured(arguments: &str) -> MeasuredRun {
    measured_with(&support::binary(), arguments)
}

fn measured_with(binary: &str, arguments: &str) -> MeasuredRun {
    let ran = support::shell(&format!("/usr/bin/time -f '%U %S %M' {binary} {arguments}"));
    assert!(ran.code < 2, "{}", ran.err);
    let figures = ran.err.lines().last().unwrap().split(' ');
    let figures: Vec<f64> = figures.map(|figure| figure.parse().unwrap()).collect();
    let [user, system, kibibytes] = figures[..] else {
        panic!("GNU time printed {figures:?}");
    };
    MeasuredRun {
        cpu_seconds: user + system,
        peak_mebibytes: kibibytes / 1024.0,
        output: ran.out,
    }
}
