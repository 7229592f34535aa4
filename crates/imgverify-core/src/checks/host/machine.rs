//! Reads the kernel's settings and the store's filesystems.

use std::{os::unix::fs::MetadataExt, path::Path};

use imgverify_engine::fs::host::Host;
use imgverify_start::Handler;
use rustix::fs;

use super::findings::{CgroupLevel, HostProblem};
use crate::host::{
    process::Process,
    space::{Amount, Space},
};

/// kubelet's default `imageGCHighThresholdPercent`.
const FULL_PERCENT: u64 = 85;
const CGROUPS: &str = "/sys/fs/cgroup";
/// The cgroup v2 controllers without which kubelet or k3s does not start.
pub(super) const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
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

pub(super) fn binfmt_handlers(host: &Host) -> Vec<Handler> {
    binfmt_entries(host).iter().filter_map(|entry| Handler::parse(entry)).collect()
}

pub(crate) fn binfmt_entries(host: &Host) -> Vec<String> {
    let folder = "/proc/sys/fs/binfmt_misc";
    let status = host.read(format!("{folder}/status")).unwrap_or_default();
    if status.trim() != "enabled" {
        return Vec::new();
    }
    host.list(folder).iter().filter_map(|entry| host.read(entry)).collect()
}

/// `rootless_root` is the store of a rootless daemon, whose owner's delegated group counts.
pub(super) fn cgroup_controllers(
    host: &Host,
    daemon_is_running: bool,
    rootless_root: Option<&Path>,
) -> Option<HostProblem> {
    // Only cgroup v2 has this file.
    let available = format!("{CGROUPS}/cgroup.controllers");
    host.read(&available)?;
    if let Some(problem) = absent_controllers(host, CgroupLevel::Kernel, available) {
        return Some(problem);
    }
    // systemd enables a controller only once a unit that needs it has started.
    if !daemon_is_running {
        return None;
    }
    let enabled = format!("{CGROUPS}/cgroup.subtree_control");
    if let Some(problem) = absent_controllers(host, CgroupLevel::Systemd, enabled) {
        return Some(problem);
    }

    let owner = rootless_root?.metadata().ok()?.uid();
    // From inside its user namespace the owner is 0, and its own map says who that is outside.
    let user =
        Process::own().id_maps().and_then(|(users, _)| users.outward(owner)).unwrap_or(owner);
    let delegated =
        format!("{CGROUPS}/user.slice/user-{user}.slice/user@{user}.service/cgroup.controllers");
    absent_controllers(host, CgroupLevel::User, delegated)
}

/// The problem, if the list in `file` lacks a controller.
fn absent_controllers(host: &Host, level: CgroupLevel, file: String) -> Option<HostProblem> {
    let present = host.read(&file)?;
    let mut absent = CONTROLLERS.to_vec();
    absent.retain(|needed| !present.split_whitespace().any(|own| own == *needed));
    if absent.is_empty() {
        return None;
    }
    Some(HostProblem::Controllers { level, file, present: present.trim().into(), absent })
}

/// For the folder of an overlayfs snapshotter.
pub(super) fn backing_filesystem(folder: &Path) -> Option<HostProblem> {
    // The width of this field differs between architectures.
    #[allow(clippy::unnecessary_cast)]
    let kind = fs::statfs(folder).ok()?.f_type as u32;
    let name = match UNFIT.iter().find(|(magic, _)| *magic == kind) {
        Some((_, name)) => name,
        None if lacks_d_type(folder) => "a filesystem without d_type, such as xfs with ftype=0",
        None => return None,
    };
    Some(HostProblem::UnfitFilesystem { folder: folder.into(), name })
}

fn lacks_d_type(folder: &Path) -> bool {
    let opened = fs::open(folder, fs::OFlags::DIRECTORY | fs::OFlags::CLOEXEC, fs::Mode::empty());
    let Ok(entries) = opened.and_then(fs::Dir::new) else { return false };
    entries.map_while(Result::ok).any(|entry| entry.file_type() == fs::FileType::Unknown)
}

pub(crate) fn disk_low(folder: &Path) -> Option<HostProblem> {
    let space = Space::of(folder)?;
    let is_low = is_low(space.bytes) || is_low(space.inodes);
    is_low.then(|| HostProblem::DiskLow { folder: folder.into(), space })
}

pub(crate) fn is_low(amount: Amount) -> bool {
    amount.percent_used() >= FULL_PERCENT
}
