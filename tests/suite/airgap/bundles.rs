//! `airgap` on what Zarf, Hauler and skopeo write.
//!
//! Debian has neither Zarf nor Hauler, so their archives are built here in the form that their
//! sources give.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use testkit::{
    Archive, Image, Layer, Ran,
    archive::{MANIFEST, Member, save},
    image::{architecture, digest, gzip, zstd},
};

use super::archives::{folder, image};
use crate::airgap;

const REF_NAME: &str = "org.opencontainers.image.ref.name";
const IMAGE_CONFIG: &str = "application/vnd.oci.image.config.v1+json";

pub fn annotated(mut target: Value, annotations: Value) -> Value {
    target["annotations"] = annotations;
    target
}

fn artifact(archive: &mut Archive, config: (&str, &str), blob: (&str, &[u8])) -> Value {
    let (config, blob) = (archive.add_blob(config.0, config.1), archive.add_blob(blob.0, blob.1));
    let manifest =
        json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [blob]});
    archive.add_blob(MANIFEST, manifest.to_string())
}

fn chart_bytes() -> Vec<u8> {
    gzip(&Layer::new().file("app/Chart.yaml", "name: app").tar())
}

pub fn chart(archive: &mut Archive) -> Value {
    let config = ("application/vnd.cncf.helm.config.v1+json", r#"{"name":"app"}"#);
    let media_type = "application/vnd.cncf.helm.chart.content.v1.tar+gzip";
    artifact(archive, config, (media_type, &chart_bytes()))
}

pub fn signature(archive: &mut Archive) -> Value {
    let payload = r#"{"critical":{}}"#;
    let config = json!({"architecture": "", "os": "", "rootfs": {"type": "layers", "diff_ids": [digest(payload)]}});
    let media_type = "application/vnd.dev.cosign.simplesigning.v1+json";
    artifact(archive, (IMAGE_CONFIG, &config.to_string()), (media_type, payload.as_bytes()))
}

fn unpack(archive: &Archive, folder: &Path) {
    for (name, member) in &archive.0 {
        let Member::File(bytes) = member else { panic!("{name} is a link") };
        save(folder, name, bytes);
    }
}

pub fn names(report: &Ran) -> Vec<String> {
    let report = report.json();
    let images = report["images"].as_array().unwrap().iter();
    let names = images.flat_map(|image| image["names"].as_array().unwrap());
    names.map(|name| name.as_str().unwrap().to_owned()).collect()
}

/// A pod that pulls `image` at every start.
fn pulling_pod(folder: impl AsRef<Path>, image: &str) -> String {
    let container = json!({"name": "app", "image": image, "imagePullPolicy": "Always"});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "app"}, "spec": {"containers": [container]}});
    save(folder, "pod.json", pod.to_string()).display().to_string()
}

/// A package that holds `image`, and whose one component needs the images `listed`.
fn zarf(image: &Image, annotation: &str, listed: &str) -> Archive {
    let mut layout = Archive::default();
    let target = annotated(layout.add_image(image), json!({annotation: "library/app:1"}));
    let signed = annotated(signature(&mut layout), json!({annotation: "library/app:sha256-0.sig"}));
    let package = layout
        .with_index(vec![target, signed])
        .prefixed("images/")
        .with("components/app.tar", Layer::new().file("app/values", "a").tar())
        .with("sboms.tar", Layer::new().file("sbom.json", "{}").tar());
    let mut list = String::new();
    for (name, member) in &package.0 {
        let Member::File(bytes) = member else { unreachable!() };
        list += &format!("{} {name}\n", &digest(bytes)[7..]);
    }
    let definition = format!(
        "kind: ZarfPackageConfig\nmetadata:\n  name: app\n  aggregateChecksum: {}\ncomponents:\n- name: app\n  images: [{listed}]\n- name: files\n",
        &digest(&list)[7..]
    );
    package.with("checksums.txt", list).with("zarf.yaml", definition).with("zarf.yaml.sig", "x")
}

#[test]
fn a_zarf_package_has_its_own_names_and_needs_no_importer() {
    let (folder, app) = (folder(), image("app"));
    let pod = pulling_pod(&folder, "app:1");
    for annotation in [REF_NAME, "org.opencontainers.image.base.name"] {
        let package = zarf(&app, annotation, "app:1");
        let path = save(&folder, "package.zst", zstd(&package.tar()));
        let report = airgap(&path, &["--manifests", &pod]).finds(&[]).says("Zarf package");
        assert_eq!(names(&report), ["docker.io/library/app:1"]);
        report.says("1 artifact");
        airgap(&path, &["--importer", "k3s"]).finds(&["archive-import-refused"]);
    }
    let package = zarf(&app, REF_NAME, "app:1");
    unpack(&package, &folder.path().join("unpacked"));
    airgap(folder.path().join("unpacked"), &[]).finds(&[]);
    package.save(&folder, "agent/images/package.tar");
    airgap(folder.path().join("agent/images"), &[]).finds(&["archive-import-refused"]);
}

#[test]
fn damage_to_any_part_of_a_zarf_package_is_one_finding() {
    let (folder, app) = (folder(), image("app"));
    let good = || zarf(&app, REF_NAME, "app:1");
    let flip = |bytes: &mut Vec<u8>| bytes[10] ^= 1;
    let (layer, payload) = (&app.blob_digest(0)[7..], &digest(r#"{"critical":{}}"#)[7..]);
    for (package, code, text) in [
        (good().edit("components/", flip), "checksum-mismatch", "components/app.tar"),
        (good().without("sboms.tar"), "checksum-mismatch", "lacks files"),
        (good().without("images/index.json"), "checksum-mismatch", "images/index.json"),
        (good().with("._sboms.tar", ""), "checksum-mismatch", "does not list: ._sboms.tar"),
        (good().edit("checksums.txt", flip), "checksum-mismatch", "does not match zarf.yaml"),
        (good().with("zarf.yaml", "components: secret"), "manifest-invalid", "zarf.yaml"),
        (good().edit(layer, flip), "blob-corrupt", "has changed"),
        (good().without(layer), "blob-missing", "is missing"),
        (good().edit(payload, flip), "blob-corrupt", "part of the artifact"),
        (zarf(&app, REF_NAME, "app:1, {name: db:2}"), "image-missing", "library/db:2"),
        (zarf(&app.clone().command(&["x"]), REF_NAME, "app:1"), "entrypoint-not-found", "x"),
    ] {
        let report = airgap(package.save(&folder, "a.tar"), &[]).finds(&[code]).says(text);
        assert!(!report.stdout.contains("secret"));
    }
    let header = r#"{"Sha256Sum":"00","Bytes":9,"Count":2}"#;
    airgap(save(&folder, "a.tar.zst.part000", header), &[]).exits(1).says("split into parts");
}

/// A store with an image for two platforms, its signature, a chart and a file.
fn hauler(kinds: &str, app: &Image, other: &Image) -> Archive {
    let mut store = Archive::default();
    let entry = |target, kind: &str, name: &str| {
        annotated(target, json!({"kind": format!("{kinds}/{kind}"), REF_NAME: name}))
    };
    let of_image = |target, kind| {
        let mut target = entry(target, kind, "library/app:1");
        target["annotations"]["io.containerd.image.name"] = "index.docker.io/library/app:1".into();
        target
    };
    let platforms = vec![store.add_image(app), store.add_image(other)];
    let config = ("application/vnd.content.hauler.file.local.config.v1+json", "{}");
    let file =
        artifact(&mut store, config, ("application/vnd.content.hauler.file.layer.v1", b"#!"));
    let targets = vec![
        of_image(store.add_index(platforms), "imageIndex"),
        entry(chart(&mut store), "image", "hauler/app:1.0.0"),
        entry(file, "image", "hauler/install.sh:latest"),
        of_image(signature(&mut store), "sigs"),
    ];
    store.with_index(targets)
}

#[test]
fn a_haul_has_its_own_names_and_its_artifacts_are_hashed() {
    let (folder, app, other) = (folder(), image("app"), image("other").on("s390x"));
    let pod = pulling_pod(&folder, "app:1");
    for kinds in ["dev.hauler", "dev.cosignproject.cosign"] {
        let store = hauler(kinds, &app, &other);
        unpack(&store.clone().without("oci-layout"), &folder.path().join(kinds));
        for path in [save(&folder, "haul.tar.zst", zstd(&store.tar())), folder.path().join(kinds)] {
            let report = airgap(path, &["--manifests", &pod]).finds(&[]).says("3 artifacts");
            assert_eq!(names(&report), ["docker.io/library/app:1"]);
        }
    }
    let store = || hauler("dev.hauler", &app, &other);
    let changed = store().edit(&digest(chart_bytes())[7..], |bytes| bytes[20] ^= 1);
    airgap(changed.save(&folder, "a.tar"), &[]).finds(&["blob-corrupt"]).says("hauler/app:1.0.0");
    airgap(store().without(&other.blob_digest(0)[7..]).save(&folder, "a.tar"), &[])
        .finds(&["blob-missing"])
        .says("another platform");
}

#[test]
fn a_haul_for_an_importer_is_read_as_containerd_reads_it() {
    let (folder, app) = (folder(), image("app").named("app:1"));
    let store = hauler("dev.hauler", &app, &image("other").on("s390x"));
    // The signature takes the name of its image, and no pod could ask for that name anyway.
    airgap(store.save(&folder, "a.tar"), &["--importer", "k3s"])
        .finds(&["image-name-conflict", "warning:image-name-unreachable"]);
    // As hauler store save --containerd writes it.
    let layers = [testkit::archive::blob_name(&app.blob_digest(0))];
    let list = json!([{"Config": testkit::archive::blob_name(&app.id()), "RepoTags": ["app:1"], "Layers": layers}]);
    let haul = store.without("oci-layout").with("manifest.json", list.to_string());
    airgap(haul.save(&folder, "a.tar"), &["--importer", "k3s"]).finds(&[]).says("docker-save");
    airgap(haul.save(&folder, "a.tar"), &[]).finds(&[]).says("Hauler store");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_skopeo_syncs_is_named_by_its_folders() {
    let node = testkit::Setup::new("overlayfs").prepare();
    let (folder, app) = (node.folder(), image("app"));
    let mut layout = Archive::default();
    let platforms = vec![layout.add_image(&app), layout.add_image(&image("other").on("s390x"))];
    let target = annotated(layout.add_index(platforms), json!({REF_NAME: "1"}));
    layout.with_index(vec![target]).save(folder, "source.tar");
    let crane = testkit::node::tools().join("crane/usr/bin/crane");
    node.sh(&format!(
        "cd {folder:?}; mount -t tmpfs tmpfs /var/lib
        {crane:?} registry serve --address 127.0.0.1:5000 >/dev/null 2>&1 &
        until {crane:?} catalog 127.0.0.1:5000; do kill -0 $!; sleep 0.1; done
        for tag in 1 2; do
            skopeo copy -q --all --dest-tls-verify=false oci-archive:source.tar docker://127.0.0.1:5000/team/app:$tag
        done
        sync='skopeo sync --src docker --dest dir --src-tls-verify=false'
        $sync --scoped --all 127.0.0.1:5000/team/app scoped
        $sync 127.0.0.1:5000/team/app:1 flat
        skopeo copy -q --override-arch {} oci-archive:source.tar dir:single",
        architecture()
    ))
    .success();

    let pod = pulling_pod(folder, "127.0.0.1:5000/team/app:2");
    let report = airgap(folder.join("scoped"), &["--manifests", &pod]).finds(&[]);
    assert_eq!(names(&report), ["127.0.0.1:5000/team/app:1", "127.0.0.1:5000/team/app:2"]);
    for path in ["flat", "flat/app:1"] {
        assert_eq!(names(&airgap(folder.join(path), &[]).finds(&[])), ["docker.io/library/app:1"]);
    }
    Ran::of(Command::new("tar").args(["-cf", "flat.tar", "-C", "flat", "."]).current_dir(folder))
        .success();
    airgap(folder.join("flat.tar"), &[]).finds(&["archive-not-image"]).says("give the folder");
    let single = folder.join("single");
    assert_eq!(airgap(&single, &[]).finds(&[]).json()["images"][0]["id"], app.id());
    airgap(&single, &["--importer", "ctr"]).finds(&["archive-import-refused"]);
    Ran::of(Command::new("tar").args(["-cf", "../single.tar", "."]).current_dir(&single)).success();
    airgap(folder.join("single.tar"), &[]).finds(&["archive-import-refused"]);
    fs::write(single.join(&app.blob_digest(0)[7..]), "").unwrap();
    airgap(&single, &[]).finds(&["blob-corrupt"]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_folder_a_pipe_and_a_package_supply_discarded_layers() {
    let (node, app) = (testkit::Setup::new("overlayfs").start(), image("app"));
    let archive = Archive::oci(&[&app]);
    node.import(&archive, &["--discard-unpacked-layers"]);
    node.discard_layers();
    node.verify(&[]).finds(&["warning:layer-discarded"]);

    let images = node.folder().join("images");
    save(&images, "a.tar", "<html>");
    Archive::oci(&[&image("other")]).save(&images, "b.tar");
    save(&images, "more/package.tar.zst", zstd(&zarf(&app, REF_NAME, "app:1").tar()));
    node.verify(&["--against", images.to_str().unwrap()]).finds(&[]);

    fs::write(node.snapshot_with("name").join("name"), "bad").unwrap();
    let piped = |command, options: &[&str]| {
        let options = [options, &["--against", "-"]].concat();
        Ran::fed(&mut node.json_command(command, &options), &gzip(&archive.tar()))
    };
    piped("node", &[]).finds(&["file-modified /name"]);
    piped("repair", &["--apply"]).finds(&[]);
}
