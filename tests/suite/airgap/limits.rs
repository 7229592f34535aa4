//! Small archives that would take much memory or time. Each is refused within 256 MiB.

use std::process::Command;

use serde_json::{Value, json};
use testkit::{
    Archive, Image, Layer, Ran,
    archive::{MANIFEST, named, save},
    image::zstd,
};

use super::archives::{folder, image};
use crate::airgap;

#[track_caller]
fn is_refused(archive: &Archive, limit: &str) {
    let (folder, packed) = (folder(), zstd(&archive.tar()));
    assert!(packed.len() < 1 << 20, "{} bytes", packed.len());
    let mut command = Command::new("sh");
    testkit::run::isolate(&mut command);
    command
        .args(["-c", r#"ulimit -v 3145728; exec time -qf %M -o "$2" "$0" airgap --jobs 2 "$1""#]);
    command.arg(testkit::node::program()).arg(save(&folder, "a.tar.zst", packed));
    let peak = save(&folder, "peak", Vec::new());
    Ran::of(command.arg(&peak)).exits(2).says(&format!("{limit} limit"));
    let kibibytes: u64 = std::fs::read_to_string(peak).unwrap().trim().parse().unwrap();
    assert!(kibibytes < 256 << 10, "{kibibytes} KiB");
}

fn layer_of(count: usize, add: impl Fn(Layer, usize) -> Layer) -> Layer {
    (0..count).fold(Layer::new(), add)
}

#[test]
fn implied_directories_count() {
    let deep = "a/".repeat(2000);
    let layer = layer_of(6000, |layer, number| layer.file(format!("{number}/{deep}x"), ""));
    is_refused(&Archive::oci(&[&image("a").layer(&layer)]), "expansion");
}

#[test]
fn a_layer_counts_again_on_each_other_base() {
    let deep = "a/".repeat(1000);
    let shared = layer_of(100, |layer, number| layer.file(format!("{number}/{deep}x"), ""));
    let images: Vec<Image> =
        (0..30).map(|base| image(&format!("a{base}")).layer(&shared)).collect();
    let images: Vec<&Image> = images.iter().collect();
    let folder = folder();
    airgap(Archive::oci(&images[..1]).save(&folder, "a.tar"), &[]).finds(&[]);
    is_refused(&Archive::oci(&images), "expansion");
}

#[test]
fn xattrs_count_each_time_that_they_are_inherited() {
    let first = Layer::new().dir("d").xattr("user.a", vec![1; 900_000]);
    let layer = (0..5000).fold(first, |layer, _| layer.dir("d"));
    is_refused(&Archive::oci(&[&image("a").layer(&layer)]), "expansion");
}

#[test]
fn a_document_counts_each_time_that_it_is_used() {
    let large = image("a").set("Padding", vec![json!({}); 20_000]);
    let mut archive = Archive::default();
    let manifest = archive.add_image(&large.clone().on("s390x"));
    let target = named(archive.add_index(vec![manifest; 5000]), &large.name);
    is_refused(&archive.with_index(vec![target]), "total JSON size");

    let repeated = Archive::docker(&[&large])
        .edit_json("manifest.json", |list| *list = vec![list[0].clone(); 5000].into());
    is_refused(&repeated, "expansion");
}

#[test]
fn empty_objects_count_as_the_descriptors_that_they_become() {
    let index = format!(r#"{{"manifests":[{}{{}}]}}"#, "{},".repeat(6_000_000));
    is_refused(&Archive::oci(&[&image("a")]).with("index.json", &index), "total JSON size");
    let mut archive = Archive::default();
    let target: Value = named(archive.add_blob(MANIFEST, index), "example.test/a:v1");
    is_refused(&archive.with_index(vec![target]), "total JSON size");
}

#[test]
fn documents_are_not_kept_without_end() {
    let document = format!("{{{}}}", " ".repeat(16 << 20));
    let mut archive = Archive::oci(&[&image("a")]);
    for number in 0..9 {
        archive = archive.with(&format!("{number}.json"), &document);
    }
    is_refused(&archive, "total JSON size");
}

#[test]
fn a_docker_save_image_has_no_more_layers_than_another() {
    let archive = Archive::docker(&[&image("a")])
        .edit_json("manifest.json", |list| list[0]["Layers"] = vec!["x"; 100_000].into());
    is_refused(&archive, "layers per image");
}

#[test]
fn the_start_check_counts_for_each_image() {
    let passwd = Layer::new().file("etc/passwd", "#".repeat(900_000));
    let base = image("a").layer(&passwd);
    let mut archive = Archive::docker(&[&base]);
    let mut list = Vec::new();
    let layers = [0, 1].map(|layer| format!("{}/layer.tar", &base.blob_digest(layer)[7..]));
    for number in 0..1500 {
        let mut config = base.config.clone();
        config["config"]["User"] = format!("user{number}").into();
        archive = archive.with(&number.to_string(), config.to_string());
        list.push(json!({"Config": number.to_string(), "Layers": layers}));
    }
    is_refused(&archive.with("manifest.json", Value::from(list).to_string()), "expansion");
}
