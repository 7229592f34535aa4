//! Reports as text, JSON, metrics, JUnit and SARIF. Text from an image is escaped in all of them.

mod disk;
mod explain;
mod findings;
mod images;
mod import;
#[allow(missing_docs, reason = "`imgverify` exports nothing of it")]
pub mod json;
#[cfg(feature = "junit")]
mod junit;
mod page;
mod plan;
#[allow(missing_docs, reason = "`imgverify` exports nothing of it")]
pub mod prometheus;
#[cfg(feature = "sarif")]
mod sarif;
#[allow(missing_docs, reason = "`imgverify` exports nothing of it")]
pub mod style;
#[cfg(test)]
mod tests;
mod text;

pub use self::explain::{codes_markdown, explain};
#[cfg(feature = "schema")]
pub use self::json::json_schema;
use self::prometheus::Metrics;
use super::{FailedRun, Report, text::printable};

/// A format that a report can be rendered in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// For people.
    Text(Text),
    /// One line, which serde reads back.
    Json,
    /// Metrics in Prometheus's text format.
    Prometheus,
    /// JUnit XML, with a test case for each image.
    #[cfg(feature = "junit")]
    Junit,
    /// SARIF 2.1.0, with a result for each finding.
    #[cfg(feature = "sarif")]
    Sarif,
}

/// How text for people looks. The default is plain, with no colour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Text {
    /// How much it says.
    pub detail: Detail,
    /// Whether it has a terminal's colour codes.
    pub color: bool,
}

/// How much a text says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// Only the line that sums it up.
    Quiet,
    /// The findings, with long lists cut.
    #[default]
    Plain,
    /// Also a short table of images.
    Terminal,
    /// Everything.
    Verbose,
}

impl Report {
    /// The report as the program prints it. Text and JSON include its plan or its repair.
    pub fn render(&self, format: Format) -> String {
        match format {
            Format::Text(Text { detail, color }) => {
                style::finish(text::report(self, detail), color)
            }
            Format::Json => json::line(self),
            Format::Prometheus => Metrics::of(self).to_string(),
            #[cfg(feature = "junit")]
            Format::Junit => junit::report(self),
            #[cfg(feature = "sarif")]
            Format::Sarif => sarif::report(self),
        }
    }
}

impl FailedRun {
    /// What the program prints in place of a report. In no format does it read as a pass.
    pub fn render(&self, format: Format) -> String {
        match format {
            Format::Text(Text { detail, color }) => match &self.repair {
                Some(done) => style::finish(plan::unfinished(&self.error, done, detail), color),
                None => format!("imgverify: {}\n", printable(&self.error)),
            },
            Format::Json => json::line(self),
            Format::Prometheus => Metrics::default().to_string(),
            #[cfg(feature = "junit")]
            Format::Junit => junit::error(&self.error),
            #[cfg(feature = "sarif")]
            Format::Sarif => sarif::error(&self.error),
        }
    }
}
