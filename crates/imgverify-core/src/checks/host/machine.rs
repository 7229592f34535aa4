//! Causes on the host that stop pods whose images are intact.

use std::{os::unix::fs::MetadataExt, path::Path};

use imgverify_engine::{
    Code,
    fs::host::Host,
    report::{Draft, text},
};
use imgverify_start::Handler;
use rustix::fs;

use crate::host::process::Process;

/// kubelet's default `imageGCHighThresholdPercent`.
const FULL_PERCENT: u64 = 85;
const CGROUPS: &str = "/sys/fs/cgroup";
/// The cgroup v2 controllers without which kubelet or k3s does not start.
const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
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
    let status = host.read(format!("{folder}/status")).unwrap_or_default();
    if status.trim() != "enabled" {
        return Vec::new();
    }
    host.list(folder).iter().filter_map(|entry| Handler::parse(&host.read(entry)?)).collect()
}

/// `rootless_root` is the store of a rootless daemon, whose owner's delegated group counts.
pub(crate) fn cgroup_controllers(
    host: &Host,
    daemon_is_running: bool,
    rootless_root: Option<&Path>,
) -> Option<Draft> {
    // Only cgroup v2 has this file.
    let available = format!("{CGROUPS}/cgroup.controllers");
    host.read(&available)?;
    let fix =
        "boot with those controllers enabled, as with cgroup_enable=cpuset cgroup_enable=memory";
    if let Some(draft) = absent_controllers(host, &available) {
        return Some(draft.fix(fix));
    }
    // systemd enables a controller only once a unit that needs it has started.
    if !daemon_is_running {
        return None;
    }
    let fix =
        "set Delegate=cpu cpuset io memory pids on the unit that runs kubelet, and restart it";
    if let Some(draft) = absent_controllers(host, &format!("{CGROUPS}/cgroup.subtree_control")) {
        return Some(draft.fix(fix));
    }

    let owner = rootless_root?.metadata().ok()?.uid();
    // From inside its user namespace the owner is 0, and its own map says who that is outside.
    let user =
        Process::own().id_maps().and_then(|(users, _)| users.outward(owner)).unwrap_or(owner);
    let delegated =
        format!("{CGROUPS}/user.slice/user-{user}.slice/user@{user}.service/cgroup.controllers");
    let fix =
        "set Delegate=cpu cpuset io memory pids in a drop-in for user@.service, and log in again";
    Some(absent_controllers(host, &delegated)?.fix(fix))
}

/// The finding, if the list in `file` lacks a controller.
fn absent_controllers(host: &Host, file: &str) -> Option<Draft> {
    let present = host.read(file)?;
    let mut absent = CONTROLLERS.to_vec();
    absent.retain(|needed| !present.split_whitespace().any(|own| own == *needed));
    if absent.is_empty() {
        return None;
    }
    let message =
        format!("kubelet needs cgroup controllers that it cannot use: {}", absent.join(", "));
    let draft = Draft::new(Code::CgroupControllers, message)
        .location(file)
        .expected(CONTROLLERS.join(" "))
        .found(present.trim())
        .symptom("root container [kubepods] doesn't exist");
    Some(draft)
}

/// For the folder of an overlayfs snapshotter.
pub(crate) fn backing_filesystem(folder: &Path) -> Option<Draft> {
    // The width of this field differs between architectures.
    #[allow(clippy::unnecessary_cast)]
    let kind = fs::statfs(folder).ok()?.f_type as u32;
    let name = match UNFIT.iter().find(|(magic, _)| *magic == kind) {
        Some((_, name)) => name,
        None if lacks_d_type(folder) => "a filesystem without d_type, such as xfs with ftype=0",
        None => return None,
    };
    let draft =
        Draft::new(Code::BackingFilesystem, format!("the overlayfs snapshots are on {name}"))
            .location(folder.display())
            .symptom("filesystem not supported as upperdir")
            .fix("move the store to ext4, xfs or btrfs, or use the native snapshotter");
    Some(draft)
}

fn lacks_d_type(folder: &Path) -> bool {
    let opened = fs::open(folder, fs::OFlags::DIRECTORY | fs::OFlags::CLOEXEC, fs::Mode::empty());
    let Ok(entries) = opened.and_then(fs::Dir::new) else { return false };
    entries.map_while(Result::ok).any(|entry| entry.file_type() == fs::FileType::Unknown)
}

pub(crate) fn disk_low(folder: &Path, runs_kubernetes: bool) -> Option<Draft> {
    let space = fs::statvfs(folder).ok()?;
    let mut used = Vec::new();
    let mut free = Vec::new();
    // As kubelet counts: blocks that are reserved for root are not free.
    if let Some(percent @ FULL_PERCENT..) = percent_used(space.f_bavail, space.f_blocks) {
        used.push(format!("{percent}% of its bytes"));
        free.push(text::size(space.f_bavail.saturating_mul(space.f_frsize)));
    }
    if let Some(percent @ FULL_PERCENT..) = percent_used(space.f_favail, space.f_files) {
        used.push(format!("{percent}% of its inodes"));
        free.push(text::count(space.f_favail, "inode"));
    }
    if used.is_empty() {
        return None;
    }
    let fix = if runs_kubernetes {
        "free space: from 85% kubelet deletes unused images, which an air-gapped node cannot pull again"
    } else {
        "free space: a pull or a container fails when none is left"
    };
    let message = format!("the store's filesystem has used {}", used.join(" and "));
    let draft = Draft::new(Code::DiskLow, message)
        .location(folder.display())
        .found(format!("{} free", text::some_of(free, 2)))
        .fix(fix);
    Some(draft)
}

/// Nothing for a filesystem that has no fixed number of them.
fn percent_used(free: u64, all: u64) -> Option<u64> {
    let percent_free = (u128::from(free) * 100).checked_div(all.into())?;
    Some(100u64.saturating_sub(percent_free as u64))
}
