//! The arguments of `watch`.

use std::{
    net::{Ipv4Addr, SocketAddr, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

use clap::Args;
use imgverify::Task;

use super::{
    common::{duration, size},
    node::Node,
};

pub const EXAMPLES: &str = "\
Examples:
  imgverify watch --every 6h --listen :9847
  imgverify watch --fetch --repair
  imgverify watch --host-root /host --format prometheus --output /textfile/imgverify.prom";

#[derive(Args)]
// The settings file of the service may repeat an option of its unit.
#[command(args_override_self = true)]
pub struct Watch {
    /// The time between scans: 30m or 6h, for example, give or take a tenth
    #[arg(long, value_name = "DURATION", default_value = "6h", value_parser = duration)]
    pub every: Duration,
    /// The time between looks for new or damaged layers and failed containers. They need the cache
    /// [default: 1m, unless the node is sound and nothing has happened]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub look_every: Option<Duration>,
    /// Do not follow containerd's events to sync and record each new layer; go by the timer alone
    #[arg(long)]
    pub no_follow: bool,
    /// Serve /metrics and /healthz here. Write it as :9847 or 127.0.0.1:9847
    #[arg(long, value_name = "ADDRESS", value_parser = socket_address)]
    pub listen: Option<SocketAddr>,
    /// Mend what can be mended without --force
    #[arg(long)]
    pub repair: bool,
    /// Where displaced bytes are kept [default: imgverify-quarantine in the containerd root]
    #[arg(long, value_name = "DIR", requires = "repair")]
    pub quarantine: Option<PathBuf>,
    /// The bound on the quarantine [default: 1 GiB, or 5% of the filesystem]
    #[arg(long, value_name = "BYTES", value_parser = size, requires = "repair")]
    pub quarantine_limit: Option<u64>,
    /// Put each finding on the pods that it affects, as a Kubernetes Event
    #[arg(long, hide = true)]
    pub events: bool,
    /// Follow each report in the log with a short form, which outlasts --tail and log rotation
    #[arg(long, hide = true)]
    pub recap: bool,
    /// Make every mount below --host-root read-only, for this process alone. It needs SYS_ADMIN
    #[arg(long, hide = true, requires = "host_root", conflicts_with = "repair")]
    pub read_only_host: bool,
    /// Be the child process that does this once
    #[arg(long, hide = true, value_parser = task)]
    pub child: Option<Task>,
    /// Be the child process that records the layer on standard input
    #[arg(long, hide = true)]
    pub record: bool,
    #[command(flatten)]
    pub node: Node,
}

/// The value of `--child` for `task`.
pub fn task_name(task: Task) -> &'static str {
    match task {
        Task::Scan => "scan",
        Task::Look => "look",
        Task::Repair => "repair",
    }
}

fn task(name: &str) -> Result<Task, &'static str> {
    let mut tasks = [Task::Scan, Task::Look, Task::Repair].into_iter();
    tasks.find(|task| task_name(*task) == name).ok_or("write scan, look or repair")
}

fn socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    if let Ok(port) = text.trim_start_matches(':').parse::<u16>() {
        return Ok((Ipv4Addr::UNSPECIFIED, port).into());
    }
    let first = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    first.ok_or("write an address and a port, such as :9847 or 127.0.0.1:9847")
}
