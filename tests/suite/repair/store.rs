//! Stores whose own folders are not what they should be.

use testkit::{Ran, Setup};

use crate::node::faults::Fixture;

#[test]
#[ignore = "needs root: run scripts/test"]
fn root_follows_no_link_of_a_stores_user() {
    let mut fixture = Fixture::new(Setup { rootless: true, ..Setup::new("overlayfs") });
    let snapshots = fixture.snapshots();
    fixture.node.stop();
    let (node, home) = (&fixture.node, fixture.node.snapshotter_root());
    fixture.damage(&snapshots, "echo other >$TOP/usr/bin/entry; echo other >$TOP/only-there");
    let other = node.folder().join("other");
    node.sh(&format!("mkdir {other:?}; cp -a $ROOT/. {other:?}; mkdir {other:?}/kept")).success();
    let before = fixture.fingerprint(&other);

    let in_store = home.strip_prefix(&node.root).unwrap();
    for folder in
        [&in_store.join("snapshots"), in_store, "io.containerd.content.v1.content/blobs".as_ref()]
    {
        let (link, target) = (node.root.join(folder), other.join(folder));
        node.sh(&format!(
            "mv {link:?} $HOME/aside; ln -s {target:?} {link:?}; chown -h 61000 {link:?}"
        ))
        .success();
        for ran in [node.verify(&[]), node.repair(&["--apply"])] {
            let ran = ran.says("a symbolic link that user 61000 controls");
            assert_ne!(ran.status, 0, "{ran:?}");
            assert!(!ran.stdout.contains("only-there"), "{ran:?}");
        }
        assert_eq!(fixture.fingerprint(&other), before, "{folder:?}");
        node.sh(&format!("rm {link:?}; mv $HOME/aside {link:?}")).success();
    }

    // The owner of a folder can swap any link in it, so one that root owns is no better.
    node.sh(&format!("ln -s {other:?}/kept $ROOT/imgverify-quarantine")).success();
    node.repair(&["--apply"]).exits(2).says("a symbolic link that user 61000 controls");
    assert_eq!(fixture.fingerprint(&other), before);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_administrators_links_are_followed() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let snapshots = fixture.snapshots();
    fixture.node.stop();
    let (node, home) = (&fixture.node, fixture.node.snapshotter_root());
    node.sh(&format!(
        "cd $HOME; mkdir kept; ln -s ../kept $ROOT/imgverify-quarantine
        mv {home:?}/snapshots moved; ln -s $HOME/moved {home:?}/snapshots
        mv $ROOT/io.containerd.content.v1.content content; ln -s ../content $ROOT/io.containerd.content.v1.content"
    ))
    .success();
    fixture.damage(&snapshots, "echo bad >$TOP/usr/bin/entry");
    node.verify(&[]).finds(&["file-modified /usr/bin/entry"]);
    node.repair(&["--apply"]).finds(&[]);
    node.sh("cat $HOME/kept/*/000001").success().says("bad");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_fifo_in_place_of_snapshots_is_replaced() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    fixture.node.stop();
    let home = fixture.node.snapshotter_root();
    fixture.node.sh(&format!("rm -r {home:?}/snapshots; mkfifo {home:?}/snapshots")).success();
    let repair = "timeout -s KILL 50 imgverify repair --apply --format json --root $ROOT";
    Ran::of(&mut fixture.node.command(repair)).finds(&[]);
    fixture.node.sh("[ -p $ROOT/imgverify-quarantine/*/000001 ]").success();
    fixture.node.start();
    fixture.node.run(&fixture.app, &[]).success().says("started");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_sparse_file_stays_sparse_in_a_quarantine_on_another_filesystem() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let node = &fixture.node;
    node.sh("mkdir /run/small; mount -t tmpfs -o size=1M tmpfs /run/small").success();
    fixture.damage(&fixture.snapshots(), "truncate -s 5G $TOP/holes; echo end >>$TOP/holes");
    node.repair(&["--apply", "--quarantine", "/run/small"]).finds(&[]);
    let kept = node.sh("cd /run/small/*; stat -c %s 000001; tail -c 4 000001").success();
    assert_eq!(kept.stdout, format!("{}\nend\n", (5u64 << 30) + 4));
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn every_kind_of_file_gets_the_selinux_label_of_its_folder() {
    const LABEL: &str = "system_u:object_r:container_ro_file_t:s0";
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let snapshots = fixture.snapshots();
    let names = "tagged link pipe null private";
    fixture.damage(
        &snapshots,
        &format!("cd $MIDDLE/opt; setfattr -n security.selinux -v {LABEL} .; rm -r {names}"),
    );
    fixture.node.repair(&["--apply"]).finds(&[]);
    let labels =
        format!("cd {:?}/opt; getfattr -h --only-values -n security.selinux {names}", snapshots[1]);
    assert_eq!(fixture.node.sh(&labels).success().stdout, LABEL.repeat(5));
}
