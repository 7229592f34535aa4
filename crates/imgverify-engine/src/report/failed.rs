//! What stands in place of a report when a run could not take place.

use serde::{Deserialize, Serialize};

use super::repair::Changes;
use crate::Error;

/// A run that could not take place. With serde it is the JSON whose `verdict` is `error`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct FailedRun {
    /// The version of this format.
    schema: u32,
    #[cfg_attr(feature = "schema", schemars(extend("const" = "error")))]
    verdict: String,
    /// Why, and what to do.
    pub error: String,
    /// The node's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub node: Option<String>,
    /// A hash that tells two machines of one name apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
    /// When the run ended, in RFC 3339.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    finished: jiff::Timestamp,
    /// What `repair --apply` had done by then, if it had changed anything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repair: Option<Box<Changes>>,
}

impl FailedRun {
    /// A run that has just ended with `error`.
    pub fn new(error: impl ToString) -> Self {
        Self {
            schema: 1,
            verdict: "error".into(),
            error: error.to_string(),
            node: None,
            machine: None,
            finished: jiff::Timestamp::now(),
            repair: None,
        }
    }
}

impl From<&Error> for FailedRun {
    fn from(error: &Error) -> Self {
        let done = error.unfinished().and_then(|unfinished| unfinished.done.report.repair());
        Self { repair: done.cloned().map(Box::new), ..Self::new(error) }
    }
}
