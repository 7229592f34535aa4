//! The volumes of a container that has not started, as the daemon sees them now.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
    sync::Arc,
};

use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags, StatVfsMountFlags};

use crate::{
    layer::{
        keep::TEXT_SIZE,
        meta::{ACCESS_ACL, Kind, Meta},
        program::Program,
    },
    node::{
        containerd::{
            Containerd,
            container::{Details, Exit},
        },
        disk::{self, Folder, Inode},
    },
    path,
    rootfs::view::{Stat, Unreadable, View},
    start::{Purpose, Source, UNKNOWN_ID, Volume, Workload},
};

const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Gives each bind mount of `workload` the files that it would hold.
pub(super) fn attach(containerd: &Containerd, details: &Details, workload: &mut Workload) {
    // Only the daemon's own mount namespace is sure to show what kubelet has mounted.
    let Some(root) = containerd.process.as_ref().and_then(|process| process.view()) else { return };
    let owners_are_known = containerd.idmap.is_none() && !details.remapped;
    for (index, source) in &details.binds {
        let mount = &mut workload.mounts[*index];
        let Ok(volume) = NodeVolume::open(&root.0, source, owners_are_known) else { continue };
        // Whether a bind mount keeps noexec depends on runc's version, so only a failure shows it.
        mount.no_exec |= details.exit == Exit::Failed && volume.is_on_noexec();
        mount.purpose =
            if mount.destination == TOKEN_PATH { Purpose::Token } else { Purpose::Volume };
        mount.source = Source::Known(Volume::on_node(volume));
    }
}

/// A directory or a single file. A container can write to it, so no link in it is followed.
struct NodeVolume {
    top: Arc<OwnedFd>,
    owners_are_known: bool,
}

impl NodeVolume {
    fn open(root: &Path, source: &Path, owners_are_known: bool) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let root = fs::open(root, flags | OFlags::DIRECTORY, Mode::empty())?;
        let top = fs::openat2(root, source, flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
        Ok(Self { top: top.into(), owners_are_known })
    }

    fn is_on_noexec(&self) -> bool {
        fs::fstatvfs(&self.top)
            .is_ok_and(|filesystem| filesystem.f_flag.contains(StatVfsMountFlags::NOEXEC))
    }

    fn directory(&self, path: &[u8]) -> io::Result<OwnedFd> {
        Folder::Detached(self.top.clone()).open(path)
    }

    fn file(&self, path: &[u8]) -> io::Result<(File, Inode)> {
        if !path.is_empty() {
            let (parent, name) = path::split(path);
            return disk::open_file(self.directory(parent)?, name);
        }
        let inode = Inode::of(&self.top)?;
        if inode.kind != Kind::File {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Ok((File::open(format!("/proc/self/fd/{}", self.top.as_raw_fd()))?, inode))
    }

    fn inspect(&self, path: &[u8]) -> io::Result<Option<Stat>> {
        let (parent, name) = path::split(path);
        let found = if path.is_empty() {
            Some(Inode::of(&self.top)?)
        } else {
            Inode::at(self.directory(parent)?, name)?
        };
        let Some(inode) = found else { return Ok(None) };
        let (mut link, mut acl) = (Vec::new(), None);
        match inode.kind {
            Kind::Symlink => link = disk::link_target(self.directory(parent)?, name)?,
            Kind::Directory => acl = disk::xattr(self.directory(path)?, ACCESS_ACL)?,
            Kind::File => acl = disk::xattr(self.file(path)?.0, ACCESS_ACL)?,
            _ => {}
        }
        let (uid, gid) =
            if self.owners_are_known { (inode.uid, inode.gid) } else { (UNKNOWN_ID, UNKNOWN_ID) };
        let xattrs = acl.into_iter().map(|acl| (ACCESS_ACL.into(), acl)).collect();
        Ok(Some(Stat { kind: inode.kind, meta: Meta { mode: inode.mode, uid, gid, xattrs }, link }))
    }
}

fn unreadable(error: io::Error) -> Unreadable {
    Unreadable::new(error.to_string())
}

impl View for NodeVolume {
    fn stat(&self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        self.inspect(path).map_err(unreadable)
    }

    fn program(&self, path: &[u8]) -> Result<Arc<Program>, Unreadable> {
        let (file, inode) = self.file(path).map_err(unreadable)?;
        Program::read(&file, inode.size).map(Arc::new).map_err(unreadable)
    }

    fn text(&self, path: &[u8]) -> Result<Arc<[u8]>, Unreadable> {
        let (file, inode) = self.file(path).map_err(unreadable)?;
        let mut bytes = Vec::new();
        file.take(inode.size.min(TEXT_SIZE)).read_to_end(&mut bytes).map_err(unreadable)?;
        // Any other file may be a secret, whose words a finding would show as commands.
        let is_script = bytes.starts_with(b"#!") || path.ends_with(b".sh");
        if !is_script || inode.size > TEXT_SIZE {
            return Err(Unreadable::new("it is not a script"));
        }
        Ok(bytes.into())
    }

    fn changed_at(&self, path: &[u8]) -> Option<i128> {
        let (parent, name) = path::split(path);
        let stat = match path {
            [] => fs::fstat(&self.top),
            _ => fs::statat(self.directory(parent).ok()?, name, AtFlags::SYMLINK_NOFOLLOW),
        };
        Some(disk::change_time(&stat.ok()?))
    }
}
