//! Reads a host's cgroups from a prepared folder, and judges how full a disk is.

use std::fs;

use imgverify_engine::fs::host::Host;

use super::{
    check,
    findings::HostProblem,
    machine::{cgroup_controllers, is_low},
};
use crate::{
    checks::table::assert_cases,
    host::space::{Amount, Space},
};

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

/// Of 100 MiB and 100 inodes.
fn disk(free_mebibytes: u64, free_inodes: u64) -> Vec<HostProblem> {
    let bytes = Amount { free: free_mebibytes << 20, all: 100 << 20 };
    let space = Space { bytes, inodes: Amount { free: free_inodes, all: 100 } };
    vec![HostProblem::DiskLow { folder: "/store".into(), space }]
}

#[test]
fn a_disk_is_low_from_85_percent_and_fails_when_it_is_full() {
    assert!(!is_low(Amount { free: 16, all: 100 }));
    assert!(!is_low(Amount { free: 0, all: 0 }));
    assert_cases(
        check,
        &[
            (
                |_, evidence| evidence.host.problems = disk(15, 50),
                &["warning disk-low node - -: has used 85% of its bytes"],
            ),
            (
                |_, evidence| evidence.host.problems = disk(0, 50),
                &["error disk-low node - -: has used 100% of its bytes"],
            ),
            (
                |_, evidence| evidence.host.problems = disk(50, 0),
                &["error disk-low node - -: has used 100% of its inodes"],
            ),
        ],
    );
}
