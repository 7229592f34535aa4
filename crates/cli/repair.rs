//! `repair`: plans a repair, and carries it out.

use imgverify::{Node, Options, Unattended, Verdict};

use crate::{Failure, args, inputs, node, output::Output, progress::Bar, render::Outcome, stop};

pub fn run(args: &args::Repair, output: &Output) -> Result<Verdict, Failure> {
    let options = inputs::options(&args.node.common)?;
    let mut node = node::open(&args.node)?.force(args.force);
    if let Some(folder) = &args.quarantine {
        node = node.quarantine(folder);
    }
    if !args.apply {
        let plan = Bar::show(output, options, |options| node.plan_repair(options))?;
        return output.write(Outcome::Plan(&plan));
    }
    output.check_writable()?;
    let options = options.cancel_with(stop::cancel_on_signal()?);
    let repair = Bar::show(output, options, |options| apply(args, &node, options))?;
    output.write(Outcome::Repair(&repair))
}

fn apply(
    args: &args::Repair,
    node: &Node,
    options: &Options,
) -> imgverify::Result<imgverify::Repair> {
    if !args.unattended {
        return node.repair(options);
    }
    let mut unattended = Unattended::default();
    if let Some(bytes) = args.quarantine_limit {
        unattended = unattended.quarantine_limit(bytes);
    }
    node.repair_unattended(options, &unattended)
}
