//! The checks of images and blobs.

use imgverify_engine::{Digest, fs::disk::ReadFailure, oci::image};
use rustix::io::Errno;

use super::images;
use crate::{
    checks::{
        blobs,
        table::{assert_cases, assert_cases_on},
    },
    evidence::{Evidence, layers::BadBlob},
    inventory::{
        BlobFault, Inventory,
        fixture::{Fixture, diff_id},
        records::CRI_NAMESPACE,
    },
};

#[test]
fn images() {
    assert_cases(
        images::check,
        &[
            (|_, _| {}, &[]),
            (
                |inventory, _| {
                    let app = inventory.image_named("app");
                    let finding = image::Problem::NoPlatform {
                        wanted: "linux/amd64".parse().unwrap(),
                        found: ["linux/riscv64".parse().unwrap()].into(),
                        stop: image::PlatformStop::NotListed,
                    };
                    inventory.images[app].content.problems.push(finding);
                },
                &[
                    "error platform-missing image app -: no image for linux/amd64, only for linux/riscv64",
                ],
            ),
            (
                |inventory, evidence| {
                    let [expected, found] = [&b""[..], b"other"].map(Digest::of);
                    let finding = image::Problem::ErofsDiffId { expected, found };
                    evidence.layers.invalid.push((inventory.image_named("sibling"), finding));
                },
                &[
                    "error diff-id-mismatch image sibling -: layer sha256:e3b0c44298fc does not match its diff ID",
                ],
            ),
        ],
    );
}

fn spoil_base(inventory: &Inventory, evidence: &mut Evidence, fault: BlobFault) {
    let base = &inventory.snapshots[inventory.snapshot_of_layer("base")];
    let bad = BadBlob { blob: base.blob.unwrap(), fault, images: base.images.clone() };
    evidence.layers.bad_blobs.insert(bad.blob.digest, bad);
}

fn discard_layers(inventory: &mut Inventory) {
    inventory.records.namespaces.get_mut(CRI_NAMESPACE).unwrap().content.clear();
}

#[test]
fn blobs() {
    assert_cases(
        blobs::check,
        &[
            (|inventory, _| discard_layers(inventory), &[]),
            (
                |inventory, evidence| {
                    spoil_base(inventory, evidence, BlobFault::Differs { size: 0, digest: None });
                },
                &["error blob-corrupt node app,sibling -: imgverify repair --against ARCHIVE"],
            ),
            (
                |inventory, evidence| {
                    spoil_base(
                        inventory,
                        evidence,
                        BlobFault::Unreadable(ReadFailure::Disk(Errno::IO)),
                    );
                },
                &["error read-error node app,sibling -: Input/output error"],
            ),
            (
                |inventory, evidence| {
                    let failure = ReadFailure::Resources(Errno::MFILE);
                    spoil_base(inventory, evidence, BlobFault::Unreadable(failure));
                },
                &["warning unverified - app,sibling -: raise the limits"],
            ),
            (
                |inventory, _| {
                    let app = inventory.image_named("app");
                    let app = &mut inventory.images[app];
                    app.bad_documents.push((app.content.documents[1], BlobFault::Gone));
                },
                &["error blob-missing node app web: its file is gone"],
            ),
        ],
    );
}

fn half_unpacked() -> Fixture {
    let mut fixture = Fixture::default();
    fixture.add_image("app", &["base", "app"]);
    let snapshots = fixture.namespace().snapshots.get_mut("overlayfs").unwrap();
    snapshots.retain(|key, _| *key == diff_id("base").to_string().into());
    fixture
}

#[test]
fn a_layer_needs_its_blob_only_until_it_is_unpacked() {
    assert_cases_on(
        half_unpacked,
        blobs::check,
        &[
            (|_, _| {}, &[]),
            (
                |inventory, _| discard_layers(inventory),
                &["error blob-missing node app -: neither the blob nor a snapshot"],
            ),
        ],
    );
}
