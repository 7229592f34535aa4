//! The checks of the databases, and of where they differ from the files.

use super::{
    inconsistencies,
    read::{Inconsistency, Leftover},
};
use crate::{
    checks::{databases, table::assert_cases},
    inventory::{fixture::diff_id, records::Damage},
};

fn damage(survivable: bool) -> Damage {
    Damage { page: 7, why: "is zeroed", survivable }
}

#[test]
fn databases() {
    assert_cases(
        databases::check,
        &[
            (|_, _| {}, &[]),
            (
                |inventory, _| inventory.records.health.damage.push(damage(false)),
                &["error metadata-corrupt node app,sibling -: page 7 is zeroed"],
            ),
            (
                |inventory, _| inventory.records.health.damage.push(damage(true)),
                &["warning metadata-corrupt node app,sibling -: the other meta page serves"],
            ),
            (
                |inventory, _| {
                    let database = inventory.records.backends.get_mut("overlayfs").unwrap();
                    database.health.damage.push(damage(false));
                    let app = inventory.snapshot_of_layer("app");
                    inventory.snapshots[app].backend = None;
                },
                &["error metadata-corrupt node app -: page 7"],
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
                |_, evidence| {
                    evidence.inconsistencies.insert(Inconsistency::TakenIds {
                        folder: "/my store".into(),
                        ids: [4, 5].into(),
                    });
                },
                &["error leftover node - -: (cd '/my store' && mv 4 5 "],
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
