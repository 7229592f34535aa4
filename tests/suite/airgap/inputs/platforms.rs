//! Which platform and which importer an archive is judged for.

use serde_json::Value;
use testkit::{
    Archive, Image, Layer, Ran,
    archive::{named, save},
    image::gzip,
    programs::tiny_for,
};

use super::BUNDLE;
use crate::airgap::archives::folder;
use crate::{airgap, imgverify};

const AMD64: &[&str] = &["--platform", "linux/amd64"];

/// An image whose first layer every platform shares.
fn on(architecture: &str) -> Image {
    let layer = |name: &str| Layer::new().file(name, architecture);
    let shared = Layer::new().program("app", tiny_for("amd64"));
    let image = Image::new("app").on(architecture).command(&["/app"]);
    image.layer(&shared).layer(&layer("a")).layer(&layer("b"))
}

/// One image for several platforms, in an index of its own or at the top of the archive.
fn multi(images: &[Image], nested: bool) -> Archive {
    let mut archive = Archive::default();
    let mut targets: Vec<Value> = images.iter().map(|image| archive.add_image(image)).collect();
    if nested {
        targets = vec![archive.add_index(targets)];
    }
    targets[0] = named(targets[0].clone(), &images[0].name);
    archive.with_index(targets)
}

#[test]
fn the_last_line_names_the_platform() {
    let line = |options: &[&str]| {
        Ran::of(imgverify().args(["airgap", "--quiet", BUNDLE]).args(options)).stdout
    };
    assert!(line(&[]).starts_with(&format!("linux/{}: ", testkit::image::architecture())));
    let both = line(&["--platform", "linux/s390x", "--platform", "linux/arm/v7"]);
    assert!(both.starts_with("linux/s390x and linux/arm/v7: "), "{both}");
}

#[test]
fn every_platform_that_is_held_is_checked() {
    let (folder, arm) = (folder(), on("arm64"));
    let layer = |position| arm.blob_digest(position)[7..].to_owned();
    for nested in [true, false] {
        let check = |archive: Archive| airgap(archive.save(&folder, "a.tar"), AMD64);
        let both = multi(&[on("amd64"), arm.clone()], nested);
        check(both.clone()).finds(&[]);
        check(both.clone().without(&layer(1)).without(&layer(2))).finds(&[]);
        check(both.clone().without(&layer(2))).finds(&["blob-missing"]).says("for linux/arm64");
        check(both.edit(&layer(2), |bytes| bytes[600] ^= 1)).finds(&["blob-corrupt"]);
        let wrong = arm.clone().blob("tar", Layer::new().file("c", "").tar(), b"other");
        check(multi(&[on("amd64"), wrong], nested)).finds(&["diff-id-mismatch"]);
    }
}

#[test]
fn a_file_holds_the_architecture_in_its_name() {
    let (folder, amd, arm) = (folder(), on("amd64"), on("arm64"));
    let check = |name: &str, archive: &Archive| airgap(archive.save(&folder, name), AMD64);
    let both = multi(&[amd.clone(), arm.clone()], true);
    let only_manifests =
        both.clone().without(&arm.blob_digest(1)[7..]).without(&arm.blob_digest(2)[7..]);
    for archive in [Archive::docker(&[&amd]), Archive::oci(&[&amd]), only_manifests] {
        for name in ["images-arm64.tar", "AARCH64_v1.tar", "k3s-airgap-images-arm.tar"] {
            check(name, &archive).finds(&["platform-missing"]).says("only for linux/amd64");
        }
        for name in ["images-x86_64.tar", "robot-arm.tar", "swarm64.tar", "arm64/images.tar"] {
            check(name, &archive).finds(&[]);
        }
    }
    check("images-arm64.tar", &both).finds(&[]);
    check("images-arm64.tar", &multi(&[amd, arm], false)).finds(&[]);
}

#[test]
fn manifests_whose_pods_all_run_elsewhere_are_no_pass() {
    let folder = folder();
    let pod = "kind: Pod\nmetadata: {name: p}\nspec:\n  nodeSelector: {kubernetes.io/arch: s390x}\n  containers: [{name: c, image: 'absent:1'}]\n";
    let path = save(&folder, "pod.yaml", pod);
    airgap(BUNDLE, &["--manifests", path.to_str().unwrap()])
        .finds(&["warning:unverified"])
        .says("no pod can run on linux/");
}

#[test]
fn what_is_plainly_for_k0s_gets_its_rules() {
    let (top, tar) = (folder(), Archive::oci(&[&on("amd64")]).tar());
    save(&top, "data/worker-profile.yaml", "");
    for images in ["var/lib/k0s/images", "data/images"] {
        let images = top.path().join(images);
        save(&images, "bundle_file", &tar);
        airgap(&images, AMD64).finds(&[]);
        let packed = save(&images, "b.tar.gz", gzip(&tar));
        airgap(&images, AMD64).finds(&["archive-import-refused"]).says("only plain tar");
        airgap(&packed, AMD64).finds(&["archive-import-refused"]);
        airgap(&packed, &[AMD64, &["--importer", "k3s"]].concat()).finds(&[]);
        Ran::of(imgverify().current_dir(&images).args(["airgap", "."]).args(AMD64)).exits(1);
        airgap(save(&images, "sub/c.tar", &tar), AMD64).exits(1).says("in a subfolder");
    }
    airgap(save(&top, "k0s-airgap-bundle-v1.34.1+k0s.0-amd64", &tar), AMD64).finds(&[]);
    airgap(save(&top, "images/b.tar.gz", gzip(&tar)), AMD64).finds(&[]);
}
