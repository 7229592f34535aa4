//! Gathers the evidence of a small store in a temporary folder. It needs no root and no daemon.

use std::{fs, process::Command};

use imgverify_engine::{Options, fs::path};
use testkit::Layer;

use super::{Context, Evidence, batches::Batches, contents::Contents, gather};
use crate::{
    containerd::{Containerd, Location, content, inventory::from_records},
    inventory::fixture::{Fixture, diff_id},
    settings::Settings,
    snapshotter::Snapshotter,
};

const UNPACK: &str = "umask 022; mkdir -p snapshots/1/fs/etc snapshots/2/fs; cd snapshots
    printf hello >1/fs/etc/motd; printf program >2/fs/app";

/// For an image of two layers, after the script `damage`. `$TOP` is the blob of the upper layer.
fn evidence_after(damage: &str, quick: bool) -> Evidence {
    let layers =
        [Layer::new().dir("etc").file("etc/motd", "hello"), Layer::new().file("app", "program")];
    let [base, top] = layers.map(|layer| String::from_utf8(layer.tar()).unwrap());
    let mut fixture = Fixture::default();
    fixture.add_image("app", &[&base, &top]);

    let temporary = tempfile::tempdir().unwrap();
    let root = temporary.path();
    for blob in &fixture.blobs {
        let file = content::blob_path(root, diff_id(blob));
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, blob).unwrap();
    }
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("{UNPACK}; {damage}")]).current_dir(root);
    assert!(shell.env("TOP", content::blob_path(root, diff_id(&top))).status().unwrap().success());

    let settings = &Settings { quick, ..Settings::new(Location::root(root).unwrap()) };
    let containerd = &Containerd::open(&settings.location).unwrap();
    let run = &settings.run(&Options::default()).unwrap();
    let overlayfs = Snapshotter { root: Some(root.into()), ..Snapshotter::named("overlayfs") };
    let records = fixture.inventory.records;
    let inventory = &from_records(containerd, settings, run, records, vec![overlayfs]).unwrap();
    let context = Context { containerd, settings, run, inventory };
    gather(&context, &mut Batches::to_the_end(), &|_| {}).unwrap()
}

/// What is known of each snapshot, from the lowest up.
fn states(evidence: &Evidence) -> Vec<String> {
    let state = |(id, contents): (_, &Contents)| match contents {
        _ if evidence.files[id].loss().is_some() => "lost".into(),
        Contents::Compared(differences) if differences.is_empty() => "intact".into(),
        Contents::Compared(differences) => {
            differences.iter().map(|own| path::show(&own.path).to_string()).collect()
        }
        Contents::Uncompared(Some(Ok(_))) => "measured".into(),
        _ => "unread".into(),
    };
    evidence.contents.iter().map(state).collect()
}

#[test]
fn damage_shows_only_where_it_lies() {
    for (damage, quick, snapshots, bad_blobs) in [
        ("true", false, ["intact", "intact"], 0),
        ("printf HELLO >1/fs/etc/motd", false, ["/etc/motd", "intact"], 0),
        ("rm 2/fs/app", false, ["intact", "/app"], 0),
        ("touch 2/fs/extra", false, ["intact", "/extra"], 0),
        ("rm -r 2", false, ["intact", "lost"], 0),
        ("rm $TOP", false, ["intact", "measured"], 1),
        // A blob that is wrong proves nothing about its snapshot.
        ("sed -i s/program/PROGRAM/ $TOP", false, ["intact", "measured"], 1),
        ("printf HELLO >1/fs/etc/motd", true, ["measured", "measured"], 0),
    ] {
        let evidence = evidence_after(damage, quick);
        assert_eq!(states(&evidence), snapshots, "{damage}");
        assert_eq!(evidence.layers.bad_blobs.len(), bad_blobs, "{damage}");
    }
}
