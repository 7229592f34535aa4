//! What a rebuild brings back, and what it must not.

use testkit::{
    Archive, Image, Layer, Setup,
    docker::{Containerd, Docker, Store as DockerStore},
    programs::busybox_base,
};

use super::{Has, Store, assert_clean};

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_its_owner_removed_stays_removed() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    let other = store.images[2].clone();
    for damage in ["rm $META", "cp $HOME/sound/root/*.bolt/meta.db $META; rm $BACKEND"] {
        store.restore();
        store.verify().finds(&[]);
        store.node.start();
        store.node.ctr(&["images", "rm", "example.test/app:second"]).success();
        store.node.import(
            &Archive::docker(&[&other.clone().named("example.test/late:v1").user("7")]),
            &[],
        );
        store.verify().finds(&[]);
        // No scan sees this one go.
        store.node.ctr(&["images", "rm", "--sync", &other.name]).success();
        let names = store.image_lines();
        store.node.stop();
        store.sh(damage);
        assert_clean(&store.repair(), damage);
        store.start_and_collect();
        assert_eq!(store.image_lines(), names, "{damage}");
        store.node.stop();
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_cache_holds_no_container_and_outlasts_a_daemon_that_has_forgotten_all() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    store.node.start();
    let options = ["--env", "TOKEN=hunter2", "--label", "note=hunter2"];
    store
        .node
        .container(&["containers", "create"], &options, &store.images[1], "secret", &[])
        .success();
    store.verify().finds(&[]);
    store.node.stop();
    store.sh("grep -q hunter2 $META; grep -rq app:second $HOME/cache-root; ! grep -rq hunter2 $HOME/cache-root");

    store.sh("rm $META");
    store.node.start();
    store.verify().finds(&["metadata-corrupt"]);
    store.node.kill();
    assert_clean(&store.repair(), "");
    store.start_and_collect();
    assert_eq!(store.image_lines(), store.names);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn namespaces_leases_and_a_running_container_are_kept() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    let sibling = store.images[1].clone();
    store.node.start();
    store.node.ctr(&["namespaces", "create", "tools", "team=a"]).success();
    store
        .node
        .ctr(&["-n", "tools", "images", "import", "--local", store.archive.to_str().unwrap()])
        .success();
    store.node.ctr(&["leases", "create", "--id", "held", "--expires", "0"]).success();
    store.node.container(&["run", "-d"], &[], &sibling, "server", &["/bin/sleep", "600"]).success();
    let state = |store: &Store| {
        let lists = [
            "namespaces ls",
            "-n tools images ls",
            "-n tools snapshots ls",
            // With both meta pages gone, the lease of the last transaction but one may come back.
            "leases ls -q id==held",
            "tasks ls",
        ];
        lists.map(|list| store.node.ctr(&Vec::from_iter(list.split(' '))).success().stdout)
    };
    store.verify().finds(&[]);
    let before = state(&store);
    for damage in ["rm $BACKEND", "zero $META 0 2"] {
        store.node.stop();
        store.sh(damage);
        let repaired = store.repair().finds(&[]);
        assert!(!repaired.stdout.contains("reboot"), "{repaired:?}");
        store.start_and_collect();
        assert_eq!(state(&store), before, "{damage}");
    }

    store.node.stop();
    store.sh("rm $META $BACKEND");
    store.repair().says("reboot");
    store.start_and_collect();
    assert_eq!(state(&store)[..3], before[..3]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn layers_that_differ_in_one_byte_one_mode_or_one_whiteout_are_told_apart() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::Blobs);
    let base = busybox_base().file("a", "").file("b", "");
    let mut layers: Vec<_> =
        (10..50).map(|number| Layer::new().file("version", number.to_string())).collect();
    let same = || Layer::new().file("version", "00");
    layers.extend([
        same(),
        same().mode(0o600),
        same().owner(7, 7),
        same().whiteout("a"),
        same().whiteout("b"),
    ]);
    layers.extend([same().xattr("user.a", "1"), Layer::new()]);
    let image = |(number, layer): (usize, &Layer)| {
        Image::new(&format!("v{number}")).layer(&base).layer(layer).command(&["/bin/true"])
    };
    let images: Vec<_> = layers.iter().enumerate().map(image).collect();
    store.node.start();
    store.node.import(&Archive::docker(&Vec::from_iter(&images)), &[]);
    store.node.stop();

    store.sh("rm $META $BACKEND");
    let repaired = store.repair();
    assert_clean(&repaired, "");
    let report = repaired.json();
    let mut steps = report["repair"]["steps"].as_array().unwrap().clone();
    steps.retain(|step| step["action"] != "rebuild-records");
    // The directory of `job` is the only one that is no layer's.
    assert_eq!(steps.len(), 1, "{steps:?}");
    assert!(
        report["images"].as_array().unwrap().iter().all(|image| image["unpacked"] == true),
        "{report}"
    );
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_blob_with_wrong_bytes_gets_no_record() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    let digest = store.images[0].blob_digest(1);
    store.sh(&format!("zero {:?} 1 1; rm $META", store.node.blob(&digest)));
    assert_clean(&store.repair(), "");
    store.start_and_collect();
    assert!(!store.node.ctr(&["content", "ls", "-q"]).success().stdout.contains(&digest));
    store.sh(&format!("grep -q {} $ROOT/imgverify-quarantine/*/list.jsonl", &digest[7..]));
    store.assert_images_run("");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn docker_keeps_its_images_and_the_files_of_its_containers() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    let sibling = store.images[1].clone();
    store.node.start();
    {
        let docker = Docker::start(&store.node, DockerStore::Containerd, Containerd::OfTheNode);
        docker.load(&[&sibling]);
        let count = "echo x >>/count; cat /count";
        docker
            .docker(&[
                "run",
                "--network=none",
                "--name",
                "counter",
                "--entrypoint=/bin/sh",
                &sibling.name,
                "-c",
                count,
            ])
            .success();
        store.verify().finds(&[]);
        docker.stop();
    }
    store.node.stop();
    store.sh("rm $META $BACKEND");
    assert_clean(&store.repair(), "");
    store.start_and_collect();
    let docker = Docker::start(&store.node, DockerStore::Containerd, Containerd::OfTheNode);
    docker.docker(&["start", "counter"]).success();
    assert_eq!(docker.docker(&["wait", "counter"]).success().stdout, "0\n");
    docker.docker(&["cp", "counter:/count", "-"]).success().says("x\nx\n");
    docker.docker(&["run", "--network=none", "--rm", &sibling.name]).success();
    docker.docker(&["rm", "counter"]).success();
}
