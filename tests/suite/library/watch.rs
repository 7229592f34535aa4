//! `Watch` in a program other than ours.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::TcpStream,
    process::Stdio,
    time::Duration,
};

use imgverify::{Cancel, FailedRun, Options, Report, Task, Update, Watch};
use serde_json::Value;
use testkit::{Setup, run::wait_for};

use crate::node::faults::Fixture;

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_trigger_wakes_the_watch_before_its_timer() {
    let stored = fs::read_to_string("fixtures/report-v1.json").unwrap();
    let cancel = Cancel::default();
    let options = Options::default().cache("unused").cancel_with(cancel.clone());
    let mut watch = Watch::new(&options).every(HOUR).look_every(HOUR);
    let address = watch.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let trigger = watch.trigger();

    let (mut tasks, mut news) = (Vec::new(), Vec::new());
    let perform = |task| {
        assert!(TcpStream::connect(address).is_ok());
        tasks.push(task);
        match tasks.len() {
            1 => (0..3).for_each(|_| trigger.look()),
            2 | 3 => trigger.scan(),
            _ => cancel.cancel(),
        }
        match tasks.len() {
            3 => Err(Box::new(FailedRun::new("no socket"))),
            _ => Ok(serde_json::from_str::<Report>(&stored).unwrap()),
        }
    };
    watch.run_with(perform, |update| {
        news.push(match update {
            Update::Report { report, .. } => report.verdict().to_string(),
            Update::Failed { run, .. } => run.error.clone(),
            Update::Metrics(_) => "the same".into(),
            _ => "other".into(),
        });
    });
    assert_eq!(tasks, [Task::Scan, Task::Look, Task::Scan, Task::Scan]);
    assert_eq!(news, ["failed", "the same", "no socket"]);
    wait_for("the port to be free", || std::net::TcpListener::bind(address).is_ok());
}

#[test]
fn a_look_at_another_store_with_the_same_images_is_news() {
    let stored = fs::read_to_string("fixtures/report-v1.json").unwrap();
    let cancel = Cancel::default();
    let options = Options::default().cache("unused").cancel_with(cancel.clone());
    let watch = Watch::new(&options).every(HOUR).look_every(HOUR);
    let trigger = watch.trigger();

    let (mut roots, mut published) = (["/a", "/a", "/b"].into_iter(), Vec::new());
    let perform = |_| {
        let mut report: Value = serde_json::from_str(&stored).unwrap();
        match roots.next() {
            Some(root) => report["scope"] = serde_json::json!({"root": root}),
            None => cancel.cancel(),
        }
        report["mode"] = "new".into();
        trigger.look();
        Ok(serde_json::from_value::<Report>(report).unwrap())
    };
    watch.run_with(perform, |update| {
        if let Update::Report { report, .. } = update {
            published.extend(report.scope().unwrap().root.clone());
        }
    });
    assert_eq!(published, ["/a", "/b"]);
}

/// `cargo test` builds the examples, unless it is given `--test`.
#[test]
#[ignore = "needs root: run scripts/test"]
fn the_example_prints_sarif() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    fixture.damage(&fixture.snapshots(), "flip $MIDDLE/opt/big 5");
    let mut command = fixture.node.command(r#"exec /run/built/examples/watch "$1""#);
    let mut watch = command.arg(&fixture.node.socket).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(watch.stdout.take().unwrap()).read_line(&mut line).unwrap();
    watch.kill().unwrap();
    watch.wait().unwrap();

    let log: Value = serde_json::from_str(&line).expect("cargo build --workspace --examples");
    let run = &log["runs"][0];
    assert_eq!(log["version"], "2.1.0");
    assert_eq!(run["properties"]["verdict"], "failed");
    assert_eq!(run["results"][0]["ruleId"], "file-modified");
    assert!(run["results"][0]["message"]["text"].as_str().unwrap().contains("/opt/big"));
}
