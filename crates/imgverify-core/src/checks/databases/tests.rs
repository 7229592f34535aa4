//! The checks of the databases, and of where they differ from the files.

use super::{
    inconsistencies,
    read::{Inconsistency, Leftover},
};
use crate::{
    checks::{databases, table::assert_cases},
    inventory::{
        Inventory,
        fixture::diff_id,
        inferred::{Cause, Fault, Inferred, State},
        records::Damage,
    },
};

/// Makes the records inferred, for these faults of meta.db and of metadata.db.
fn infer(inventory: &mut Inventory, of_meta: &[Cause], of_backend: &[Cause]) {
    let mut inferred = Inferred::default();
    for (database, causes) in
        [("/metadata/meta.db", of_meta), ("/overlayfs/metadata.db", of_backend)]
    {
        let fault = |cause| Fault { cause, database: database.into(), witness: "w".into() };
        inferred.faults.extend(causes.iter().cloned().map(fault));
    }
    inventory.records.inferred = Some(inferred.into());
}

#[test]
fn databases() {
    assert_cases(
        databases::check,
        &[
            (|_, _| {}, &[]),
            (
                |inventory, _| inventory.records.bad_meta_pages.push(("/meta.db".into(), 1)),
                &["warning metadata-corrupt node app,sibling -: the other meta page serves"],
            ),
            (
                |inventory, _| {
                    let page = Damage { page: 7, why: "is zeroed", survivable: false };
                    infer(inventory, &[Cause::File(State::BadPages(vec![page]))], &[]);
                },
                &[
                    "error metadata-corrupt node app,sibling -: meta.db is damaged: page 7 is zeroed",
                ],
            ),
            (
                |inventory, _| {
                    let of_backend = [Cause::SnapshotRecordLost, Cause::OlderThanDisk];
                    infer(inventory, &[Cause::File(State::Gone)], &of_backend);
                },
                &[
                    "error metadata-corrupt node app,sibling -: meta.db is gone, and the snapshotter's metadata.db is older than what is on the disk",
                ],
            ),
        ],
    );
}

fn leftover(kind: Leftover, path: &str) -> Inconsistency {
    Inconsistency::Leftover { kind, path: path.into(), written: None, bytes: 1024 }
}

#[test]
fn inconsistencies() {
    assert_cases(
        inconsistencies::check,
        &[
            (|_, _| {}, &[]),
            (
                |_, evidence| {
                    evidence
                        .inconsistencies
                        .extend(["/a", "/b"].map(|path| leftover(Leftover::Download, path)));
                    evidence.inconsistencies.insert(leftover(Leftover::Staging, "/c"));
                },
                &[
                    "note leftover node - -: staging folders of a repair",
                    "note leftover node - -: unfinished downloads: 2, which take 2.0 KiB",
                ],
            ),
            (
                |inventory, evidence| {
                    inventory.runtime.is_running = true;
                    inventory.runtime.socket = Some("/run/k3s.sock".into());
                    evidence.inconsistencies.insert(Inconsistency::Blob {
                        namespace: "a b".into(),
                        digest: diff_id("x"),
                    });
                },
                &[
                    "warning blob-missing node - -: ctr -a /run/k3s.sock -n 'a b' content rm sha256:2d71",
                ],
            ),
        ],
    );
}
