//! The volumes of a container that has not started, as the daemon sees them now.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read},
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
    sync::Arc,
};

use imgverify_engine::{
    fs::{
        disk::{self, Folder, Inode},
        host::Host,
        idmap::UNKNOWN_ID,
        path,
    },
    layer::{
        keep::TEXT_SIZE,
        meta::{ACCESS_ACL, Kind, Meta},
        program::Program,
    },
    rootfs::view::{Stat, Unreadable, View},
};
use imgverify_start::{Purpose, Source, Volume, Workload};
use rustix::fs::{self, AtFlags, Mode, OFlags, StatVfsMountFlags};

use crate::{
    containerd::Containerd,
    host::{mounts::Mounts, process::Process},
    inventory::details::{Details, Exit},
};

const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The runtime mounts these in every container. They are not volumes, and hold no program.
const RUNTIME_FILES: [&str; 5] =
    ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/dev/shm", "/dev/termination-log"];

/// Why a volume was not looked into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unseen {
    /// kubelet's mounts may have gone with the daemon.
    NoDaemon,
    DaemonHidden,
    /// This process does not have it, or has another mount than the daemon at its place.
    OtherMount,
    Absent,
    Unreadable(io::ErrorKind),
}

/// The files that the daemon would mount.
pub(crate) struct Volumes<'a> {
    containerd: &'a Containerd,
    reach: Result<Reach, Unseen>,
}

enum Reach {
    /// The daemon's own root, which is sure to show what kubelet has mounted.
    Daemon(Host),
    /// The host's root, which serves where it has the same mounts.
    Host { top: Host, own: Mounts, of_daemon: Mounts },
}

impl<'a> Volumes<'a> {
    pub(crate) fn new(containerd: &'a Containerd) -> Self {
        let through_host = |daemon| {
            let top = Host(containerd.host.0.canonicalize().ok()?);
            Some(Reach::Host {
                top,
                own: Mounts::of(&Process::own())?,
                of_daemon: Mounts::of(daemon)?,
            })
        };
        let reach = match &containerd.process {
            Some(daemon) => {
                let reach = daemon.view().map(Reach::Daemon).or_else(|| through_host(daemon));
                reach.ok_or(Unseen::DaemonHidden)
            }
            None if containerd.daemon.is_some() => Err(Unseen::DaemonHidden),
            None => Err(Unseen::NoDaemon),
        };
        Self { containerd, reach }
    }

    /// Gives each bind mount of `workload` the files that it would hold. Says why some have none.
    pub(crate) fn attach(&self, details: &Details, workload: &mut Workload) -> BTreeSet<Unseen> {
        let owners_are_known = self.containerd.idmap.is_none() && !details.remapped;
        let mut unseen = BTreeSet::new();
        for (index, source) in &details.binds {
            let mount = &mut workload.mounts[*index];
            let volume = match self.open(source) {
                Ok(top) => NodeVolume { top: top.into(), owners_are_known },
                Err(why) => {
                    if !RUNTIME_FILES.contains(&&*mount.destination) {
                        unseen.insert(why);
                    }
                    continue;
                }
            };
            // Whether a bind mount keeps noexec depends on runc's version, so only a failure shows it.
            mount.no_exec |= details.exit == Exit::Failed && volume.is_on_noexec();
            mount.purpose =
                if mount.destination == TOKEN_PATH { Purpose::Token } else { Purpose::Volume };
            mount.source = Source::Known(Volume::on_node(volume));
        }
        unseen
    }

    fn open(&self, source: &Path) -> Result<OwnedFd, Unseen> {
        let reach = self.reach.as_ref().map_err(|why| *why)?;
        let (Reach::Daemon(top) | Reach::Host { top, .. }) = reach;
        let found = top.find(source);
        let inside = found.as_deref().and_then(|found| found.strip_prefix(&top.0).ok());
        let inside = Path::new("/").join(inside.unwrap_or(source));
        if let Reach::Host { own, of_daemon, .. } = reach {
            let here = top.0.join(inside.strip_prefix("/").unwrap_or(&inside));
            if own.locate(&here) != of_daemon.locate(&inside) {
                return Err(Unseen::OtherMount);
            }
        }
        if found.is_none() {
            return Err(Unseen::Absent);
        }
        open_below(&top.0, &inside).map_err(|error| Unseen::Unreadable(error.kind()))
    }
}

/// `path` has had its links resolved. One that is put in it now is not followed.
fn open_below(top: &Path, path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let mut opened = fs::open(top, flags | OFlags::DIRECTORY, Mode::empty())?;
    for name in path::names(path.as_os_str().as_encoded_bytes()) {
        if name == b".." {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        opened = fs::openat(opened, name, flags | OFlags::NOFOLLOW, Mode::empty())?;
    }
    Ok(opened)
}

/// A directory or a single file. A container can write to it, so no link in it is followed.
struct NodeVolume {
    top: Arc<OwnedFd>,
    owners_are_known: bool,
}

impl NodeVolume {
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
