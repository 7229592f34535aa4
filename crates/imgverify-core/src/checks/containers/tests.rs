//! The checks of containers' snapshots, tags and times.

use super::{clock, read::OwnSnapshot, stale};
use crate::{
    checks::{
        containers,
        table::{assert_cases, assert_cases_on},
    },
    inventory::{
        Container, Inventory,
        fixture::{Fixture, image_name},
    },
};

fn web<'a>(inventory: &'a mut Inventory, id: &str) -> &'a mut Container {
    let id = inventory.container_named(id);
    &mut inventory.containers[id]
}

#[test]
fn own_snapshots() {
    assert_cases(
        containers::check,
        &[
            (|_, _| {}, &[]),
            (
                |inventory, evidence| {
                    evidence.containers[inventory.container_named("web-0")] =
                        Some(OwnSnapshot::Gone);
                },
                &["error snapshot-missing node app web: pod default/web (main) is gone"],
            ),
            (
                |inventory, _| web(inventory, "web-0").snapshot = None,
                &["note unverified - app web: containers with no snapshot"],
            ),
        ],
    );
}

#[test]
fn tags() {
    assert_cases(
        stale::check,
        &[
            (|inventory, _| inventory.scope.expected = vec![image_name("app")], &[]),
            (
                |inventory, _| inventory.scope.expected = vec!["example.test/app:v2".into()],
                &["warning container-image-stale workload app web: not the expected tag"],
            ),
            (
                |inventory, _| web(inventory, "web-0").image_name = image_name("sibling"),
                &["warning container-image-stale workload app web: has moved"],
            ),
            // With no id from CRI, the snapshots tell.
            (|inventory, _| web(inventory, "web-0").details.image_id = None, &[]),
        ],
    );
}

fn restarted() -> Fixture {
    let mut fixture = Fixture::usual();
    fixture.add_container("web", 1, "app");
    fixture
}

#[test]
fn times() {
    assert_cases_on(
        restarted,
        clock::check,
        &[
            (|_, _| {}, &[]),
            (
                |inventory, _| web(inventory, "web-1").details.created = 61_000_000_000,
                &["warning container-clock-skew node app web: in the future"],
            ),
            (
                |inventory, _| web(inventory, "web-0").details.created = 2,
                &["warning container-clock-skew node app web,web: looks older"],
            ),
        ],
    );
}
