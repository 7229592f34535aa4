//! The short form of a report, for a pod's log.
//!
//! The runtime stores a long line in pieces of 16 KiB, and `kubectl logs --tail` counts the pieces,
//! so it can cut a report. And `kubectl logs` shows only what was written since the kubelet last
//! rotated the log, which it does just after a report has filled it. A recap gets through both.

use std::{collections::BTreeMap, time::Duration};

use imgverify_engine::report::{Report, Severity, render::json, text};
use serde_json::json;

/// A report that is longer than this is stored in pieces, and gets its recap at once.
pub const LOG_LINE: usize = 16 << 10;
/// Every report gets a recap after this time. The kubelet looks for full logs every 10 s.
pub const DELAY: Duration = Duration::from_secs(30);
const MESSAGE_BYTES: usize = 160;

/// A valid report with no list of images and no notes, and with one finding for each code,
/// severity and origin. `omitted` counts the others.
pub fn of(report: &Report) -> String {
    let mut kinds = BTreeMap::new();
    for finding in report.findings() {
        if finding.severity > Severity::Note {
            let kind = (finding.code.as_str(), finding.severity, finding.origin);
            let (_, number) = kinds.entry(kind).or_insert((&finding.message, 0));
            *number += 1 + finding.omitted.unwrap_or(0);
        }
    }
    let mut findings = Vec::new();
    for ((code, severity, origin), (message, number)) in kinds {
        let mut message = text::printable(message);
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
        let mut finding = json!({"code": code, "severity": severity, "message": message});
        if let Some(origin) = origin {
            finding["origin"] = json!(origin);
        }
        if number > 1 {
            finding["omitted"] = json!(number - 1);
        }
        findings.push(finding);
    }
    let recap = json!({
        "schema": 1,
        "recap": true,
        "verdict": report.verdict(),
        "mode": report.mode(),
        "node": report.node().map(text::printable),
        "machine": report.machine(),
        "scope": report.scope(),
        "finished": jiff::Timestamp::try_from(report.finished()).unwrap_or_default(),
        "duration_ms": report.duration().as_millis() as u64,
        "sources": [],
        "images": [],
        "findings": findings,
        "totals": report.totals(),
        "boot_repairs": report.boot_repairs(),
    });
    json::line(&recap)
}
