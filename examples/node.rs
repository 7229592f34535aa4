//! Verifies a node, and says what a repair would do: `cargo run --example node [SOCKET]`

use imgverify::{Node, Options};

fn main() -> Result<(), imgverify::Error> {
    let node = std::env::args_os().nth(1).map_or_else(Node::discover, Node::connect)?;
    // For a rootless daemon. It must come before any thread starts.
    node.enter_namespace()?;

    let plan = node.plan_repair(&Options::default())?;
    for finding in plan.report().findings() {
        println!("{}[{}]: {:?}", finding.severity, finding.code, finding.message);
    }
    for step in plan.steps() {
        println!("would {} {:?}", step.action, step.location);
    }
    println!("{}: {} images", plan.report().verdict(), plan.report().totals().images);
    Ok(())
}
