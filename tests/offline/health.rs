//! One look at a machine's health, with faults put in through NVML, sysfs and the kernel log.

use crate::support::{
    Folder, binary, condition,
    machine::{DRIVER_LOADED, Machine, XID_79, xid},
    shell, taints, write,
};

pub const HEALTHY: &str = "False/AcceleratorsHealthy";

/// The condition, and whether the fault taint is there.
pub fn verdict(machine: &Machine, config: &str) -> (String, bool) {
    let plan = machine.plan(config);
    (
        condition(&plan, "AcceleratorUnhealthy"),
        taints(&plan)
            .iter()
            .any(|taint| taint.starts_with("gpu-node-agent/fault")),
    )
}

#[test]
fn polled_signals_are_told_apart() {
    let cases = [
        (
            "a failed row remap",
            "1.field.145=1",
            "True/RowRemapFailed",
            true,
        ),
        (
            "a fault from before the agent started",
            "1.field.230=1",
            "True/RecoveryRequired",
            true,
        ),
        (
            "uncorrectable ECC",
            "0.ecc=2",
            "True/UncorrectableEcc",
            true,
        ),
        (
            "too many retired pages",
            "field.29=50; field.30=10",
            "True/TooManyRetiredPages",
            true,
        ),
        (
            "a few retired pages",
            "field.29=5; field.30=1",
            HEALTHY,
            false,
        ),
        (
            "a pending remap",
            "field.144=1",
            "True/MemoryRepairPending",
            false,
        ),
        ("a lost GPU", "1.error=15", "True/GpuFallenOffBus", true),
        (
            "Unknown Error after a daemon reload",
            "init=999",
            "Unknown/ProbeFailed",
            false,
        ),
        (
            "Unknown Error on one GPU",
            "1.error=999",
            "Unknown/ProbeFailed",
            false,
        ),
        (
            "a fabric that completed without resources",
            "fabric=3 23 0 0 aa",
            "True/FabricFailed",
            true,
        ),
        (
            "a fabric that never completes",
            "fabric=2 0 0 0 0",
            "True/FabricNotReady",
            false,
        ),
        (
            "a PCIe card with no bridge",
            "nvlinks=000000000000; fabric=0 0 0 0 0",
            HEALTHY,
            false,
        ),
        ("the power brake", "throttle=0x88", "True/PowerBrake", false),
        (
            "a thermal slowdown",
            "throttle=0x48",
            "True/HardwareSlowdown",
            false,
        ),
        (
            "a power cap and software throttling",
            "throttle=0x24",
            HEALTHY,
            false,
        ),
        (
            "a GPU that the driver does not list",
            "count=1",
            "True/GpuNotInitialized",
            false,
        ),
        (
            "a mismatched driver",
            "init=18",
            "True/DriverMismatch",
            false,
        ),
        ("a crash", "crash=1", "Unknown/ProbeFailed", false),
    ];
    for (name, settings, expected, is_tainted) in cases {
        assert_eq!(
            verdict(Machine::h100(2).nvml(settings), ""),
            (expected.into(), is_tainted),
            "{name}"
        );
    }
}

#[test]
fn a_signal_that_cannot_be_read_is_unknown_and_one_that_a_gpu_lacks_is_no_fault() {
    const NOT_SUPPORTED: u32 = 3;
    const NO_PERMISSION: u32 = 4;
    const CORRUPTED_INFOROM: u32 = 14;
    const NOT_YET_DEFINED: u32 = 77;
    for signal in [
        "ecc",
        "field.145",
        "field.230",
        "throttle",
        "nvlinks",
        "fabric",
    ] {
        let health = |error: u32| {
            Machine::h100(1)
                .nvml(&format!("error.{signal}={error}"))
                .health()
        };
        for error in [NO_PERMISSION, CORRUPTED_INFOROM, NOT_YET_DEFINED] {
            assert_eq!(health(error), "Unknown/ProbeFailed", "{signal}: {error}");
        }
        assert_eq!(health(NOT_SUPPORTED), HEALTHY, "{signal}");
    }
}

#[test]
fn an_error_in_place_of_a_signal_in_a_capture_is_unknown() {
    let folder = Folder::new();
    let check = |failure: &str| {
        let capture = format!(
            "<nvidia_smi_log><gpu id='0000:10:00.0'><remapped_rows>
            <remapped_row_failure>{failure}</remapped_row_failure>
            </remapped_rows></gpu></nvidia_smi_log>"
        );
        shell(&format!(
            "agent check --hardware {}",
            folder.file("smi.xml", capture)
        ))
    };
    check("N/A").exits(0);
    check("Unknown Error").exits(2).says("ProbeFailed");
}

#[test]
fn without_the_kernel_log_health_is_unknown_unless_the_config_accepts_that() {
    let machine = Machine::h100(1);
    machine.remove("dev");
    assert_eq!(verdict(&machine, ""), ("Unknown/ProbeFailed".into(), false));
    let accepting = "health: {requireKernelLog: false}";
    assert_eq!(verdict(&machine, accepting), (HEALTHY.into(), false));
}

#[test]
fn a_host_without_sysfs_is_not_taken_for_one_without_accelerators() {
    let machine = Machine::without_driver(1);
    machine.remove("sys/bus");
    assert_eq!(machine.health(), "False/NoAccelerators");
    machine.remove("sys");
    assert_eq!(machine.health(), "Unknown/ProbeFailed");
}

#[test]
fn a_call_that_never_returns_meets_a_deadline() {
    assert_eq!(
        verdict(Machine::h100(1).nvml("hang=1"), "health: {deadline: 200ms}"),
        ("Unknown/DriverHung".into(), false)
    );
}

#[test]
fn links_that_are_training_at_boot_are_no_fault_yet() {
    let machine = Machine::h100(2);
    machine
        .pci("0000:40:00.0", "10de:22a3:068000", "")
        .nvml("1.nvlinks=111111111111111100");
    assert_eq!(verdict(&machine, ""), ("True/NvLinkDown".into(), false));
    write(machine.path("proc/uptime"), "42.5 0.0");
    assert_eq!(machine.health(), "Unknown/Booting");
}

#[test]
fn kernel_lines_are_classed_by_the_catalogue() {
    let three_lines = "NVRM: The NVIDIA GPU 0000:10:00.0\\x0aNVRM: (PCI ID: 10de:2330) installed in this system has\\x0aNVRM: fallen off the bus and is not responding to commands.";
    let cases = [
        (xid(69), HEALTHY),
        (xid(63), HEALTHY),
        (xid(999), HEALTHY),
        (xid(119), "True/XidError"),
        (XID_79.into(), "True/GpuFallenOffBus"),
        (three_lines.into(), "True/GpuFallenOffBus"),
        (
            "NVRM: GPU 0000:10:00.0: GPU has fallen off the bus.".into(),
            "True/GpuFallenOffBus",
        ),
        (
            "NVRM: Xid (0000:10:00): 45, pid=1, Ch 00000008, caused by previous Xid 79".into(),
            HEALTHY,
        ),
        (
            "NVRM: Xid (PCI:0000:10:00): 149, NETIR_LINK_EVT Fatal XC0 i0 Link 00".into(),
            "True/XidError",
        ),
        (
            "NVRM: Xid (PCI:0000:10:00): 149, pid=1, name=a Fatal b, NETIR Nonfatal XC0".into(),
            HEALTHY,
        ),
        (
            "nvidia-nvswitch3: SXid (PCI:0000:c1:00.0): 12020, Fatal, Link 46 egress".into(),
            "True/SxidError",
        ),
        (
            "nvidia-nvswitch3: SXid (PCI:0000:c1:00.0): 12028, Non-fatal, Link 46 egress".into(),
            HEALTHY,
        ),
        (format!("audit: comm=\"{XID_79}\""), HEALTHY),
    ];
    let machine = Machine::h100(1);
    for (line, expected) in cases {
        machine.reboot();
        assert_eq!(
            verdict(machine.log(&line), ""),
            (expected.into(), expected != HEALTHY),
            "{line}"
        );
    }
    // As dmesg prints it.
    write(
        machine.path("dev/kmsg"),
        format!(
            "[Sun Feb 23 16:24:18 2025] {}\n",
            three_lines.replace("\\x0a", "\n    ")
        ),
    );
    assert_eq!(machine.health(), "True/GpuFallenOffBus");
}

#[test]
fn text_that_a_pod_chooses_neither_forges_nor_clears_an_xid() {
    let in_file_name =
        |text: &str| format!("app[77]: segfault at 0 ip 1 sp 2 error 4 in x\\x0a{text}[40+10]");
    let all_clear = "NVRM: Xid (PCI:0000:10:00): 154, GPU recovery action changed to 0x0 (None)";
    let machine = Machine::h100(1);
    machine.log(&in_file_name(XID_79));
    assert_eq!(verdict(&machine, ""), (HEALTHY.into(), false));

    machine
        .log(XID_79)
        .log(&in_file_name(all_clear))
        .log(&in_file_name(DRIVER_LOADED));
    assert_eq!(verdict(&machine, ""), ("True/GpuFallenOffBus".into(), true));
}

#[test]
fn an_xid_counts_only_for_a_device_of_this_node() {
    let elsewhere = XID_79.replace("0000:10:00", "0000:99:00");
    assert_eq!(
        verdict(Machine::h100(1).log(&elsewhere), ""),
        (HEALTHY.into(), false)
    );

    let cpu = Machine::without_driver(0);
    cpu.log(XID_79)
        .log("nvidia-nvswitch3: SXid (PCI:0000:c1:00.0): 12020, Fatal, Link 46");
    assert_eq!(verdict(&cpu, ""), ("False/NoAccelerators".into(), false));
}

#[test]
fn an_xid_from_before_the_driver_was_reloaded_is_no_fault() {
    let machine = Machine::h100(1);
    machine.log(&xid(120)).log(DRIVER_LOADED);
    assert_eq!(verdict(&machine, ""), (HEALTHY.into(), false));

    machine.nvml("field.230=1");
    assert_eq!(
        verdict(&machine, ""),
        ("True/RecoveryRequired".into(), true)
    );

    machine.nvml("field.230=0").log(&xid(120));
    assert_eq!(verdict(&machine, ""), ("True/XidError".into(), true));
}

#[test]
fn reloading_the_driver_does_not_cure_what_needs_a_repair() {
    let machine = Machine::h100(1);
    machine.log(&xid(54)).log(DRIVER_LOADED);
    assert_eq!(verdict(&machine, ""), ("True/XidError".into(), true));
}

#[test]
fn an_override_promotes_an_xid_that_repeats_within_its_window() {
    let config = "health: {xids: [{code: 43, action: reset, count: 3, window: 1m}, {code: 119, action: none}]}";
    let machine = Machine::h100(1);
    machine
        .log_at(10, &xid(43))
        .log_at(50, &xid(43))
        .log_at(100, &xid(43))
        .log(&xid(119));
    assert_eq!(verdict(&machine, config), (HEALTHY.into(), false));
    assert_eq!(
        verdict(machine.log_at(105, &xid(43)), config),
        ("True/XidError".into(), true)
    );
}

#[test]
fn fewer_accelerators_than_the_pool_expects_is_a_fault() {
    assert_eq!(
        verdict(&Machine::h100(7), "pools: [{name: a, accelerators: 8}]"),
        ("True/AcceleratorMissing".into(), true)
    );
}

#[test]
fn check_speaks_node_problem_detectors_protocol() {
    let machine = Machine::h100(1);
    let line = |code: i32| {
        let out = machine.run("check", "").exits(code).out;
        assert!(
            out.len() <= 80 && out.lines().count() == 1 && !out.contains('\x1b'),
            "{out:?}"
        );
        out
    };
    line(0);
    machine.nvml("init=999");
    line(2);
    machine.log(&format!(
        "NVRM: Xid (PCI:0000:10:00): 48, \x1b[2J{}",
        "é".repeat(200)
    ));
    assert!(line(1).starts_with("XidError: 0000:10:00: XID 48"));
    let monitor: serde_json::Value = serde_json::from_str(include_str!(
        "../../deploy/node-problem-detector/gpu-monitor.json"
    ))
    .unwrap();
    assert_eq!(monitor["rules"][0]["args"], serde_json::json!(["check"]));
}

#[test]
fn checks_line_is_cut_for_node_problem_detector_and_whole_on_a_terminal() {
    let machine = Machine::h100(1);
    machine.log(&xid(79));
    let command = format!("{} check --host-root {}", binary(), machine.root);

    let piped = shell(&command).exits(1).out;
    let shown = shell(&format!("script -qec '{command}' /dev/null"))
        .exits(1)
        .out;

    assert!(piped.len() <= 80, "{piped}");
    assert!(shown.trim_end().len() > 80, "{shown}");
    assert!(shown.starts_with(&piped[..60]), "{shown}");
}
