//! Who is blamed for a start that fails, and the check for a locked root.

use imgverify_engine::Platform;
use imgverify_start::{Identity, Machine, Outcome, Overrides, Workload};

use super::{
    locks,
    read::{ContainerStart, DryRun, ImageStart, Lockout},
    roots::{EmptyRoot, Root, RootCause, open_root},
};
use crate::{
    checks::{
        snapshots::tests::{differ, measure},
        starts,
        table::assert_cases,
    },
    diff::difference::Fault,
    evidence::Evidence,
    inventory::{Inventory, fixture::image_name},
};

fn runs() -> Outcome {
    let identity = Some(Identity { uid: 0, gid: 0, groups: Vec::new() });
    Outcome { identity, ..Outcome::default() }
}

fn lacks(path: &str) -> Outcome {
    let overrides = Overrides { command: vec![path.into()], ..Overrides::default() };
    let workload = Workload::new(&Default::default(), &overrides);
    let outcome =
        imgverify_start::check(&EmptyRoot(open_root()), &workload, &Machine::new(Platform::host()));
    Outcome { touched: vec![path.into()], ..outcome }
}

fn on_disk(outcome: Outcome, on_layers: Option<Outcome>) -> DryRun {
    DryRun::OnDisk { outcome: outcome.into(), on_layers: on_layers.map(Box::new) }
}

/// Gives the image `app` and the pod `web` their trials.
fn tried(inventory: &Inventory, evidence: &mut Evidence, of_image: DryRun, of_pod: DryRun) {
    let (image, top) = (inventory.image_named("app"), Some(inventory.snapshot_of_layer("app")));
    evidence.starts.images.push(ImageStart { image, top, dry_run: of_image, lockout: None });
    let container = inventory.container_named("web-0");
    let start = ContainerStart {
        container,
        dry_run: of_pod,
        own_layer: None,
        unseen_volumes: Default::default(),
        lockout: None,
    };
    evidence.starts.containers.push(start);
}

fn both_lack_the_program(
    inventory: &Inventory,
    evidence: &mut Evidence,
    on_layers: Option<Outcome>,
) {
    let dry_run = || on_disk(lacks("/bin/app"), on_layers.clone());
    tried(inventory, evidence, dry_run(), dry_run());
}

#[test]
fn the_layers_say_who_is_at_fault() {
    assert_cases(
        starts::check,
        &[
            (
                |inventory, evidence| {
                    tried(inventory, evidence, on_disk(runs(), None), on_disk(runs(), None))
                },
                &[],
            ),
            (
                |inventory, evidence| {
                    both_lack_the_program(inventory, evidence, Some(lacks("/bin/app")))
                },
                &["error entrypoint-not-found image app web: the image itself is at fault"],
            ),
            (
                |inventory, evidence| both_lack_the_program(inventory, evidence, Some(runs())),
                &["error entrypoint-not-found node app web: this node's copy is at fault"],
            ),
            (
                |inventory, evidence| {
                    both_lack_the_program(inventory, evidence, Some(runs()));
                    differ(inventory, evidence, "app", "/bin/app", Some(Fault::Missing(None)));
                },
                &[
                    r#"error file-missing node app web: "symptom":"exec: \"/bin/app\": stat /bin/app: no such file"#,
                ],
            ),
            (
                |inventory, evidence| {
                    let typo = on_disk(lacks("/bin/typo"), Some(lacks("/bin/typo")));
                    tried(inventory, evidence, on_disk(runs(), None), typo);
                },
                &["error entrypoint-not-found workload app web: /bin/typo"],
            ),
        ],
    );
}

#[test]
fn without_layers_the_node_is_blamed_only_if_a_snapshot_has_shrunk() {
    assert_cases(
        starts::check,
        &[
            (
                |inventory, evidence| both_lack_the_program(inventory, evidence, None),
                &["error entrypoint-not-found - app web: was not compared"],
            ),
            (
                |inventory, evidence| {
                    both_lack_the_program(inventory, evidence, None);
                    measure(inventory, evidence, |usage| usage.inodes -= 1);
                },
                &["error entrypoint-not-found node app web: was not compared"],
            ),
            (
                |inventory, evidence| {
                    tried(
                        inventory,
                        evidence,
                        on_disk(runs(), None),
                        on_disk(lacks("/bin/typo"), None),
                    );
                },
                &["error entrypoint-not-found workload app web: /bin/typo"],
            ),
        ],
    );
}

#[test]
fn a_container_that_starts_or_runs_makes_its_images_failure_a_warning() {
    const WARNING: &[&str] = &["warning entrypoint-not-found image app -: /bin/app"];
    assert_cases(
        starts::check,
        &[
            (
                |inventory, evidence| {
                    let own = on_disk(lacks("/bin/app"), Some(lacks("/bin/app")));
                    tried(inventory, evidence, own, on_disk(runs(), None));
                },
                WARNING,
            ),
            (
                |inventory, evidence| {
                    both_lack_the_program(inventory, evidence, Some(lacks("/bin/app")));
                    let web = inventory.container_named("web-0");
                    inventory.containers[web].is_running = true;
                },
                WARNING,
            ),
        ],
    );
}

fn root(mode: u32, cause: RootCause) -> Root {
    let mut stat = open_root();
    stat.meta.mode = mode;
    Root { stat, cause }
}

fn lock_out(inventory: &Inventory, evidence: &mut Evidence, name: &str, location: &str) {
    let root = root(0o750, RootCause::Copied(location.into()));
    evidence.starts.images.push(ImageStart {
        image: inventory.image_named(name),
        top: None,
        dry_run: DryRun::Untried(runs().into()),
        lockout: Some(Lockout { root, symptom: None }),
    });
}

fn next_root(inventory: &Inventory, evidence: &mut Evidence, umask: u32) {
    let snapshotter = inventory.snapshotters.ids().next().unwrap();
    let cause = RootCause::Umask { snapshotter, pid: 9, umask };
    evidence.next_roots[snapshotter] = Some(root(0o755 & !umask, cause));
}

#[test]
fn locked_roots() {
    assert_cases(
        locks::check,
        &[
            (|inventory, evidence| next_root(inventory, evidence, 0o026), &[]),
            (
                |inventory, evidence| next_root(inventory, evidence, 0o027),
                &["warning rootfs-locked node - -: (pid 9) has umask 0027"],
            ),
            (
                |inventory, evidence| {
                    lock_out(inventory, evidence, "app", "/snapshots/1");
                    lock_out(inventory, evidence, "sibling", "/snapshots/2");
                },
                &[
                    "error rootfs-locked node app -: chmod 755 /snapshots/1",
                    "error rootfs-locked node sibling -: chmod 755 /snapshots/2",
                ],
            ),
            (
                |inventory, evidence| {
                    lock_out(inventory, evidence, "sibling", "/snapshots/2");
                    inventory.runtime.sandbox_image = Some(image_name("sibling"));
                },
                &[],
            ),
        ],
    );
}
