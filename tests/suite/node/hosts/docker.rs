//! The store of a real dockerd.

use serde_json::json;
use testkit::{
    Node, Ran, Setup,
    archive::save,
    docker::{Containerd, Docker, Store},
};

use crate::{node::faults::images, root_tests};

/// `imgverify node` with no target, on a host that has only this Docker.
fn verify(node: &Node, options: &[&str]) -> Ran {
    node.imgverify(&[&["node", "--format", "json"], options].concat())
}

fn host(containerd: Containerd) -> Node {
    let before = "mount -t tmpfs tmpfs /var/lib".into();
    let setup = Setup { before, ..Setup::new("overlayfs") };
    if containerd == Containerd::OfTheNode { setup.start() } else { setup.prepare() }
}

/// `docker VERB --name NAME`, with no network.
fn container(docker: &Docker<'_>, verb: &str, name: &str, rest: &[&str]) -> Ran {
    docker.docker(&[&[verb, "--name", name, "--network", "none"], rest].concat())
}

fn names(report: &Ran, code: &str) -> Vec<String> {
    let containers = report.finding(code)["containers"].as_array().cloned().unwrap_or_default();
    let mut names: Vec<_> =
        containers.iter().map(|own| own["name"].as_str().unwrap().to_owned()).collect();
    names.sort();
    names
}

fn containers_are_checked_under_their_names(containerd: Containerd) {
    let node = host(containerd);
    let docker = Docker::start(&node, Store::Containerd, containerd);
    let [app, sibling, other] = images();
    docker.load(&[&app, &sibling, &other]);
    container(&docker, "run", "web", &["-d", "--entrypoint", "sleep", &app.name, "600"]).success();
    container(&docker, "run", "done", &[&app.name]).success().says("started");
    let volume = ["-v", "/bin/busybox:/volume/true", "--entrypoint", "/volume/true", &other.name];
    container(&docker, "create", "supplied", &volume).success();
    docker.docker(&["volume", "create", "tools"]).success();
    node.sh("cp /bin/busybox /var/lib/docker/volumes/tools/_data/program").success();
    let part = "--mount=type=volume,src=tools,dst=/true,volume-subpath=program";
    container(&docker, "create", "part", &[part, "--entrypoint", "/true", &other.name]).success();
    assert_eq!(verify(&node, &[]).finds(&[]).json()["totals"]["containers"], 4);

    let id = docker.docker(&["images", "-q", &app.name]).success().stdout;
    let report = verify(&node, &[id.trim()]).finds(&[]).json();
    assert_eq!(report["images"][0]["names"], json!([app.name]));
    assert_eq!(report["totals"]["containers"], 2);

    // Neither leaves a record in containerd.
    let typo = ["-e", "KEY=SECRET-VALUE", "--entrypoint", "absent", &sibling.name];
    container(&docker, "run", "typo", &typo).says("executable file not found");
    let locked =
        ["--user", "5", "--cap-drop", "ALL", "--entrypoint", "/opt/private/key", &app.name];
    container(&docker, "run", "locked", &locked).says("permission denied");
    let report = verify(&node, &[]).exits(1);
    assert_eq!(names(&report, "entrypoint-not-found"), ["typo"]);
    assert_eq!(report.finding("entrypoint-not-found")["origin"], "workload");
    assert_eq!(report.findings().len(), 2, "{}", report.stdout);
    assert!(!report.says("locked").says("permission denied").stdout.contains("SECRET"));
    node.imgverify(&["node"]).says("container typo");
    docker.docker(&["rm", "typo", "locked"]).success();

    let new = ["--cache", "/run/cache", "--new"];
    verify(&node, &new).finds(&[]);
    let skipped = || verify(&node, &new).finds(&[]).json()["totals"]["skipped"].as_u64().unwrap();
    let all = skipped();
    docker.docker(&["start", "--attach", "done"]).success();
    assert!(skipped() < all, "what lies below a container that has ended again is read again");

    node.sh("rm $(find /var/lib/docker $HOME -path '*/snapshots/*/usr/bin/entry')").success();
    docker.docker(&["start", "done"]).exits(1).says("executable file not found");
    let report = verify(&node, &[]).finds(&["file-missing /usr/bin/entry"]);
    assert_eq!(names(&report, "file-missing"), ["done", "web"]);
    docker.docker(&["rm", "--force", "web"]).success();
    node.imgverify(&["repair", "--apply"]).success();
    docker.docker(&["start", "--attach", "done"]).success().says("started");
    verify(&node, &[]).finds(&[]);
}

root_tests!(containers_are_checked_under_their_names {
    system_containerd: Containerd::OfTheNode;
    own_containerd: Containerd::ItsOwn;
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn fixes_are_docker_commands_that_work() {
    let node = host(Containerd::OfTheNode);
    let docker = Docker::start(&node, Store::Containerd, Containerd::OfTheNode);
    let [app, sibling, other] = images();
    docker.load(&[&app, &sibling, &other]);
    let fix = |report: Ran, code: &str| {
        let fix = report.finding(code)["fix"].as_str().unwrap().to_owned();
        assert!(fix.contains("docker ") && !fix.contains("ctr "), "{fix}");
        fix
    };
    let follow = |fix: String| {
        let command = fix.rsplit_once("docker ").unwrap().1.split(',').next().unwrap();
        docker.docker(&command.split(' ').collect::<Vec<_>>()).success();
    };

    let list = save(node.folder(), "list", "example.test/absent:1");
    let report = verify(&node, &["--expect", list.to_str().unwrap()]).finds(&["image-missing"]);
    assert!(fix(report, "image-missing").starts_with("docker pull example.test/absent:1"));

    node.sh(&format!("echo >>{:?}", node.blob(&app.blob_digest(0)))).success();
    let finding = verify(&node, &[]).finds(&["blob-corrupt"]).finding("blob-corrupt");
    let archive = testkit::Archive::oci(&[&app]).save(node.folder(), "app.tar");
    let repair = finding["fix"].as_str().unwrap().split_once("ARCHIVE").unwrap().0;
    node.sh(&format!("{repair} {archive:?} --apply")).success();
    verify(&node, &[]).finds(&[]);

    let id = container(&docker, "create", "old", &[&other.name]).success().stdout;
    docker.docker(&["tag", &sibling.name, &other.name]).success();
    fix(verify(&node, &[]).finds(&["warning:container-image-stale"]), "container-image-stale");
    node.sh(&format!("ctr -a {:?} -n moby snapshots rm {id}", node.socket)).success();
    follow(fix(verify(&node, &[]).exits(1), "snapshot-missing"));
    assert_eq!(docker.docker(&["ps", "-aq"]).success().stdout, "");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_classic_graph_driver_is_named_as_unsupported() {
    let node = host(Containerd::ItsOwn);
    let docker = Docker::start(&node, Store::Classic, Containerd::ItsOwn);
    let [_, _, other] = images();
    docker.load(&[&other]);
    let driver = docker.docker(&["info", "--format", "{{.Driver}}"]).success().stdout;
    let unsupported = format!("classic {} driver, which is not supported", driver.trim());
    let report = verify(&node, &[]).exits(3).says(&unsupported);
    assert!(!report.stdout.contains("there is no image"), "{}", report.stdout);
    verify(&node, &[&other.name]).exits(2).says(&unsupported);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn committed_and_built_images_are_compared_and_mended() {
    let node = host(Containerd::OfTheNode);
    let docker = Docker::start(&node, Store::Containerd, Containerd::OfTheNode);
    let [app, ..] = images();
    docker.load(&[&app]);
    let change = "echo new >/committed; echo new >/etc/motd; busybox rm /opt/one";
    let options = ["--user", "0", "--entrypoint", "sh", &app.name, "-c", change];
    container(&docker, "run", "changed", &options).success();
    docker.docker(&["commit", "changed", "committed:v1"]).success();
    docker.docker(&["rm", "changed"]).success();
    let recipe = "FROM committed:v1\nWORKDIR /work\nRUN echo new >/built\n";
    let context = node.folder().join("context");
    std::fs::create_dir(&context).unwrap();
    save(&context, "Dockerfile", recipe);
    let build = ["build", "--network", "none", "--tag", "built:v1"];
    Ran::of(docker.command().env("DOCKER_BUILDKIT", "0").args(build).arg(context)).success();
    verify(&node, &[]).finds(&[]);

    for name in ["committed", "built"] {
        node.sh(&format!(": >{:?}/{name}", node.snapshot_with(name))).success();
    }
    verify(&node, &[]).finds(&["file-modified /committed", "file-modified /built"]);
    node.imgverify(&["repair", "--apply"]).success();
    let read = ["--entrypoint", "sh", "built:v1", "-c", "busybox cat /committed /built"];
    container(&docker, "run", "reader", &read).success().says("new\nnew\n");
}
