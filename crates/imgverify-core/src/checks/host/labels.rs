//! The SELinux labels of the snapshots' files.

use std::collections::BTreeMap;

use imgverify_engine::fs::disk;

use super::{
    findings::HostProblem,
    selinux::{self, Mislabelled, Policy},
};
use crate::{
    evidence::{context::Context, files::Files},
    inventory::{SnapshotId, Table},
};

/// One problem for each wrong type, and a note if some labels could not be judged.
pub(crate) fn check(context: &Context<'_>, files: &Table<SnapshotId, Files>) -> Vec<HostProblem> {
    let containerd = context.containerd;
    let (host, root) = (&containerd.host, &containerd.root);
    // A rootless store has the labels of its user's home, and its containers are not confined.
    if containerd.idmap.is_some() || !selinux::is_enforcing(host) {
        return Vec::new();
    }
    let enable_selinux = containerd.config.enable_selinux();
    let Some(mut policy) = Policy::of(host, containerd.process.as_ref(), root, enable_selinux)
    else {
        let reason = "the policy cannot be asked, and has no lxc_contexts file";
        return vec![HostProblem::LabelsUnchecked(reason.into())];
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
            Err(error) => failure = Some(error.to_string()),
        }
    }

    let mut problems = Vec::from_iter(failure.map(HostProblem::LabelsUnchecked));
    for (files, location) in by_type.into_values() {
        let expected = policy.container_types.clone();
        problems.push(HostProblem::Mislabelled { files, location, expected });
    }
    problems
}
