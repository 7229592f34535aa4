//! "Intact" means right on the disk, right in memory, and synced.

use std::path::{Path, PathBuf};

use testkit::{Archive, Image, Node, Ran, Setup, programs::tiny_base};

use super::{CACHE, NEW};
use crate::root_tests;

/// Locks a file in the page cache, and leaves a child that holds it until the node ends.
const PIN: &str = "
import ctypes, mmap, os, signal, sys
done, locked = os.pipe()
if os.fork():
    os.close(locked)
    sys.exit(not os.read(done, 1))
pages = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, prot=mmap.PROT_READ)
assert ctypes.CDLL(None).mlockall(1) == 0
os.write(locked, bytes(1))
signal.pause()";

/// `flip FILE OFFSET` changes one bit. `place FILE OFFSET` gives that byte's offset in the disk.
const TOOLS: &str = r#"
flip() {
    byte=$(od -An -tu1 -j "$2" -N1 "$1")
    printf "\\$(printf %o $((byte ^ 1)))" | dd of="$1" bs=1 seek="$2" conv=notrunc status=none
}
place() {
    filefrag -sv -b4096 "$1" | tr -d .: | while read -r number first last start _; do
        if [[ $number =~ ^[0-9]+$ ]] && ((first <= $2 / 4096 && $2 / 4096 <= last)); then
            echo $(((start - first) * 4096 + $2))
        fi
    done
}"#;

/// Which copy of a file is wrong.
#[derive(Clone, Copy, Debug)]
enum Wrong {
    Disk,
    Memory,
}

/// A node with one image, whose store is on a loop device.
struct Store {
    node: Node,
    image: Image,
    archive: PathBuf,
}

impl Store {
    fn on(filesystem: &str) -> Self {
        let before = match filesystem {
            "tmpfs" => "mkdir $ROOT; mount -t tmpfs store $ROOT".into(),
            _ => format!(
                "truncate -s 320M $HOME/disk; mkfs.{filesystem} -q {} $HOME/disk; mkdir $ROOT; mount -o loop $HOME/disk $ROOT",
                if filesystem == "ext4" { "-b 4096" } else { "" }
            ),
        };
        let node = Setup { before, ..Setup::new("overlayfs") }.start();
        let mut noise = vec![0; 3 << 20];
        fastrand::Rng::with_seed(2).fill(&mut noise);
        let layer = tiny_base().file("data", noise).file("small", "a few bytes");
        let image = Image::new("app").gzip_layer(&layer).command(&["/bin/true"]);
        let archive = node.import(&Archive::oci(&[&image]), &[]);
        Self { node, image, archive }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.node.snapshot_with(name).join(name)
    }

    fn blob(&self) -> PathBuf {
        self.node.blob(&self.image.blob_digest(0))
    }

    /// Leaves `file` in the page cache, with the byte at `offset` wrong in one of its two copies.
    fn damage(&self, wrong: Wrong, file: &Path, offset: u64) {
        let both = match wrong {
            Wrong::Disk => String::new(),
            Wrong::Memory => format!("flip {file:?} {offset}"),
        };
        let pin = format!("python3 -c '{PIN}' {file:?} >/dev/null 2>&1");
        let disk = format!("flip $HOME/disk $(place {file:?} {offset})");
        self.node.sh(&format!("{TOOLS}\n{both}\nsync -f $ROOT; {pin}; {disk}")).success();
    }

    fn airgap(&self, path: &Path, options: &[&str]) -> Ran {
        let command = ["airgap", "--format", "json", path.to_str().unwrap()];
        self.node.imgverify(&[&command[..], options].concat())
    }
}

fn either_copy_of_a_nodes_file_is_found_wrong_and_mended(filesystem: &str, wrong: Wrong) {
    let store = Store::on(filesystem);
    let node = &store.node;
    let config = node.blob(&store.image.id());
    node.verify(&CACHE).finds(&[]);
    for (file, offset, finding) in [
        (store.file("data"), 2_500_000, "file-modified /data"),
        (store.file("small"), 10, "file-modified /small"),
        (store.blob(), 2_500_000, "blob-corrupt"),
        (config.clone(), 20, "blob-corrupt"),
    ] {
        println!("{file:?}");
        store.damage(wrong, &file, offset);
        let trusting = node.verify(&["--no-direct"]);
        match wrong {
            Wrong::Disk if file != config => trusting.finds(&[]),
            _ => trusting.finds(&[finding]),
        };
        node.verify(&[]).finds(&[finding]);
        node.verify(&CACHE).finds(&[finding]);
        // The page cache does not take back what the disk has shown.
        node.verify(&[&NEW[..], &["--no-direct"]].concat()).finds(&[finding]);
        // Of a blob, the node's other copy is the only good one.
        node.repair(&["--apply"]).finds(&[]);
        node.verify(&CACHE).finds(&[]);
    }
}

root_tests!(either_copy_of_a_nodes_file_is_found_wrong_and_mended {
    ext4_disk: "ext4", Wrong::Disk;
    ext4_memory: "ext4", Wrong::Memory;
    xfs_disk: "xfs", Wrong::Disk;
    xfs_memory: "xfs", Wrong::Memory;
});

fn either_copy_of_an_archive_is_found_wrong(filesystem: &str) {
    let store = Store::on(filesystem);
    let copy = |name: &str, command: &str| {
        let path = store.node.root.join(name);
        let script = format!("mkdir -p {:?}; cd $_; {command} <{:?}", path, store.archive);
        store.node.sh(&script).success();
        path
    };
    let in_layout = format!("blobs/{}", store.image.blob_digest(0).replace(':', "/"));
    let forms = [
        ("cat >a.tar", "a.tar", 2_500_000),
        // The checksum of the first header.
        ("cat >a.tar", "a.tar", 150),
        ("gzip >a.tar.gz", "a.tar.gz", 2_500_000),
        ("tar -x", &in_layout, 2_500_000),
    ];
    for (number, (command, name, offset)) in forms.into_iter().enumerate() {
        for wrong in [Wrong::Disk, Wrong::Memory] {
            println!("{name} {offset} {wrong:?}");
            let folder = copy(&format!("{number}-{wrong:?}"), command);
            store.airgap(&folder, &["--importer", "any"]).finds(&[]);
            store.damage(wrong, &folder.join(name), offset);
            let found = store.airgap(&folder, &["--importer", "any"]).exits(1);
            let trusting = store.airgap(&folder, &["--importer", "any", "--no-direct"]);
            match wrong {
                Wrong::Disk => trusting.finds(&[]),
                Wrong::Memory => {
                    found.finds(&["archive-corrupt"]).says("other bytes in memory");
                    trusting.exits(1)
                }
            };
        }
    }
}

root_tests!(either_copy_of_an_archive_is_found_wrong {
    ext4: "ext4";
    xfs: "xfs";
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_store_in_memory_is_checked_with_no_note() {
    let store = Store::on("tmpfs");
    let (node, archive) = (&store.node, store.node.root.join("a.tar"));
    node.sh(&format!("cp {:?} {archive:?}", store.archive)).success();
    node.verify(&[]).finds(&[]);
    store.airgap(&archive, &[]).finds(&[]);

    let flip = |file: &Path| node.sh(&format!("{TOOLS}\nflip {file:?} 2500000")).success();
    flip(&store.file("data"));
    node.verify(&[]).finds(&["file-modified /data"]);
    node.repair(&["--apply"]).finds(&[]);
    flip(&archive);
    store.airgap(&archive, &[]).finds(&["blob-corrupt"]);

    // ramfs refuses direct reads on every kernel.
    node.sh(&format!(
        "mkdir /run/ram; mount -t ramfs ram /run/ram; cp {:?} /run/ram/a.tar",
        store.archive
    ))
    .success();
    store.airgap(Path::new("/run/ram/a.tar"), &[]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_was_only_read_from_memory_is_new_to_a_look_that_reads_the_disk() {
    let store = Store::on("ext4");
    let trusting = [&NEW[..], &["--no-direct"]].concat();
    store.damage(Wrong::Disk, &store.file("data"), 9);
    super::assert_counts(&store.node.verify(&trusting).finds(&[]), 1, 0);
    super::assert_counts(&store.node.verify(&trusting).finds(&[]), 0, 1);
    store.node.verify(&NEW).finds(&["file-modified /data"]);
}

fn what_has_passed_outlasts_a_power_cut(filesystem: &str, options: &[&str]) {
    let store = Store::on(filesystem);
    let node = &store.node;
    // A copy of the device has what a cut would leave.
    let outlasts_a_cut = |file: &Path| {
        let inside = file.strip_prefix(&node.root).unwrap().display();
        let nouuid = if filesystem == "xfs" { ",nouuid" } else { "" };
        node.sh(&format!(
            "cp $HOME/disk $HOME/cut; mkdir -p /run/cut; mount -o loop{nouuid} $HOME/cut /run/cut
            cmp {file:?} /run/cut/{inside}; umount /run/cut; rm $HOME/cut"
        ))
        .success();
    };
    node.verify(options).finds(&[]);
    outlasts_a_cut(&store.file("data"));

    let archive = node.root.join("a.tar");
    node.sh(&format!("cp {:?} {archive:?}", store.archive)).success();
    store.airgap(&archive, &[]).finds(&[]);
    outlasts_a_cut(&archive);
}

root_tests!(what_has_passed_outlasts_a_power_cut {
    ext4: "ext4", &[];
    xfs: "xfs", &[];
    xfs_quick: "xfs", &["--quick"];
    ext4_no_direct: "ext4", &["--no-direct"];
});

/// How many bytes of the blobs and files of over 100 KiB are in the page cache.
fn cached_bytes(node: &Node) -> u64 {
    let script = "find $ROOT -type f -size +100k ! -name '*.db' -exec fincore -bno RES {} +";
    node.sh(script).success().stdout.lines().map(|line| line.trim().parse::<u64>().unwrap()).sum()
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_scan_leaves_the_page_cache_as_it_was_and_keeps_to_its_rate() {
    let store = Store::on("ext4");
    let (node, file, blob) = (&store.node, store.file("data"), store.blob());
    let trusting = [CACHE[0], CACHE[1], "--no-direct"];
    let runs = [&[][..], &CACHE, &CACHE, &["--no-direct"], &trusting];

    node.sh(&format!(
        "sync -f $ROOT; for file in {file:?} {blob:?}; do dd if=$file iflag=nocache count=0; done"
    ))
    .success();
    for options in runs {
        node.verify(options).finds(&[]);
        assert_eq!(cached_bytes(node), 0, "{options:?}");
    }

    // A kernel with proactive reclaim drops pages by itself now and then. A scan would do so every time.
    for options in runs {
        let keeps_what_was_cached = || {
            node.sh(&format!("cat {file:?} {blob:?} >/dev/null")).success();
            let warm = cached_bytes(node);
            node.verify(options).finds(&[]);
            warm > 6 << 20 && cached_bytes(node) == warm
        };
        assert!((0..20).any(|_| keeps_what_was_cached()), "{options:?}");
    }

    // Six MiB at eight a second: a slow machine only adds to that.
    let limited = node.verify(&[&CACHE[..], &["--limit-rate", "8M"]].concat()).json();
    assert!(limited["duration_ms"].as_u64().unwrap() >= 650, "{limited}");
    node.verify(&["--limit-rate", "0"]).exits(2).says("--limit-rate");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn many_small_files_are_read_with_or_without_asynchronous_io_and_count_as_blocks() {
    let node = Setup::new("overlayfs").start();
    let mut layer = tiny_base();
    for number in 0..500 {
        layer = layer.file(format!("file-{number}"), format!("{number}"));
    }
    let image = Image::new("app").gzip_layer(&layer).command(&["/bin/true"]);
    node.import(&Archive::oci(&[&image]), &[]);
    node.verify(&CACHE).finds(&[]);
    // 500 blocks of 4 KiB at 4 MiB a second.
    let limited = node.verify(&[&CACHE[..], &["--limit-rate", "4M"]].concat()).json();
    assert!(limited["duration_ms"].as_u64().unwrap() >= 400, "{limited}");

    node.sh(&format!("printf 124 >{:?}/file-123", node.snapshot_with("file-123"))).success();
    for call in ["io_setup", "io_submit", "io_getevents"] {
        for cache in [CACHE.join(" "), "--no-cache".into()] {
            node.sh(&format!(
                "ulimit -n 64; strace -f --seccomp-bpf -o /run/trace -e trace={call} -e inject={call}:error=EPERM \
                 imgverify node --jobs 2 --format json {cache} --address {:?}",
                node.socket
            ))
            .finds(&["file-modified /file-123"]);
            node.sh("grep -q INJECTED /run/trace").success();
        }
    }
}
