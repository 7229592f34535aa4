//! Choosing among several daemons, and following a moved data directory.

use testkit::{Archive, Image, Node, Setup, programs::tiny_base};

use crate::root_tests;

/// Every place that discovery looks at is empty, but for what the test puts there.
pub const EMPTY_HOST: &str = "
    mkdir /run/etc; cp -a /etc/{passwd,group,ld.so.cache,alternatives} /run/etc
    for folder in /var /home /root /mnt; do mount -t tmpfs tmpfs $folder; done
    mount --bind /run/etc /etc; ln -s /run /var/run; mkdir /var/lib";
const K3S_SOCKET: &str = "/run/k3s/containerd/containerd.sock";
const STOCK_SOCKET: &str = "/run/containerd/containerd.sock";

/// A node with one image in CRI's namespace.
pub fn node_at(root: &str, socket: &str) -> Node {
    let layout = Some([root, socket, "/run/config.toml"].map(String::from));
    let node = Setup { layout, before: EMPTY_HOST.into(), ..Setup::new("overlayfs") }.start();
    let image = Image::new("for-pods").layer(&tiny_base()).command(&["true"]);
    Archive::oci(&[&image]).save(node.folder(), "image.tar");
    node.import_file(&node.folder().join("image.tar"), &[]).success();
    node
}

/// A script that starts one more daemon, and imports the node's image into `namespace`.
fn another_daemon(node: &Node, root: &str, socket: &str, namespace: &str) -> String {
    format!(
        "containerd -c /run/config.toml --root {root} --state {socket}.state -a {socket} >/dev/null 2>&1 &
        echo $! >/run/other.pid
        until [ -S {socket} ]; do kill -0 $!; sleep 0.05; done
        ctr -a {socket} -n {namespace} images import --local {:?}",
        node.folder().join("image.tar")
    )
}

fn the_daemon_that_serves_kubernetes_is_chosen(ours: [&str; 2], other: [&str; 3]) {
    let [root, socket] = ours;
    let [other_root, other_socket, namespace] = other;
    let mut node = node_at(root, socket);
    node.sh(&another_daemon(&node, other_root, other_socket, namespace)).success();
    let not_checked = format!("not checked: --address {other_socket}");
    node.imgverify(&["node"])
        .success()
        .says(&format!("socket {socket}, root {root}"))
        .says("serves Kubernetes")
        .says(&not_checked);
    let from_a_pod = "unshare -mpf sh -ec 'mkdir -p /run/host; mount --rbind / /run/host
        mount -t proc proc /proc; mount -t tmpfs tmpfs /var; imgverify node --host-root /run/host'";
    node.sh(from_a_pod).success().says(&format!("socket /run/host{socket}"));

    // Another daemon's health says nothing of a Kubernetes that is down.
    node.stop();
    node.imgverify(&["node"]).success().says(&format!("root {root}")).says(&not_checked);
    node.sh(&format!(
        "kill $(cat /run/other.pid); while [ -S {other_socket} ]; do sleep 0.05; done"
    ))
    .success();
    node.imgverify(&["node"]).success().says(&format!("root {root}")).says("read with no daemon");
}

root_tests!(the_daemon_that_serves_kubernetes_is_chosen {
    k3s_beside_docker:
        ["/var/lib/rancher/k3s/agent/containerd", K3S_SOCKET],
        ["/var/lib/containerd", STOCK_SOCKET, "moby"];
    bottlerocket:
        ["/var/lib/containerd", STOCK_SOCKET],
        ["/var/lib/host-containerd", "/run/host-containerd/containerd.sock", "default"];
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_daemon_inside_a_container_is_passed_over_and_two_equals_are_not() {
    let node = node_at("/var/lib/containerd", STOCK_SOCKET);
    // Like a node of k3d, with a root directory and a pid namespace of its own.
    let inside =
        another_daemon(&node, "/var/lib/rancher/k3s/agent/containerd", K3S_SOCKET, "k8s.io");
    let script = format!(
        "mount -t proc proc /proc; mount -t tmpfs tmpfs /var/lib; mkdir /run/k3s
        mount -t tmpfs tmpfs /run/k3s; {inside}; touch /run/started; wait"
    );
    testkit::archive::save(node.folder(), "inside.sh", script);
    node.sh(&format!(
        "unshare -mpf sh -ec 'mount -t tmpfs tmpfs /mnt; cd /mnt
            for name in /*; do
                if [ -L $name ]; then cp -P $name .; elif [ -d $name -a $name != /mnt ]; then
                    mkdir .$name; mount --rbind $name .$name; fi
            done
            exec chroot . sh -e {:?}' >/run/inside.log 2>&1 </dev/null &
        until [ -e /run/started ]; do kill -0 $! || {{ cat /run/inside.log; exit 1; }}; sleep 0.05; done",
        node.folder().join("inside.sh")
    ))
    .success();
    node.imgverify(&["node"])
        .success()
        .says(&format!("socket {STOCK_SOCKET}"))
        .says("not checked: --address /proc/");

    node.sh(&another_daemon(&node, "/var/lib/second", "/run/second.sock", "k8s.io")).success();
    node.imgverify(&["node"]).exits(2).says("--address /run/second.sock").says(STOCK_SOCKET);
}

/// `beside_root` is what the distribution leaves in its data directory, and `setting` what tells
/// it to use that.
fn a_moved_data_directory_keeps_its_name(
    name: &str,
    [root, socket]: [&str; 2],
    beside_root: &str,
    setting: &str,
) {
    let mut node = node_at(root, socket);
    node.sh(&format!("cd $ROOT/..; {beside_root}")).success();
    node.imgverify(&["node"]).success().says(&format!("{name}, containerd 2"));
    node.stop();
    let stopped = format!("{name}, containerd store");
    node.imgverify(&["node", "--root", root]).success().says(&stopped);
    node.imgverify(&["node"]).exits(2).says("found no containerd");
    node.sh(&format!("cd /etc; {setting}")).success();
    node.imgverify(&["node"]).success().says(&stopped).says(root);
}

root_tests!(a_moved_data_directory_keeps_its_name {
    k3s: "k3s", ["/mnt/data/agent/containerd", K3S_SOCKET], "touch k3scontroller.kubeconfig",
        "mkdir -p systemd/system; echo 'ExecStart=k3s agent -d /mnt/data' >systemd/system/k3s-agent.service";
    rke2: "rke2", ["/mnt/data/agent/containerd", K3S_SOCKET], "touch rke2controller.kubeconfig",
        "mkdir -p rancher/rke2; echo 'data-dir: /mnt/data' >rancher/rke2/config.yaml";
    k0s: "k0s", ["/mnt/data/containerd", "/run/k0s/containerd.sock"], "mkdir bin; touch bin/kubelet kubelet.conf",
        "mkdir -p systemd/system; echo 'ExecStart=k0s worker --data-dir=/mnt/data' >systemd/system/k0sworker.service";
    docker: "Docker", ["/mnt/data/containerd/daemon", "/run/docker/containerd/containerd.sock"], "",
        r#"mkdir docker; echo '{"data-root": "/mnt/data"}' >docker/daemon.json"#;
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_stores_of_snaps_docker_and_of_a_rootless_one_are_found() {
    let snap = "/var/snap/docker/common/var-lib-docker";
    let socket = "/run/snap.docker/containerd/containerd.sock";
    let mut node = node_at(&format!("{snap}/containerd/daemon"), socket);
    node.imgverify(&["node"]).success().says("Docker, containerd 2");
    node.stop();
    node.imgverify(&["node"]).success().says("Docker, containerd store").says(snap);

    let mut last = snap;
    for (data_root, settings) in [
        ("/home/edge/.local/share/docker", None),
        ("/mnt/snap", Some("/var/snap/docker/current/config")),
        ("/mnt/rootless", Some("$HOME/.config/docker")),
    ] {
        node.sh(&format!("mkdir -p $(dirname {data_root}); mv {last} {data_root}")).success();
        if let Some(folder) = settings {
            node.imgverify(&["node"]).exits(2).says("found no containerd");
            let json = format!(r#"{{"data-root": "{data_root}"}}"#);
            node.sh(&format!("mkdir -p {folder}; echo '{json}' >{folder}/daemon.json")).success();
        }
        node.imgverify(&["node"]).success().says("Docker, containerd store").says(data_root);
        last = data_root;
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_users_config_does_not_lead_root_into_another_store() {
    let node = node_at("/var/lib/containerd", STOCK_SOCKET);
    let theirs = "/home/tester/.rancher/k3s/agent";
    let snapshotter = "io.containerd.snapshotter.v1.overlayfs";
    node.sh(&format!(
        "mkdir -p {theirs}/etc/containerd; cp -a $ROOT {theirs}; cd {theirs}; mv containerd/{snapshotter} /home/moved
        printf 'version = 2\\n[plugins.\"{snapshotter}\"]\\nroot_path = \"/home/moved\"' >etc/containerd/config.toml
        chown -hR 61000:61000 /home/tester"
    ))
    .success();
    let root = format!("{theirs}/containerd");
    let compared = || {
        let report = node.imgverify(&["node", "--format=json", "--host-root=/", "--root", &root]);
        report.json()["totals"]["snapshots"].clone()
    };
    assert_eq!(compared(), 0);
    node.sh("chown -hR 61000:61000 /home/moved").success();
    assert_eq!(compared(), 1);
}
