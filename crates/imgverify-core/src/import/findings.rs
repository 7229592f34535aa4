//! What speaks against an import on this node.

use std::path::{Path, PathBuf};

use imgverify_engine::{
    Code, Severity,
    fs::host::Unread,
    report::{Draft, text},
};

use super::{Site, filesystem::Cost};
use crate::{containerd::thresholds::Passed, host::space::Space};

/// How many images a sentence names. The command names them all.
const NAMED: usize = 20;

pub(super) enum ImportProblem {
    NoRoom {
        folder: PathBuf,
        space: Space,
        needed: Cost,
    },
    /// `space` is what the import leaves. With no kubelet, nothing is passed or at risk.
    Fills {
        folder: PathBuf,
        space: Space,
        passed: Vec<Passed>,
        at_risk: Vec<String>,
    },
    ThresholdsUnread(Unread),
    /// A stopped rootless daemon has no id map to read.
    IdsUnknown,
}

impl ImportProblem {
    pub(super) fn word(&self, site: &Site) -> Draft {
        let note = |message: &str| Draft::new(Code::Unverified, message).severity(Severity::Note);
        match self {
            Self::NoRoom { folder, space, needed } => word_no_room(site, folder, space, *needed),
            Self::Fills { folder, space, passed, at_risk } => {
                word_threshold(site, space, passed, at_risk).location(folder.display())
            }
            Self::ThresholdsUnread(file) => {
                note("some of the kubelet's thresholds were not read, so its defaults are assumed")
                    .location(file.path.display())
                    .cause(&file.why)
            }
            Self::IdsUnknown => {
                note("the ids of this rootless node are not known while it is stopped")
                    .fix("start its containerd, or give --subids")
            }
        }
    }
}

fn word_no_room(site: &Site, folder: &Path, space: &Space, needed: Cost) -> Draft {
    let (needed, free) = if space.bytes.is_below(needed.bytes) {
        (text::size(needed.bytes), text::size(space.bytes.free))
    } else {
        (text::count(needed.inodes, "inode"), text::count(space.inodes.free, "inode"))
    };
    let folder = folder.display();
    let message =
        format!("the import does not fit: it needs {needed}, and {folder} has {free} free");
    Draft::new(Code::DiskLow, message)
        .severity(Severity::Error)
        .location(folder)
        .symptom("no space left on device")
        .fix(site.inventory.runtime.invocation.reclaim())
}

fn word_threshold(site: &Site, space: &Space, passed: &[Passed], at_risk: &[String]) -> Draft {
    let mut acts = Vec::new();
    for threshold in passed {
        acts.push(match threshold {
            Passed::Collection(percent) => format!("deletes unused images from {percent}%"),
            Passed::Eviction { signal, value } => {
                format!("deletes unused images and evicts pods at {signal}<{value}")
            }
        });
    }
    let percent = space.bytes.percent_used();
    let mut message = format!("the import fills the store's filesystem to {percent}%");
    if !acts.is_empty() {
        message += &format!(", and the kubelet {}", acts.join(", and "));
    }
    let invocation = &site.inventory.runtime.invocation;
    let draft = Draft::new(Code::DiskLow, message)
        .found(format!("{} left free", text::size(space.bytes.free)));
    if at_risk.is_empty() {
        return draft.fix(invocation.reclaim());
    }
    let export = invocation.export(&site.namespace).literal("--output FILE").args(at_risk);
    draft
        .cause(format!(
            "at risk, as they are unused, not pinned and in no archive here: {}",
            text::some_of(at_risk, NAMED)
        ))
        .fix(format!(
            "see what can be freed with {}; or first copy them to another disk: {export}",
            invocation.reclaim()
        ))
}
