//! The arguments of `summary`.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum, builder::PossibleValuesParser, builder::TypedValueParser};
use imgverify::Origin;

use super::common::{Format, duration};

pub const EXAMPLES: &str = "\
Examples:
  imgverify summary /var/lib/imgverify/report.json
  imgverify summary --nodes nodes.txt reports/
  kubectl logs -n imgverify -l app=imgverify --prefix --tail 20 | imgverify summary -";

#[derive(Args, Default)]
pub struct Summary {
    /// JSON reports, folders of them, or - for standard input. The output of kubectl logs will do
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// The nodes that must have reported: their names, or the output of kubectl get nodes
    #[arg(long, value_name = "FILE")]
    pub nodes: Option<PathBuf>,
    /// The format [default: text]
    #[arg(long, value_parser = PossibleValuesParser::new(["text", "json"]).try_map(|name| Format::from_str(&name, false)))]
    pub format: Option<Format>,
    /// Count an older report as incomplete [default: 7d]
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
