//! An image from a tar file, beside `ctr images import`.

use super::contender::{Contender, pull_arguments};
use crate::{
    median, seconds,
    support::{lab, setting, sh},
};

/// `docker save` leaves layers uncompressed, and an OCI archive keeps the registry's gzip.
const FORMATS: [&str; 2] = ["docker-archive", "oci-archive"];

pub fn run(name: &str) {
    for format in FORMATS {
        let file = lab::path("image.tar");
        sh(&format!(
            "skopeo copy -q --src-tls-verify=false docker://{name} {format}:{file}:example.test/bench:1"
        ));
        let ours = format!("agent {}", pull_arguments(&format!("archive:{file}")));
        let theirs = format!("ctr -n k8s.io images import {file}; sync -f /var/lib/containerd");
        let time = |contender: Contender, command: &str| {
            contender.prepare();
            seconds(|| _ = sh(command))
        };

        let (mut agent, mut peer) = (Vec::new(), Vec::new());
        for _ in 0..setting("ROUNDS", 3) {
            agent.push(time(Contender::Agent, &ours));
            peer.push(time(Contender::Tuned, &theirs));
        }
        let (agent, peer) = (median(agent), median(peer));
        println!(
            "{format}, until synced: the agent {agent:.1} s, `ctr images import` {peer:.1} s, ratio {:.2}",
            peer / agent
        );
        std::fs::remove_file(file).unwrap();
    }
}
