//! `watch`: gives the library's watch its child processes, and prints what it has to say.

mod child;

use std::io;

use imgverify::{Events, Follower, HostMount, Update, Watch};
use signal_hook::consts::{SIGINT, SIGTERM};

pub use self::child::{perform, record};
use crate::{
    Failure,
    args::{self, Format},
    inputs, node,
    output::{self, Output},
    stop::Stop,
};

pub fn run(args: &args::Watch) -> Result<(), Failure> {
    // A bad --expect file would fail every scan in the same way.
    let options = inputs::options(&args.node.common)?;
    let mut host_mount = None;
    if args.read_only_host
        && let Some(folder) = &args.node.place.host_root
    {
        host_mount = HostMount::isolate(folder).map_err(warn_writable).ok();
    }
    let stop = Stop::on(&[SIGTERM, SIGINT])?;
    let log = Log::new(&args.node);
    let mut watch = Watch::new(&options.cancel_with(stop.cancel()))
        .every(args.every)
        .follow(!args.no_follow)
        .follow_with(follower(&args.node))
        .repair(args.repair)
        .recap(args.recap && log.prints_json());
    watch = args.look_every.into_iter().fold(watch, Watch::look_every);
    if args.events {
        watch = watch.events(Events::in_cluster().map_err(Failure::Events)?);
    }
    if let Some(address) = args.listen {
        let bound = watch.listen(address).map_err(|source| Failure::Listen { address, source })?;
        if address.port() == 0 {
            output::warn(format!("serving /metrics on {bound}"));
        }
    }
    let perform = |task| {
        if let Some(Err(error)) = host_mount.as_ref().map(HostMount::make_read_only) {
            warn_writable(error);
            host_mount = None;
        }
        child::run(task, &stop)
    };
    watch.run_with(perform, |update| log.write(update));
    Ok(())
}

/// It enters no namespace: a rootless daemon's blobs and folders belong to its user.
fn follower(args: &args::Node) -> Follower {
    node::raise_file_limit();
    let (place, quick) = (args.place.clone(), args.quick);
    let find = move || node::find(&place).map(|node| node::narrow(node, &place).quick(quick));
    Follower::new(find, child::run_record)
}

/// Scans write nothing to the host, so they go on without this guard.
fn warn_writable(error: io::Error) {
    output::warn(format!(
        "cannot make the mounts below --host-root read-only: {error}; \
         that needs SYS_ADMIN, Linux 5.12, and a --host-root that is a mount point"
    ));
}

/// Standard output, and the file of `--output`.
struct Log {
    format: Format,
    has_file: bool,
    /// Writes in the chosen format, to the file or else to standard output.
    chosen: Output,
    json: Output,
}

impl Log {
    fn new(args: &args::Node) -> Self {
        Self {
            format: args.common.format.unwrap_or(Format::Json),
            has_file: args.common.output.is_some(),
            chosen: Output::new(&args.common, Format::Json, Some(args)),
            json: Output::json(args),
        }
    }

    /// With `--output` the chosen format goes to the file, and the log still gets its line.
    fn prints_json(&self) -> bool {
        self.format == Format::Json || self.has_file
    }

    fn write(&self, update: Update<'_>) {
        self.write_chosen(&update).unwrap_or_else(output::warn);
        let written = match update {
            Update::Report { json, .. } if self.has_file => output::print(json),
            Update::Failed { run, .. } if self.has_file => self.json.write_failure(run.clone()),
            Update::Recap(line) => output::print(line),
            Update::Message(message) => return output::warn(message),
            _ => Ok(()),
        };
        written.unwrap_or_else(output::warn);
    }

    fn write_chosen(&self, update: &Update<'_>) -> Result<(), Failure> {
        match (update, self.format) {
            (
                Update::Report { metrics, .. } | Update::Failed { metrics, .. },
                Format::Prometheus,
            ) => self.chosen.emit(&metrics.to_string()),
            (Update::Metrics(metrics), Format::Prometheus) if self.has_file => {
                self.chosen.emit(&metrics.to_string())
            }
            (Update::Report { json, .. }, Format::Json) => self.chosen.emit(json),
            // Messages have said what a repair did.
            (Update::Report { report, .. }, _) => {
                self.chosen.write(&(*report).clone().without_changes()).map(drop)
            }
            (Update::Failed { run, .. }, _) => self.chosen.write_failure((*run).clone()),
            _ => Ok(()),
        }
    }
}
