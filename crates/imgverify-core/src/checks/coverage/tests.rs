//! What counts as not looked at.

use crate::{
    checks::{coverage, table::assert_cases},
    evidence::{
        Evidence,
        contents::Contents,
        files::{Files, Obstacle},
    },
    inventory::{Inventory, fixture::diff_id, records::CRI_NAMESPACE},
};

fn discard(inventory: &mut Inventory, evidence: &mut Evidence) {
    inventory.records.namespaces.get_mut(CRI_NAMESPACE).unwrap().content.clear();
    evidence.contents[inventory.snapshot_of_layer("base")] = Contents::Uncompared(None);
}

#[test]
fn what_was_not_looked_at_is_a_gap() {
    assert_cases(
        coverage::check,
        &[
            (|_, _| {}, &[]),
            (discard, &["warning layer-discarded - app,sibling -: this node has discarded"]),
            (
                |inventory, evidence| {
                    discard(inventory, evidence);
                    inventory.scope.quick = true;
                },
                &[],
            ),
            (
                |inventory, evidence| {
                    discard(inventory, evidence);
                    evidence
                        .layers
                        .unfetched
                        .insert(diff_id("base"), vec!["mirror.test said 503".into()]);
                },
                &["warning unverified - app,sibling -: mirror.test said 503"],
            ),
            (
                |inventory, evidence| {
                    let app = inventory.snapshot_of_layer("app");
                    evidence.files[app] = Files::OutOfReach(Obstacle::NeedsView);
                },
                &["warning unverified - app -: --mount-views"],
            ),
            (
                |_, evidence| evidence.marks_hidden = true,
                &["warning unverified - app -: CAP_SYS_ADMIN"],
            ),
            (
                |inventory, _| inventory.scope.snapshotter = Some("native".into()),
                &["warning unverified - app,sibling -: native holds none"],
            ),
            (|inventory, _| inventory.scope.pods = vec!["web".into()], &[]),
            (
                |inventory, _| {
                    inventory.scope.pods = vec!["web".into()];
                    let web = inventory.container_named("web-0");
                    inventory.containers[web].details.is_sandbox = true;
                },
                &["warning unverified - - -: only the sandbox of the pod web"],
            ),
        ],
    );
}
