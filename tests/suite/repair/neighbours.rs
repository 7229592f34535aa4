//! A node with no blob, archive or registry is mended from a second one.

use std::path::PathBuf;

use testkit::{
    Archive, Image, Ran, Setup,
    image::{gunzip, zstd},
};

use crate::node::faults::Fixture;

/// A node that has filled its cache, and then discarded its layers.
pub struct Discarding {
    pub fixture: Fixture,
    snapshots: [PathBuf; 3],
    pub cache: String,
}

impl Discarding {
    pub fn new(setup: Setup) -> Self {
        let fixture = Fixture::new(setup);
        let (snapshots, Fixture { node, app, other, .. }) = (fixture.snapshots(), &fixture);
        let cache = format!("--cache={}/cache", node.home().display());
        node.verify(&[&cache]).finds(&[]);
        let layers = [(app, 0), (app, 1), (app, 2), (other, 0)];
        node.remove_blobs(layers.map(|(image, layer)| image.blob_digest(layer)));
        node.sh(&format!("rm {}", fixture.archive())).success();
        Self { fixture, snapshots, cache }
    }

    pub fn damage(&self, script: &str) {
        self.fixture.damage(&self.snapshots, script);
    }

    pub fn verify(&self) -> Ran {
        self.fixture.node.verify(&[&self.cache])
    }

    fn repair(&self, options: &[&str]) -> Ran {
        self.fixture.node.repair(&[&[self.cache.as_str()], options].concat())
    }

    /// The plan's line for a pipe from another node.
    fn pipe(plan: &Ran) -> String {
        let advice = plan.json()["plan"]["advice"].as_array().unwrap().clone();
        let steps = advice.iter().flat_map(|own| own["steps"].as_array().unwrap());
        let mut pipes = steps.filter_map(|step| step.as_str().filter(|own| own.starts_with("ssh")));
        let pipe = pipes.next().unwrap().into();
        assert_eq!(pipes.next(), None);
        pipe
    }

    /// Pastes `line` into a shell whose `ssh` runs the command on the store of `peer`.
    fn paste(&self, line: &str, peer: &Self) -> Ran {
        let place = format!("--address {:?} {}", peer.fixture.node.socket, peer.cache);
        let ssh = format!(r#"ssh() {{ shift; sh -c "$* "'{place}'; }}"#);
        self.fixture.node.sh(&format!("{ssh}; {line} --format json"))
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_plans_pipe_mends_a_node_and_a_damaged_peer_is_not_believed() {
    let [own, peer] = ["overlayfs", "native"].map(|name| Discarding::new(Setup::new(name)));
    let Fixture { node, app, sibling, other, .. } = &own.fixture;
    let names = |plan: &Ran| {
        let line = Discarding::pipe(plan);
        let (export, repair) = line.split_once(" | ").unwrap();
        assert!(repair.ends_with(" --apply --against -") && !repair.contains("ARCHIVE"), "{line}");
        export.strip_prefix("ssh peer imgverify export ").unwrap().to_owned()
    };

    // Two images have the base layer, and the smaller one will do.
    own.damage("flip $BASE/etc/passwd 12");
    assert_eq!(names(&own.repair(&[])), sibling.name);
    own.damage("flip $MIDDLE/opt/big 9");
    assert_eq!(names(&own.repair(&[])), app.name);
    own.damage(&format!("rm {:?}/other", node.snapshot_with("other")));
    let plan = own.repair(&[]).exits(1);
    assert_eq!(names(&plan), format!("{} {}", app.name, other.name));
    assert_eq!(plan.json()["plan"]["needed_images"].as_array().unwrap().len(), 2);
    let line = Discarding::pipe(&plan);

    // The peer still gives the layers that it has intact.
    peer.damage("flip $MIDDLE/opt/big 77; flip $TOP/opt/big 77");
    let left = own.paste(&line, &peer).finds(&["file-modified /opt/big"]).says("left out");
    let advice = left.json()["repair"]["advice"].to_string();
    assert!(advice.contains("--apply --fetch") && !advice.contains("ARCHIVE --"), "{advice}");

    // Wrong bytes under the right name, as from a peer that lies.
    peer.damage("flip $MIDDLE/opt/big 77");
    let forged = line.replace(" | ", " | sed 's/twins/twinz/' | ");
    own.paste(&forged, &peer).finds(&["file-modified /opt/big"]);
    own.paste(&line, &peer).finds(&[]);

    // The peer's manifest is rewritten, and its export has the node's own too.
    own.damage(&format!("flip $CONFIG 20; truncate -s0 $(grep -l {} ${{CONFIG%/*}}/*)", app.id()));
    own.paste(&Discarding::pipe(&own.repair(&[]).exits(1)), &peer).finds(&[]);

    // With no cache, only the loss of bytes shows.
    own.damage(": >$MIDDLE/opt/big");
    let plan = node.repair(&[]).exits(1);
    assert_eq!(names(&plan), app.name);
    own.paste(&Discarding::pipe(&plan), &peer);
    own.verify().finds(&[]);
    node.run(app, &[]).success().says("started");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn another_root_mends_a_node_by_its_blobs_and_by_its_files() {
    let own = Discarding::new(Setup::new("overlayfs"));
    let mut peer = Discarding::new(Setup::new("overlayfs"));
    let root = peer.fixture.node.root.display().to_string();
    let against = ["--apply", "--against", &root];
    let damage = "flip $MIDDLE/opt/big 9; rm $MIDDLE/opt/one; rm -r ${BASE%/fs}";
    let times = || own.damage("[ $(stat -c %Y $MIDDLE/opt/big) = 1700000000 ]");

    // A live root, and the headers in the node's own cache.
    own.damage(damage);
    own.repair(&against).finds(&[]).says(&format!(r#""source":"{root}""#));
    times();

    // A dead one with no databases, and a cache as an earlier release left it.
    peer.fixture.node.stop();
    peer.damage("rm $ROOT/*bolt/meta.db; shred -n1 $ROOT/*overlayfs/metadata.db");
    own.damage(&format!("rm $HOME/cache/v1/*.headers; {damage}"));
    let before = peer.fixture.fingerprint(&peer.fixture.node.root);
    own.repair(&against).finds(&[]).says(&format!(r#""source":"{root}""#));
    assert_eq!(peer.fixture.fingerprint(&peer.fixture.node.root), before);
    times();

    // A file counts by its hash, wherever it lies, and never through a link.
    own.damage("flip $MIDDLE/opt/big 9");
    peer.damage(
        "cp -a $MIDDLE/opt/big $HOME/big; flip $MIDDLE/opt/big 77; ln -s $HOME/big $TOP/link",
    );
    own.repair(&against).finds(&["file-modified /opt/big"]).says(&format!("or in {root}"));
    peer.damage("mv $HOME/big $TOP/moved; flip $MIDDLE/opt/one 0");
    own.repair(&against).finds(&[]);
    own.fixture.node.run(&own.fixture.app, &[]).success().says("started");

    // Blobs need no cache. One that is damaged is passed over, and another compression will do.
    let keeper = Fixture::new(Setup::new("overlayfs"));
    let (node, root) = (&own.fixture.node, keeper.node.root.display().to_string());
    let against = ["--apply", "--against", &root];
    own.damage("flip $MIDDLE/opt/big 9; flip $CONFIG 20");
    keeper.damage(&keeper.snapshots(), "flip $BLOB 5000");
    node.repair(&against).exits(3).says(&format!("the copy in {root} is damaged"));
    own.verify().finds(&["file-modified /opt/big"]);
    let middle = gunzip(&keeper.app.layers[1].1);
    let recompressed = Image::new("zstd").blob("tar+zstd", zstd(&middle), &middle);
    keeper.node.import(&Archive::oci(&[&recompressed]), &["--no-unpack"]);
    node.repair(&against).finds(&[]);
    own.verify().finds(&[]);
}
