//! The command line. Help, man pages and completions all come from here.

use std::{
    net::{Ipv4Addr, SocketAddr, ToSocketAddrs},
    num::NonZero,
    path::PathBuf,
    time::Duration,
};

use clap::{Args, Parser, Subcommand, ValueEnum, builder::TypedValueParser};
use imgverify::{Code, Importer, Platform};

const OVERVIEW: &str = "\
Examples:
  imgverify airgap k3s-airgap-images-amd64.tar.zst    before an import
  imgverify node                                      on a node
  imgverify repair --apply                            mend what node found
  imgverify explain rootfs-locked

Exit status:
  0  everything was checked, and there is no error
  1  there is at least one error
  2  it could not run
  3  there is no error, but something could not be checked";

const AIRGAP: &str = "\
Examples:
  imgverify airgap k3s-airgap-images-amd64.tar.zst
  imgverify airgap --checksums sha256sum-arm64.txt --expect k3s-images.txt --platform linux/arm64 k3s-airgap-images-arm64.tar.zst
  imgverify airgap /var/lib/rancher/k3s/agent/images --manifests rendered/
  docker save app:1 | imgverify airgap --importer ctr -";

const NODE: &str = "\
Examples:
  imgverify node
  imgverify node --snapshotter fuse-overlayfs rancher/klipper-helm
  imgverify node --root /mnt/var/lib/rancher/k3s/agent/containerd
  imgverify node --against k3s-airgap-images-amd64.tar.zst";

const REPAIR: &str = "\
Examples:
  imgverify repair                                      print the plan
  imgverify repair --apply
  imgverify repair --against images.tar.zst --apply     if blobs are damaged or discarded";

const WATCH: &str = "\
Examples:
  imgverify watch --every 6h --listen :9847
  imgverify watch --host-root /host --format prometheus --output /textfile/imgverify.prom";

const SUMMARY: &str = "\
Examples:
  kubectl logs -n imgverify -l app=imgverify --tail 5 | imgverify summary -
  imgverify summary --quiet --max-age 2d /var/lib/imgverify/report.json";

/// Verifies container images for containerd: are the bytes right, will they start, and what to do
#[derive(Parser)]
#[command(name = "imgverify", version, after_help = OVERVIEW)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Verify image archives before they are imported
    #[command(after_help = AIRGAP)]
    Airgap(Airgap),
    /// Verify the images, snapshots and containers of a node
    #[command(after_help = NODE)]
    Node(Node),
    /// Mend a node's damaged snapshots and blobs
    #[command(after_help = REPAIR)]
    Repair(Repair),
    /// Verify a node again and again, and serve metrics
    #[command(after_help = WATCH)]
    Watch(Watch),
    /// Turn the JSON reports of many nodes into one table
    #[command(after_help = SUMMARY)]
    Summary(Summary),
    /// Give the meaning, causes and cures of a finding code, or list the codes
    Explain {
        /// Such as file-modified
        code: Option<Code>,
    },
    /// Print a completion script
    Completions {
        /// The shell to print it for
        shell: clap_complete::Shell,
    },
    /// Write the man pages, or the generated pages of docs/
    #[command(hide = true)]
    Generate { what: Generated, folder: PathBuf },
}

impl Command {
    /// The file that `--output` names, if the command also reads it.
    pub fn overwritten_input(&self) -> Option<&PathBuf> {
        let (common, inputs): (_, Vec<_>) = match self {
            Self::Airgap(Airgap { common, paths, checksums, manifests, .. }) => {
                (common, paths.iter().chain(checksums).chain(manifests).collect())
            }
            Self::Node(node)
            | Self::Repair(Repair { node, .. })
            | Self::Watch(Watch { node, .. }) => (&node.common, node.against.iter().collect()),
            _ => return None,
        };
        let output = common.output.as_ref()?.canonicalize().ok().filter(|path| path.is_file())?;
        let same = |input: &&PathBuf| input.canonicalize().is_ok_and(|input| input == output);
        inputs.into_iter().chain(&common.expect).find(same)
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Generated {
    Man,
    Docs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Prometheus,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// A platform that each image must have; repeatable [default: this machine's]
    #[arg(long, value_name = "OS/ARCH[/V]")]
    pub platform: Vec<Platform>,
    /// Images that must be present, one a line, such as k3s-images.txt
    #[arg(long, value_name = "FILE")]
    pub expect: Vec<PathBuf>,
    /// Report that finding as a note, with no effect on the exit status; repeatable
    #[arg(long, value_name = "CODE[=IMAGE]", value_parser = allowance)]
    pub allow: Vec<(Code, Option<String>)>,
    /// The format of the report [default: text; for watch, json]
    #[arg(long)]
    pub format: Option<Format>,
    /// Write the report to a file, which is replaced atomically
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// The most working threads [default: the CPUs that the cgroup allows]
    #[arg(long, short, value_name = "N")]
    pub jobs: Option<NonZero<usize>>,
    /// Print only the last line of a text report, and no progress
    #[arg(long, short, conflicts_with = "verbose")]
    pub quiet: bool,
    /// List every image, path and container
    #[arg(long, short)]
    pub verbose: bool,
}

#[derive(Args)]
pub struct Airgap {
    /// Archives, an OCI layout folder, a k3s images folder, or - for standard input
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Whose import rules apply
    #[arg(long, default_value = "k3s")]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(["k3s", "ctr", "any"]).try_map(|name| name.parse::<Importer>()))]
    pub importer: Importer,
    /// A sha256sum list, such as sha256sum-amd64.txt
    #[arg(long, value_name = "FILE")]
    pub checksums: Option<PathBuf>,
    /// Kubernetes YAML or JSON whose workloads must be able to start, or - for standard input; repeatable
    #[arg(long, value_name = "PATH")]
    pub manifests: Vec<PathBuf>,
    /// The target is rootless, with N subordinate ids
    #[arg(long, value_name = "N")]
    pub subids: Option<u32>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Node {
    /// Check only these images and their containers
    #[arg(value_name = "IMAGE")]
    pub images: Vec<String>,
    /// A running containerd [env: CONTAINERD_ADDRESS] [default: discovered]
    #[arg(long, value_name = "SOCKET", conflicts_with = "root")]
    pub address: Option<PathBuf>,
    /// Read a containerd root with no daemon: a dead node, or a mounted disk
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// Check only this snapshotter [default: every one in use]
    #[arg(long, value_name = "NAME", env = "CONTAINERD_SNAPSHOTTER", hide_env_values = true)]
    pub snapshotter: Option<String>,
    /// The folder of a proxy snapshotter whose data cannot be found
    #[arg(long, value_name = "DIR")]
    pub snapshotter_root: Option<PathBuf>,
    /// Check only this containerd namespace; repeatable [default: all]
    #[arg(long, short, value_name = "NAME", env = "CONTAINERD_NAMESPACE", hide_env_values = true)]
    pub namespace: Vec<String>,
    /// The host's /, with its /proc and /sys, is mounted here
    #[arg(long, value_name = "DIR")]
    pub host_root: Option<PathBuf>,
    /// An archive that holds layers which the node has discarded or damaged; repeatable
    #[arg(long, value_name = "ARCHIVE")]
    pub against: Vec<PathBuf>,
    /// Mount leased views of snapshots that have no readable directory, such as those of erofs
    #[arg(long)]
    pub mount_views: bool,
    /// Read and hash no layer: check records, sizes, the start on disk and the host
    #[arg(long)]
    pub quick: bool,
    /// The node's name in the report [default: the host name]
    #[arg(long, value_name = "NAME", env = "NODE_NAME", hide_env_values = true)]
    pub node_name: Option<String>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Repair {
    /// Carry the plan out, and verify again. Without it, nothing is changed
    #[arg(long)]
    pub apply: bool,
    /// Also write to a layer under a running container
    #[arg(long)]
    pub force: bool,
    /// Where displaced bytes are kept [default: imgverify-quarantine in the containerd root]
    #[arg(long, value_name = "DIR")]
    pub quarantine: Option<PathBuf>,
    #[command(flatten)]
    pub node: Node,
}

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

#[derive(Args)]
pub struct Summary {
    /// Files of JSON reports, with or without the prefixes of kubectl logs; - is standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Count a report that is older than this as incomplete
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub max_age: Option<Duration>,
    /// Print one ASCII line of at most 80 bytes, as node-problem-detector wants
    #[arg(long, short, conflicts_with = "verbose")]
    pub quiet: bool,
    /// List every node and finding
    #[arg(long, short)]
    pub verbose: bool,
}

fn allowance(text: &str) -> Result<(Code, Option<String>), imgverify::Error> {
    let (code, image) = text
        .split_once('=')
        .map_or((text, None), |(code, image)| (code, Some(image.trim().into())));
    Ok((code.parse()?, image))
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let span = text.parse::<jiff::Span>().ok();
    let duration = span.and_then(|span| {
        span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
    });
    duration
        .filter(|duration: &Duration| !duration.is_zero())
        .ok_or("write a duration with its unit, such as 90s, 30m, 6h or 2d")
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
