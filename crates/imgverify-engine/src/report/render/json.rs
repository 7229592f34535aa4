//! The JSON report: one line.

use serde::Serialize;

/// `value` as one line that is safe to print.
pub fn line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("a report has only string keys");
    let mut safe = String::with_capacity(json.len() + 1);
    for c in json.chars() {
        // JSON lets these stand, and terminals and log readers act on them.
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe + "\n"
}

/// The JSON Schema of a rendered report.
#[cfg(feature = "schema")]
pub fn json_schema() -> String {
    use crate::report::{FailedRun, Report};

    /// What `--format json` prints.
    #[derive(schemars::JsonSchema)]
    #[schemars(untagged, title = "imgverify report")]
    #[expect(dead_code, reason = "only its schema is used")]
    enum Line {
        /// The run took place.
        Report {
            #[schemars(flatten)]
            report: Box<Report>,
        },
        /// It could not run.
        Error {
            #[schemars(flatten)]
            failed: Box<FailedRun>,
        },
    }
    let generator = schemars::generate::SchemaSettings::default().for_serialize().into_generator();
    format!("{:#}\n", generator.into_root_schema_for::<Line>().as_value())
}
