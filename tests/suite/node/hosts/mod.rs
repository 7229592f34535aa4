//! Containers, causes on the host, and finding the daemon.

mod config;
mod discovery;
mod docker;
mod images_folder;
mod platform;
mod settings;
mod usage;
mod volumes;

use serde_json::json;
use testkit::{Archive, Image, Layer, Setup, archive::save, programs::tiny_base};

use crate::{node::faults::Fixture, root_tests};

const CREATE: &[&str] = &["containers", "create"];
const NOT_IN_PATH: &str = r#"exec: "entry": executable file not found in $PATH"#;

fn a_strict_umask_is_told_from_damage(setup: Setup) {
    let mut fixture = Fixture::new(Setup { umask: "027", ..setup });
    let finding = fixture
        .node
        .verify(&[])
        .finds(&["rootfs-locked"])
        .says("umask 0027")
        .finding("rootfs-locked");
    assert_eq!(
        (&finding["images"], &finding["symptom"]),
        (&json!([fixture.app.id()]), &json!(NOT_IN_PATH))
    );
    fixture.node.run(&fixture.app, &["--cap-drop", "CAP_DAC_OVERRIDE"]).exits(1).says(NOT_IN_PATH);
    fixture.node.verify(&[&fixture.other.name]).finds(&["warning:rootfs-locked"]);

    fixture.node.container(CREATE, &[], &fixture.app, "old", &[]).success();
    fixture.node.stop();
    fixture.node.verify(&[]).finds(&["rootfs-locked"]);
    fixture.node.setup.umask = "022";
    fixture.node.start();
    fixture.node.verify(&[]).finds(&["rootfs-locked"]).says("no longer applies");
    fixture.node.ctr(&["containers", "rm", "old"]).success();
    fixture.node.verify(&[]).finds(&[]);
    fixture.node.run(&fixture.app, &["--cap-drop", "CAP_DAC_OVERRIDE"]).success();

    fixture.damage(&fixture.snapshots(), "rm $TOP/usr/bin/entry");
    assert_eq!(
        fixture.node.verify(&[]).finds(&["file-missing /usr/bin/entry"]).finding("file-missing")["symptom"],
        NOT_IN_PATH
    );
}

root_tests!(a_strict_umask_is_told_from_damage {
    overlayfs: Setup::new("overlayfs");
    fuse: Setup::new("fuse-overlayfs");
    rootless_fuse: Setup { rootless: true, pid_namespace: true, version: "1.7", ..Setup::new("fuse-overlayfs") };
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_default_acl_locks_the_root_too() {
    let before = "folder=$ROOT/io.containerd.snapshotter.v1.overlayfs/snapshots; mkdir -p $folder; setfacl -d -m o::-,g::rx,u:5:rx $folder";
    let Fixture { node, app, .. } =
        &Fixture::new(Setup { before: before.into(), ..Setup::new("overlayfs") });
    let finding = node.verify(&[]).finds(&["rootfs-locked"]).finding("rootfs-locked");
    node.run(app, &["--cap-drop", "CAP_DAC_OVERRIDE"]).exits(1);
    node.sh(finding["fix"].as_str().unwrap().split(',').next().unwrap()).success();
    node.verify(&[]).finds(&[]);
    node.run(app, &["--cap-drop", "CAP_DAC_OVERRIDE"]).success();
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn containers_are_checked_with_their_own_spec() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let Fixture { node, app, other, .. } = &fixture;
    node.container(
        CREATE,
        &["--mount", "type=bind,src=/usr/bin,dst=/volume,options=rbind:ro"],
        other,
        "supplied",
        &["/volume/busybox"],
    )
    .success();
    node.container(
        &["run"],
        &[],
        &fixture.sibling,
        "writer",
        &["/bin/sh", "-c", "echo >/etc/new; : >/etc/passwd"],
    )
    .success();
    node.verify(&[]).finds(&[]);

    let broken =
        other.clone().named("example.test/broken:v1").command(&["absent", "SECRET-ARGUMENT"]);
    node.import(&Archive::oci(&[&broken]), &[]);
    node.container(CREATE, &[], &broken, "overrides", &["/bin/true"]).success();
    node.verify(&[]).finds(&["warning:entrypoint-not-found"]);
    let status = json!({"CreatedAt": 5, "Reason": "StartError", "Message": "runc said so, and SECRET-VALUE"});
    node.pod_container("web", 0, &broken, &["--env", "KEY=SECRET-VALUE"], status);
    let report =
        node.verify(&[]).finds(&["entrypoint-not-found"]).says("the image itself is at fault");
    let container = &report.finding("entrypoint-not-found")["containers"][0];
    assert_eq!(
        (&container["pod"], &container["error"]),
        (&json!("web"), &json!("runc said so, and [redacted]"))
    );
    assert!(!report.stdout.contains("SECRET"));

    node.pod_container("web", 1, app, &[], json!({"CreatedAt": 4}));
    node.pod_container("early", 0, app, &[], json!({"CreatedAt": i64::MAX}));
    let skews = [
        "warning:container-clock-skew",
        "warning:container-clock-skew",
        "warning:entrypoint-not-found",
    ];
    node.verify(&[]).finds(&skews).says("looks older").says("in the future");
    let list = save(node.folder(), "list", "example.test/app:v2");
    node.verify(&["--expect", list.to_str().unwrap()])
        .finds(&[&skews[..], &["image-missing", "warning:container-image-stale"]].concat());
    node.ctr(&["images", "tag", "--force", &other.name, &app.name]).success();
    let live = node
        .verify(&[])
        .finds(&[&skews[..], &["warning:container-image-stale"]].concat())
        .says("emptyDir")
        .findings();
    fixture.node.stop();
    let mut stopped = fixture.node.verify(&[]).findings();
    let unread = stopped.pop().unwrap();
    assert_eq!((&unread["code"], &unread["severity"]), (&json!("unverified"), &json!("note")));
    assert_eq!(unread["containers"][0]["id"], "supplied");
    assert_eq!(stopped, live);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_container_without_its_snapshot_is_named() {
    let Fixture { node, other, .. } = &Fixture::new(Setup::new("overlayfs"));
    node.container(CREATE, &[], other, "hollow", &[]).success();
    node.ctr(&["snapshots", "rm", "hollow"]).success();
    node.verify(&[]).finds(&["snapshot-missing"]).says("container k8s.io/hollow").says("emptyDir");
    // The view of a single layer is a bind mount, with no lowerdir.
    node.ctr(&["snapshots", "view", "hollow", &other.chain_id(0)]).success();
    node.verify(&[]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn selinux_cgroups_and_binfmt_are_read_from_the_host_root() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, host) = (&fixture.node, fixture.node.folder().join("host"));
    let verify = || node.verify(&["--host-root", host.to_str().unwrap()]);
    let label = |kind: &str| {
        node.sh(&format!(
            "find {:?} -exec setfattr -h -n security.selinux -v system_u:object_r:{kind}:s0 {{}} +",
            node.snapshotter_root()
        ))
        .success();
    };
    let contexts = "ro_file = \"system_u:object_r:container_ro_file_t:s0\"";
    save(&host, "etc/selinux/targeted/contexts/lxc_contexts", contexts);
    save(&host, "sys/fs/selinux/enforce", "0");
    label("var_lib_t");
    verify().finds(&[]);
    save(&host, "sys/fs/selinux/enforce", "1");
    verify().finds(&["warning:selinux-label"]).says("var_lib_t");
    label("container_ro_file_t");
    save(&host, "sys/fs/cgroup/cgroup.controllers", "cpuset cpu io memory pids\n");
    save(&host, "sys/fs/cgroup/cgroup.subtree_control", "memory pids\n");
    verify().finds(&["warning:cgroup-controllers"]).says("cpu, cpuset");
    save(&host, "sys/fs/cgroup/cgroup.subtree_control", "cpuset cpu memory pids\n");

    let mut program = testkit::programs::tiny();
    program[18] = 243;
    node.import(
        &Archive::oci(&[&Image::new("riscv")
            .layer(&Layer::new().program("app", program))
            .command(&["/app"])]),
        &[],
    );
    verify().finds(&["entrypoint-format /app"]).says("built for riscv64");
    save(&host, "proc/sys/fs/binfmt_misc/status", "enabled\n");
    let handler = "enabled\ninterpreter /usr/bin/qemu\nflags: POF\noffset 0\nmagic 7f454c460201010000000000000000000200f300\nmask ffffffffffffff00fffffffffffffffffeffffff\n";
    save(&host, "proc/sys/fs/binfmt_misc/qemu-riscv64", handler);
    verify().finds(&[]);
    save(&host, "proc/sys/fs/binfmt_misc/qemu-riscv64", handler.replace("POF", ""));
    verify().finds(&["interpreter-missing /usr/bin/qemu"]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_full_or_unfit_filesystem_is_a_warning() {
    let before = "mkdir $ROOT; mount -t tmpfs -o size=8M,nr_inodes=400 tmpfs $ROOT".into();
    let node = Setup { before, ..Setup::new("overlayfs") }.start();
    let image = Archive::oci(&[&Image::new("a").layer(&tiny_base()).command(&["true"])]);
    node.import(&image, &[]);
    assert_eq!(node.verify(&[]).json()["findings"], json!([]));
    node.sh("head -c 7M /dev/zero >$ROOT/filler; touch $ROOT/{1..320}").success();
    node.verify(&[]).success().says("disk-low").says("% of its bytes and").says("% of its inodes");

    let before = "cd /run; mkdir l u w $ROOT; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w overlay $ROOT".into();
    let node = Setup { before, ..Setup::new("overlayfs") }.start();
    node.import(&image, &[]);
    node.verify(&[]).finds(&["warning:backing-filesystem"]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_sandbox_image_must_be_present_where_cri_is_in_use() {
    let config = "[plugins.\"io.containerd.grpc.v1.cri\"]\nsandbox_image = \"index.docker.io/rancher/mirrored-pause:3.6\"\ncni.conf_dir = \"/run/cni\"".into();
    let node = Setup { cri: true, config, version: "1.7", ..Setup::new("overlayfs") }.start();
    let image = Image::new("a").layer(&tiny_base()).command(&["true"]);
    node.import(&Archive::oci(&[&image]), &[]);
    node.verify(&[]).finds(&["warning:sandbox-image-missing"]);
    node.import(&Archive::docker(&[&image.named("rancher/mirrored-pause:3.6")]), &[]);
    node.verify(&[]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_rootless_node_is_checked_by_its_user_and_by_root() {
    let Fixture { node, other, .. } =
        &Fixture::new(Setup { rootless: true, ..Setup::new("fuse-overlayfs") });
    node.imgverify(&["node", "--snapshotter", "fuse-overlayfs"])
        .success()
        .says("(rootless)")
        .says("intact");
    node.sh("imgverify node --format json").finds(&[]);
    let far = other
        .clone()
        .named("example.test/far:v1")
        .layer(&Layer::new().file("far", "").owner(100_000, 0));
    node.import_file(&Archive::oci(&[&far]).save(node.folder(), "far.tar"), &[])
        .exits(1)
        .says("Lchown");
    node.verify(&[]).finds(&["idmap-too-small /far"]);
    node.sh("imgverify node --format json").finds(&["idmap-too-small /far"]);
}

/// Every place that discovery looks at is empty, but for what the test puts there.
const EMPTY_HOST: &str = "for folder in /var /home /root /etc/containerd; do if [ -d $folder ]; then mount -t tmpfs tmpfs $folder; fi; done; ln -s /run /var/run; chmod 1777 /home; mkdir -p /var/lib";

fn a_distribution_is_found_with_no_flag(name: &str, layout: [&str; 3], rootless: bool) {
    let layout = Some(layout.map(String::from));
    let mut node = Setup {
        layout,
        rootless,
        pid_namespace: name == "k3s (rootless)",
        before: EMPTY_HOST.into(),
        ..Setup::new("overlayfs")
    }
    .start();
    node.import(&Archive::oci(&[&Image::new("a").layer(&tiny_base()).command(&["true"])]), &[]);
    node.imgverify(&["node"])
        .success()
        .says(&format!("{name}, containerd 2").replace("stock, ", ""))
        .says("1 image, 1 layer, 5 files intact");
    // As a pod sees its host: mounted elsewhere, from another pid namespace.
    let from_a_pod = "unshare -mpf sh -ec 'mkdir -p /run/host; mount --rbind / /run/host; mount -t proc proc /proc; mount -t tmpfs tmpfs /var; imgverify node --host-root /run/host'";
    node.sh(from_a_pod).success().says("5 files intact");
    node.stop();
    node.sh("imgverify node").success().says("read with no daemon").says("5 files intact");
}

const K3S_SOCKET: &str = "/run/k3s/containerd/containerd.sock";
const STOCK_SOCKET: &str = "/run/containerd/containerd.sock";

root_tests!(a_distribution_is_found_with_no_flag {
    stock: "stock", ["/var/lib/containerd", STOCK_SOCKET, "/run/config.toml"], false;
    k3s: "k3s", ["/var/lib/rancher/k3s/agent/containerd", K3S_SOCKET, "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"], false;
    rke2: "rke2", ["/var/lib/rancher/rke2/agent/containerd", K3S_SOCKET, "/var/lib/rancher/rke2/agent/etc/containerd/config.toml"], false;
    k0s: "k0s", ["/var/lib/k0s/containerd", "/run/k0s/containerd.sock", "/run/config.toml"], false;
    microk8s: "MicroK8s", ["/var/snap/microk8s/common/var/lib/containerd", "/var/snap/microk8s/common/run/containerd.sock", "/var/snap/microk8s/current/args/containerd.toml"], false;
    docker: "Docker", ["/var/lib/docker/containerd/daemon", "/var/run/docker/containerd/containerd.sock", "/var/run/docker/containerd/containerd.toml"], false;
    rootless_k3s: "k3s (rootless)", ["/home/tester/.rancher/k3s/agent/containerd", K3S_SOCKET, "/home/tester/.rancher/k3s/agent/etc/containerd/config.toml"], true;
    rootless_nerdctl: "nerdctl (rootless)", ["/home/tester/.local/share/containerd", STOCK_SOCKET, "/home/tester/.config/containerd/config.toml"], true;
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn none_or_several_daemons_are_not_guessed_at() {
    let mut node = Setup { before: EMPTY_HOST.into(), ..Setup::new("overlayfs") }.prepare();
    node.imgverify(&["node"]).exits(2).says("found no containerd");
    node.start();
    node.imgverify(&["node"]).exits(3).says("nothing was checked");
    let second = "sed \"s|$HOME|/run/second|; s|/run/containerd|/run/second/state|\" $HOME/config.toml >/run/second.toml; containerd -c /run/second.toml >/dev/null 2>&1 &";
    node.sh(&format!("{second} until [ -S /run/second/containerd.sock ]; do sleep 0.1; done"))
        .success();
    node.imgverify(&["node"])
        .exits(2)
        .says("--address /run/second/containerd.sock")
        .says(node.socket.to_str().unwrap());
}
