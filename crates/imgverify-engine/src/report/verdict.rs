//! What findings add up to.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Code, Finding, Origin, Report, Severity};

/// The outcome for a run or for one image. Later variants are worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Everything was checked, and there is no error.
    Ok,
    /// There is no error, but something could not be checked.
    Incomplete,
    /// There is at least one error.
    Failed,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Incomplete => "incomplete",
            Self::Failed => "failed",
        })
    }
}

impl Finding {
    /// The verdict on a run that had only this finding.
    pub fn verdict(&self) -> Verdict {
        of_finding(self.code, self.severity, self.origin, &[]).unwrap_or(Verdict::Ok)
    }
}

impl Report {
    /// The verdict if only findings of these `origins` count, and what could not be checked.
    /// `&[Origin::Node]` says whether the machine is healthy. With no origins, every finding counts.
    pub fn verdict_for(&self, origins: &[Origin]) -> Verdict {
        let verdict = |it: &Finding| of_finding(it.code, it.severity, it.origin, origins);
        self.findings.iter().filter_map(verdict).max().unwrap_or(Verdict::Ok)
    }
}

/// The one rule for a verdict: what a finding means to someone who answers for `origins`, or for
/// everything if that is empty. It gives none for a finding that is the concern of others.
pub fn of_finding(
    code: Code,
    severity: Severity,
    origin: Option<Origin>,
    origins: &[Origin],
) -> Option<Verdict> {
    let counts = match origin.or(code.usual_origin()) {
        _ if origins.is_empty() => true,
        Some(origin) => origins.contains(&origin),
        // What was not checked could hide a fault of any origin.
        None => code.is_gap(),
    };
    counts.then_some(match severity {
        // A gap that `--deny` made an error does not show who is at fault.
        Severity::Error if origins.is_empty() || !code.is_gap() => Verdict::Failed,
        Severity::Error | Severity::Warning if code.is_gap() => Verdict::Incomplete,
        _ => Verdict::Ok,
    })
}
