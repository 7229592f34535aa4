//! Compares directories with layers, with no root: the full copies of the native snapshotter.

use std::{fs, os::unix::fs::MetadataExt, path::Path, process::Command, sync::Arc};

use imgverify_engine::{
    Options, Run,
    fs::{
        disk::Folder,
        idmap::{Extent, IdMap, Ids},
        path,
    },
    layer::{Pass, meta::Kind},
    rootfs::{Rules, Tree},
};
use testkit::Layer;

use super::{
    bodies::Comparer,
    compare::Comparison,
    difference::{Change, Fault, MetadataChange, Remedy},
    reader::Reader,
    usage,
};
use crate::{inventory::records::BackendRecord, snapshotter::Snapshotter};

const UNPACK: &str =
    "mkdir bin etc; printf program >bin/app; chmod 755 bin/app; ln bin/app bin/twin
    printf hello >etc/motd; ln -s motd etc/link";

fn layer() -> Layer {
    Layer::new()
        .dir("bin")
        .program("bin/app", "program")
        .hard_link("bin/twin", "bin/app")
        .mode(0o755)
        .dir("etc")
        .file("etc/motd", "hello")
        .symlink("etc/link", "motd")
}

fn sh(folder: &Path, script: &str) {
    let script = format!("umask 022; {script}");
    let status = Command::new("sh").args(["-ec", &script]).current_dir(folder).status();
    assert!(status.unwrap().success(), "{script}");
}

/// The differences, and the files whose bytes are still to be compared, after `damage`.
fn compare(damage: &str) -> (Vec<(String, Fault, Remedy)>, Vec<String>) {
    let temporary = tempfile::tempdir().unwrap();
    sh(temporary.path(), &format!("{UNPACK}; {damage}"));
    let folder = Folder::Below(temporary.path().into(), Vec::new());
    let (run, tar) = (Run::new(&Options::default()), layer().tar());
    let mut comparer = Comparer::new(&run, [&folder].into_iter(), None);
    let scan = Pass::new(&run, tar.len() as u64).scan(&mut &tar[..], Some(&mut comparer));
    let listing: Arc<_> = scan.unwrap().unwrap().listing.unwrap();
    let bodies = comparer.finish();

    // Whoever runs the test stands for root, as under a rootless daemon.
    let owner = temporary.path().metadata().unwrap();
    let ids = |outside| Ids(vec![Extent { inside: 0, outside, count: 1 }]);
    let idmap = IdMap { users: ids(owner.uid()), groups: ids(owner.gid()), complete: true };
    let comparison = Comparison {
        reader: Reader {
            format: Snapshotter::named("native").format,
            rootless: true,
            idmap: &idmap,
        },
        folder: Some(&folder),
        tree: &Tree::apply(None, listing, Rules::Rootless).unwrap(),
        has_layer: &[true],
        bodies: &|_| bodies.first(),
        hashes: &|_| None,
        marks_hidden: false,
    };
    let outcome = comparison.run(&run, 2).unwrap();
    let mut differences = Vec::new();
    for own in outcome.differences {
        differences.push((path::show(&own.path), own.fault.unwrap(), own.remedy.unwrap()));
    }
    (differences, outcome.pending.iter().map(|file| path::show(&file.path)).collect())
}

#[test]
fn each_damage_gives_its_fault_and_remedy() {
    let mode = MetadataChange { mode: Change::between(0o644, 0o600), ..MetadataChange::default() };
    let target = Change { expected: b"motd".into(), found: b"other".into() };
    let kind = Change { expected: Kind::File, found: Kind::Directory };
    let cases = [
        ("rm etc/motd", "/etc/motd", Fault::Missing(None), Remedy::Restore),
        (
            ": >etc/motd",
            "/etc/motd",
            Fault::Size(Change { expected: 5, found: 0 }),
            Remedy::Restore,
        ),
        ("printf helLo >etc/motd", "/etc/motd", Fault::Bytes { offset: 3 }, Remedy::Restore),
        ("chmod 600 etc/motd", "/etc/motd", Fault::Metadata(mode.into()), Remedy::SetMetadata),
        ("rm etc/motd; mkdir etc/motd", "/etc/motd", Fault::Type(kind), Remedy::Restore),
        ("ln -sf other etc/link", "/etc/link", Fault::LinkTarget(target.into()), Remedy::Restore),
        ("mkdir -p new/deep", "/new", Fault::Added(None), Remedy::Remove),
    ];
    assert_eq!(compare(":"), (Vec::new(), Vec::new()));
    for (damage, path, fault, remedy) in cases {
        assert_eq!(compare(damage), (vec![(path.into(), fault, remedy)], Vec::new()), "{damage}");
    }
}

#[test]
fn a_link_in_place_of_a_directory_is_not_followed() {
    let (differences, _) = compare("mv etc bin/etc; ln -s bin/etc etc");
    let paths: Vec<_> = differences.iter().map(|(path, ..)| path).collect();
    assert_eq!(paths, ["/bin/etc", "/etc", "/etc/link", "/etc/motd"]);
}

#[test]
fn a_hard_link_that_became_a_copy_waits_for_a_second_pass() {
    let copied = compare("rm bin/twin; cp -p bin/app bin/twin");
    assert_eq!(copied, (Vec::new(), vec!["/bin/twin".into()]));
}

#[test]
fn usage_shows_a_loss_whatever_filesystem_counted_it() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = Folder::Below(temporary.path().into(), Vec::new());
    sh(temporary.path(), UNPACK);
    fs::write(temporary.path().join("bin/app"), vec![7; 3 << 20]).unwrap();
    sh(temporary.path(), ": >etc/a; : >etc/libz.so.1");
    // It was committed long before these files were made, so they are a copy.
    let record = |bytes| BackendRecord {
        id: 1,
        committed: true,
        parent: "".into(),
        bytes,
        inodes: 8,
        created: 0,
    };
    let has_lost_bytes =
        |bytes| usage::measure(&folder, &record(bytes)).unwrap().has_lost_bytes(&record(bytes));

    // tmpfs, ext4 with an xattr block for each inode, and XFS with blocks of 64 KiB.
    let counts = [(3 << 20) + 4096, (3 << 20) + 13 * 4096, (3 << 20) + 4 * 65536];
    assert_eq!(counts.map(has_lost_bytes), [false; 3]);
    sh(temporary.path(), ": >bin/app");
    assert_eq!(counts.map(has_lost_bytes), [true; 3]);

    let usage = usage::measure(&folder, &record(0)).unwrap();
    let named: Vec<_> = usage.suspect_files.iter().map(|own| path::show(own)).collect();
    assert_eq!((usage.inodes, usage.empty_files), (8, 3));
    assert_eq!(named, ["/bin/app", "/etc/libz.so.1", "/etc/a"]);
}
