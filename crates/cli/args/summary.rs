//! The arguments of `summary`.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum, builder::PossibleValuesParser, builder::TypedValueParser};
use imgverify::Origin;

use super::common::{Format, duration};

pub const EXAMPLES: &str = "\
Examples:
  kubectl logs -n imgverify -l app=imgverify --prefix --tail 20 | imgverify summary -
  imgverify summary --nodes nodes.txt reports/";

#[derive(Args, Default)]
pub struct Summary {
    /// JSON reports, the output of kubectl logs, folders of such files, or - for standard input
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// The nodes that must have reported: their names, or the output of kubectl get nodes
    #[arg(long, value_name = "FILE")]
    pub nodes: Option<PathBuf>,
    /// The format of the summary [default: text]
    #[arg(long, value_parser = PossibleValuesParser::new(["text", "json"]).try_map(|name| Format::from_str(&name, false)))]
    pub format: Option<Format>,
    /// Count a report that is older than this as incomplete [default: 7d]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub max_age: Option<Duration>,
    /// Let only findings of this origin decide the exit status; repeatable
    #[arg(long, value_name = "node|image|workload")]
    pub origin: Vec<Origin>,
    /// Print one ASCII line of at most 80 bytes, as node-problem-detector wants
    #[arg(long, short, conflicts_with = "verbose")]
    pub quiet: bool,
    /// List every node and finding
    #[arg(long, short)]
    pub verbose: bool,
}
