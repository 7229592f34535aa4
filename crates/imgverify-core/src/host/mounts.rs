//! Which file a path leads to in a process's mount namespace. `mountinfo` tells that to anyone,
//! while `/proc/PID/root` needs the right to trace the process.

use std::{
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use bstr::ByteSlice;

use super::process::Process;

pub(crate) struct Mounts(Vec<Mount>);

struct Mount {
    device: Vec<u8>,
    /// The folder of the filesystem that is mounted.
    root: PathBuf,
    point: PathBuf,
}

impl Mounts {
    pub(crate) fn of(process: &Process) -> Option<Self> {
        let table = fs::read(process.folder.join("mountinfo")).ok()?;
        let mut mounts = Vec::new();
        for line in table.lines() {
            if let [_, _, device, root, point, ..] = line.split_str(" ").collect::<Vec<_>>()[..] {
                let (root, point) = (unescape(root), unescape(point));
                mounts.push(Mount { device: device.into(), root, point });
            }
        }
        Some(Self(mounts))
    }

    /// The device that has `path`, and the path on that device. `path` must hold no link.
    pub(crate) fn locate(&self, path: &Path) -> Option<(&[u8], PathBuf)> {
        let above = self.0.iter().filter(|mount| path.starts_with(&mount.point));
        // Of several on one point this gives the last, which covers the others.
        let mount = above.max_by_key(|mount| mount.point.as_os_str().len())?;
        Some((&mount.device, mount.root.join(path.strip_prefix(&mount.point).ok()?)))
    }
}

fn unescape(field: &[u8]) -> PathBuf {
    let plain = field.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\012", "\n");
    OsString::from_vec(plain.replace(r"\134", r"\")).into()
}
