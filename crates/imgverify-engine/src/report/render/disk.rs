//! A store's disk by holder, as text.

use super::{
    page::Page,
    style::{self, PLAIN},
};
use crate::report::{Code, Report, text};

/// It is shown when space is low, or the page is verbose.
pub fn table(page: &mut Page<'_>, report: &Report) {
    let is_low = report.findings().iter().any(|finding| finding.code == Code::DiskLow);
    if report.disk().is_empty() || !(is_low || page.is_verbose()) {
        return;
    }
    let mut rows = Vec::new();
    for used in report.disk() {
        let (bytes, reclaimable) = (text::size(used.bytes), text::size(used.reclaimable));
        let largest = text::some_of(&used.largest, if page.is_verbose() { usize::MAX } else { 1 });
        rows.push((PLAIN, [used.holder.to_string(), bytes, reclaimable, largest]));
    }
    page.out += &style::table(["HELD BY", "SIZE", "RECLAIMABLE", "LARGEST"], rows);
    page.line("");
}
