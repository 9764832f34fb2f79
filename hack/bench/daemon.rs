//! What the daemon costs, alone and by the hundred. Latencies include the API server, and a polling read.

use std::{collections::BTreeMap, fs, time::Instant};

use serde_json::Value;

use crate::{
    commands, cpu_seconds, mebibytes, median, seconds,
    support::{
        api, condition, eventually,
        lab::{self, Agent},
        machine::{Machine, XID_79, gpu_node},
        pause,
        proxy::{Call, Proxy},
        sh, taints,
    },
};

fn milliseconds_until(cause: impl FnOnce(), holds: impl Fn(&Value) -> bool) -> f64 {
    1e3 * seconds(|| {
        cause();
        while !holds(&api::node()) {
            pause(1);
        }
    })
}

fn latencies(machine: &Machine) {
    let (mut starts, mut labels, mut tainted, mut logged) = (vec![], vec![], vec![], vec![]);
    for _ in 0..21 {
        machine.reboot();
        api::create_node(&gpu_node("lab", 192, 2000, &[]));
        let mut agent = None;
        let is_labelled =
            |node: &Value| node["metadata"]["labels"]["nvidia.com/gpu.product"].is_string();
        starts.push(milliseconds_until(
            || agent = Some(Agent::run(&machine.root, "", "")),
            is_labelled,
        ));
        api::await_ready();
        labels.push(milliseconds_until(
            || api::label("nvidia.com/gpu.product", None),
            is_labelled,
        ));
        tainted.push(milliseconds_until(
            || api::edit_taints(Vec::clear),
            |node| !taints(node).is_empty(),
        ));
        logged.push(milliseconds_until(
            || _ = machine.log(XID_79),
            |node| condition(node, "AcceleratorUnhealthy").starts_with("True"),
        ));
        drop(agent);
        api::must("DELETE", api::NODE, &Value::Null);
    }
    for (title, samples) in [
        ("Start to labels", starts),
        ("A deleted label restored", labels),
        ("A deleted taint restored", tainted),
        ("A kernel log line to the Node", logged),
    ] {
        println!("| {title} | {:.0} ms |", median(samples));
    }
}

/// What users call beside a running agent.
fn interfaces(machine: &Machine) {
    for path in ["readyz", "metrics"] {
        let request = format!("curl -sf -o /dev/null -w '%{{time_total}}' 127.0.0.1:20259/{path}");
        let samples = (0..21).map(|_| sh(&request).parse().unwrap());
        println!("| `/{path}` | {:.1} ms |", 1e3 * median(samples.collect()));
    }
    let socket = "/run/containerd/containerd.sock";
    let config = lab::file("doctor.yaml", "pull: {minFree: 1Gi}");
    let doctor = format!(
        "doctor --host-root {} --runtime-endpoint {socket} --config {config}",
        machine.root
    );
    commands::time("`doctor`", &doctor);
    commands::time(
        "`acknowledge`, with the agent's answer",
        "acknowledge --node-name lab",
    );
}

fn count(calls: &[Call], wanted: impl Fn(&Call) -> bool) -> usize {
    calls.iter().filter(|call| wanted(call)).count()
}

/// The 10 ms ticks of `stat` are too coarse for an idle process, so its own threads are read in nanoseconds.
fn own_cpu_seconds(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let stats =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    stats
        .map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9)
        .sum()
}

pub fn one() {
    let (machine, proxy) = (Machine::h100(8), Proxy::start());
    println!("| What | Measured |\n|---|---|");
    latencies(&machine);

    machine.reboot();
    api::create_node(&gpu_node("lab", 192, 2000, &[]));
    let config = "pull: {minFree: 1Gi}\npools: [{name: a, images: ['127.0.0.1:5000/bench:tiny']}, {name: b, selector: large, images: ['127.0.0.1:5000/bench:several']}]";
    let flags = "--runtime-endpoint /run/containerd/containerd.sock --listen 127.0.0.1:20259";
    let agent = Agent::run(&machine.root, config, flags);
    let resident = || {
        format!(
            "{:.1} MiB, of which {:.1} are not the binary's pages",
            mebibytes(agent.0.id(), "VmRSS"),
            mebibytes(agent.0.id(), "RssAnon")
        )
    };
    api::await_ready();
    pause(3000);
    println!("| Idle resident memory | {} |", resident());
    api::label("large", Some("yes"));
    api::await_condition("ImagesMissing", "True/");
    api::await_ready();
    pause(15_000);
    println!(
        "| After a large pull | {} (peak {:.0} MiB) |",
        resident(),
        mebibytes(agent.0.id(), "VmHWM")
    );
    for thousands in [1, 9] {
        (0..thousands * 1000).for_each(|index| api::label("churn", Some(&index.to_string())));
        println!(
            "| After {thousands},000 more Node updates | {} |",
            resident()
        );
    }
    interfaces(&machine);
    drop(agent);

    let agent = Agent::run(&machine.root, config, &format!("{flags} {}", proxy.flag));
    pause(3000);
    let (pid, span) = (agent.0.id(), 340);
    let before = (cpu_seconds(pid), own_cpu_seconds(pid), proxy.take());
    pause(span * 1000);
    let (all, own, calls) = (
        cpu_seconds(pid) - before.0,
        own_cpu_seconds(pid) - before.1,
        proxy.take(),
    );
    println!(
        "| Idle CPU | {:.2} millicores with probes, {:.2} without |",
        all * 1e3 / span as f64,
        own * 1e3 / span as f64
    );
    let watches = count(&calls, |call| call.path.contains("watch=true"));
    println!(
        "| Idle API traffic in {span} s | {} requests: {watches} watch renewal, {} write |",
        calls.len(),
        count(&calls, Call::is_node_write)
    );
}

pub fn fleet() {
    const AGENTS: usize = 200;
    let (machine, proxy) = (Machine::h100(8), Proxy::start());
    (0..AGENTS)
        .for_each(|index| _ = api::create_node(&gpu_node(&format!("n{index}"), 192, 2000, &[])));
    // All of them share two cores, and this machine's few inotify instances.
    fs::remove_file(machine.path("dev/kmsg")).unwrap();
    let config = lab::file("fleet.yaml", "health: {requireKernelLog: false}");
    let started = Instant::now();
    let start = |index| {
        Agent::start(&format!(
            "run --node-name n{index} --config {config} --host-root {} {}",
            machine.root, proxy.flag
        ))
    };
    let _agents: Vec<Agent> = (0..AGENTS).map(start).collect();
    eventually("all are ready", || {
        pause(400);
        api::get("/api/v1/nodes")["items"]
            .as_array()
            .unwrap()
            .iter()
            .all(|node| condition(node, "WorkloadsReady").starts_with("True"))
    });
    println!(
        "| {AGENTS} agents ready after | {:.1} s |",
        started.elapsed().as_secs_f64()
    );
    // Each agent's first report of its images follows within ten seconds.
    pause(12_000);
    let (calls, mut writes) = (proxy.take(), BTreeMap::<&str, usize>::new());
    for call in calls.iter().filter(|call| call.is_node_write()) {
        *writes
            .entry(call.path.split(['/', '?']).nth(4).unwrap())
            .or_default() += 1;
    }
    let each = |wanted: fn(&Call) -> bool| count(&calls, wanted) as f64 / AGENTS as f64;
    println!(
        "| Node writes each | {:.1} on average, {} at most |",
        each(Call::is_node_write),
        writes.values().max().unwrap()
    );
    println!(
        "| Other requests each | {:.1} reads and watches, {:.1} Events |",
        each(|call| call.method == "GET"),
        each(|call| call.path.contains("/events"))
    );
    for (title, command) in [
        ("status", "status"),
        ("plan --all", &format!("plan --all --config {config}")),
        ("cleanup --all --dry-run", "cleanup --all --dry-run"),
    ] {
        println!(
            "| Live `{title}` | {:.0} ms |",
            1e3 * seconds(|| _ = sh(&format!("agent {command} >/dev/null")))
        );
    }

    restart_the_api_server(&proxy);
}

/// A watch that the new server accepts may still end as too old, so all requests count until they die down.
fn restart_the_api_server(proxy: &Proxy) {
    proxy.take();
    let began = Instant::now();
    lab::restart("kube-apiserver");
    pause(25_000);

    let calls = proxy.take();
    let mut by_second = BTreeMap::<u64, usize>::new();
    for call in &calls {
        let second = call.at.saturating_duration_since(began).as_secs();
        *by_second.entry(second).or_default() += 1;
    }
    println!("| After an API server restart, requests by second | {by_second:?} |");
    println!(
        "| Of those | {} lists, {} writes |",
        count(&calls, |call| call.method == "GET"
            && !call.path.contains("watch=true")),
        count(&calls, Call::is_node_write)
    );
}
