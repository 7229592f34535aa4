//! A pod that fails has the same origin in an archive and on a node.

use std::path::Path;

use serde_json::json;
use testkit::{
    Archive, Image, Setup,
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
