//! Odd nodes: not unpacked, discarded, corrupt, busy, hung, short of rights, or on other snapshotters.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;
use testkit::{Archive, Image, Layer, Ran, Setup, image::zstd, programs::tiny_base};

use crate::{
    node::faults::{Fixture, images},
    root_tests,
};

const META_DB: &str = "$ROOT/io.containerd.metadata.v1.bolt/meta.db";

/// Layers that containerd writes in different ways on different snapshotters.
fn odd_layers_are_no_damage(setup: Setup) {
    let direct = setup.snapshotter == "overlayfs" && !setup.rootless;
    let base = tiny_base()
        .dir("usr")
        .dir("usr/lib")
        .symlink("lib", "usr/lib")
        .file("shared", "s")
        .dir("gone")
        .file("gone/x", "")
        .dir("turns")
        .file("turns/x", "");
    let base = base
        .dir("group")
        .mode(0o2775)
        .owner(0, 50)
        .dir("late")
        .file("late/old", "")
        .dir("acl")
        .acl(1000, 7)
        .dir("tagged")
        .xattr("user.kept", "a")
        .whiteout("nothing")
        .file("empty", "")
        .mode(0);
    let mut upper = Layer::new()
        .dir("./")
        .mode(0o700)
        .file("lib/through-link", "t")
        .whiteout("gone")
        .dir("gone")
        .file("gone/y", "")
        .dir("tagged")
        .dir("acl")
        .dir("again")
        .xattr("user.kept", "a")
        .dir("again")
        .file("turns", "file");
    upper = upper
        .file("group/implicit/x", "")
        .dir("late")
        .file("late/listed", "")
        .file("late/implicit/x", "")
        .opaque("late");
    upper = upper
        .file("twice", "1")
        .hard_link("first", "twice")
        .file("twice", "2")
        .file("same", "a")
        .symlink("here", ".")
        .file("here/same", "b");
    upper = if direct { upper } else { upper.hard_link("linked-down", "shared") };
    let image = Image::new("odd")
        .layer(&base)
        .layer(&upper)
        .layer(&Layer::new())
        .layer(&Layer::new().file("late/more", ""))
        .command(&["true"]);
    let node = setup.start();
    let sparse = node.folder().join("sparse.tar");
    node.sh(&format!("cd /run; echo a >holes; truncate -s 3M holes; echo b >>holes; tar --format=pax --sparse --mtime=1960-01-01 -cf {sparse:?} holes")).success();
    let sparse = std::fs::read(sparse).unwrap();
    node.import(&Archive::oci(&[&image.blob("tar+zstd", zstd(&sparse), &sparse)]), &[]);
    assert_eq!(node.verify(&[]).finds(&[]).json()["totals"]["snapshots"], 5);
}

root_tests!(odd_layers_are_no_damage {
    overlayfs: Setup::new("overlayfs");
    fuse: Setup::new("fuse-overlayfs");
    native: Setup::new("native");
    rootless_overlayfs: Setup { rootless: true, ..Setup::new("overlayfs") };
    rootless_fuse: Setup { rootless: true, ..Setup::new("fuse-overlayfs") };
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_image_that_is_not_unpacked_is_normal_and_still_checked() {
    let Fixture { node, app, other, .. } =
        &Fixture::imported(Setup::new("overlayfs"), &["--no-unpack"]);
    assert_eq!(node.verify(&[]).finds(&[]).json()["totals"]["not_unpacked"], 3);
    node.run(other, &["--snapshotter", "native"]).success();
    assert_eq!(node.verify(&[]).finds(&[]).json()["totals"]["not_unpacked"], 2);
    node.verify(&["--snapshotter", "overlayfs"]).finds(&["warning:unverified"]);
    node.import(
        &Archive::oci(&[&other.clone().named("example.test/broken:v1").command(&["absent"])]),
        &["--no-unpack"],
    );
    node.remove_blobs([app.blob_digest(2)]);
    node.verify(&[]).finds(&["blob-missing", "entrypoint-not-found"]);
    assert_eq!(node.verify(&["example.test/other"]).finds(&[]).json()["totals"]["layers"], 1);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_cannot_run_says_what_to_do() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, socket) = (&fixture.node, fixture.node.socket.to_str().unwrap().to_owned());
    node.verify(&["--namespace", "k8s"]).exits(2).says("choose from: k8s.io");
    node.verify(&["--snapshotter", "overlay2"]).exits(2).says("overlayfs");
    node.verify(&["ghost"]).exits(2).says("example.test/app:v1");
    node.imgverify(&["node", "--root", "/etc"]).exits(2).says("not a containerd root");
    node.sh(&format!("setpriv --reuid 7 imgverify node --address {socket}"))
        .exits(2)
        .says("run as root");
    node.while_hung(|| node.verify(&[])).exits(2).says("timed out");
    fixture.node.stop();
    fixture.node.imgverify(&["node", "--address", &socket]).exits(2).says("start containerd");
}

fn discarded_layers_are_a_gap(snapshotter: &'static str) {
    let fixture = Fixture::imported(Setup::new(snapshotter), &["--discard-unpacked-layers"]);
    let (node, against) = (&fixture.node, ["--against", fixture.archive()]);
    node.discard_layers();
    node.verify(&[]).finds(&["warning:layer-discarded"]).says("--allow layer-discarded");
    node.verify(&["--allow", "layer-discarded"]).finds(&["note:layer-discarded"]);
    node.verify(&against).finds(&[]);

    // Another blob of the middle layer serves for it, above a layer that has none.
    let twin = Image::new("twin").blob(
        "tar+zstd",
        zstd(&tar_of(&fixture.app.layers[1].1)),
        &tar_of(&fixture.app.layers[1].1),
    );
    node.import(&Archive::oci(&[&twin]), &["--no-unpack"]);
    let rest = ["warning:layer-discarded", "note:command-unset"];
    node.verify(&[]).finds(&rest);
    let snapshots = fixture.snapshots();
    fixture.damage(&snapshots, "flip $MIDDLE/opt/big 9; truncate -s0 $TOP/usr/bin/entry");
    node.verify(&[]).finds(
        &[
            &rest[..],
            &["file-modified /opt/big", "entrypoint-format /usr/bin/entry", "snapshot-shrunk"],
        ]
        .concat(),
    );
    node.verify(&["--quick"])
        .finds(&["entrypoint-format /usr/bin/entry", "snapshot-shrunk"])
        .says("--against ARCHIVE, with the archive");
    node.verify(&against).finds(&[
        "file-modified /opt/big",
        "file-modified /usr/bin/entry",
        rest[1],
    ]);
    node.repair(&[&against[..], &["--apply"]].concat()).finds(&rest[1..]);
}

fn tar_of(gzip: &[u8]) -> Vec<u8> {
    let mut tar = Vec::new();
    std::io::Read::read_to_end(&mut imgverify_engine::layer::codec::gzip(gzip), &mut tar).unwrap();
    tar
}

root_tests!(discarded_layers_are_a_gap { overlayfs: "overlayfs"; native: "native"; });

#[test]
#[ignore = "needs root: run scripts/test"]
fn all_damage_is_reported_and_a_damaged_blob_is_no_reference() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    let top = node.blob(&fixture.app.blob_digest(2));
    fixture.damage(
        &snapshots,
        &format!("flip {top:?} 1540; touch $BASE/added-{{1..150}}; rm $MIDDLE/opt/caf*"),
    );
    let report = node
        .verify(&[])
        .exits(1)
        .says(r#""path_hex":"2f6f70742f636166e9""#)
        .says(r#""omitted":50"#);
    let count =
        |code: &str| report.findings().iter().filter(|finding| finding["code"] == code).count();
    assert_eq!(
        [
            count("blob-corrupt"),
            count("file-added"),
            count("file-missing"),
            report.findings().len()
        ],
        [1, 100, 1, 102]
    );
    let text = node
        .imgverify(&["node", "--address", node.socket.to_str().unwrap()])
        .says("150 paths in one layer");
    // This machine's own disk may be nearly full.
    let entries = text.stdout.split_inclusive("\n\n").filter(|entry| !entry.contains("[disk-low]"));
    assert!(
        entries.flat_map(str::lines).count() < 45 && !text.stdout.contains("intact"),
        "{}",
        text.stdout
    );
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn findings_claim_no_more_than_is_known() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    node.import(&Archive::oci(&[&fixture.sibling.clone().command(&["true"])]), &[]);
    fixture.damage(&snapshots, "rm $BASE/bin/true $BASE/etc/passwd; flip $BLOB 99");
    let socket = node.socket.display();
    let list = testkit::archive::save(node.folder(), "list", &fixture.other.name);
    let expect = ["--expect", list.to_str().unwrap(), "-n", "empty"];
    node.ctr(&["namespaces", "create", "empty"]).success();
    let ctr = format!("ctr -a {socket} -n k8s.io images export");
    node.verify(&expect).exits(1).says(&ctr);
    let from_a_pod = format!(
        "unshare -m sh -ec 'mkdir -p /run/host; mount --rbind / /run/host; imgverify node --host-root /run/host --address /run/host{socket} {}'",
        expect.join(" ")
    );
    node.sh(&from_a_pod).exits(1).says(&ctr);
    let report = node.verify(&[&fixture.sibling.name]).json();
    let blamed =
        report["findings"].as_array().unwrap().iter().filter(|finding| finding["way"].is_array());
    assert_eq!(Vec::from_iter(blamed.map(|finding| &finding["path"])), ["/bin/true"]);

    node.sh("rm $ROOT/io.containerd.content.v1.content/blobs/sha256/*").success();
    // No manifest names the base layer now, and its snapshot has still lost the two files.
    let findings = [&["blob-missing"; 3][..], &["snapshot-shrunk"]].concat();
    assert_eq!(node.verify(&[]).finds(&findings).json()["totals"]["not_unpacked"], 0);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_scan_changes_no_byte() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let unchanged = |fixture: &Fixture| {
        let before = fixture.fingerprint(&fixture.node.root);
        fixture.node.verify(&[]).exits(1);
        fixture.node.repair(&[]).exits(1);
        assert_eq!(fixture.fingerprint(&fixture.node.root), before);
    };
    fixture.damage(&fixture.snapshots(), "rm $TOP/usr/bin/entry");
    // The collection that follows an import would change the databases.
    fixture.node.collect_garbage();
    unchanged(&fixture);
    fixture.node.stop();
    unchanged(&fixture);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_databases_and_the_directories_are_checked_against_each_other() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let (folder, snapshots) = (fixture.node.snapshotter_root(), fixture.snapshots());
    fixture.node.ctr(&["images", "rm", "--sync", &fixture.other.name]).success();
    fixture.node.sh(&format!("cp {folder:?}/metadata.db /run/older.db")).success();
    fixture.node.import(&Archive::oci(&[&fixture.other]), &[]);
    fixture.node.stop();
    let node = &fixture.node;
    node.sh(&format!("cd {folder:?}; cp metadata.db /run/newer.db; cp /run/older.db metadata.db; cp {META_DB} /run/meta.db")).success();
    node.verify(&[]).finds(&["metadata-corrupt"]);
    let plan = node.repair(&[]).says("rebuild-records");
    assert!(!plan.stdout.contains("images rm"), "{plan:?}");
    node.sh(&format!(
        "cp /run/newer.db {folder:?}/metadata.db; truncate -s 8192 {folder:?}/metadata.db"
    ))
    .success();
    node.verify(&[]).finds(&["metadata-corrupt"]);
    node.sh(&format!("cp /run/newer.db {folder:?}/metadata.db; mkdir {folder:?}/snapshots/99"))
        .success();
    node.verify(&[]).finds(&["note:leftover"]).says("KiB");
    node.sh(&format!("rmdir {folder:?}/snapshots/99")).success();

    // A page that is not in use changes nothing, and any other is named.
    fixture.damage(&snapshots, "flip $BLOB 99");
    let (bytes, mut named) =
        (std::fs::read(node.root.join("io.containerd.metadata.v1.bolt/meta.db")).unwrap(), 0);
    for page in (2..bytes.len() / 4096)
        .filter(|page| bytes[page * 4096..][..8] == (*page as u64).to_ne_bytes())
    {
        node.sh(&format!("cp /run/meta.db {META_DB}; dd if=/dev/zero of={META_DB} bs=4096 seek={page} count=1 conv=notrunc")).success();
        let report = node.verify(&[]);
        if report.summary() != ["blob-corrupt"] {
            report
                .finds(&["blob-corrupt", "metadata-corrupt"])
                .says(&format!("page {page} is zeroed"));
            named += 1;
        }
    }
    assert!(named > 3, "only {named} pages were in use");
    let mut random = fastrand::Rng::with_seed(2);
    assert_eq!(imgverify_core::containerd::fuzz::bolt(&bytes), (3, 0));
    for _ in 0..2000 {
        let mut changed = bytes.clone();
        (0..4).for_each(|_| {
            changed[random.usize(..bytes.len() / 4096) * 4096 + random.usize(..96)] = random.u8(..)
        });
        assert!(imgverify_core::containerd::fuzz::bolt(&changed).0 <= 3);
    }
}

fn a_leftover_says_whether_containerd_removes_it(setup: Setup, removes: bool) {
    let Fixture { node, other, .. } = &Fixture::new(setup);
    node.collect_garbage();
    let leftover = node.snapshotter_root().join("snapshots/rm-9");
    node.sh(&format!("mkdir {leftover:?}")).success();
    let fix = if removes { "makes containerd delete them" } else { "never removes them" };
    node.verify(&[]).finds(&["note:leftover"]).says(fix);
    node.ctr(&["images", "rm", "--sync", &other.name]).success();
    node.sh(&format!("test -d {leftover:?}")).exits(removes.into());
}

root_tests!(a_leftover_says_whether_containerd_removes_it {
    overlayfs: Setup::new("overlayfs"), true;
    native: Setup::new("native"), false;
    on_btrfs: btrfs(), false;
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn too_few_rights_are_a_gap() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let without = |capabilities: &str| {
        fixture.node.sh(&format!(
            "setpriv --bounding-set {capabilities} imgverify node --format json --address {:?}",
            fixture.node.socket
        ))
    };
    without("-sys_admin").finds(&["warning:unverified"]).says("CAP_SYS_ADMIN");
    without("-dac_override,-dac_read_search")
        .finds(&["warning:unverified /opt/private"])
        .says("CAP_DAC_READ_SEARCH");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_io_error_on_one_file_does_not_end_the_scan() {
    // btrfs checksums its data, so a changed byte on the device makes a read fail.
    let before = "truncate -s 256M $HOME/disk; mkfs.btrfs -q $HOME/disk; mkdir $ROOT; mount -o loop $HOME/disk $ROOT".into();
    let mut node = Setup { before, ..Setup::new("overlayfs") }.start();
    let layer = tiny_base().file("bad", "sector ".repeat(2000)).file("other", "x");
    node.import(&Archive::oci(&[&Image::new("a").gzip_layer(&layer).command(&["true"])]), &[]);
    node.sh(&format!("rm {:?}/other", node.snapshot_with("other"))).success();
    node.stop();
    node.sh("umount $ROOT; at=$(grep -abo -m1 'sector sector' $HOME/disk | sed -n '1s/:.*//p'); echo | dd of=$HOME/disk bs=1 seek=$at conv=notrunc; mount -o loop $HOME/disk $ROOT").success();
    node.verify(&[]).finds(&["read-error /bad", "file-missing /other"]);
    node.repair(&["--apply"]).finds(&[]);
}

pub fn btrfs() -> Setup {
    let before = "folder=$ROOT/io.containerd.snapshotter.v1.btrfs; mkdir -p $folder; truncate -s 256M $HOME/disk; mkfs.btrfs -q $HOME/disk; mount -o loop $HOME/disk $folder";
    Setup { before: before.into(), ..Setup::new("btrfs") }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn btrfs_is_read_from_its_directories() {
    let fixture = Fixture::new(btrfs());
    fixture.node.container(&["containers", "create"], &[], &fixture.app, "idle", &[]).success();
    fixture.node.verify(&[]).finds(&[]);
    fixture.damage(&fixture.snapshots(), "btrfs property set $TOP ro false; flip $TOP/opt/big 5");
    fixture
        .node
        .repair(&["--apply"])
        .finds(&["file-modified /opt/big"])
        .says("it is read-only")
        .says("containers rm idle");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn erofs_is_read_through_views_that_leave_nothing_behind() {
    let fixture = Fixture::new(Setup::new("erofs"));
    let node = &fixture.node;
    node.verify(&[]).finds(&["warning:unverified"]).says("--mount-views");
    let state = || {
        node.ctr(&["snapshots", "ls"]).success().stdout
            + &node.ctr(&["leases", "ls"]).success().stdout
    };
    let before = state();
    // Not every kernel reads erofs directly, and a note says so.
    let viewed = node.verify(&["--mount-views", "--no-direct"]).finds(&[]);
    assert_eq!(viewed.json()["totals"]["snapshots"], 3);
    assert_eq!(state(), before);
    node.sh("! grep -E ' /(sys|mnt) .* - (erofs|overlay) ' /proc/self/mountinfo").success();

    // Killed with a view mounted, it leaves only a lease that expires. Its removal stands in for that.
    let strace =
        "strace -f -o /dev/null -e trace=flistxattr -e inject=flistxattr:signal=KILL:when=2";
    let mounts = || node.sh("sort -u /proc/[0-9]*/mountinfo | cut -d' ' -f4-").success().stdout;
    let mounted = mounts();
    node.sh(&format!("! {strace} imgverify node --mount-views --address {:?}", node.socket))
        .success();
    assert_eq!(mounts(), mounted);
    node.ctr(&["leases", "ls"]).says("containerd.io/gc.expire");
    let leases = node.ctr(&["leases", "ls", "--quiet"]).success().stdout;
    node.ctr(&[&["leases", "rm", "--sync"], &leases.lines().collect::<Vec<_>>()[..]].concat())
        .success();
    assert_eq!(state(), before);

    let late = Image::new("late")
        .layer(&tiny_base().file("text", "findable ".repeat(999)))
        .command(&["true"]);
    node.import(&Archive::oci(&[&late]), &[]);
    let newest = format!(
        "cd {0:?}/snapshots; file=$(grep -l findable */layer.erofs)",
        node.snapshotter_root()
    );
    node.sh(&format!("{newest}; sed -i s/findable/modified/ $file")).success();
    node.verify(&["--mount-views", "--no-direct"]).finds(&["file-modified /text"]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_lazy_snapshotter_is_a_gap_and_its_absent_blobs_are_no_damage() {
    let config = "[proxy_plugins.stargz]\ntype = \"snapshot\"\naddress = \"/run/lazy.sock\"".into();
    let before = "fuse-overlayfs-proxy /run/lazy.sock $HOME/lazy >/dev/null 2>&1 & until [ -S /run/lazy.sock ]; do sleep 0.1; done".into();
    let Fixture { node, .. } = &Fixture::imported(
        Setup { config, before, ..Setup::new("stargz") },
        &["--discard-unpacked-layers"],
    );
    node.discard_layers();
    node.verify(&["--mount-views"]).finds(&["warning:unverified"]).says("download");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_busy_node_gives_no_false_finding() {
    let Fixture { node, other, .. } = &Fixture::new(Setup::new("overlayfs"));
    let [app, sibling, _] = images();
    node.ctr(&["images", "rm", "--sync", &app.name, &sibling.name]).success();
    let moving = Image::new("moving")
        .layer(&tiny_base())
        .gzip_layer(&Layer::new().file("a", "b"))
        .command(&["true"]);
    let (archive, done) = (node.import(&Archive::oci(&[&moving]), &[]), AtomicBool::new(false));
    let (reports, rounds) = std::thread::scope(|scope| {
        let churn = scope.spawn(|| {
            let round = |number: &usize| {
                node.ctr(&[&["images", "rm"], &["--sync"][..number % 2], &[&moving.name]].concat())
                    .success();
                node.import_file(&archive, &[]).success();
                node.run(if number.is_multiple_of(3) { other } else { &moving }, &[]).success();
                !done.load(Ordering::Relaxed)
            };
            (0..).take_while(round).count()
        });
        let reports: Vec<Ran> = (0..200).map(|_| node.verify(&[])).collect();
        done.store(true, Ordering::Relaxed);
        (reports, churn.join().unwrap())
    });
    assert!(rounds > 5, "only {rounds} rounds of imports ran beside the scans");
    for report in reports {
        assert!(
            report.finds(&[]).json()["images"]
                .as_array()
                .unwrap()
                .iter()
                .any(|image| image["id"] == json!(other.id()))
        );
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_library_verifies_and_repairs_a_node() {
    let fixture = Fixture::new(Setup::new("native"));
    fixture.damage(&fixture.snapshots(), "rm $TOP/usr/bin/entry");
    let (node, options) = (
        imgverify::Node::connect(&fixture.node.socket).unwrap().snapshotter("native"),
        imgverify::Options::default(),
    );
    assert!(!node.enter_namespace().unwrap());
    let plan = node.plan_repair(&options).unwrap();
    assert_eq!(
        (plan.report().findings()[0].code, plan.steps()[0].action),
        (imgverify::Code::FileMissing, imgverify::Action::Restore)
    );
    assert!(!node.verify(&options).unwrap().is_ok());
    assert!(plan.apply().unwrap().report.is_ok());
}
