//! The agent's unpacking against containerd's own.

mod harm;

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
