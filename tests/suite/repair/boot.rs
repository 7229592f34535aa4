//! The command of the boot units, on hosts whose runtime has not started yet.

use testkit::{Archive, Node, Ran, Setup, node::USER};

use crate::node::faults::Fixture;

pub const K3S: &str = "/var/lib/rancher/k3s/agent";
/// Hides the machine's own stores and settings from discovery.
const PRIVATE_HOST: &str =
    "for folder in /var/lib /var/snap /home /etc/containerd /etc/rancher /etc/docker /etc/k0s; do
    [ ! -d $folder ] || mount -t tmpfs tmpfs $folder
done";

/// The `ExecStart` of a shipped unit, for the program under test.
fn command_of(unit: &str) -> String {
    let unit = std::fs::read_to_string(format!("deploy/{unit}")).unwrap();
    let command = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
    let command = command.replace("/usr/local/bin/", "").replace("$$", "$");
    format!("env -u IMGVERIFY_CACHE {command}")
}

fn boot(node: &Node) -> Ran {
    node.sh(&command_of("imgverify-boot.service"))
}

/// A command that uses the same cache as the unit.
fn later(node: &Node, arguments: &str) -> Ran {
    node.sh(&format!("env -u IMGVERIFY_CACHE imgverify {arguments}"))
}

pub fn k3s() -> Setup {
    let layout = [
        format!("{K3S}/containerd"),
        "/run/k3s/containerd/containerd.sock".into(),
        format!("{K3S}/etc/containerd/config.toml"),
    ];
    Setup { before: PRIVATE_HOST.into(), layout: Some(layout), ..Setup::new("overlayfs") }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn every_store_is_mended_and_the_images_folder_supplies_discarded_layers() {
    let mut fixture = Fixture::imported(k3s(), &["--discard-unpacked-layers"]);
    let snapshots = fixture.snapshots();
    fixture.node.stop();
    let node = &fixture.node;
    node.sh(&format!(
        "mkdir {K3S}/images; zstd -q {:?} -o {K3S}/images/all.tar.zst",
        fixture.archive
    ))
    .success();
    node.sh(&format!("cd {K3S}/images; : >emptied.tar; head -c 999 all.tar.zst >cut.tar.zst"))
        .success();
    fixture.damage(&snapshots, ": >$TOP/usr/bin/entry; : >$BASE/bin/busybox");

    // A second store, which has no source for its damage, comes before or after this one.
    node.sh("cp -a $ROOT /var/lib/containerd").success();
    let unit = command_of("imgverify-boot.service");
    let done = node.sh(&format!("BOOT_OPTIONS='--against /run/unmounted'; {unit}"));
    done.says("Carried out 2 steps").says("/var/lib/containerd").says("without /run/unmounted");
    node.sh("rm -r /var/lib/containerd").success();
    boot(node).success().says("Nothing was changed");
    fixture.node.start();
    fixture.node.run(&fixture.app, &[]).success().says("started");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn later_reports_say_what_each_boot_has_repaired() {
    let mut fixture = Fixture::new(k3s());
    let snapshots = fixture.snapshots();
    let size = fixture.node.sh(&format!("cat {:?}/usr/bin/entry", snapshots[2])).stdout.len();
    fixture.node.stop();
    boot(&fixture.node).success().says("Nothing was changed");
    assert!(later(&fixture.node, "node --format json").json().get("boot_repairs").is_none());
    later(&fixture.node, "node --format prometheus").says(r#"repairs_total{result="done"} 0"#);

    fixture.damage(&snapshots, ": >$TOP/usr/bin/entry");
    // A scan has found it intact, so only another scan makes the boot read it again.
    later(&fixture.node, "node").exits(1);
    boot(&fixture.node).success().says("Carried out 1 step");
    fixture.node.sh("rm $ROOT/*.bolt/meta.db").success();
    boot(&fixture.node).success().says("rebuild-records");
    boot(&fixture.node).success().says("Nothing was changed");

    fixture.node.start();
    let node = &fixture.node;
    let restored = format!("1 step (restore), {size} bytes");
    for command in ["node", "node --format json | imgverify summary -"] {
        later(node, command).success().says(&restored).says("(rebuild-records)");
    }
    later(node, "node --format prometheus")
        .says(r#"imgverify_boot_repairs_total{result="done"} 2"#)
        .says(&format!("imgverify_boot_repair_bytes_total {size}\n"))
        .says(r#"imgverify_last_boot_repair_timestamp_seconds{result="done"} 1"#);
    // The DaemonSet shares the cache, and has another path to the store.
    node.sh("mkdir /run/host; mount --rbind / /run/host").success();
    later(node, &format!("node --root /run/host{K3S}/containerd")).says(&restored);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_host_with_nothing_to_mend_boots_with_no_failed_unit() {
    let mut node = k3s().prepare();
    boot(&node).success().says("nothing to repair");
    node.start();
    node.stop();
    let empty = boot(&node);
    assert!([0, 3].contains(&empty.status), "{empty:?}");

    node.start();
    let [app, ..] = crate::node::faults::images();
    node.import(&Archive::oci(&[&app]), &[]);
    node.container(&["containers", "create"], &[], &app, "typo", &["entyr"]).success();
    node.stop();
    boot(&node).success().says("entyr");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_user_unit_mends_a_rootless_store() {
    let setup = Setup { rootless: true, before: PRIVATE_HOST.into(), ..Setup::new("overlayfs") };
    let mut fixture = Fixture::new(setup);
    let snapshots = fixture.snapshots();
    fixture.node.stop();
    let as_user = format!("setpriv --reuid {USER} --regid {USER} --clear-groups");
    let command = command_of("imgverify-boot-rootless.service");
    let node = &fixture.node;
    // Each time one of the two programs is out of reach.
    for (store, hidden) in [
        ("$HOME/.rancher/k3s/agent/containerd", "unshare"),
        ("$HOME/.local/share/docker/containerd/daemon", "rootlesskit"),
    ] {
        fixture.damage(&snapshots, ": >$TOP/usr/bin/entry; : >$MIDDLE/opt/private/key");
        node.sh(&format!("{as_user} mkdir -p $(dirname {store}); mv $ROOT {store}")).success();
        node.sh(&format!("mount --bind /dev/null /usr/bin/{hidden}; cd /; {as_user} {command}"))
            .success()
            .says("Carried out 2 steps");
        node.sh(&format!("umount /usr/bin/{hidden}; mv {store} $ROOT")).success();
        node.sh("rm -r $HOME/.cache $ROOT/imgverify-quarantine").success();
    }
    fixture.node.start();
    fixture.node.verify(&[]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_pid_from_before_the_power_cut_does_not_hold_the_repair_up() {
    let mut fixture = Fixture::new(k3s());
    let snapshots = fixture.snapshots();
    fixture.node.container(&["containers", "create"], &[], &fixture.app, "one", &[]).success();
    fixture.node.stop();
    fixture.damage(&snapshots, ": >$BASE/bin/busybox");
    // Every sandboxed service has a mount namespace of its own, as a container does.
    let stale = "bundle=/run/containerd/io.containerd.runtime.v2.task/k8s.io/one
        mkdir -p $bundle/rootfs; echo $$ >$bundle/init.pid";
    let command = command_of("imgverify-boot.service");
    let boot = fixture.node.sh(&format!("unshare --mount sh -ec '{stale}; {command}'"));
    boot.success().says("Carried out 1 step");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_scan_that_meets_the_deadline_says_what_to_do() {
    let mut fixture = Fixture::new(k3s());
    fixture.node.stop();
    let command = command_of("imgverify-boot.service");
    // The cache's folder is made after the signals are caught, and the rate keeps the scan from ending.
    let stopped = fixture.node.sh(&format!(
        "{command} --limit-rate 1K 2>&1 & until [ -d /var/cache/imgverify ]; do sleep 0.05; done; kill $!; wait $!"
    ));
    stopped.exits(2).says("before anything was changed").says("TimeoutStartSec");
    later(&fixture.node, "node").success().says("failed after 0 steps");
    later(&fixture.node, "node --format prometheus").says(r#"repairs_total{result="failed"} 1"#);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_images_folder_that_lacks_a_layer_is_searched_again_only_when_it_has_changed() {
    let mut fixture = Fixture::imported(k3s(), &["--discard-unpacked-layers"]);
    fixture.node.stop();
    let node = &fixture.node;
    let other = Archive::oci(&[&fixture.other]).save(node.folder(), "other.tar");
    node.sh(&format!("mkdir {K3S}/images; zstd -q {other:?} -o {K3S}/images/other.tar.zst"))
        .success();
    let command = command_of("imgverify-boot.service");
    let reads_of_archive = || {
        let trace = "strace -f -y -o /run/trace -e trace=read,pread64,io_submit";
        node.sh(&format!("{trace} {command}")).exits(3).says("layer-discarded");
        node.sh("grep -c other.tar.zst /run/trace").stdout.trim().parse::<u32>().unwrap()
    };
    assert!(reads_of_archive() > 0);
    assert_eq!(reads_of_archive(), 0);
    node.sh(&format!("cp {:?} {K3S}/images/all.tar", fixture.archive)).success();
    boot(node).success();
}
