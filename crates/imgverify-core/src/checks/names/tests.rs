//! Which names count as present, and how a missing image is to be supplied.

use crate::{
    checks::{names, table::assert_cases},
    inventory::{fixture::image_name, records::CRI_NAMESPACE},
};

#[test]
fn names() {
    assert_cases(
        names::check,
        &[
            (|inventory, _| inventory.scope.expected = vec![image_name("app")], &[]),
            (
                |inventory, _| inventory.scope.expected = vec![image_name("ghost")],
                &["error image-missing node - -: example.test/ghost:v1"],
            ),
            (
                |inventory, _| {
                    let mut record = inventory.namespace(CRI_NAMESPACE).images[0].clone();
                    record.name = image_name("ghost");
                    inventory
                        .records
                        .namespaces
                        .entry("default".into())
                        .or_default()
                        .images
                        .push(record);
                    inventory.scope.expected = vec![image_name("ghost")];
                },
                &["error image-missing node - -: default"],
            ),
            (
                |inventory, _| {
                    let app = inventory.image_named("app");
                    inventory.images[app].records[0].name = "app:v1".into();
                },
                &["warning image-name-unreachable image v1 -: docker.io/library/app:v1"],
            ),
            (|inventory, _| inventory.runtime.sandbox_image = Some(image_name("sibling")), &[]),
            (
                |inventory, _| inventory.runtime.sandbox_image = Some(image_name("pause")),
                &["warning sandbox-image-missing node - -: example.test/pause:v1"],
            ),
            (
                |inventory, _| {
                    inventory.runtime.sandbox_image = Some(image_name("pause"));
                    inventory.scope.some_images = true;
                },
                &[],
            ),
        ],
    );
}
