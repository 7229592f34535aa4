//! The arguments of `summary`.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use imgverify::Origin;

use super::common::duration;

pub const EXAMPLES: &str = "\
Examples:
  kubectl logs -n imgverify -l app=imgverify --prefix --tail 20 | imgverify summary -
  imgverify summary --quiet --origin node --max-age 2d /var/lib/imgverify/report.json";

#[derive(Args, Default)]
pub struct Summary {
    /// Files of JSON reports, with or without the prefixes of kubectl logs; - is standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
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
