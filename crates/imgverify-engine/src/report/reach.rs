//! How far the start check got.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The last point of a start that was checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Reach {
    /// Why the check ended there.
    pub end: End,
    /// The program or the script. For `sh -c`, it is the shell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The line of the script, from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
}

/// Why the start check ended. Where the ways through a script differ, the last of these is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum End {
    /// The script exits by its own decision.
    ScriptExit,
    /// The start fails, and a finding says why.
    Failure,
    /// The script ends, or loops for ever, with no program in its place.
    ScriptEnd,
    /// The program is loaded, and its own code begins.
    Program,
    /// The runtime supplies or runs the program, as NVIDIA's and those for WebAssembly do.
    Runtime,
    /// A volume may hold what is needed.
    Volume,
    /// Something is lacking, but an earlier command may have supplied it.
    EarlierCommand,
    /// What runs next depends on something that is not known.
    Undecided,
    /// The script could not be parsed.
    Unparsed,
    /// A file could not be read.
    Unread,
    /// A limit on size, depth or steps was reached.
    Limit,
    /// A reason that this version does not know.
    #[serde(other)]
    #[cfg_attr(feature = "schema", schemars(skip))]
    Other,
}

impl Reach {
    /// A check that ended at no particular file.
    pub fn new(end: End) -> Self {
        Self { end, path: None, line: None }
    }
}

impl fmt::Display for Reach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match (&self.path, self.line) {
            (Some(path), Some(line)) => format!("line {line} of {path}"),
            (Some(path), None) => path.clone(),
            (None, _) => "the start".into(),
        };
        let reason = match self.end {
            End::Program => return write!(f, "to the program {place}"),
            End::ScriptExit => "the script exits",
            End::Failure => "it fails",
            End::ScriptEnd => "the script ends or loops",
            End::Runtime => "the runtime takes over",
            End::Volume => "a volume may hold what is needed",
            End::EarlierCommand => "an earlier command may have supplied what the image lacks",
            End::Undecided => "what runs next is not known",
            End::Unparsed => "the script cannot be parsed",
            End::Unread => "a file cannot be read",
            End::Limit => "the check reached its limit",
            End::Other => "the check ended",
        };
        write!(f, "to {place}, where {reason}")
    }
}
