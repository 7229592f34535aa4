//! A snapshot with many damaged files, whose changes are synced together.

use testkit::{Archive, Image, Layer, Setup, programs::tiny_base};

const FILES: usize = 40;

#[test]
#[ignore = "needs root: run scripts/test"]
fn many_changes_take_few_syncs_and_outlast_a_kill() {
    let node = Setup::new("overlayfs").start();
    let mut layer = Layer::new().dir("data");
    for number in 0..FILES {
        for kind in ["emptied", "closed", "changed"] {
            layer = layer.file(format!("data/{kind}-{number}"), "good");
        }
    }
    layer = layer.hard_link("data/twin", "data/emptied-0");
    let image = Image::new("many").layer(&tiny_base()).layer(&layer).command(&["true"]);
    node.import(&Archive::oci(&[&image]), &[]);
    let data = node.snapshot_with("data/twin").join("data");
    let damage = format!(
        "cd {data:?}; rm -rf $HOME/kept; truncate -s 0 emptied-*; chmod 600 closed-*
        for n in $(seq 0 {}); do printf evil >changed-$n; echo $n >added-$n; done",
        FILES - 1
    );
    let repair = |strace: &str| {
        node.sh(&format!(
            "strace -f -o /run/trace {strace} imgverify repair --apply --quarantine $HOME/kept --address {:?} >&2 || echo $?",
            node.socket
        ))
        .stdout
    };
    let count = |script: &str| node.sh(script).stdout.trim().parse::<usize>().unwrap();

    for call in ["renameat", "unlinkat", "fchmod"] {
        node.sh(&damage).success();
        // The new files get their modes first, in the staging folder.
        let nth = if call == "fchmod" { 2 * FILES + 10 } else { 10 };
        let kill = format!("-e trace={call} -e inject={call}:signal=KILL:when={nth}");
        assert_eq!(repair(&kill), "137\n", "{call}");
        // Each file is whole, as it was or as it should be.
        let torn = format!("cd {data:?}; grep -L -x -e good -e evil changed-* | wc -l");
        assert_eq!(count(&torn), 0, "{call}");

        assert_eq!(repair("-e trace=fsync,fdatasync,syncfs"), "");
        let syncs = count("grep -c 'sync.*(' /run/trace");
        assert!(syncs < FILES / 2, "{syncs} syncs");
        node.verify(&[]).finds(&[]);
        assert_eq!(count(&format!("stat -c %h {data:?}/twin")), 2);
        let listed = "grep -oh '\"/data/[^\"]*' $HOME/kept/*/list.jsonl | sort -u | wc -l";
        assert_eq!(count(listed), 4 * FILES + 1, "{call}");
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn several_batches_outlast_a_failed_sync_and_a_failed_rename() {
    const FILES: usize = 4500;
    let before = "mkdir $ROOT; mount -t tmpfs tmpfs $ROOT".into();
    let node = Setup { before, ..Setup::new("overlayfs") }.start();
    let data = super::import_many_files(&node, FILES, "good").join("data");
    node.sh(&format!("truncate -s 0 {data:?}/*")).success();
    // strace counts the calls of each thread, and one thread moves the first batch in.
    let repair = |call: &str, injection: &str| {
        node.sh(&format!(
            "strace -f --seccomp-bpf -o /dev/null -e trace={call} -e inject={call}:{injection} \
             imgverify repair --apply --jobs 2 --address {:?}",
            node.socket
        ))
    };
    let good_and_empty = || {
        let count = |script| node.sh(script).stdout.lines().count();
        let scripts = [format!("grep -lrx good {data:?}"), format!("find {data:?} -empty")];
        [count(&scripts[0]), count(&scripts[1])]
    };

    repair("syncfs", "error=EIO:when=1").exits(2).says("Input/output error");
    assert_eq!(good_and_empty(), [0, FILES]);
    repair("renameat", "error=EIO:when=1001").exits(2).says("1,000 steps");
    assert_eq!(good_and_empty(), [1000, FILES - 1000]);
    node.repair(&["--apply"]).finds(&[]);
    assert_eq!(good_and_empty(), [FILES, 0]);
}
