//! The daemon against a real API server that refuses it, loses it or is shared with a second agent.

use serde_json::{Value, json};

use crate::support::{
    api::{self, NODE, await_condition, await_event, await_ready},
    condition, eventually,
    lab::{self, API, Agent, cluster},
    machine::{GATE, Machine, XID_79, gpu_node, node, slice, xid},
    pause,
    proxy::Proxy,
    repo, sh, shell, taints, write,
};

const FAULT: &str = "gpu-node-agent/fault=GpuFallenOffBus:NoSchedule";
const SLICES: &str = "/apis/resource.k8s.io/v1/resourceslices";

fn register(taints: &[&str]) {
    api::create_node(&gpu_node("lab", 192, 2000, taints));
}

fn register_again(taints: &[&str]) {
    api::must("DELETE", NODE, &Value::Null);
    register(taints);
}

fn has_taint(taint: &str) -> bool {
    taints(&api::node()).contains(&taint.into())
}

/// The flag that gives an agent only the right to read Nodes, and to patch this resource.
fn allowed_to_patch(resource: &str) -> String {
    sh(&format!(
        "kubectl create serviceaccount limited
         kubectl create clusterrole reader --verb get,list,watch --resource nodes
         kubectl create clusterrole patcher --verb patch --resource {resource}
         for role in reader patcher; do
           kubectl create clusterrolebinding $role --clusterrole $role --serviceaccount default:limited
         done
         token=$(kubectl create token limited)
         sed \"s/token: admin/token: $token/\" $LAB/kubeconfig >$LAB/limited.kubeconfig"
    ));
    format!("--kubeconfig {}", lab::path("limited.kubeconfig"))
}

#[test]
fn readiness_follows_the_nodes_resource_slices() {
    cluster(&[API], || {
        let machine = Machine::h100(2);
        api::create_node(&node("lab", 192, 2000, &[GATE]));
        let _agent = Agent::run(&machine.root, "", "");
        await_condition("WorkloadsReady", "False/DevicePluginMissing");
        eventually("the gate is lifted", || !has_taint(GATE));

        api::must("POST", SLICES, &slice("lab", "gpu.nvidia.com"));
        await_ready();
        shell("agent plan --all").exits(0);

        api::must(
            "DELETE",
            &format!("{SLICES}/lab-gpu.nvidia.com"),
            &Value::Null,
        );
        await_condition("WorkloadsReady", "False/DevicePluginMissing");
        shell("agent plan --all")
            .exits(1)
            .says("DevicePluginMissing");
    });
}

#[test]
fn slices_that_cannot_be_listed_are_no_offer() {
    cluster(&[API], || {
        let machine = Machine::h100(2);
        api::create_node(&node("lab", 192, 2000, &[]));
        let _agent = Agent::run(&machine.root, "", &allowed_to_patch("nodes,nodes/status"));
        await_condition("WorkloadsReady", "Unknown/DevicesNotChecked");
    });
}

#[test]
fn slices_that_can_no_longer_be_watched_are_no_offer() {
    cluster(&[API], || {
        let machine = Machine::h100(2);
        api::create_node(&node("lab", 192, 2000, &[]));
        api::must("POST", SLICES, &slice("lab", "gpu.nvidia.com"));
        let limited = allowed_to_patch("nodes,nodes/status");
        sh("kubectl create clusterrole slices --verb list,watch --resource resourceslices
            kubectl create clusterrolebinding slices --clusterrole slices --serviceaccount default:limited");
        let _agent = Agent::run(&machine.root, "", &limited);
        await_ready();

        // A right is checked only when a watch begins, so the restart ends the running one.
        sh("kubectl delete clusterrolebinding slices");
        lab::restart("kube-apiserver");
        await_condition("WorkloadsReady", "Unknown/DevicesNotChecked");
    });
}

#[test]
fn a_node_that_registers_again_keeps_its_hold() {
    cluster(&[API], || {
        let machine = Machine::h100(2);
        register(&[]);
        let _agent = Agent::run(
            &machine.root,
            "health: {interval: 200ms, repeat: {count: 1}}",
            "",
        );
        machine.nvml("ecc=1");
        await_condition("AcceleratorUnhealthy", "True/UncorrectableEcc");
        machine.nvml("ecc=0");
        await_condition("AcceleratorUnhealthy", "True/RepeatedFault");
        register_again(&[]);
        await_condition("AcceleratorUnhealthy", "True/RepeatedFault");
    });
}

#[test]
fn a_node_that_registers_again_keeps_its_vanished_gpu_and_its_acknowledgement() {
    cluster(&[API], || {
        let machine = Machine::h100(2);
        register(&[]);
        let _agent = Agent::run(&machine.root, "health: {interval: 200ms}", "");
        await_ready();
        machine.log(XID_79);
        await_condition("AcceleratorUnhealthy", "True/");
        sh("agent acknowledge --node-name lab");
        await_event("Normal FaultsAcknowledged");
        register_again(&[]);
        await_ready();

        machine
            .nvml("count=1")
            .remove("sys/bus/pci/devices/0000:11:00.0");
        eventually("it is tainted", || {
            has_taint("gpu-node-agent/fault=AcceleratorMissing:NoSchedule")
        });
        register_again(&[]);
        await_condition("WorkloadsReady", "False/AcceleratorMissing");
    });
}

#[test]
fn a_restart_sends_no_xid_again() {
    cluster(&[API], || {
        let machine = Machine::h100(1);
        register(&[]);
        let agent = Agent::run(&machine.root, "", "");
        await_ready();
        machine.log(&xid(31));
        await_event("Warning XidError 0000:10:00: XID 31");
        agent.terminate();

        machine.log(&xid(43));
        let _agent = Agent::run(&machine.root, "", "");
        await_event("Warning XidError 0000:10:00: XID 43");
        let events = api::events();
        let about_the_old_one = events.iter().filter(|event| event.contains("XID 31"));
        assert_eq!(about_the_old_one.count(), 1, "{events:?}");
    });
}

#[test]
fn refused_conditions_do_not_starve_the_fault_taint() {
    cluster(&[API], || {
        let machine = Machine::h100(1);
        machine.log(XID_79);
        register(&[]);
        let _agent = Agent::run(&machine.root, "", &allowed_to_patch("nodes"));
        eventually("it is tainted", || has_taint(FAULT));
        assert_eq!(condition(&api::node(), "WorkloadsReady"), "absent/");
    });
}

#[test]
fn refused_labels_do_not_starve_the_conditions() {
    cluster(&[API], || {
        let machine = Machine::h100(1);
        register(&[]);
        let _agent = Agent::run(&machine.root, "", &allowed_to_patch("nodes/status"));
        await_condition("WorkloadsReady", "Unknown/NodeNotUpdated");
    });
}

#[test]
fn two_agents_that_fight_back_off_and_say_so() {
    cluster(&[API], || {
        let machine = Machine::h100(1);
        let proxy = Proxy::start();
        register(&[]);
        let start = |value: u32| {
            let config = json!({"pools": [{"name": "a", "labels": {"v": value}}]});
            let config = lab::file(&format!("{value}.yaml"), config.to_string());
            Agent::start(&format!(
                "run --node-name lab --host-root {} --config {config} {}",
                machine.root, proxy.flag
            ))
        };
        let old = start(1);
        await_ready();
        let _new = start(2);
        await_event("Warning NodeContested");

        proxy.take();
        pause(10_000);
        let writes = proxy
            .take()
            .iter()
            .filter(|call| call.is_node_write())
            .count();
        assert!(writes <= 16, "{writes} writes");

        drop(old);
        eventually("the one that is left has its way", || {
            api::node()["metadata"]["labels"]["v"] == "2"
        });
    });
}

#[test]
fn a_connection_that_dies_silently_is_replaced() {
    cluster(&[API], || {
        let machine = Machine::h100(1);
        register(&[]);
        let agent = Agent::run(&machine.root, "", "");
        await_ready();
        pause(500);
        // From here on the agent's open connections lose every packet, and new ones work.
        let ports = sh(&format!(
            "ss -Htnp | grep -F pid={}, | awk '{{ sub(/.*:/, \"\", $4); print $4 }}'",
            agent.0.id()
        ));
        assert!(!ports.is_empty());
        for port in ports.lines() {
            for direction in ["--sport", "--dport"] {
                sh(&format!(
                    "iptables -w -A INPUT -p tcp {direction} {port} -j DROP"
                ));
            }
        }
        register_again(&[GATE]);
        eventually("the gate is lifted", || !has_taint(GATE));
    });
}

#[test]
fn setting_the_wall_clock_does_not_time_the_gate_out() {
    cluster(&[API], || {
        let machine = Machine::without_driver(1);
        register(&[GATE]);
        let shift = lab::file("shift", "0");
        let library = lab::path("clock.so");
        sh(&format!(
            "cc -shared -fPIC -o {library} {} -ldl",
            repo("hack/fake-clock/clock.c")
        ));
        let _agent = Agent::start_with(
            &format!("run --node-name lab --host-root {}", machine.root),
            &[("LD_PRELOAD", &library), ("CLOCK_SHIFT_FILE", &shift)],
        );
        let heartbeat = || api::node()["status"]["conditions"][0]["lastHeartbeatTime"].clone();
        await_condition("AcceleratorUnhealthy", "True/DriverMissing");
        eventually("it is labelled", || {
            api::node()["metadata"]["labels"]["capability"] == "gpu"
        });
        let before = heartbeat();

        write(&shift, "3600");
        api::label("poke", Some("1"));
        eventually("it has seen the new time", || heartbeat() != before);
        pause(500);
        assert!(has_taint(GATE));
    });
}

#[test]
fn cleanup_says_what_it_removed_even_if_it_cannot_unpin() {
    cluster(&[API], || {
        register(&[]);
        Machine::h100(1).run("run --once --node-name lab", "");
        let socket = lab::path("absent.sock");

        let command = format!("agent cleanup --node-name lab --runtime-endpoint {socket} -o json");
        let report = shell(&command).exits(2).json();

        assert_ne!(report["nodes"][0]["removed"], json!([]));
        assert_eq!(report["nodes"][0]["node"], "lab");
        assert!(report["error"].as_str().unwrap().contains("absent.sock"));
    });
}

#[test]
fn cleanup_leaves_a_live_faults_taint_and_says_how_to_remove_it() {
    cluster(&[API], || {
        let machine = Machine::h100(1);
        register(&[]);
        machine
            .log(XID_79)
            .run("run --once --node-name lab", "")
            .exits(1);
        let removal = "kubectl taint node lab gpu-node-agent/fault:NoSchedule-";
        shell("agent cleanup --node-name lab")
            .exits(0)
            .says(removal);
        assert_eq!(taints(&api::node()), [FAULT]);
        sh(removal);
        assert_eq!(taints(&api::node()), [""; 0]);
    });
}
