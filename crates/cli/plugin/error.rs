//! Why the plugin could not run, each in one sentence.

use std::{io, time::Duration};

#[derive(Debug, thiserror::Error)]
pub enum PluginError {
    #[error("cannot run kubectl: {0}")]
    NoKubectl(#[from] io::Error),
    /// kubectl's own last line.
    #[error("{0}")]
    Kubectl(String),
    #[error("kubectl cannot reach the cluster, or log in to it")]
    NoCluster,
    #[error("kubectl got no answer in {} s", .0.as_secs())]
    NoAnswer(Duration),
    #[error("cannot understand kubectl's output: {0}")]
    Output(#[from] serde_json::Error),
    #[error("you may not {0}; ask for that right, or use a --context that has it")]
    Forbidden(String),
    #[error("pod {0} is on no node yet, so its images are not at fault; see kubectl describe pod")]
    Unscheduled(String),
    #[error(
        "cannot start a pod of {image} on {node}: {reason}; choose another image with --image, or run imgverify on the node itself"
    )]
    HelperFailed { node: String, image: String, reason: String },
    #[error("on {node}: {message}")]
    OnNode { node: String, message: String },
    #[error("interrupted")]
    Interrupted,
}
