//! The SELinux labels of the snapshots' files.

use std::collections::BTreeMap;

use imgverify_engine::{
    Code, Severity,
    fs::disk,
    report::{Draft, command::Command, text},
};

use super::selinux::{self, Mislabelled, Policy};
use crate::{
    evidence::{context::Context, files::Files},
    inventory::{SnapshotId, Table},
};

/// One finding for each wrong type, and a note if some labels could not be judged.
pub(crate) fn check(context: &Context<'_>, files: &Table<SnapshotId, Files>) -> Vec<Draft> {
    let containerd = context.containerd;
    let (host, root) = (&containerd.host, &containerd.root);
    // A rootless store has the labels of its user's home, and its containers are not confined.
    if containerd.idmap.is_some() || !selinux::is_enforcing(host) {
        return Vec::new();
    }
    let enable_selinux = containerd.config.enable_selinux();
    let Some(mut policy) = Policy::of(host, containerd.process.as_ref(), root, enable_selinux)
    else {
        return vec![unchecked("the policy cannot be asked, and has no lxc_contexts file")];
    };

    let mut by_type: BTreeMap<String, (Mislabelled, String)> = BTreeMap::new();
    let mut failure = None;
    for folder in files.values().iter().filter_map(Files::folder) {
        // A view is a mount of this process's own, which says nothing of a container's.
        if folder.locate(b"").is_none() || context.run.proceed().is_err() {
            continue;
        }
        match policy.mislabelled(folder) {
            Ok(groups) => {
                for group in groups {
                    if let Some((first, _)) = by_type.get_mut(&group.selinux_type) {
                        first.count += group.count;
                    } else {
                        let location = folder.locate(&group.first_path).unwrap_or_default();
                        by_type.insert(group.selinux_type.clone(), (group, location));
                    }
                }
            }
            // The snapshot was removed meanwhile.
            Err(error) if disk::is_absence(&error) => {}
            Err(error) => failure = Some(error),
        }
    }

    let mut drafts = Vec::from_iter(failure.map(|error| unchecked(&error.to_string())));
    for (group, location) in by_type.into_values() {
        let relabel = Command::new("restorecon -R").path(root);
        let mut draft = wrong_type(&group).location(location).fix(format!(
            "{relabel}; if that changes nothing, first install the k3s-selinux, rke2-selinux or container-selinux policy"
        ));
        if !policy.container_types.is_empty() {
            draft = draft.expected(policy.container_types.join(" or "));
        }
        drafts.push(draft);
    }
    drafts
}

fn wrong_type(group: &Mislabelled) -> Draft {
    let found = &group.selinux_type;
    let files = text::count(group.count, "snapshot file");
    let message =
        format!("SELinux is enforcing, and containers cannot use {files} labelled {found}");
    let draft = Draft::new(Code::SelinuxLabel, message)
        .found(found)
        .symptom("permission denied, or executable file not found in $PATH");
    if group.count == 1 { draft.path(&group.first_path) } else { draft }
}

fn unchecked(reason: &str) -> Draft {
    Draft::new(Code::Unverified, format!("SELinux labels were not checked: {reason}"))
        .severity(Severity::Note)
}
