//! The arguments of `watch`.

use std::{
    net::{Ipv4Addr, SocketAddr, ToSocketAddrs},
    time::Duration,
};

use clap::Args;

use super::{common::duration, node::Node};

pub const EXAMPLES: &str = "\
Examples:
  imgverify watch --every 6h --listen :9847
  imgverify watch --host-root /host --format prometheus --output /textfile/imgverify.prom";

#[derive(Args)]
pub struct Watch {
    /// The time between scans, such as 30m or 6h, give or take a tenth
    #[arg(long, value_name = "DURATION", default_value = "6h", value_parser = duration)]
    pub every: Duration,
    /// Serve /metrics and /healthz here, such as :9847 or 127.0.0.1:9847
    #[arg(long, value_name = "ADDRESS", value_parser = socket_address)]
    pub listen: Option<SocketAddr>,
    /// Be the child process that makes one scan
    #[arg(long, hide = true)]
    pub child: bool,
    #[command(flatten)]
    pub node: Node,
}

fn socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    let any = text
        .trim_start_matches(':')
        .parse()
        .ok()
        .map(|port: u16| (Ipv4Addr::UNSPECIFIED, port).into());
    any.or_else(|| text.to_socket_addrs().ok()?.next())
        .ok_or("write an address and a port, such as :9847 or 127.0.0.1:9847")
}
