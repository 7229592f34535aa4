//! A pod that fails has the same origin in an archive and on a node.

use std::{fs, path::Path};

use serde_json::json;
use testkit::{
    Archive, Image, Layer, Setup,
    archive::save,
    programs::{compile, tiny_base, with_host_programs},
};

use crate::airgap;

/// An image whose own command starts. `/tool` needs a library that it lacks.
fn image(folder: &Path) -> Image {
    compile(folder, "cc", "libgone.so", "int gone(void) { return 0; }", "-shared -fPIC");
    let main = "int gone(void); int main(void) { return gone(); }";
    let layer = with_host_programs(tiny_base(), &["/bin/true"])
        .program("tool", compile(folder, "cc", "tool", main, "-lgone"))
        .program("script", "#!/bin/absent\n");
    Image::new("app").layer(&layer).command(&["/bin/true"])
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_archive_and_a_node_blame_alike() {
    let node = Setup::new("overlayfs").start();
    let image = image(node.folder());
    let archive = node.import(&Archive::docker(&[&image]), &[]);
    for (command, code, origin) in [
        ("/tool", "library-missing", "image"),
        ("/script", "interpreter-missing", "image"),
        ("/typo", "entrypoint-not-found", "workload"),
    ] {
        let container = json!({"name": "main", "image": image.name, "command": [command]});
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "web"},
            "spec": {"containers": [container]},
        });
        let manifests = save(node.folder(), "pod.json", pod.to_string());
        let in_archive = airgap(&archive, &["--manifests", manifests.to_str().unwrap()]).exits(1);

        node.container(&["containers", "create"], &[], &image, "web", &[command]).success();
        let on_node = node.verify(&[]).exits(1);
        node.ctr(&["containers", "rm", "web"]).success();

        for ran in [in_archive, on_node] {
            assert_eq!(ran.finding(code)["origin"], origin, "{command}");
        }
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn damage_does_not_hide_the_fault_of_an_image_with_a_library_in_each_layer() {
    let node = Setup::new("overlayfs").start();
    let folder = node.folder();
    let library =
        compile(folder, "cc", "libgone.so", "int one(void) { return 1; }", "-shared -fPIC");
    let base = with_host_programs(tiny_base(), &["/bin/true"]).file("readme", "text");
    let mut image = Image::new("app").layer(&base).command(&["/tool"]);
    let mut flags = String::from("-Wl,--no-as-needed -Wl,-rpath,/opt");
    for number in 0..30 {
        fs::write(folder.join(format!("lib{number}.so")), &library).unwrap();
        image = image.layer(&Layer::new().program(&format!("opt/lib{number}.so"), &library));
        flags += &format!(" -l{number}");
    }
    let tool = compile(folder, "cc", "tool", "int main(void) {}", &format!("{flags} -lgone"));
    let image = image.layer(&Layer::new().program("tool", tool));
    node.import(&Archive::docker(&[&image]), &[]);
    node.run(&image, &[]).exits(127).says("libgone.so");
    fs::write(node.snapshot_with("readme").join("readme"), "").unwrap();

    // The first scan reads the layers, and the second takes them from the cache.
    let cache = folder.join("cache");
    for _ in 0..2 {
        let report = node.verify(&["--cache", cache.to_str().unwrap()]).exits(1);
        assert_eq!(report.finding("library-missing")["origin"], "image");
    }
}
