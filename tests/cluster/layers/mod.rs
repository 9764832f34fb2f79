//! The agent's unpacking against containerd's own, and layers that try to do harm.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use fastrand::Rng;
use gpu_node_agent::model::oci::digest_of;
use tar::{EntryType, Header};

use crate::support::{
    eventually,
    images::{Image, Layer, TIME, Tar, gzip, header, inside, leftovers, noise, pull},
    lab::{self, Agent, RUNTIME, cluster, ctr, on_every_containerd},
    pause,
    registry::{Registry, Serve},
    setting, sh, shell,
};

const STACKS: u64 = 40;
/// cap_dac_override and cap_fowner: the mask is a line feed.
const CAPABILITY: [u8; 20] = [
    1, 0, 0, 2, 0x0a, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
];

/// Few names, so that entries and layers keep meeting each other.
fn folder(rng: &mut Rng) -> Vec<u8> {
    let names: [&[u8]; 4] = [
        b"a/",
        b"b/",
        b"c\xff\xfe/",
        &[&[b'l'; 120][..], b"/"].concat(),
    ];
    (0..rng.usize(0..4))
        .flat_map(|_| names[rng.usize(..8).min(rng.usize(..4))].to_vec())
        .collect()
}

fn layer(rng: &mut Rng) -> Layer {
    let mut tar = Tar::default();
    let mut linkable = Vec::<Vec<u8>>::new();
    let mut used = Vec::<Vec<u8>>::new();
    for _ in 0..rng.usize(0..25) {
        let parent = folder(rng);
        let leaf = format!("f{}", rng.u8(0..4));
        let name = [&parent, leaf.as_bytes()].concat();
        let mut head = if rng.u8(..4) == 0 {
            Header::new_gnu()
        } else {
            Header::new_ustar()
        };
        head.set_mode([0o644, 0o4755, 0o2775, 0o1777, 0o700, 0][rng.usize(..6)]);
        head.set_uid([0, 1000, 3_000_000][rng.usize(..3)]);
        head.set_gid(rng.u64(..3));
        head.set_mtime(rng.u64(..TIME));
        let extras: [(&str, &[u8]); 5] = [
            ("SCHILY.xattr.user.note", &[b'\n', rng.u8(..), 0]),
            ("SCHILY.xattr.trusted.overlay.opaque", b"y"),
            ("SCHILY.xattr.security.capability", &CAPABILITY),
            ("mtime", b"1500000000.123456789"),
            ("SCHILY.xattr.user.other", b"x"),
        ];
        let pax: Vec<_> = extras.into_iter().filter(|_| rng.u8(..5) == 0).collect();
        let mut data = Vec::new();
        let (kind, name, link) = match rng.u8(..20) {
            0..3 => (EntryType::Directory, [b"./", &parent[..]].concat(), vec![]),
            3 => (
                EntryType::Symlink,
                name,
                [&b"/etc/passwd"[..], b"../a", b"missing"][rng.usize(..3)].to_vec(),
            ),
            4 | 5 if linkable.last().is_some_and(|target| *target != name) => {
                (EntryType::Link, name, linkable.last().unwrap().clone())
            }
            6 => (
                [EntryType::Char, EntryType::Block, EntryType::Fifo][rng.usize(..3)],
                name,
                vec![],
            ),
            7 | 8 if !used.contains(&name) => (
                EntryType::Regular,
                [&parent[..], b".wh.", leaf.as_bytes()].concat(),
                vec![],
            ),
            9 => (
                EntryType::Regular,
                [&parent[..], b".wh..wh..opq"].concat(),
                vec![],
            ),
            // A folder that a link leads to, with a file put through the link.
            10 => {
                tar.entry(
                    header(EntryType::Symlink, 0o777),
                    b"through",
                    b"/a/b",
                    &[],
                    b"",
                );
                (
                    EntryType::Regular,
                    format!("through/t{}", rng.u8(..)).into(),
                    vec![],
                )
            }
            // A file in place of a whole folder.
            11 => {
                tar = tar.file("gone/deep/file", b"x").file("gone", b"y");
                tar.entry(head.clone(), b"gone", b"", &[], b"");
                (EntryType::Directory, b"gone/".to_vec(), vec![])
            }
            _ => {
                data = vec![rng.u8(..); [0, 1, 512, 700, 300_000][rng.usize(..5)]];
                linkable.push(name.clone());
                (EntryType::Regular, name, vec![])
            }
        };
        used.push([&parent, leaf.as_bytes()].concat());
        head.set_entry_type(kind);
        head.set_device_major(1)
            .and(head.set_device_minor(rng.u32(1..300)))
            .unwrap();
        if head.as_gnu().is_some() && name.len() > 100 {
            let mut long = Header::new_gnu();
            long.set_entry_type(EntryType::GNULongName);
            tar.raw(long, &[&name[..], b"\0"].concat());
            tar.entry(head, &name[..100], &link, &pax, &data);
        } else {
            tar.entry(head, &name, &link, &pax, &data);
        }
    }
    let bytes = [tar.end(), vec![0; rng.usize(..3) * 5000]].concat();
    match rng.u8(..5) {
        0 => tar.zstd(),
        1 => Layer::new(&bytes, "", bytes.clone()),
        2 => Layer::new(&bytes, "+gzip", bytes.chunks(3000).flat_map(gzip).collect()),
        _ => Layer::new(&bytes, "+gzip", gzip(&bytes)),
    }
}

/// Everything about every file, but the times that are only the moment of unpacking.
fn describe(root: &Path) -> BTreeMap<PathBuf, String> {
    let mut all = BTreeMap::new();
    let mut first_names = BTreeMap::new();
    let mut pending = vec![root.to_owned()];
    while let Some(path) = pending.pop() {
        let name = path.strip_prefix(root).unwrap().to_owned();
        // overlayfs lists a whiteout in a folder that has nothing below it, and then denies that it exists.
        let Ok(meta) = fs::symlink_metadata(&path) else {
            continue;
        };
        let mut keys = [0; 4096];
        let mut value = [0; 4096];
        let length = rustix::fs::llistxattr(&path, &mut keys).unwrap();
        let xattrs: BTreeMap<_, _> = (keys[..length]
            .split(|byte| *byte == 0)
            .filter(|key| !key.is_empty()))
        .map(|key| {
            (
                String::from_utf8_lossy(key),
                rustix::fs::lgetxattr(&path, key, &mut value)
                    .map(|length| value[..length].to_vec()),
            )
        })
        .collect();
        let content = if meta.is_file() {
            digest_of(&fs::read(&path).unwrap())
        } else {
            format!("{:?}", fs::read_link(&path).ok())
        };
        let time = (meta.mtime() <= TIME as i64).then_some((meta.mtime(), meta.mtime_nsec()));
        let group = (!meta.is_dir()).then(|| {
            first_names
                .entry((meta.dev(), meta.ino()))
                .or_insert(name.clone())
                .clone()
        });
        all.insert(
            name,
            format!(
                "{:o} {}:{} {time:?} {} {content} {xattrs:?} {group:?}",
                meta.mode(),
                meta.uid(),
                meta.gid(),
                meta.rdev()
            ),
        );
        if meta.is_dir() {
            let mut children: Vec<PathBuf> = fs::read_dir(&path)
                .unwrap()
                .map(|entry| entry.unwrap().path())
                .collect();
            children.sort();
            pending.extend(children);
        }
    }
    all
}

fn mounted(namespace: &str, name: &str) -> BTreeMap<PathBuf, String> {
    let root = lab::path("mounted");
    sh(&format!(
        "mkdir -p {root}; ctr -n {namespace} images mount {name} {root}"
    ));
    let tree = describe(Path::new(&root));
    sh(&format!("ctr -n {namespace} images unmount --rm {root}"));
    tree
}

/// Returns what `pull` said, or `None` where containerd itself cannot unpack the image.
fn compare(name: &str) -> Option<String> {
    let theirs = shell(&format!("ctr -n reference images pull --plain-http {name}"));
    if theirs.code != 0 {
        println!("containerd refuses {name}: {}", theirs.err.trim());
        return None;
    }
    let said = pull(name).exits(0).out;
    let ours = mounted("k8s.io", name);
    let theirs = mounted("reference", name);
    let differing: Vec<_> = ours
        .keys()
        .chain(theirs.keys())
        .filter(|path| ours.get(*path) != theirs.get(*path))
        .collect();
    let shown: Vec<_> = differing
        .iter()
        .take(3)
        .map(|path| (path, ours.get(*path), theirs.get(*path)))
        .collect();
    assert!(differing.is_empty(), "{said}{shown:#?}");
    Some(said)
}

#[test]
fn generated_stacks_unpack_as_containerd_unpacks_them() {
    on_every_containerd("runtime", || {
        let registry = Registry::start();
        let first = setting("SEED", 0);
        let stack = |seed: u64| {
            let mut rng = Rng::with_seed(seed);
            let mut layers: Vec<Layer> = (0..rng.usize(1..5)).map(|_| layer(&mut rng)).collect();
            layers.extend((rng.u8(..4) == 0).then(|| layers[0].clone()));
            layers.extend((rng.u8(..4) == 0).then(|| Layer::new(b"", "+gzip", gzip(b""))));
            compare(&registry.add(&format!("s{seed}"), &Image::new(&layers)))
        };
        let said: Vec<String> = (first..first + STACKS).filter_map(stack).collect();
        let staged = said.iter().filter(|line| line.contains("staged")).count();
        let is_expected = |line: &String| {
            line.contains("staged") || line.contains("an opaque marker in the first layer")
        };
        println!("{staged} of {} were staged", said.len());
        assert!(
            staged as u64 > STACKS * 2 / 3 && said.iter().all(is_expected),
            "{said:#?}"
        );

        // A sparse file is left to containerd.
        let sparse = lab::path("sparse");
        sh(&format!(
            "mkdir {sparse}; cd {sparse}; truncate -s 9M holes; echo end >>holes; tar --sparse --format=pax --mtime=@1 -cf ../sparse.tar holes"
        ));
        let bytes = fs::read(format!("{sparse}.tar")).unwrap();
        let said = compare(&registry.add(
            "sparse",
            &Image::new(&[Layer::new(&bytes, "+gzip", gzip(&bytes))]),
        ));
        assert!(said.unwrap().contains("sparse file"));
    });
}

#[test]
fn a_deleted_file_stays_deleted_and_missing_parents_take_after_the_layer_below() {
    cluster(&[RUNTIME], || {
        let lower = Tar::default()
            .other(EntryType::Directory, 0o1777, "tmp", "")
            .file("etc/secret", b"x")
            .file("old/file", b"x");
        let upper = Tar::default()
            .file("etc/.wh.secret", b"")
            .file("tmp/new/file", b"x")
            .file("old/new", b"")
            .file("old/.wh..wh..opq", b"");
        let name = Image::new(&[lower.gzip(), upper.gzip()]).push("parents:1");
        pull(&name).exits(0).says("staged");
        assert_eq!(
            inside(&name, "echo $(ls etc) $(ls old) $(stat -c %a tmp tmp/new)"),
            "new 1777 755"
        );
    });
}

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
