//! Directories that a layer uses without describing. They take after the nearest lower layer that has them,
//! which is the one thing that a layer needs from those below, so it is settled just before the commit.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, Gid, Mode, OFlags, ResolveFlags, Stat, Uid, XattrFlags},
    io::Errno,
};

use super::{entries::invalid, metadata::is_trusted, tree::open_beneath};

/// The kernel's limit on one attribute, and on the list of them.
const XATTR_MAX: usize = 64 << 10;

struct Folder {
    /// An entry came for it after all, so only the lower layer's extended attributes remain.
    is_described: bool,
    /// It was made while its parent still stood in for a lower directory.
    is_under_implicit: bool,
    /// The group that a setgid directory hands down.
    handed_down: Option<u32>,
}

fn handed_down(stat: &Stat) -> Option<u32> {
    Mode::from_raw_mode(stat.st_mode).contains(Mode::SGID).then_some(stat.st_gid)
}

/// In order of path, so parents come first.
#[derive(Default)]
pub struct Implicit(BTreeMap<PathBuf, Folder>);

impl Implicit {
    pub(super) fn add(&mut self, path: &Path, stat: &Stat) {
        let parent = path.parent().and_then(|parent| self.0.get(parent));
        let is_under_implicit = parent.is_some_and(|parent| !parent.is_described);
        self.0
            .insert(path.to_owned(), Folder { is_described: false, is_under_implicit, handed_down: handed_down(stat) });
    }

    pub(super) fn describe(&mut self, path: &Path) {
        if let Some(folder) = self.0.get_mut(path) {
            folder.is_described = true;
        }
    }

    pub(super) fn forget(&mut self, removed: &Path) {
        let below =
            self.0.range(removed.to_owned()..).map(|(path, _)| path).take_while(|path| path.starts_with(removed));
        for path in below.cloned().collect::<Vec<_>>() {
            self.0.remove(&path);
        }
    }

    /// `lowers` are the directories of the layers below, nearest first.
    pub fn settle(self, root: &Path, lowers: &[PathBuf]) -> io::Result<()> {
        let root = File::open(root)?;
        let lowers = lowers.iter().map(File::open).collect::<io::Result<Vec<_>>>()?;
        let mut groups: BTreeMap<&Path, Option<u32>> = BTreeMap::new();
        for (path, folder) in &self.0 {
            let own = open_beneath(&root, path)?;
            let model = nearest(&lowers, path)?;
            let (uid, gid, mode, group) = match &model {
                Some(model) => fs::fstat(model).map(|it| (it.st_uid, it.st_gid, it.st_mode, handed_down(&it)))?,
                None => {
                    let parents =
                        path.parent().and_then(|parent| groups.get(parent)).filter(|_| folder.is_under_implicit);
                    let group = parents.copied().unwrap_or(folder.handed_down);
                    (0, group.unwrap_or(0), if group.is_some() { 0o2755 } else { 0o755 }, group)
                }
            };
            groups.insert(path, group);
            if !folder.is_described && (model.is_some() || group != folder.handed_down) {
                fs::fchown(&own, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
                fs::fchmod(&own, Mode::from_raw_mode(mode))?;
            }
            model.map_or(Ok(()), |model| copy_xattrs(&model, &own))?;
        }
        Ok(())
    }
}

/// The search ends at a layer that has something else there.
fn nearest(lowers: &[File], path: &Path) -> io::Result<Option<OwnedFd>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    for lower in lowers {
        // The kernel asks for another try when a rename anywhere races with a `..` in a link.
        let tries = std::iter::repeat_with(|| fs::openat2(lower, path, flags, Mode::empty(), ResolveFlags::IN_ROOT));
        match tries.take(100).find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN)) {
            Err(Errno::NOENT) => {}
            Err(Errno::NOTDIR) => break,
            opened => return Ok(Some(opened?)),
        }
    }
    Ok(None)
}

fn copy_xattrs(from: &OwnedFd, to: &OwnedFd) -> io::Result<()> {
    let mut names = Vec::with_capacity(XATTR_MAX);
    match fs::flistxattr(from, rustix::buffer::spare_capacity(&mut names)) {
        Err(Errno::NOTSUP) => return Ok(()),
        listed => listed?,
    };
    for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty() && !is_trusted(name)) {
        if name.starts_with(b"system.posix_acl") {
            return Err(invalid("a lower directory has an ACL, which this layer's files would have inherited"));
        }
        let mut value = Vec::with_capacity(XATTR_MAX);
        fs::fgetxattr(from, name, rustix::buffer::spare_capacity(&mut value))?;
        match fs::fsetxattr(to, name, &value, XattrFlags::CREATE) {
            Err(Errno::EXIST | Errno::NOTSUP) => {}
            set => set?,
        }
    }
    Ok(())
}
