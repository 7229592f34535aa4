//! Watches a node, and prints each report as SARIF. It needs no part of the program:
//! `cargo run --no-default-features --features grpc,sarif --example watch [SOCKET]`

use std::time::Duration;

use imgverify::{Format, Node, Options, Update, Watch};

fn main() -> Result<(), imgverify::Error> {
    let node = std::env::args_os().nth(1).map_or_else(Node::discover, Node::connect)?;
    // For a rootless daemon. It must come before any thread starts.
    node.enter_namespace()?;

    let watch = Watch::new(&Options::default()).every(Duration::from_secs(3600));
    watch.run(&node, |update| match update {
        Update::Report { report, .. } => print!("{}", report.render(Format::Sarif)),
        Update::Failed { run, .. } => print!("{}", run.render(Format::Sarif)),
        _ => {}
    });
    Ok(())
}
