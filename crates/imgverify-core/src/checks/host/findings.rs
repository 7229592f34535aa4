//! What is wrong with the machine around containerd.

use std::path::{Path, PathBuf};

use imgverify_engine::{
    Code, Severity,
    fs::host::Unread,
    report::{Draft, command::Command, text},
    source::{self, Damage},
};

use super::{
    machine::{CONTROLLERS, is_low},
    selinux::Mislabelled,
};
use crate::{containerd::docker::ClassicStore, host::space::Space, inventory::Inventory};

/// An XFS on which no file can be made can still show this much as free.
const UNUSABLE_BYTES: u64 = 256 << 10;

#[derive(Clone, Debug)]
pub enum HostProblem {
    /// Docker has its images outside containerd. Beside images that were checked, that is a note.
    ClassicDocker {
        store: ClassicStore,
        checked_others: bool,
    },
    /// A file of one of Docker's containers cannot be decoded.
    UnreadContainer(PathBuf),
    UnreadConfig(Unread),
    /// A file that may name another store. It is harmless if that one would not have been chosen.
    UnreadSettings {
        file: Unread,
        is_harmless: bool,
    },
    /// The list of cgroup controllers in `file` lacks some.
    Controllers {
        level: CgroupLevel,
        file: String,
        present: String,
        absent: Vec<&'static str>,
    },
    /// overlayfs refuses the filesystem of `folder`.
    UnfitFilesystem {
        folder: PathBuf,
        name: &'static str,
    },
    DiskLow {
        folder: PathBuf,
        space: Space,
    },
    /// Files with one wrong SELinux type, where the first lies, and the types that would do.
    Mislabelled {
        files: Mislabelled,
        location: String,
        expected: Vec<String>,
    },
    /// With the reason.
    LabelsUnchecked(String),
    /// Damage to an archive that the node imports.
    Archive(Damage),
}

/// Who withholds a cgroup controller.
#[derive(Clone, Copy, Debug)]
pub enum CgroupLevel {
    Kernel,
    Systemd,
    /// The systemd of a rootless daemon's user.
    User,
}

impl HostProblem {
    pub(crate) fn word(&self, inventory: &Inventory) -> Draft {
        let unverified = |message| Draft::new(Code::Unverified, message);
        match self {
            Self::ClassicDocker { store, checked_others } => {
                let draft = unverified(store.message())
                    .location(store.folder.display())
                    .fix(ClassicStore::FIX);
                if *checked_others { draft.severity(Severity::Note) } else { draft }
            }
            Self::UnreadContainer(file) => word_unread_container(file),
            Self::UnreadConfig(file) => {
                word_unread(file, "containerd's config was not read in full")
                    .symptom("containerd does not start with a config that it cannot load")
            }
            Self::UnreadSettings { file, is_harmless } => {
                let draft = word_unread(file, "a file that may name another store was not read");
                if *is_harmless { draft.severity(Severity::Note) } else { draft }
            }
            Self::Controllers { level, file, present, absent } => {
                word_controllers(*level, absent).location(file).found(present)
            }
            Self::UnfitFilesystem { folder, name } => Draft::new(
                Code::BackingFilesystem,
                format!("the overlayfs snapshots are on {name}"),
            )
            .location(folder.display())
            .symptom("filesystem not supported as upperdir")
            .fix("move the store to ext4, xfs or btrfs, or use the native snapshotter"),
            Self::DiskLow { folder, space } => {
                word_disk_low(inventory, space).location(folder.display())
            }
            Self::Mislabelled { files, location, expected } => {
                word_mislabelled(inventory, files, expected).location(location)
            }
            Self::LabelsUnchecked(reason) => {
                unverified(format!("SELinux labels were not checked: {reason}"))
                    .severity(Severity::Note)
            }
            Self::Archive(damage) => source::word_damage(damage),
        }
    }
}

fn word_unread_container(file: &Path) -> Draft {
    let message = format!("a container was not checked: {} cannot be decoded", file.display());
    Draft::new(Code::Unverified, message)
        .location(file.display())
        .symptom("failed to load container")
        .fix("restore the file from a backup; the container's own files are still in its snapshot")
}

fn word_unread(file: &Unread, what: &str) -> Draft {
    Draft::new(Code::Unverified, format!("{what}: {}", file.path.display()))
        .cause(&file.why)
        .location(file.path.display())
        .fix("mend the file before the next restart; until then, name the store with --root or --address")
}

fn word_controllers(level: CgroupLevel, absent: &[&str]) -> Draft {
    let fix = match level {
        CgroupLevel::Kernel => {
            "boot with those controllers enabled, as with cgroup_enable=cpuset cgroup_enable=memory"
        }
        CgroupLevel::Systemd => {
            "set Delegate=cpu cpuset io memory pids on the unit that runs kubelet, and restart it"
        }
        CgroupLevel::User => {
            "set Delegate=cpu cpuset io memory pids in a drop-in for user@.service, and log in again"
        }
    };
    let message =
        format!("kubelet needs cgroup controllers that it cannot use: {}", absent.join(", "));
    Draft::new(Code::CgroupControllers, message)
        .expected(CONTROLLERS.join(" "))
        .symptom("root container [kubepods] doesn't exist")
        .fix(fix)
}

fn word_disk_low(inventory: &Inventory, space: &Space) -> Draft {
    let (mut used, mut free) = (Vec::new(), Vec::new());
    if is_low(space.bytes) {
        used.push(format!("{}% of its bytes", space.bytes.percent_used()));
        free.push(text::size(space.bytes.free));
    }
    if is_low(space.inodes) {
        used.push(format!("{}% of its inodes", space.inodes.percent_used()));
        free.push(text::count(space.inodes.free, "inode"));
    }
    let message = format!("the store's filesystem has used {}", used.join(" and "));
    let draft = Draft::new(Code::DiskLow, message)
        .found(format!("{} free", text::some_of(free, 2)))
        .fix(inventory.runtime.invocation.reclaim());
    if space.is_below(UNUSABLE_BYTES, 1) {
        draft.severity(Severity::Error).symptom("no space left on device")
    } else if inventory.runtime.runs_kubernetes {
        draft.symptom(
            "the kubelet deletes unused images, which an air-gapped node cannot pull again",
        )
    } else {
        draft
    }
}

fn word_mislabelled(inventory: &Inventory, files: &Mislabelled, expected: &[String]) -> Draft {
    let (count, found) = (text::count(files.count, "snapshot file"), &files.selinux_type);
    let message =
        format!("SELinux is enforcing, and containers cannot use {count} labelled {found}");
    let relabel = Command::new("restorecon -R").path(&inventory.runtime.root);
    let fix = format!(
        "{relabel}; if that changes nothing, first install the k3s-selinux, rke2-selinux or container-selinux policy"
    );
    let mut draft = Draft::new(Code::SelinuxLabel, message)
        .found(found)
        .symptom("permission denied, or executable file not found in $PATH")
        .fix(fix);
    if !expected.is_empty() {
        draft = draft.expected(expected.join(" or "));
    }
    if files.count == 1 { draft.path(&files.first_path) } else { draft }
}
