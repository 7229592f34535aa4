//! The commands that `node` and `repair` offer, pasted into a shell.

use serde_json::Value;
use testkit::{Node, Ran, Setup};

use crate::node::faults::Fixture;

/// Hides the machine's own stores, settings and units.
pub const PRIVATE_HOST: &str =
    "for folder in /var/lib /var/snap /home /etc/containerd /etc/rancher /etc/docker /etc/k0s \
    /etc/init.d /etc/systemd/system /usr/lib/systemd/system; do
    [ ! -d $folder ] || mount -t tmpfs tmpfs $folder
done";

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn advice_steps(plan: &Ran) -> Vec<String> {
    let advice = plan.json()["plan"]["advice"].clone();
    let steps = advice.as_array().unwrap().iter().flat_map(|own| own["steps"].as_array().unwrap());
    steps.map(|step| text(step).to_owned()).collect()
}

/// The bytes of every blob and of every snapshot's file that `node` has anywhere below its root.
fn all_bytes(node: &Node) -> Vec<String> {
    let find =
        r"find $ROOT -type f \( -path '*/sha256/*' -o -path '*/fs/*' \) -exec sha256sum {} +";
    let sums = node.sh(&format!("{find} | cut -c-64 | sort -u")).success().stdout;
    sums.lines().map(String::from).collect()
}

/// Runs each step that is a command. The test stops and starts the daemon in systemd's place.
fn follow(node: &mut Node, steps: &[String], mut is_running: bool) {
    for step in steps {
        if step.starts_with("stop the containerd") {
            if std::mem::take(&mut is_running) {
                node.stop();
            }
        } else if step.starts_with("start the containerd") {
            node.start();
        } else if !step.starts_with("import or pull") {
            // A stopped daemon's socket is not known.
            node.sh(&step.replace("SOCKET", node.socket.to_str().unwrap())).success();
        }
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_fix_and_the_plans_next_step_mend_the_store_that_was_named() {
    let setup = Setup { before: PRIVATE_HOST.into(), ..Setup::new("fuse-overlayfs") };
    let mut fixture = Fixture::imported(setup, &["--discard-unpacked-layers"]);
    let snapshots = fixture.snapshots();
    fixture.node.stop();
    fixture.damage(&snapshots, ": >$TOP/usr/bin/entry");
    let node = &fixture.node;
    let odd = r#""it's \$(a) b""#;
    node.sh(&format!(
        "cd $HOME; mkdir {odd}; mv containerd fuse {odd}; cp {} {odd}/images.tar",
        fixture.archive()
    ))
    .success();
    let verify = format!(
        "cd $HOME; imgverify node --format json --root {odd}/containerd --snapshotter-root {odd}/fuse \
         --against {odd}/images.tar -n k8s.io"
    );
    let finding =
        node.sh(&verify).finds(&["file-modified /usr/bin/entry"]).finding("file-modified");

    let plan = node.sh(&format!("cd /; {}", text(&finding["fix"]))).exits(1).says("Plan: 1 step");
    let next = plan.stdout.lines().find_map(|line| line.strip_prefix("To carry it out: ")).unwrap();
    assert!(next.contains("--namespace k8s.io"), "{next}");
    node.sh(&format!("cd /; {next}")).success();
    node.sh(&verify).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_fix_keeps_the_socket_and_the_host_root() {
    let fixture = Fixture::new(Setup { before: PRIVATE_HOST.into(), ..Setup::new("overlayfs") });
    let node = &fixture.node;
    fixture.damage(&fixture.snapshots(), "rm -r $TOP");
    node.sh("mkdir /run/host; mount --rbind / /run/host").success();
    let socket = format!("/run/host{}", node.socket.display());
    let report =
        node.imgverify(&["node", "--format=json", "--host-root=/run/host", "--address", &socket]);
    let finding = report.finding("snapshot-missing");
    assert_eq!(
        finding["fix"],
        format!("imgverify repair --address {socket} --host-root /run/host")
    );
    node.sh(&format!("{} --apply", text(&finding["fix"]))).success();
    node.run(&fixture.app, &[]).success();
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn each_distribution_is_stopped_and_started_by_its_own_service() {
    let mut fixture =
        Fixture::new(Setup { before: PRIVATE_HOST.into(), ..Setup::new("overlayfs") });
    fixture.node.stop();
    let node = &fixture.node;
    node.sh("shred -n0 -z $ROOT/io.containerd.metadata.v1.bolt/meta.db").success();
    let (k3s, rke2) = ("var/lib/rancher/k3s/agent", "var/lib/rancher/rke2/agent");
    let both = "unit rke2-server.service; unit rke2-agent.service";
    let cases = [
        (k3s, "unit k3s.service", "systemctl VERB k3s"),
        (k3s, "unit k3s-agent.service", "systemctl VERB k3s-agent"),
        (k3s, "enable k3s-edge.service", "systemctl VERB k3s-edge"),
        (k3s, "echo '#!/sbin/openrc-run' >etc/init.d/k3s-agent", "rc-service k3s-agent VERB"),
        (rke2, &format!("{both}; enable rke2-agent.service"), "systemctl VERB rke2-agent"),
        (rke2, &format!("{both}; : >{rke2}/kubelet.kubeconfig"), "systemctl VERB rke2-agent"),
        (rke2, both, "systemctl VERB rke2-server"),
        ("var/lib/k0s", "unit k0sworker.service", "systemctl VERB k0sworker"),
        ("var/snap/microk8s/common/var/lib", "", "microk8s VERB"),
        ("var/lib", "", "systemctl VERB containerd"),
        (
            "var/lib",
            "unit docker.service; unit docker.socket",
            "systemctl VERB containerd docker docker.socket",
        ),
        (
            "home/u/.rancher/k3s/agent",
            "echo u:x:61000:61000:::>etc/passwd; chown -R 61000 home/u",
            "systemctl --user -M u@ VERB k3s-rootless",
        ),
    ];
    for (number, (folder, prepare, command)) in cases.iter().enumerate() {
        let host = format!("/run/host{number}");
        node.sh(&format!(
            "mkdir {host}; cd {host}; units=etc/systemd/system
            mkdir -p {folder} etc/init.d $units/multi-user.target.wants; cp -a $ROOT {folder}/containerd
            mkdir proc; mount --bind /proc proc
            unit() {{ : >$units/$1; }}; enable() {{ unit multi-user.target.wants/$1; }}
            {prepare}"
        ))
        .success();
        // The shell holds meta.db open, as a daemon would.
        let root = format!("{host}/{folder}/containerd");
        let plan = |place: String| {
            let open = format!("exec 9<{root}/io.containerd.metadata.v1.bolt/meta.db");
            advice_steps(&node.sh(&format!("{open}; imgverify repair --format=json {place}; :")))
        };
        let steps = plan(format!("--host-root {host}"));
        let place = |verb| steps.iter().position(|step| *step == command.replace("VERB", verb));
        assert_eq!((place("stop"), place("start")), (Some(0), Some(2)), "{command}: {steps:#?}");

        // Named by itself it is another machine's disk, which no service here uses.
        let steps = plan(format!("--root {root}"));
        assert!(steps[0].starts_with("stop the containerd that uses this store"), "{steps:#?}");
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_steps_for_a_store_that_is_not_rebuilt_work_on_mount_points() {
    let before = "for folder in $ROOT $ROOT/io.containerd.snapshotter.v1.overlayfs; do
        mkdir $folder; mount -t tmpfs tmpfs $folder
    done";
    let mut fixture = Fixture::new(Setup { before: before.into(), ..Setup::new("overlayfs") });
    let node = &mut fixture.node;
    node.stop();
    node.claim_later_schema();
    node.sh("rm $ROOT/*.overlayfs/metadata.db").success();
    let before = all_bytes(node);
    follow(node, &advice_steps(&node.repair(&[])), false);
    let after = all_bytes(node);
    assert!(before.iter().all(|sum| after.contains(sum)));
    node.verify(&[]).finds(&[]);
    node.run(&fixture.app, &[]).success();
}

fn the_steps_for_a_lost_database_lose_nothing(version: &'static str, options: &[&str]) {
    let mut fixture = Fixture::imported(Setup { version, ..Setup::new("overlayfs") }, options);
    let node = &mut fixture.node;
    node.container(&["containers", "create"], &[], &fixture.app, "idle", &[]).success();
    node.stop();
    node.sh("cd $ROOT/*.overlayfs; echo mine >snapshots/$(ls snapshots | sort -n | tail -1)/fs/own; rm metadata.db")
        .success();
    node.start();
    let before = all_bytes(node);
    for finding in node.verify(&[]).exits(1).findings() {
        assert!(!finding["fix"].to_string().contains(" rm "), "{finding}");
    }
    let against = ["--against", fixture.archive.to_str().unwrap()];
    let source: &[&str] = if options.is_empty() { &[] } else { &against };
    let steps = advice_steps(&node.repair(source));
    follow(node, &steps, true);
    node.collect_garbage();
    let after = all_bytes(node);
    assert!(before.iter().all(|sum| after.contains(sum)));
    node.run(&fixture.app, &[]).success().says("started");
    node.verify(source).finds(&[]);
}

crate::root_tests!(the_steps_for_a_lost_database_lose_nothing {
    with_no_archive: "2", &[];
    with_no_archive_on_1_6: "1.6", &[];
    with_discarded_layers: "2", &["--discard-unpacked-layers"];
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_fix_for_what_has_no_record_keeps_it() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let node = &mut fixture.node;
    node.stop();
    node.sh(
        "cd $ROOT/*.overlayfs; mkdir -p snapshots/99/fs; echo lost file >snapshots/99/fs/own
        cd $ROOT/*.content/blobs/sha256; echo lost blob >$(echo lost blob | sha256sum | cut -c-64)",
    )
    .success();
    let leftovers = node.verify(&[]).findings();
    assert_eq!(leftovers.len(), 2, "{leftovers:#?}");
    for finding in leftovers {
        node.sh(text(&finding["fix"]).split_once(": ").unwrap().1).success();
    }
    node.start();
    node.ctr(&["images", "rm", "--sync", &fixture.other.name]).success();
    let kept = node.sh("grep -rlx -e 'lost file' -e 'lost blob' $ROOT").success().stdout;
    assert_eq!(kept.lines().map(|path| path.contains("/kept.")).collect::<Vec<_>>(), [true; 2]);
}

fn a_read_only_snapshot_is_removed_only_with_a_copy(options: &[&str]) {
    let mut fixture = Fixture::imported(crate::node::unusual::btrfs(), options);
    let damage = "btrfs property set $TOP ro false; flip $TOP/opt/big 5";
    fixture.damage(&fixture.snapshots(), damage);
    let against = ["--against", fixture.archive.to_str().unwrap()];
    let node = &mut fixture.node;
    let mut steps = advice_steps(&node.repair(&against));
    if !options.is_empty() {
        assert!(steps.iter().all(|step| !step.contains(" rm ")), "{steps:#?}");
        node.import_file(&fixture.archive, &["--no-unpack"]).success();
        steps = advice_steps(&node.sh(&format!("{} --format json", steps[1])));
    }
    follow(node, &steps, true);
    node.run(&fixture.app, &[]).success().says("started");
    node.verify(&[]).finds(&[]);
}

crate::root_tests!(a_read_only_snapshot_is_removed_only_with_a_copy {
    with_its_layers: &[];
    with_discarded_layers: &["--discard-unpacked-layers"];
});
