//! `airgap --importer ctr`, with the real `ctr images import` as the judge, and the real producers.

use serde_json::{Value, json};
use testkit::{
    Archive, Image, Layer, Setup,
    archive::{INDEX, MANIFEST, Member, named, save},
    docker::{Containerd, Docker, Store},
    image::{architecture, digest, gzip, zstd},
    programs::tiny_base,
};

use crate::{airgap, root_tests};

/// Makes archives whose layers no other has, so that no import is served by an earlier one.
#[derive(Default)]
struct Cases(Vec<(&'static str, &'static str, Vec<u8>)>);

impl Cases {
    /// `code` is that of the one error, if there is one.
    fn bytes(
        &mut self,
        name: &'static str,
        code: &'static str,
        make: impl FnOnce(Image) -> Vec<u8>,
    ) {
        let image = Image::new(name).layer(&tiny_base().file("name", name)).command(&["true"]);
        self.0.push((name, code, make(image)));
    }

    fn add(&mut self, name: &'static str, code: &'static str, make: impl FnOnce(Image) -> Archive) {
        self.bytes(name, code, |image| make(image).tar());
    }

    fn layer(&mut self, name: &'static str, code: &'static str, layer: Layer) {
        self.add(name, code, |image| Archive::oci(&[&image.gzip_layer(&layer)]));
    }

    fn manifest(&mut self, name: &'static str, code: &'static str, edit: impl FnOnce(&mut Value)) {
        self.indexed(name, code, |archive, image| archive.add_edited(image, edit));
    }

    fn indexed(
        &mut self,
        name: &'static str,
        code: &'static str,
        target: impl FnOnce(&mut Archive, &Image) -> Value,
    ) {
        self.add(name, code, |image| {
            let mut archive = Archive::default();
            let target = named(target(&mut archive, &image), &image.name);
            archive.with_index(vec![target])
        });
    }
}

const SOUND: &str = "";
const REFUSED: &str = "archive-import-refused";

fn docker(image: Image) -> Archive {
    Archive::docker(&[&image])
}

fn oci(image: Image) -> Archive {
    Archive::oci(&[&image])
}

fn absent(architecture: &str) -> Value {
    json!({"mediaType": MANIFEST, "digest": digest(architecture), "size": 9, "platform": {"os": "linux", "architecture": architecture}})
}

fn formats(cases: &mut Cases) {
    let relink = |archive: Archive, name: &str, member: fn(String) -> Member, prefix: &str| {
        let target = format!("{prefix}{}", archive.0[0].0);
        archive.with_member(name, member(target)).edit_json("manifest.json", |manifest| {
            manifest[0]["Layers"][0] = "twin/layer.tar".into()
        })
    };
    cases.add("docker", SOUND, docker);
    cases.add("oci", SOUND, oci);
    cases.add("index-first", SOUND, |image| oci(image).reversed());
    cases.add("dot-prefix", SOUND, |image| docker(image).prefixed("./"));
    cases.add("both-formats", SOUND, |image| {
        Archive([docker(image.clone()).0, oci(image).0].concat())
    });
    cases.add("symlinked-layer", SOUND, |image| {
        relink(docker(image), "twin/layer.tar", Member::Symlink, "../")
    });
    cases.add("symlink-with-prefix", REFUSED, |image| {
        relink(docker(image), "./twin/layer.tar", Member::Symlink, "../")
    });
    cases.add("hard-linked-layer", REFUSED, |image| {
        relink(docker(image), "twin/layer.tar", Member::HardLink, "")
    });
    cases.add("dangling-symlink", REFUSED, |image| {
        docker(image).with_member("stray", Member::Symlink("nowhere".into()))
    });
    cases.add("unclean-path", REFUSED, |image| {
        docker(image).edit_json("manifest.json", |manifest| {
            manifest[0]["Config"] = format!("./{}", manifest[0]["Config"].as_str().unwrap()).into()
        })
    });
    cases.add("invalid-tag", REFUSED, |image| docker(image.named("Not A Name")));
    cases.add("lower-case-keys", SOUND, |image| {
        docker(image).edit("manifest.json", |bytes| *bytes = bytes.to_ascii_lowercase())
    });
    cases.add("null-fields", SOUND, |image| {
        oci(image.set("Env", Value::Null).set("Labels", json!({"a": null})))
    });
    cases.add("misnamed-blob", SOUND, |image| {
        let mut archive = oci(image);
        archive.0[0].0 = "anywhere".into();
        archive
    });
    cases.add("no-layout", REFUSED, |image| oci(image).without("oci-layout"));
    cases.add("layout-version", REFUSED, |image| {
        oci(image).with("oci-layout", r#"{"imageLayoutVersion":"2.0.0"}"#)
    });
    cases.add("layout-overrides", REFUSED, |image| docker(image).with_index(Vec::new()));
    cases.add("layout-without-index", REFUSED, |image| {
        docker(image).with_index(Vec::new()).without("index.json")
    });
    cases.add("unused-bad-manifest", "manifest-invalid", |image| {
        oci(image).with("manifest.json", "[{")
    });
    cases.add("bad-index", "manifest-invalid", |image| oci(image).with("index.json", "{"));
    cases.add("top-folder", "archive-not-image", |image| docker(image).prefixed("images/"));
    cases.bytes("rootfs", "archive-not-image", |image| image.layers[0].1.clone());
    cases.bytes("web-page", "archive-not-image", |_| b"<!DOCTYPE html><html>404</html>".into());
    cases.bytes("empty", "archive-not-image", |_| Vec::new());
    cases.bytes("gzip", REFUSED, |image| gzip(&oci(image).tar()));
    cases.bytes("zstd", REFUSED, |image| zstd(&oci(image).tar()));
    cases.bytes("cut-in-member", "archive-truncated", |image| {
        oci(image).reversed().tar()[..5000].into()
    });
    cases.bytes("cut-before-index", "archive-truncated", |image| {
        docker(image).without("manifest.json").tar().split_last_chunk::<1024>().unwrap().0.into()
    });
    cases.bytes("no-end-marker", SOUND, |image| {
        docker(image).tar().split_last_chunk::<1024>().unwrap().0.into()
    });
    cases.bytes("bad-header", "archive-corrupt", |image| {
        let mut tar = oci(image).reversed().tar();
        tar[2048 + 130] ^= 1;
        tar
    });
}

fn contents(cases: &mut Cases) {
    let flip = |bytes: &mut Vec<u8>| bytes[1030] ^= 1;
    let other = if architecture() == "amd64" { "arm64" } else { "amd64" };
    cases.add("docker-flipped", "diff-id-mismatch", |image| docker(image).edit("layer.tar", flip));
    cases.add("oci-flipped", "blob-corrupt", |image| {
        oci(image.clone()).edit(&image.blob_digest(0)[7..], flip)
    });
    cases.add("docker-no-layer", "blob-missing", |image| docker(image).without("layer.tar"));
    cases.add("docker-no-config", "blob-missing", |image| {
        docker(image.clone()).without(&image.id()[7..])
    });
    cases.add("oci-no-layer", "blob-missing", |image| {
        oci(image.clone()).without(&image.blob_digest(0)[7..])
    });
    cases
        .add("oci-no-config", "blob-missing", |image| oci(image.clone()).without(&image.id()[7..]));
    cases.add("wrong-diff-id", "diff-id-mismatch", |image| {
        oci(image.blob("tar", Layer::new().file("a", "").tar(), b"other"))
    });
    cases.add("config-wrong-type", "config-invalid", |image| oci(image.set("Cmd", "a string")));
    cases.add("other-architecture", "platform-missing", |image| {
        docker(image.on(other).command(&[]))
    });
    cases.manifest("too-few-layers", "config-invalid", |manifest| manifest["layers"] = json!([]));
    cases.manifest("schema-1", "manifest-invalid", |manifest| manifest["fsLayers"] = json!([{}]));
    cases.manifest("manifest-says-index", "manifest-invalid", |manifest| {
        manifest["mediaType"] = INDEX.into()
    });
    cases.indexed("nested-indexes", SOUND, |archive, image| {
        let manifest = archive.add_image(image);
        let inner = archive.add_index(vec![manifest]);
        archive.add_index(vec![inner])
    });
    cases.indexed("absent-foreign-platform", SOUND, |archive, image| {
        let statement =
            archive.add_blob("application/vnd.in-toto+json", r#"{"_type":"statement"}"#);
        let attestation = archive
            .add_edited(&Image::new("attestation").on("unknown"), |manifest| {
                manifest["layers"] = json!([statement])
            });
        let manifest = archive.add_image(image);
        archive.add_index(vec![absent(other), attestation, manifest])
    });
    cases.indexed("absent-own-platform", "platform-missing", |archive, image| {
        let manifest = archive.add_image(&image.clone().on(other).command(&[]));
        archive.add_index(vec![absent(architecture()), manifest])
    });
    cases.indexed("absent-manifest", "blob-missing", |archive, _| {
        archive.add_index(vec![absent(architecture())])
    });
}

fn layers(cases: &mut Cases) {
    let tar = Layer::new().file("a", "b").tar();
    let (first, rest) = tar.split_at(600);
    let mut blob = |name, code, kind, blob: &[u8], plain: &[u8]| {
        cases.add(name, code, |image| oci(image.blob(kind, blob.into(), plain)))
    };
    blob(
        "zstd-layer",
        SOUND,
        "tar+zstd",
        &[&b"\x50\x2a\x4d\x18\x01\0\0\0x"[..], &zstd(first), &zstd(rest)].concat(),
        &tar,
    );
    blob(
        "gzip-members-as-in-estargz",
        SOUND,
        "tar+gzip",
        &[gzip(first), gzip(rest), gzip(b"")].concat(),
        &tar,
    );
    blob("gzip-type-plain-bytes", SOUND, "tar+gzip", &tar, &tar);
    blob("plain-type-gzip-bytes", "layer-invalid", "tar", &gzip(&tar), &tar);
    blob("zero-byte-layer", SOUND, "tar", b"", b"");
    blob(
        "trailing-bytes",
        SOUND,
        "tar",
        &[&tar[..], b"more"].concat(),
        &[&tar[..], b"more"].concat(),
    );
    blob("no-last-padding", SOUND, "tar", &tar[..513], &tar[..513]);
    blob("cut-layer", "layer-invalid", "tar", &tar[..300], &tar[..300]);
    blob("cut-gzip", "layer-invalid", "tar+gzip", &gzip(&tar)[..40], &tar);
    blob("not-a-tar", "layer-invalid", "tar", &[b'x'; 2000], &[b'x'; 2000]);
    cases.layer(
        "odd-names",
        SOUND,
        Layer::new()
            .dir("./")
            .file("../../up", "")
            .file(format!("{}\n/x", "n".repeat(200)), "")
            .file("/a//b/./c", ""),
    );
    cases.layer("link-to-nothing", "layer-invalid", Layer::new().hard_link("a", "absent"));
    cases.layer("link-to-lower-layer", "layer-invalid", Layer::new().hard_link("a", "name"));
    cases.layer("below-a-file", "layer-invalid", Layer::new().file("a", "").file("a/b", ""));
    cases.layer("below-a-lower-file", SOUND, Layer::new().file("name/b", ""));
    cases.layer("whiteout-after-file", "layer-invalid", Layer::new().file("a", "").whiteout("a"));
    cases.layer("two-below-a-lower-file", "layer-invalid", Layer::new().file("name/b/c", ""));
    let mut after_removal = |name, code, layers: &[Layer]| {
        let (first, second) = (Layer::new().file("a/b/old", ""), Layer::new().whiteout("a"));
        cases.add(name, code, |image| {
            oci(layers.iter().fold(image.layer(&first).layer(&second), Image::layer))
        })
    };
    let (parents, whiteout) = (Layer::new().dir("a").dir("a/b"), Layer::new().whiteout("a/b/old"));
    after_removal(
        "whiteout-before-parents",
        "layer-invalid",
        &[whiteout.clone().dir("a").dir("a/b")],
    );
    after_removal("whiteout-after-parents", SOUND, &[parents.clone().whiteout("a/b/old")]);
    after_removal("parents-in-between", SOUND, &[parents, whiteout.clone()]);
    after_removal("one-parent-in-between", "layer-invalid", &[Layer::new().dir("a"), whiteout]);
    after_removal("one-implied-parent", SOUND, &[Layer::new().file("a/new", "")]);
    cases.layer("whiteout-of-nothing", "layer-invalid", Layer::new().file(".wh.", ""));
    cases.layer("name-too-long", "layer-invalid", Layer::new().file("n".repeat(256), ""));
}

fn the_verdict_is_ctrs(add: fn(&mut Cases)) {
    let (node, mut cases, mut wrong) =
        (Setup::new("overlayfs").start(), Cases::default(), Vec::new());
    add(&mut cases);
    for (name, code, bytes) in cases.0 {
        let path = save(node.folder(), name, &bytes);
        let imported = node.import_file(&path, &[]);
        let listed =
            node.ctr(&["images", "check", "--quiet"]).stdout.contains(&format!("/{name}:v1"));
        let report = airgap(&path, &["--importer", "ctr"]);
        let errors = report.findings().into_iter().filter(|finding| finding["severity"] == "error");
        let codes: Vec<_> =
            errors.map(|finding| finding["code"].as_str().unwrap().to_owned()).collect();
        if (imported.status == 0 && listed) != (report.status == 0) || codes.join(" ") != code {
            wrong.push(format!(
                "{name}: ctr {} {listed} {:?}\n    {:?}",
                imported.status,
                imported.stderr,
                report.findings()
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

root_tests!(the_verdict_is_ctrs {
    for_formats: formats;
    for_contents: contents;
    for_layers: layers;
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_real_producers_write_is_clean() {
    let (node, [app, sibling, _]) =
        (Setup::new("overlayfs").start(), crate::node::faults::images());
    let source = node.import(&Archive::oci(&[&app, &sibling]), &[]);
    let (folder, one, two) = (node.folder().display(), &app.name, &sibling.name);
    // Through the transfer service, ctr can exit before it has written the archive's end.
    node.ctr(&["images", "export", "--local", &format!("{folder}/ctr.tar"), one, two]).success();
    let store = "--root /run/store --runroot /run/runroot --storage-driver vfs";
    let crane = testkit::node::tools().join("crane/usr/bin/crane");
    node.sh(&format!(
        "cd {folder}; mount -t tmpfs tmpfs /var/lib; tar -xf {source:?} --one-top-level=layout
        sed -i s/io.containerd.image.name/org.opencontainers.image.ref.name/g layout/index.json
        skopeo copy -q oci:layout:{one} docker-archive:skopeo-docker.tar:{one}
        skopeo copy -q --dest-compress-format zstd docker-archive:skopeo-docker.tar oci-archive:skopeo-oci.tar:{one}
        skopeo copy -q oci:layout:{two} docker-archive:second:{two}
        for file in skopeo-docker.tar second; do podman {store} load -q -i $file; done
        podman {store} save -q -m -o podman-docker.tar {one} {two}
        podman {store} save -q --format oci-archive -o podman-oci.tar {one}
        buildah {store} commit -q $(buildah {store} from --pull-never {one}) oci-archive:buildah.tar:{one}
        {crane:?} registry serve --address 127.0.0.1:5000 >/dev/null 2>&1 &
        until {crane:?} push skopeo-docker.tar 127.0.0.1:5000/app:v1; do kill -0 $!; sleep 0.1; done
        {crane:?} pull 127.0.0.1:5000/app:v1 crane.tar
        {crane:?} pull --format legacy 127.0.0.1:5000/app:v1 crane-legacy.tar
        {crane:?} pull --format oci --annotate-ref 127.0.0.1:5000/app:v1 crane-layout
        for tool in gzip bzip2 lz4 xz zstd; do {{ head -c 3000 ctr.tar | $tool -1; tail -c +3001 ctr.tar | $tool -1; }} >$tool.tar; done
        lz4 -q -l ctr.tar legacy-lz4.tar"
    ))
    .success();
    let both = ["ctr", "podman-docker", "gzip", "bzip2", "lz4", "legacy-lz4", "xz", "zstd"]
        .map(|name| (name, 2));
    for (name, images) in both.into_iter().chain(
        ["skopeo-docker", "skopeo-oci", "podman-oci", "buildah", "crane", "crane-legacy"]
            .map(|name| (name, 1)),
    ) {
        let report =
            airgap(node.folder().join(format!("{name}.tar")), &["--importer", "any"]).finds(&[]);
        assert_eq!(report.json()["totals"]["images"], images, "{name}");
    }
    airgap(node.folder().join("layout"), &[]).finds(&[]);
    airgap(node.folder().join("crane-layout"), &[]).finds(&[]);
    airgap(node.folder().join("xz.tar"), &["--importer", "ctr"]).finds(&[REFUSED]);
}

fn what_docker_saves_is_clean(store: Store) {
    let (node, [app, sibling, _]) =
        (Setup::new("overlayfs").start(), crate::node::faults::images());
    let docker = Docker::start(&node, store, Containerd::OfTheNode);
    docker.load(&[&app, &sibling]);
    docker.docker(&["tag", &app.name, "short:1"]).success();
    let path = node.folder().join("saved.tar");
    let save = |names: &[&str]| {
        docker.docker(&[&["save", "-o", path.to_str().unwrap()], names].concat()).success();
    };

    save(&[&app.name, &sibling.name, "short:1"]);
    node.import_file(&path, &[]).success();
    let mut imported: Vec<_> =
        node.ctr(&["images", "ls", "-q"]).stdout.lines().map(Value::from).collect();
    imported.sort_by_key(Value::to_string);
    for importer in ["k3s", "ctr"] {
        let report = airgap(&path, &["--importer", importer]).finds(&[]).json();
        let images = report["images"].as_array().unwrap().iter();
        let mut names: Vec<_> =
            images.flat_map(|image| image["names"].as_array().unwrap().clone()).collect();
        names.sort_by_key(Value::to_string);
        assert_eq!((names.len(), &names), (3, &imported));
    }

    let mut damaged = std::fs::read(&path).unwrap();
    let text = damaged.windows(8).position(|bytes| bytes == b"diff_ids").unwrap();
    damaged[text] ^= 1;
    airgap(testkit::archive::save(node.folder(), "damaged.tar", damaged), &[])
        .finds(&["blob-corrupt"]);

    let id = docker.docker(&["images", "-q", &sibling.name]).success().stdout;
    save(&[id.trim()]);
    airgap(&path, &[]).finds(&["warning:image-name-unreachable"]);
}

root_tests!(what_docker_saves_is_clean {
    from_its_own_store: Store::Classic;
    from_containerds_store: Store::Containerd;
});
