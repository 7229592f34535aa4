//! `repair`: plans a repair, and carries it out.

use imgverify::{Node, Verdict};

use crate::{Failure, args, inputs, node, output::Output, progress::Bar, render::Outcome};

pub fn run(args: &args::Repair, output: &Output) -> Result<Verdict, Failure> {
    let options = inputs::options(&args.node.common)?;
    let node =
        args.quarantine.iter().fold(node::open(&args.node)?, Node::quarantine).force(args.force);
    if args.apply {
        output.check_writable()?;
        let repair = Bar::show(output, options, |options| node.plan_repair(options)?.apply())?;
        output.write(Outcome::Repair(&repair))
    } else {
        let plan = Bar::show(output, options, |options| node.plan_repair(options))?;
        output.write(Outcome::Plan(&plan))
    }
}
