//! Reads a host's cgroups from a prepared folder, and judges how full a disk is.

use std::fs;

use imgverify_engine::fs::host::Host;

use super::{
    check,
    findings::HostProblem,
    machine::{cgroup_controllers, shortage},
};
use crate::checks::table::assert_cases;

const ALL: &str = "cpuset cpu io memory pids\n";

/// On a host whose kernel has the controllers `available`, and whose systemd has `enabled` some.
fn controllers(available: &str, enabled: &str, is_running: bool) -> Vec<HostProblem> {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("sys/fs/cgroup");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("cgroup.controllers"), available).unwrap();
    fs::write(folder.join("cgroup.subtree_control"), enabled).unwrap();
    Vec::from_iter(cgroup_controllers(&Host::new(Some(root.path())), is_running, None))
}

#[test]
fn a_missing_controller_names_who_withholds_it() {
    assert_cases(
        check,
        &[
            (|_, evidence| evidence.host.problems = controllers(ALL, ALL, true), &[]),
            (|_, evidence| evidence.host.problems = controllers(ALL, "cpu", false), &[]),
            (
                |_, evidence| evidence.host.problems = controllers("cpu pids", ALL, false),
                &["warning cgroup-controllers node - -: cgroup_enable=cpuset"],
            ),
            (
                |_, evidence| evidence.host.problems = controllers(ALL, "cpu pids", true),
                &["warning cgroup-controllers node - -: the unit that runs kubelet"],
            ),
        ],
    );
}

#[test]
fn a_disk_is_low_from_85_percent() {
    assert_eq!(shortage(16, 100, 1), None);
    assert_eq!(shortage(0, 0, 1), None);
    assert_cases(
        check,
        &[(
            |_, evidence| {
                let (folder, bytes) = ("/store".into(), shortage(15, 100, 1024));
                evidence.host.problems.push(HostProblem::DiskLow { folder, bytes, inodes: None });
            },
            &["warning disk-low node - -: has used 85% of its bytes"],
        )],
    );
}
