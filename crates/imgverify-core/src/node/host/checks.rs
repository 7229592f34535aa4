//! Causes on the host that stop pods whose images are intact.

use std::{os::unix::fs::MetadataExt, path::Path};

use rustix::fs;

use super::Host;
use crate::{
    Code,
    node::disk::{self, Folder},
    report::Draft,
    start::Handler,
    text,
};

/// kubelet's default `imageGCHighThresholdPercent`.
const FULL_PERCENT: u64 = 85;
/// The cgroup v2 controllers without which kubelet or k3s does not start.
const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
const CONTAINER_TYPES: [&str; 4] =
    ["container_file_t", "container_ro_file_t", "container_share_t", "svirt_sandbox_file_t"];
/// By `statfs` type, the filesystems that overlayfs refuses as an upper directory.
const UNFIT: [(u32, &str); 9] = [
    (0x6969, "NFS"),
    (0xFF53_4D42, "CIFS"),
    (0xFE53_4D42, "SMB"),
    (0x0102_1997, "9p"),
    (0x794C_7630, "overlayfs"),
    (0x6175_6673, "aufs"),
    (0xF15F, "eCryptfs"),
    (0x4D44, "FAT"),
    (0x2011_BAB0, "exFAT"),
];

pub(crate) fn binfmt_handlers(host: &Host) -> Vec<Handler> {
    let folder = "/proc/sys/fs/binfmt_misc";
    let enabled =
        host.read(format!("{folder}/status")).is_some_and(|status| status.trim() == "enabled");
    host.list(folder)
        .iter()
        .filter(|_| enabled)
        .filter_map(|entry| Handler::parse(&host.read(entry)?))
        .collect()
}

pub(crate) fn selinux_enforcing(host: &Host) -> bool {
    host.read("/sys/fs/selinux/enforce").is_some_and(|mode| mode.trim() == "1")
}

/// The SELinux type of a snapshot's files, if it is not one that containers may read.
pub(crate) fn wrong_selinux_type(snapshot: &Folder) -> Option<String> {
    let top = snapshot.open(b"").ok()?;
    let open = |name: &[u8]| {
        snapshot
            .open(&crate::path::join(b"", name))
            .or_else(|_| disk::open_file(&top, name).map(|(file, _)| file.into()))
    };
    let children = disk::names(&top).ok()?.into_iter().filter_map(|name| open(&name).ok()).take(8);
    let labels = children
        .chain(top.try_clone())
        .filter_map(|file| disk::xattr(file, b"security.selinux").ok()?);
    let mut types = labels
        .filter_map(|label| Some(String::from_utf8_lossy(&label).split(':').nth(2)?.to_owned()));
    types.find(|own| !CONTAINER_TYPES.contains(&&**own))
}

/// `rootless_root` is the store of a rootless daemon, whose owner's delegated group counts.
pub(crate) fn cgroup_controllers(host: &Host, rootless_root: Option<&Path>) -> Option<Draft> {
    let top = "/sys/fs/cgroup";
    // Only cgroup v2 has this file.
    host.read(format!("{top}/cgroup.controllers"))?;
    let mut files =
        vec![format!("{top}/cgroup.controllers"), format!("{top}/cgroup.subtree_control")];
    if let Some(owner) = rootless_root.and_then(|root| root.metadata().ok()).map(|root| root.uid())
    {
        // From inside its user namespace the owner is 0, and its own map says who that is outside.
        let outside = super::process::Process::own()
            .id_maps()
            .and_then(|(users, _)| users.outward(owner))
            .unwrap_or(owner);
        files.push(format!(
            "{top}/user.slice/user-{outside}.slice/user@{outside}.service/cgroup.controllers"
        ));
    }
    files.iter().enumerate().find_map(|(index, file)| {
        let present = host.read(file)?;
        let absent: Vec<_> = CONTROLLERS.into_iter().filter(|needed| !present.split_whitespace().any(|own| own == *needed)).collect();
        let fix = match index {
            0 => "boot with those controllers enabled, as with cgroup_enable=cpuset cgroup_enable=memory",
            1 => "set Delegate=cpu cpuset io memory pids on the unit that runs kubelet, and restart it",
            _ => "set Delegate=cpu cpuset io memory pids in a drop-in for user@.service, and log in again",
        };
        let draft = Draft::new(Code::CgroupControllers, format!("kubelet needs cgroup controllers that it cannot use: {}", absent.join(", ")));
        let draft = draft.location(file).expected(CONTROLLERS.join(" ")).found(present.trim());
        (!absent.is_empty()).then(|| draft.symptom("root container [kubepods] doesn't exist").fix(fix))
    })
}

/// For the folder of an overlayfs snapshotter.
pub(crate) fn backing_filesystem(folder: &Path) -> Option<Draft> {
    let kind = fs::statfs(folder).ok()?.f_type as u32;
    let untyped = || {
        let mut entries =
            fs::Dir::new(fs::open(folder, fs::OFlags::DIRECTORY, fs::Mode::empty()).ok()?)
                .ok()?
                .flatten();
        let untyped = entries.any(|entry| entry.file_type() == fs::FileType::Unknown);
        untyped.then_some("a filesystem without d_type, such as xfs with ftype=0")
    };
    let name =
        UNFIT.iter().find(|(magic, _)| *magic == kind).map(|(_, name)| *name).or_else(untyped)?;
    let draft =
        Draft::new(Code::BackingFilesystem, format!("the overlayfs snapshots are on {name}"))
            .location(folder.display());
    Some(
        draft
            .symptom("filesystem not supported as upperdir")
            .fix("move the store to ext4, xfs or btrfs, or use the native snapshotter"),
    )
}

pub(crate) fn disk_low(folder: &Path) -> Option<Draft> {
    let space = fs::statvfs(folder).ok()?;
    // As kubelet counts: blocks that are reserved for root are not free.
    let percent = |free: u64, all: u64| {
        (u128::from(free) * 100)
            .checked_div(all.into())
            .map_or(0, |free| 100u64.saturating_sub(free as u64))
    };
    let bytes = (
        percent(space.f_bavail, space.f_blocks),
        "bytes",
        text::size(space.f_bavail.saturating_mul(space.f_frsize)),
    );
    let inodes =
        (percent(space.f_favail, space.f_files), "inodes", text::count(space.f_favail, "inode"));
    let full: Vec<_> =
        [bytes, inodes].into_iter().filter(|(used, ..)| *used >= FULL_PERCENT).collect();
    let used = full
        .iter()
        .map(|(used, what, _)| format!("{used}% of its {what}"))
        .collect::<Vec<_>>()
        .join(" and ");
    (!full.is_empty()).then(|| {
        Draft::new(Code::DiskLow, format!("the store's filesystem has used {used}"))
            .location(folder.display())
            .found(format!("{} free", text::some_of(full.iter().map(|(.., free)| free), 2)))
            .fix("free space: from 85% kubelet deletes unused images, which an air-gapped node cannot pull again")
    })
}
