//! Who is at fault.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, run::error};

/// Who is at fault for a finding, and so who must act. Only `Node` may mark a node as unhealthy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// This node's copy of an image, its store or its host.
    Node,
    /// The image or the bundle, wherever it runs.
    Image,
    /// The pod's spec, for this image.
    Workload,
}

impl Origin {
    /// Every origin.
    pub const ALL: [Self; 3] = [Self::Node, Self::Image, Self::Workload];

    /// The name in reports.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Image => "image",
            Self::Workload => "workload",
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Origin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let origin = Self::ALL.into_iter().find(|origin| origin.as_str() == text);
        origin.ok_or_else(|| error::input(text, "not an origin; write node, image or workload"))
    }
}
