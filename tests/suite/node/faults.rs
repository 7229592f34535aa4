//! A small node with one of everything, and the faults that are done to it.

use std::path::{Path, PathBuf};

use testkit::{
    Archive, Image, Layer, Node, Setup,
    programs::{busybox_base, tiny, tiny_base},
};

/// `app` has three layers and shares the first with `sibling`. `other` shares nothing.
pub struct Fixture {
    pub node: Node,
    pub app: Image,
    pub sibling: Image,
    pub other: Image,
    pub archive: PathBuf,
}

pub fn images() -> [Image; 3] {
    let noise: Vec<u8> = std::iter::repeat_with({
        let mut random = fastrand::Rng::with_seed(1);
        move || random.u8(..)
    })
    .take(700_000)
    .collect();
    let base = busybox_base()
        .file("etc/motd", "hello")
        .file("etc/deleted", "old")
        .dir("cache")
        .file("cache/stale", "old")
        .dir("tmp")
        .mode(0o1777);
    let middle = Layer::new()
        .dir("opt")
        .file("opt/big", noise)
        .file("opt/tagged", "x")
        .xattr("user.note", "a\nb")
        .xattr("trusted.dropped", "y")
        .program("opt/setuid", tiny())
        .mode(0o4755)
        .program("opt/ping", tiny())
        .capabilities(1 << 13)
        .file("opt/one", "twins")
        .hard_link("opt/two", "opt/one")
        .symlink("opt/link", "one")
        .fifo("opt/pipe")
        .device("opt/null", 1, 3)
        .file(b"opt/caf\xe9", "latin-1")
        .dir("opt/private")
        .mode(0o700)
        .owner(1000, 1000)
        .file("opt/private/key", "k")
        .mode(0o600)
        .owner(1000, 1000)
        .dir("etc")
        .whiteout("etc/deleted")
        .file("etc/motd", "howdy")
        .dir("cache")
        .opaque("cache")
        .file("cache/fresh", "new")
        .file("tmp/implicit/parent", "p");
    let top = Layer::new()
        .dir("usr")
        .dir("usr/bin")
        .program("usr/bin/entry", "#!/bin/sh\necho started\n");
    [
        Image::new("app")
            .layer(&base)
            .gzip_layer(&middle)
            .layer(&top)
            .user("1000")
            .command(&["entry"]),
        Image::new("sibling").layer(&base).command(&["/bin/true"]),
        Image::new("other").layer(&tiny_base().file("other", "1")).command(&["/bin/true"]),
    ]
}

impl Fixture {
    pub fn new(setup: Setup) -> Self {
        Self::imported(setup, &[])
    }

    pub fn imported(setup: Setup, options: &[&str]) -> Self {
        let (node, [app, sibling, other]) = (setup.start(), images());
        let archive = node.import(&Archive::docker(&[&app, &sibling, &other]), options);
        Self { node, app, sibling, other, archive }
    }

    pub fn archive(&self) -> &str {
        self.archive.to_str().unwrap()
    }

    /// Runs a script as root, with `$BASE`, `$MIDDLE` and `$TOP` as the snapshots of `app`,
    /// `$BLOB` and `$CONFIG` as two of its blobs, and `flip FILE OFFSET`.
    pub fn damage(&self, snapshots: &[PathBuf; 3], script: &str) {
        let flip = r#"flip() {
            touch -r "$1" /run/times
            byte=$(od -An -tu1 -j "$2" -N1 "$1")
            printf "\\$(printf %o $((byte ^ 1)))" | dd of="$1" bs=1 seek="$2" conv=notrunc status=none
            touch -r /run/times "$1"
        }"#;
        let mut command = self.node.command(&format!("{flip}\n{script}"));
        command.envs(["BASE", "MIDDLE", "TOP"].into_iter().zip(snapshots));
        command
            .env("BLOB", self.node.blob(&self.app.blob_digest(1)))
            .env("CONFIG", self.node.blob(&self.app.id()));
        command.env("OWNER", if self.node.setup.rootless { "200123" } else { "124" });
        testkit::Ran::of(&mut command).success();
    }

    pub fn snapshots(&self) -> [PathBuf; 3] {
        ["bin/busybox", "opt/big", "usr/bin/entry"].map(|path| self.node.snapshot_with(path))
    }

    /// Every name, mode, owner, xattr and byte below `folder`, as one hash.
    pub fn fingerprint(&self, folder: &Path) -> String {
        self.node.sh(&format!("tar --xattrs --xattrs-include='*' --sort=name --pax-option=delete=atime -C {folder:?} -c . | sha256sum")).success().stdout
    }
}

pub struct Fault {
    pub script: &'static str,
    pub findings: &'static [&'static str],
    /// The layer of `app` that the findings name, if any.
    pub layer: Option<usize>,
    /// Whether it needs a snapshotter with whiteouts.
    pub layered: bool,
}

const fn fault(script: &'static str, findings: &'static [&'static str], layer: usize) -> Fault {
    Fault { script, findings, layer: Some(layer), layered: false }
}

const fn blob(script: &'static str, findings: &'static [&'static str]) -> Fault {
    Fault { script, findings, layer: None, layered: false }
}

pub const FAULTS: &[Fault] = &[
    fault("flip $MIDDLE/opt/big 600000", &["file-modified /opt/big"], 1),
    fault("flip $BASE/etc/passwd 12", &["file-modified /etc/passwd"], 0),
    fault("truncate -s0 $TOP/usr/bin/entry", &["file-modified /usr/bin/entry"], 2),
    fault("echo more >>$MIDDLE/opt/one", &["file-modified /opt/one", "file-modified /opt/two"], 1),
    fault("rm $TOP/usr/bin/entry", &["file-missing /usr/bin/entry"], 2),
    fault("rm $MIDDLE/etc/motd", &["file-missing /etc/motd"], 1),
    fault("rm $MIDDLE/opt/two", &["file-missing /opt/two"], 1),
    fault(
        "rm -r $MIDDLE/opt/private",
        &["file-missing /opt/private", "file-missing /opt/private/key"],
        1,
    ),
    fault("rm $MIDDLE/opt/tagged; mkdir $MIDDLE/opt/tagged", &["file-modified /opt/tagged"], 1),
    fault("rm $MIDDLE/opt/big; mkfifo $MIDDLE/opt/big", &["file-modified /opt/big"], 1),
    fault(
        "rm -r $MIDDLE/opt/private; ln -s /run $MIDDLE/opt/private",
        &["file-modified /opt/private", "file-missing /opt/private/key"],
        1,
    ),
    fault("ln -sfn big $MIDDLE/opt/link", &["file-modified /opt/link"], 1),
    fault("chmod 644 $TOP/usr/bin/entry", &["file-metadata /usr/bin/entry"], 2),
    fault("chmod u-s $MIDDLE/opt/setuid", &["file-metadata /opt/setuid"], 1),
    fault("chmod 777 $MIDDLE/opt", &["file-metadata /opt"], 1),
    fault("chown $OWNER $MIDDLE/opt/big", &["file-metadata /opt/big"], 1),
    fault("chown 9:9 $MIDDLE/opt/big", &["file-metadata /opt/big"], 1),
    fault("setfattr -x security.capability $MIDDLE/opt/ping", &["file-metadata /opt/ping"], 1),
    fault("setfattr -n user.note -v other $MIDDLE/opt/tagged", &["file-metadata /opt/tagged"], 1),
    fault("setfacl -m u:$OWNER:r $MIDDLE/opt/big", &["file-metadata /opt/big"], 1),
    fault("cp -a $BASE/bin/true $BASE/bin/backdoor", &["file-added /bin/backdoor"], 0),
    fault(
        "mkdir -p $TOP/usr/planted/deep; chown -R --reference $TOP $TOP/usr/planted",
        &["file-added /usr/planted"],
        2,
    ),
    Fault { layered: true, ..fault("rm $MIDDLE/etc/deleted", &["file-added /etc/deleted"], 1) },
    Fault {
        layered: true,
        ..fault(
            "setfattr -x trusted.overlay.opaque $MIDDLE/cache || rm $MIDDLE/cache/stale",
            &["file-added /cache/stale"],
            1,
        )
    },
    Fault {
        layered: true,
        ..fault(
            "mknod $MIDDLE/etc/group c 0 0; chown --reference $TOP $MIDDLE/etc/group",
            &["file-missing /etc/group"],
            1,
        )
    },
    Fault {
        layered: true,
        ..fault(
            "cp -a $BASE/etc/group $MIDDLE/etc/; flip $MIDDLE/etc/group 1",
            &["file-modified /etc/group"],
            1,
        )
    },
    Fault {
        layered: true,
        ..fault(
            "for where in user trusted; do setfattr -n $where.overlay.opaque -v y $TOP/usr/bin; done",
            &["file-missing /usr/bin/env"],
            2,
        )
    },
    fault("rm -r ${MIDDLE%/fs}", &["snapshot-missing"], 1),
    fault("rm -r ${BASE%/fs}", &["snapshot-missing"], 0),
    blob("flip $BLOB 5000", &["blob-corrupt"]),
    blob("truncate -s0 $BLOB", &["blob-corrupt"]),
    blob("echo more >>$BLOB", &["blob-corrupt"]),
    blob("rm $BLOB", &["blob-missing"]),
    blob("flip $CONFIG 20", &["blob-corrupt"]),
];
