//! `repair`: plans a repair, and carries it out.

use imgverify::{Node, Options, Origin, Repair, Unattended, Verdict};

use crate::{
    Failure, args, inputs, node,
    output::{self, Output},
    progress::Bar,
    stop,
};

pub fn run(args: &args::Repair, output: &Output) -> Result<Verdict, Failure> {
    let options = inputs::options(&args.node.common)?;
    if args.boot {
        return at_boot(args, output, &options.cancel_with(stop::cancel_on_signal()?));
    }
    let node = configure(node::open(&args.node)?, args);
    if !args.apply {
        let plan = Bar::show(output, options, |options| node.plan_repair(options))?;
        return output.write(plan.report());
    }
    output.check_writable()?;
    let options = options.cancel_with(stop::cancel_on_signal()?);
    let repair = Bar::show(output, options, |options| apply(args, &node, options))?;
    output.write(&repair.report)
}

fn configure(node: Node, args: &args::Repair) -> Node {
    args.quarantine.iter().fold(node, Node::quarantine).force(args.force).reclaim(args.reclaim)
}

fn apply(args: &args::Repair, node: &Node, options: &Options) -> imgverify::Result<Repair> {
    let unattended =
        args.quarantine_limit.into_iter().fold(Unattended::default(), Unattended::quarantine_limit);
    match args {
        args::Repair { boot: true, .. } => node.repair_at_boot(options, &unattended),
        args::Repair { unattended: true, .. } => node.repair_unattended(options, &unattended),
        _ => node.repair(options),
    }
}

/// Repairs each store in turn. One that cannot be repaired does not keep the others from it.
fn at_boot(args: &args::Repair, output: &Output, options: &Options) -> Result<Verdict, Failure> {
    let nodes = Node::discover_all()?;
    if nodes.is_empty() {
        output::warn("this user has no containerd store here, so there is nothing to repair");
    }
    // A disk that is not mounted must not keep the rest from being mended.
    let mut against = args.node.against.clone();
    for path in against.extract_if(.., |path| !path.exists()) {
        output::warn(format!("going on without {}, which is not there", path.display()));
    }
    let repair_one = |node| -> Result<Verdict, Failure> {
        let node = node::configure(node, &args.node, &against)?;
        let node = configure(node::with_images_folder(node)?, args);
        let repair = match apply(args, &node, options) {
            Err(imgverify::Error::Cancelled) => return Err(Failure::BootStopped),
            repair => repair?,
        };
        output.write(&repair.report)?;
        // A faulty image or a pod's typo must not mark the machine as degraded.
        Ok(repair.report.verdict_for(&[Origin::Node]))
    };
    let mut worst = Verdict::Ok;
    let mut last_failure = None;
    for node in nodes {
        match repair_one(node) {
            Ok(verdict) => worst = worst.max(verdict),
            Err(failure) => {
                // The caller reports the last one.
                if let Some(earlier) = last_failure.replace(failure) {
                    output.fail(&earlier);
                }
            }
        }
    }
    last_failure.map_or(Ok(worst), Err)
}
