//! The import rules of k3s, rke2, k0s, and each release of `ctr`.

use std::{os::unix::fs::symlink, process::Command};

use serde_json::{Value, json};
use testkit::{
    Archive, Image, Layer, Ran, Setup,
    archive::{MANIFEST, named, save},
    image::{architecture, digest, gzip},
    programs::tiny_for,
};

use super::{
    archives::{folder, image},
    bundles::{chart, names, signature},
};
use crate::{airgap, root_tests};

const REFUSED: &str = "archive-import-refused";

fn other_architecture() -> &'static str {
    if architecture() == "amd64" { "arm64" } else { "amd64" }
}

fn paste_fix(report: &Ran) {
    let fix = report.finding(REFUSED)["fix"].clone();
    Ran::of(Command::new("bash").args(["-c", fix.as_str().unwrap()])).success();
}

#[test]
fn k3s_follows_links_to_folders() {
    let (images, elsewhere) = (folder(), folder());
    Archive::oci(&[&image("a")]).save(&images, "real/a.tar");
    Archive::oci(&[&image("b").command(&["absent"])]).save(&elsewhere, "b.tar");
    symlink(&elsewhere, images.path().join("more")).unwrap();
    symlink(&images, elsewhere.path().join("loop")).unwrap();
    symlink("real", images.path().join("alias")).unwrap();
    let report = airgap(images.path(), &[]).finds(&["entrypoint-not-found"]).says("real/a.tar");
    assert_eq!(report.json()["sources"].as_array().unwrap().len(), 2);
}

#[test]
fn k3s_stores_each_image_under_its_default_registry_too() {
    let folder = folder();
    let path = Archive::docker(&[&image("a").named("nginx:1"), &image("b").named("quay.io/x/b:2")])
        .save(&folder, "a.tar");
    let list = "mirror.test:5000/library/nginx:1\nmirror.test:5000/x/b:2\nnginx:1";
    let list = save(&folder, "list", list);
    let check = |options: &[&str]| {
        airgap(&path, &[&["--expect", list.to_str().unwrap()], options].concat())
    };
    check(&[]).finds(&["image-missing", "image-missing"]);
    check(&["--default-registry", "mirror.test:5000"]).finds(&[]);
    check(&["--default-registry", "mirror.test:5000/", "--importer", "rke2"]).finds(&[]);
    check(&["--default-registry", "https://mirror.test"]).exits(2).says("with no scheme");
    check(&["--default-registry", "mirror.test", "--importer", "ctr"]).exits(2).says("only the");

    let untagged = Archive::oci(&[&image("a").named("example.test:5000/a")]).save(&folder, "b.tar");
    let report = airgap(untagged, &["--default-registry", "mirror.test"]);
    assert_eq!(names(&report), ["example.test:5000/a"]);
}

#[test]
fn rke2_reads_its_runtime_image_through_manifest_json() {
    let runtime = image("runtime").named("docker.io/rancher/rke2-runtime:v1.34.1-rke2r1");
    let (oci, docker) = (Archive::oci(&[&runtime]), Archive::docker(&[&runtime]));
    let (images, elsewhere) = (folder(), folder());
    let check = || airgap(images.path(), &["--importer", "rke2"]);
    Archive::oci(&[&image("other")]).save(&images, "other.tar");
    check().finds(&[]);
    oci.save(&images, "oci.tar");
    check().finds(&[REFUSED]).says("failed to get runtime image");
    airgap(images.path(), &["--importer", "ctr"]).finds(&[]);
    // rke2 overlooks these two, although it imports them.
    docker.save(&images, ".hidden.tar");
    docker.save(&elsewhere, "docker.tar");
    symlink(&elsewhere, images.path().join("link")).unwrap();
    check().finds(&[REFUSED]);
    Archive([docker.0, oci.0].concat()).save(&images, "sub/both.tar");
    check().finds(&[]);
}

#[test]
fn k0s_takes_any_name_but_only_plain_tars_at_the_top() {
    let (images, tar) = (folder(), |name| Archive::oci(&[&image(name)]).tar());
    let check = || airgap(images.path(), &["--importer", "k0s"]);
    save(&images, "bundle_file", tar("a"));
    save(&images, "plain.tar.zst", tar("b"));
    check().finds(&[]);
    save(&images, "c.tar.gz", gzip(&tar("c")));
    paste_fix(&check().finds(&[REFUSED]).says("only plain tar"));
    save(&images, "sub/deep/d.tar", tar("d"));
    paste_fix(&check().finds(&[REFUSED]).says("in a subfolder"));
    assert_eq!(check().finds(&[]).json()["totals"]["images"], 4);
}

#[test]
fn an_erofs_layer_is_hashed_and_its_files_are_unverified() {
    let folder = folder();
    let erofs = |media_type: &str, diff_id_of: &[u8]| {
        let mut image = image("a").blob("tar", b"garbage".into(), diff_id_of);
        image.layers[1].0 = media_type.into();
        Archive::oci(&[&image])
    };
    let check = |archive: Archive| airgap(archive.save(&folder, "a.tar"), &[]);
    let native = "application/vnd.erofs.layer.v1";
    for media_type in [native, "application/vnd.oci.image.layer.v1.erofs"] {
        check(erofs(media_type, b"garbage")).finds(&["warning:unverified"]).says("erofs");
    }
    check(erofs("application/vnd.erofs.layer.v1+zstd", b"other")).finds(&["warning:unverified"]);
    check(erofs(native, b"other")).finds(&["diff-id-mismatch", "warning:unverified"]);
    check(erofs(native, b"garbage").edit(&digest("garbage")[7..], |bytes| bytes[0] = 0))
        .finds(&["blob-corrupt", "warning:unverified"]);
}

/// An archive whose one name is that of `image`, at the target that `make` gives.
fn indexed(image: &Image, make: impl FnOnce(&mut Archive, Value) -> Value) -> Archive {
    let mut archive = Archive::default();
    let manifest = archive.add_image(image);
    let target = named(make(&mut archive, manifest), &image.name);
    archive.with_index(vec![target])
}

fn with_artifact(image: &Image, make: fn(&mut Archive) -> Value) -> Archive {
    let mut archive = Archive::default();
    let (own, other) = (archive.add_image(image), make(&mut archive));
    archive.with_index(vec![named(own, &image.name), named(other, &format!("{}.a", image.name))])
}

fn ctr_fails_where_the_report_says(version: &'static str, local: bool) {
    let node = Setup { version, ..Setup::new("overlayfs") }.start();
    let imports = |path: &std::path::Path, options: &[&str]| {
        if local {
            return node.import_file(path, options);
        }
        node.ctr(&[&["images", "import"], options, &[path.to_str().unwrap()]].concat())
    };
    let check = |name: &str, archive: Archive, finding: &str, fails: bool| {
        let path = archive.save(node.folder(), &format!("{name}.tar"));
        let report = airgap(&path, &["--importer", "ctr"]).finds(&[finding]);
        airgap(&path, &["--importer", "k3s"]).finds(&[]);
        let imported = imports(&path, &[]);
        assert_eq!(imported.status != 0, fails, "{name}: {imported:?}");
        (path, report, imported)
    };

    let compatible = if architecture() == "amd64" { "386" } else { "arm" };
    let sparse = |name: &str, platform: Value| {
        let absent =
            json!({"mediaType": MANIFEST, "digest": digest(name), "size": 9, "platform": platform});
        indexed(&image(name), |archive, manifest| archive.add_index(vec![absent, manifest]))
    };
    let platform = json!({"os": "linux", "architecture": compatible});
    let (path, report, _) = check("sparse", sparse("sparse", platform), REFUSED, local);
    let own = format!("linux/{}", architecture());
    report.says(&format!("import --platform {own}"));
    imports(&path, &["--platform", &own]).success();
    let (_, report, imported) = check("any", sparse("any", Value::Null), REFUSED, true);
    imported.says(report.finding(REFUSED)["symptom"].as_str().unwrap());

    let tar = Archive::oci(&[&image("gzip")]).tar();
    let path = save(node.folder(), "gzip.tar.gz", gzip(&tar));
    airgap(&path, &["--importer", "ctr"]).finds(&[REFUSED]);
    assert_eq!(imports(&path, &[]).status != 0, local);

    let warning = "warning:archive-import-refused";
    let archive = with_artifact(&image("chart"), chart);
    check("chart", archive, warning, version == "1.6").1.says("ctr 1.6 fails");
    let (path, report, _) =
        check("signed", with_artifact(&image("signed"), signature), REFUSED, local);
    report.says("ctr 1.6, 1.7 and 2 --local fail");
    imports(&path, &["--no-unpack"]).success();
}

root_tests!(ctr_fails_where_the_report_says {
    release_1_6: "1.6", true;
    release_1_7: "1.7", true;
    release_2_local: "2", true;
    release_2: "2", false;
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_wrong_label_or_size_is_a_warning_if_the_program_runs() {
    let node = Setup::new("overlayfs").start();
    let other = other_architecture();
    // k3s imports all platforms, and unpacks at the first start. The node must agree with the archive.
    let check = |image: &Image, archive: Archive, findings: &[&str]| {
        let path = node.import(&archive, &["--all-platforms", "--no-unpack"]);
        let report = airgap(path, &[]).finds(findings);
        node.verify(&[&image.name]).finds(findings);
        let ran = node.run(image, &[]);
        node.verify(&[&image.name]).finds(findings);
        assert_eq!(ran.status == 0, report.status == 0, "{ran:?}");
        (report, ran)
    };
    let listed_as_native = |image: &Image| {
        indexed(image, |archive, mut manifest| {
            manifest["platform"]["architecture"] = architecture().into();
            archive.add_index(vec![manifest])
        })
    };
    let foreign = |name| {
        let layer = Layer::new().program("app", tiny_for(other));
        image(name).layer(&layer).command(&["/app"]).on(other)
    };
    const LABEL: &str = "warning:platform-missing";

    let single = image("single").on(other);
    check(&single, Archive::docker(&[&single]), &[LABEL]).0.says("is run all the same");
    let listed = image("listed").on(other);
    check(&listed, listed_as_native(&listed), &[LABEL]);

    let single = foreign("foreign");
    let (report, ran) = check(&single, Archive::docker(&[&single]), &["platform-missing"]);
    ran.says(report.finding("platform-missing")["symptom"].as_str().unwrap());
    let listed = foreign("foreign-listed");
    check(&listed, listed_as_native(&listed), &[LABEL, "entrypoint-format /app"]);

    let sized = image("sized");
    let archive = indexed(&sized, |archive, mut manifest| {
        manifest["size"] = 100.into();
        archive.add_index(vec![manifest])
    });
    check(&sized, archive, &["warning:manifest-invalid"]).0.says("states another size");

    let sized = image("sized-layer");
    let mut archive = Archive::default();
    let manifest =
        archive.add_edited(&sized, |manifest| manifest["layers"][0]["size"] = 100.into());
    let archive = archive.with_index(vec![named(manifest, &sized.name)]);
    check(&sized, archive, &["warning:manifest-invalid"]).0.says("states another size");
}

#[test]
fn a_wrong_label_is_an_error_for_an_importer_that_goes_by_it() {
    let folder = folder();
    let path = Archive::docker(&[&image("a").on(other_architecture())]).save(&folder, "a.tar");
    for importer in ["ctr", "k0s"] {
        airgap(&path, &["--importer", importer]).finds(&["platform-missing"]).says("filtered out");
    }
}
