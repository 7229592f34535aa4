//! What counts as damage to a snapshot, and whom it affects.

use imgverify_engine::fs::disk::ReadFailure;
use rustix::io::Errno;

use crate::{
    checks::{snapshots, table::assert_cases},
    diff::{
        difference::{Change, Difference, Fault},
        usage::Usage,
    },
    evidence::{
        Evidence,
        contents::Contents,
        files::{Files, Loss},
    },
    inventory::Inventory,
};

/// Gives the snapshot of `layer` one difference.
pub(crate) fn differ(
    inventory: &Inventory,
    evidence: &mut Evidence,
    layer: &str,
    path: &str,
    fault: Option<Fault>,
) {
    let id = inventory.snapshot_of_layer(layer);
    let layer = inventory.ancestry(id).count() as u16 - 1;
    let difference = Difference { path: path.into(), layer, fault, remedy: None };
    evidence.contents[id] = Contents::Compared(vec![difference].into());
}

/// Measures the snapshot of `app` in place of comparing it. It had 40,960 bytes in 5 inodes.
pub(crate) fn measure(inventory: &Inventory, evidence: &mut Evidence, change: fn(&mut Usage)) {
    let mut usage = Usage {
        bytes: 40960,
        inodes: 5,
        linked_since: 0,
        least_bytes: 40960,
        slack: 0,
        most_bytes: 65536,
        has_original_blocks: true,
        empty_files: 1,
        suspect_files: vec![b"/bin/app".into()],
    };
    change(&mut usage);
    evidence.contents[inventory.snapshot_of_layer("app")] = Contents::Uncompared(Some(Ok(usage)));
}

#[test]
fn damage_names_the_images_and_pods_above_it() {
    assert_cases(
        snapshots::check,
        &[
            (|inventory, evidence| differ(inventory, evidence, "base", "/cache", None), &[]),
            (
                |inventory, evidence| {
                    let emptied = Fault::Size(Change { expected: 9, found: 0 });
                    differ(inventory, evidence, "base", "/bin/sh", Some(emptied));
                },
                &["error file-modified node app,sibling web: /bin/sh is empty"],
            ),
            (
                |inventory, evidence| {
                    let failure = ReadFailure::Resources(Errno::NOMEM);
                    differ(
                        inventory,
                        evidence,
                        "app",
                        "/bin/app",
                        Some(Fault::Unreadable(failure)),
                    );
                },
                &["warning unverified - app -: /bin/app cannot be read"],
            ),
            (
                |inventory, evidence| {
                    let loss = Loss::Directory { location: "/snapshots/2/fs".into() };
                    evidence.files[inventory.snapshot_of_layer("app")] = Files::Lost(loss);
                },
                &["error snapshot-missing node app web: has lost its directory"],
            ),
        ],
    );
}

#[test]
fn with_no_layer_a_loss_that_the_counts_prove_is_an_error() {
    const EMPTIED: &[&str] = &["error snapshot-shrunk node app web: 1 empty file: /bin/app"];
    const SHRUNK: &[&str] = &["error snapshot-shrunk node app web: is smaller"];
    assert_cases(
        snapshots::check,
        &[
            (|inventory, evidence| measure(inventory, evidence, |_| {}), &[]),
            (|inventory, evidence| measure(inventory, evidence, |own| own.bytes = 36864), EMPTIED),
            (|inventory, evidence| measure(inventory, evidence, |own| own.inodes = 4), SHRUNK),
            (
                |inventory, evidence| {
                    measure(inventory, evidence, |own| (own.inodes, own.linked_since) = (4, 1))
                },
                &["warning snapshot-shrunk node app web: is smaller"],
            ),
            (
                |inventory, evidence| measure(inventory, evidence, |own| own.inodes = 6),
                &["warning file-added node app -: is larger"],
            ),
            (
                |inventory, evidence| {
                    measure(inventory, evidence, |own| (own.bytes, own.empty_files) = (36864, 0));
                },
                SHRUNK,
            ),
            (
                |inventory, evidence| {
                    measure(inventory, evidence, |own| (own.bytes, own.slack) = (36864, 8192));
                },
                &[],
            ),
            // Moved, or compressed.
            (
                |inventory, evidence| {
                    measure(inventory, evidence, |own| {
                        (own.bytes, own.has_original_blocks) = (1, false)
                    });
                },
                &[],
            ),
            (
                |inventory, evidence| {
                    measure(inventory, evidence, |own| {
                        (own.most_bytes, own.has_original_blocks) = (36864, false);
                    });
                },
                EMPTIED,
            ),
        ],
    );
}
