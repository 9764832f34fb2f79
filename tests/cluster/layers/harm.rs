//! Layers that try to do harm or are damaged, and pulls that are interrupted.

use super::*;

#[test]
fn no_entry_writes_outside_its_snapshot() {
    cluster(&[RUNTIME], || {
        let registry = Registry::start();
        let outside = lab::path("outside");
        let victim = lab::file("outside/victim", "intact");
        let before = describe(Path::new(&outside));
        let up = format!("{}{outside}", "../".repeat(12));
        let link = |name: &str, target: &str| {
            Tar::default().other(EntryType::Symlink, 0o777, name, target)
        };
        let stacks = [
            vec![
                Tar::default()
                    .file(&format!("{up}/victim"), b"x")
                    .file(&victim, b"y"),
            ],
            vec![
                link("l", &outside)
                    .file("l/victim", b"x")
                    .file("l/new", b"x"),
            ],
            vec![link("l", &up).file("l/victim", b"x").other(
                EntryType::Directory,
                0o777,
                "l/",
                "",
            )],
            vec![
                link("l", &victim)
                    .other(EntryType::Link, 0o777, "hard", "l")
                    .file("l", b"x"),
            ],
            vec![Tar::default().other(EntryType::Link, 0o777, "hard", &format!("{up}/victim"))],
            vec![link("l", &outside).file("l/.wh.victim", b"")],
            vec![
                link("l", &outside),
                Tar::default().file("l/victim", b"x").file(".wh...", b""),
            ],
        ];
        for (index, stack) in stacks.iter().enumerate() {
            let ran = pull(&registry.add(
                &format!("h{index}"),
                &Image::new(&stack.iter().map(Tar::gzip).collect::<Vec<_>>()),
            ));
            assert_eq!(
                ran.out.contains("staged"),
                ![4, 6].contains(&index),
                "{index}: {ran:?}"
            );
            assert_eq!(describe(Path::new(&outside)), before, "stack {index}");
        }
    });
}

#[test]
fn a_wrong_digest_or_a_short_blob_commits_nothing() {
    cluster(&[RUNTIME], || {
        let registry = Registry::start();
        let good = Layer::noise(1, 2);
        let image = Image::new(std::slice::from_ref(&good));
        let name = registry.add("bad", &image);
        let is_clean = || ctr("snapshots list").lines().count() == 1 && !lab::has_image(&name);

        registry.put(&image.layers[0], Layer::noise(2, 2).blob);
        pull(&name).exits(1);
        eventually("nothing is left", is_clean);
        registry.put(&image.layers[0], good.blob.slice(..3 << 19));
        pull(&name).exits(1).says("cut short");
        eventually("nothing is left", is_clean);
        pull(&registry.add(
            "lie",
            &Image::new(&[Layer {
                diff_id: digest_of(b"other"),
                ..good
            }]),
        ))
        .exits(1);
        eventually("nothing is left", is_clean);

        let zeros = Tar::default().file("zeros", &vec![0; 300 << 20]).zstd();
        pull(&registry.add("bomb", &Image::new(&[zeros])))
            .exits(0)
            .says("over 100 times its size");
    });
}

#[test]
fn a_kill_a_restart_or_a_rival_at_any_moment_leaves_the_image_right() {
    cluster(&[RUNTIME], || {
        let registry = Registry::start();
        let name = registry.add(
            "1",
            &Image::new(&[Layer::noise(1, 6), Layer::noise(2, 12), Layer::noise(3, 3)]),
        );
        let expected = (1..)
            .zip([6, 12, 3])
            .map(|(seed, size)| digest_of(&noise(seed, size))[7..].to_owned())
            .collect::<Vec<_>>()
            .join("\n");
        let config = lab::file("quick.yaml", "pull: {stageFrom: 0, minFree: 64Mi}");
        let start = || Agent::start(&format!("pull --config {config} {name}"));
        let settle = || {
            let said = pull(&name).exits(0).out;
            assert_eq!(inside(&name, "sha256sum data/* | cut -c1-64"), expected);
            lab::remove_images();
            eventually("no scratch data is left", || {
                let left = leftovers();
                lab::file("leftovers.log", &left);
                left.is_empty() && ctr("snapshots list").lines().count() == 1
            });
            said
        };
        registry.for_layers(|_| Serve::slowly(2));
        let started = std::time::Instant::now();
        pull(&name).exits(0);
        let whole = started.elapsed().as_millis() as u64;
        settle();
        let mut cut_off = 0;
        for step in 1..=20 {
            let killed = start();
            pause(whole * step / 20);
            drop(killed);
            cut_off += usize::from(settle().contains("an earlier try was cut off"));
        }
        assert!(cut_off > 0, "no kill fell inside a pull");

        registry.for_layers(|_| Serve::slowly(20));
        let mut interrupted = start();
        eventually("it is downloading", || registry.layer_requests() > 0);
        lab::restart("containerd");
        interrupted.0.wait().unwrap();
        settle();

        // With staging off, this is the very call that a kubelet makes.
        let rival = lab::file("rival.yaml", "pull: {staging: false, minFree: 64Mi}");
        for delay in [0, 300, 700] {
            let mut ours = start();
            pause(delay);
            sh(&format!("agent pull --config {rival} {name}"));
            assert!(ours.0.wait().unwrap().success(), "{}", lab::log());
            settle();
        }
    });
}

#[test]
fn a_snapshots_folder_that_containerd_died_over_fails_no_pull() {
    on_every_containerd("runtime", || {
        let registry = Registry::start();
        let name = registry.add("1", &Image::new(&[Layer::noise(1, 1)]));
        let abandoned = "/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots/1";
        let config = lab::file("plain.yaml", "pull: {staging: false, minFree: 64Mi}");
        fs::create_dir_all(format!("{abandoned}/fs")).unwrap();

        shell(&format!(
            "agent --log-level debug pull --config {config} {name}"
        ))
        .exits(0)
        .says("a folder that its crash left");

        assert!(lab::has_image(&name));
    });
}
