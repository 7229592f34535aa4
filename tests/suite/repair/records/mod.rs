//! Stores whose databases are lost, damaged or out of step. containerd judges each rebuild.

mod cri;
mod damages;
mod export;
mod interrupted;
mod kept;
mod out_of_step;
mod pages;
mod refused;

use std::{collections::BTreeSet, path::PathBuf};

use testkit::{Archive, Image, Layer, Node, Ran, Setup, programs::busybox_base};

use crate::node::faults;

const PINNED: &str = "io.cri-containerd.pinned=pinned";

/// What a store has besides its snapshots.
#[derive(Clone, Copy, PartialEq)]
enum Has {
    Blobs,
    /// The cache has the store's record and its file lists. The layers are discarded.
    Cache,
    BlobsAndCache,
}

/// A stopped node with three images, and a container `job` that has written a file.
/// `$HOME/older` has its databases from when it held only the first image.
struct Store {
    node: Node,
    images: [Image; 3],
    archive: PathBuf,
    has: Has,
    /// The lines of `ctr images ls`, while it was sound.
    names: BTreeSet<String>,
}

impl Store {
    fn new(setup: Setup, has: Has) -> Self {
        let mut node = Setup { limits_memory: true, ..setup }.start();
        let images = faults::images();
        let [app, sibling, other] = &images;
        node.import(&Archive::docker(&[other]), &[]);
        node.stop();
        sh(&node, "mkdir $HOME/older; cp -a $META $BACKEND $HOME/older");
        node.start();
        let archive = node.import(&Archive::docker(&[app, sibling, other]), &[]);
        node.ctr(&["images", "tag", &app.name, "example.test/app:second"]).success();
        node.ctr(&["images", "label", &app.name, PINNED]).success();
        node.container(&["run"], &[], sibling, "job", &["/bin/sh", "-c", "echo mine >/own"])
            .success();

        let mut store = Self { node, images, archive, has, names: BTreeSet::new() };
        store.verify().finds(&[]);
        if has == Has::Cache {
            store.discard_layers();
            store.verify().finds(&[]);
        }
        store.names = store.image_lines();
        store.node.stop();
        store.sh(
            "mkdir $HOME/sound; cp -a $ROOT $HOME/sound/root; cp -a $FOLDER $HOME/sound/folder",
        );
        store
    }

    fn discard_layers(&self) {
        let [app, _, other] = &self.images;
        let layers = [(app, 0), (app, 1), (app, 2), (other, 0)];
        self.node.remove_blobs(layers.map(|(image, layer)| image.blob_digest(layer)));
    }

    fn sh(&self, script: &str) -> Ran {
        sh(&self.node, script)
    }

    /// Puts a copy of the sound store in its place.
    fn restore(&self) {
        self.sh("rm -rf $ROOT $FOLDER; cp -a $HOME/sound/root $ROOT; [ -e $FOLDER ] || cp -a $HOME/sound/folder $FOLDER");
    }

    fn run(&self, command: &str, options: &[&str]) -> Ran {
        let mut command = self.node.json_command(command, options);
        if self.has != Has::Blobs {
            // The cache of a rootless store is its user's, and root reads the stopped store.
            let user =
                if self.node.setup.rootless && self.node.is_running() { "user" } else { "root" };
            command.env("IMGVERIFY_CACHE", self.node.home().join(format!("cache-{user}")));
        }
        Ran::of(&mut command)
    }

    fn verify(&self) -> Ran {
        self.run("node", &[])
    }

    fn repair(&self) -> Ran {
        self.run("repair", &["--apply"])
    }

    /// Each image's name, target, size, platform and labels.
    fn image_lines(&self) -> BTreeSet<String> {
        let listed = self.node.ctr(&["images", "ls"]).success().stdout;
        listed
            .lines()
            .skip(1)
            .map(|line| Vec::from_iter(line.split_whitespace()).join(" "))
            .collect()
    }

    /// Starts containerd, and lets it sweep the disk. It does so only after it has removed a
    /// blob and a snapshot, so a new image is imported, run and removed.
    fn start_and_collect(&mut self) {
        self.node.start();
        let layer = Layer::new().file("new", testkit::node::unique());
        let new = Image::new("new").layer(&busybox_base()).layer(&layer).command(&["/bin/true"]);
        self.node.import(&Archive::docker(&[&new]), &[]);
        self.node.run(&new, &[]).success();
        self.node.ctr(&["images", "rm", "--sync", &new.name]).success();
        self.node.collect_garbage();
    }

    /// Asserts that each image runs, by its name or else by its id, and that a scan is clean.
    #[track_caller]
    fn assert_images_run(&self, case: &str) {
        let names = self.node.ctr(&["images", "ls", "-q"]).success().stdout;
        for (image, says) in self.images.iter().zip(["started", "", ""]) {
            let second = image.name.replace(":v1", ":second");
            let kept = names.lines().find(|name| *name == image.name || *name == second);
            let name = kept.map_or(image.id(), String::from);
            let ran = self.node.run(&image.clone().named(&name), &[]);
            assert!(ran.status == 0 && ran.stdout.contains(says), "{case}: {ran:?}");
        }
        assert_clean(&self.verify(), case);
    }

    /// Whether `job` is a container, and still has its file.
    fn has_job(&self) -> bool {
        let listed = self.node.ctr(&["containers", "ls", "-q"]).success().stdout;
        if !listed.lines().any(|id| id == "job") {
            return false;
        }
        let mounts = self.node.ctr(&["snapshots", "mounts", "/mnt", "job"]).success().stdout;
        let own = self.node.snapshot_with("own");
        assert!(mounts.contains(own.to_str().unwrap()), "{own:?} is not in {mounts}");
        true
    }

    /// Asserts that the file of `job` is in a snapshot or in the quarantine.
    #[track_caller]
    fn assert_nothing_is_deleted(&self) {
        self.sh("find $ROOT $FOLDER -name own | xargs grep -q mine");
    }
}

/// Runs a script with `$META`, `$FOLDER` of the snapshotter, its `$BACKEND`, and `zero FILE PAGE COUNT`.
#[track_caller]
fn sh(node: &Node, script: &str) -> Ran {
    let zero =
        "zero() { dd if=/dev/zero of=$1 bs=4096 seek=$2 count=$3 conv=notrunc status=none; }";
    let mut command = node.command(&format!("{zero}\n{script}"));
    command.env("META", meta_db(node)).env("FOLDER", node.snapshotter_root());
    Ran::of(command.env("BACKEND", backend_db(node))).success()
}

fn meta_db(node: &Node) -> PathBuf {
    node.root.join("io.containerd.metadata.v1.bolt/meta.db")
}

fn backend_db(node: &Node) -> PathBuf {
    node.snapshotter_root().join("metadata.db")
}

/// An image that is named by its id alone gets a warning, as no pod can ask for it.
#[track_caller]
fn assert_clean(ran: &Ran, case: &str) {
    let mut findings = ran.summary();
    findings.retain(|finding| !finding.starts_with("note:"));
    assert!(ran.status == 0 && findings.is_empty(), "{case}: {ran:?}");
}

/// Takes the key that ends with `suffix` out of each leaf of a database that has buckets only.
fn drop_record(database: &std::path::Path, suffix: &str) {
    let mut file = std::fs::read(database).unwrap();
    let mut dropped = 0;
    for start in 0..file.len() - 16 {
        let page = &mut file[start..];
        // A leaf is a page, or lies inline in its parent's value with 0 as its number.
        let is_inline = page[..8] == [0; 8] && page[12..16] == [0; 4] && page[11] == 0;
        if page[8..10] != [2, 0] || (start % 4096 != 0 && !is_inline) {
            continue;
        }
        let field =
            |page: &[u8], at: usize| u32::from_ne_bytes(page[at..at + 4].try_into().unwrap());
        let count = usize::from(u16::from_ne_bytes([page[10], page[11]]));
        let is_wanted = |at: &usize| {
            let key = page
                .get(at + field(page, at + 4) as usize..)
                .and_then(|rest| rest.get(..field(page, at + 8) as usize));
            field(page, *at) == 1 && key.is_some_and(|key| key.ends_with(suffix.as_bytes()))
        };
        let Some(at) = (16..16 + 16 * count).step_by(16).find(is_wanted) else { continue };
        for later in (at + 16..16 + 16 * count).step_by(16) {
            let offset = field(page, later + 4) + 16;
            page.copy_within(later..later + 16, later - 16);
            page[later - 12..later - 8].copy_from_slice(&offset.to_ne_bytes());
        }
        page[10..12].copy_from_slice(&(count as u16 - 1).to_ne_bytes());
        dropped += 1;
    }
    assert!(dropped > 0, "no record {suffix}");
    std::fs::write(database, file).unwrap();
}
