//! The looks and the repairs of `watch`, on a real containerd.

use std::{fs, path::PathBuf, process::Child};

use serde_json::Value;
use testkit::{Archive, Image, Node, Setup, programs::tiny_base, run::wait_for};

use crate::{
    node::faults::Fixture,
    repair::boot::{K3S, k3s},
};

/// A `watch` with a cache, whose one full scan is its first. It ends with the node's namespaces.
pub struct Watch {
    process: Child,
    metrics: PathBuf,
    log: PathBuf,
}

impl Watch {
    pub fn start(fixture: &Fixture, options: &[&str]) -> Self {
        Self::on(&fixture.node, options)
    }

    pub fn on(node: &Node, options: &[&str]) -> Self {
        let folder = node.folder();
        let [metrics, log, cache] = ["metrics.prom", "log", "cache"].map(|name| folder.join(name));
        let _ = fs::remove_file(&metrics);
        let mut command = node.command(r#"exec imgverify watch "$@" 2>&1"#);
        command.arg("--format=prometheus").arg("--cache").arg(cache).args(options);
        if !options.iter().any(|option| option.starts_with("--look-every")) {
            command.arg("--look-every=200ms");
        }
        command.arg("--address").arg(&node.socket);
        command.arg("--output").arg(&metrics);
        let process = command.stdout(fs::File::create(&log).unwrap()).spawn().unwrap();
        Self { process, metrics, log }
    }

    fn metric(&self, name: &str) -> Option<u64> {
        let metrics = fs::read_to_string(&self.metrics).ok()?;
        metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
    }

    #[track_caller]
    pub fn shows(&self, name: &str, value: u64) {
        wait_for(&format!("{name} {value}"), || self.metric(name) == Some(value));
    }

    #[track_caller]
    pub fn has_looked(&self) {
        wait_for("a look", || self.metric(LOOKED).is_some());
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub const OK: &str = r#"imgverify_images{status="ok"}"#;
pub const ERRORS: &str = r#"imgverify_errors{origin="node"}"#;
pub const DONE: &str = r#"imgverify_repairs_total{result="done"}"#;
const STOPPED: &str = r#"imgverify_repair_stopped{reason="damaged-again"}"#;
const SCANNED: &str = "imgverify_last_run_timestamp_seconds";
const LOOKED: &str = "imgverify_last_look_timestamp_seconds";

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_look_clears_a_repaired_node_and_finds_a_new_image() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    fixture.damage(&fixture.snapshots(), "flip $MIDDLE/opt/big 5");
    let watch = Watch::start(&fixture, &[]);
    watch.shows(ERRORS, 1);
    let scanned = watch.metric(SCANNED);
    wait_for("looks", || watch.metric(LOOKED) > scanned);
    assert_eq!(watch.metric(ERRORS), Some(1));
    assert_eq!(watch.log().lines().count(), 1, "a look that finds nothing new is not logged");

    fixture.node.repair(&["--apply"]).success();
    watch.shows(ERRORS, 0);
    wait_for("the summary to clear", || super::summary(&watch.log(), &[]).status == 0);
    let new = Image::new("new").layer(&tiny_base().file("new", "1")).command(&["/bin/true"]);
    fixture.node.import(&Archive::docker(&[&new]), &[]);
    watch.shows(OK, 4);
    assert_eq!(watch.metric(SCANNED), scanned);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_repair_is_logged_and_damage_that_comes_again_stops_it() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let snapshots = fixture.snapshots();
    fixture.damage(&snapshots, "truncate -s0 $TOP/usr/bin/entry");
    let watch = Watch::start(&fixture, &["--repair", "--every=1s"]);
    watch.shows(DONE, 1);
    watch.shows(ERRORS, 0);
    fixture.node.run(&fixture.app, &[]).success().says("started");
    assert!(watch.log().contains("repaired the node in 1 step"));
    let size = fixture.node.sh(&format!("cat {:?}/usr/bin/entry", snapshots[2])).stdout.len();
    watch.shows("imgverify_repair_bytes_total", size as u64);
    let mut reports = watch
        .log()
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect::<Vec<Value>>();
    reports.retain(|report| report["repair"]["steps"][0]["path"] == "/usr/bin/entry");
    assert_eq!(reports.len(), 1);

    fixture.damage(&snapshots, "truncate -s0 $TOP/usr/bin/entry");
    watch.shows(STOPPED, 1);
    assert_eq!((watch.metric(DONE), watch.metric(ERRORS)), (Some(1), Some(1)));
    assert!(watch.log().contains("the disk is probably failing"));

    fixture.node.repair(&["--apply"]).success();
    watch.shows(STOPPED, 0);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_repair_takes_discarded_layers_from_the_images_folder() {
    let fixture = Fixture::imported(k3s(), &["--discard-unpacked-layers"]);
    let node = &fixture.node;
    node.discard_layers();
    node.sh(&format!("mkdir {K3S}/images; cp {:?} {K3S}/images/all.tar", fixture.archive))
        .success();
    fixture.damage(&fixture.snapshots(), "truncate -s0 $TOP/usr/bin/entry");
    Watch::start(&fixture, &["--repair"]).shows(DONE, 1);
    node.run(&fixture.app, &[]).success().says("started");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_look_does_not_clear_damage_that_a_read_only_cache_could_not_record() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, cache) = (&fixture.node, fixture.node.folder().join("cache"));
    node.verify(&["--cache", cache.to_str().unwrap()]).finds(&[]);
    fixture.damage(&fixture.snapshots(), "flip $MIDDLE/opt/big 5");
    node.sh(&format!("mount --bind -o ro {cache:?} {cache:?}")).success();

    let watch = Watch::start(&fixture, &["--look-every=2s"]);
    watch.shows(ERRORS, 1);
    node.sh(&format!("umount --lazy {cache:?}")).success();
    watch.has_looked();
    assert_eq!(watch.metric(ERRORS), Some(1), "{}", watch.log());
    super::summary(&watch.log(), &[]).exits(1);
}
