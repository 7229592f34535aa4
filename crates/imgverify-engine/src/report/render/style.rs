//! Colour and columns. Text from an image passes through here, and comes out as plain text.

use anstyle::{AnsiColor, Style};

use crate::report::{Severity, Verdict, text::printable};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();

/// Room for any valid image name. A longer cell must not push every other row apart.
const WIDEST_COLUMN: usize = 512;

pub fn of_severity(severity: Severity) -> Style {
    match severity {
        Severity::Error => AnsiColor::Red,
        Severity::Warning => AnsiColor::Yellow,
        Severity::Note => AnsiColor::Cyan,
    }
    .on_default()
    .bold()
}

pub fn of_verdict(verdict: Verdict) -> Style {
    match verdict {
        Verdict::Ok => AnsiColor::Green.on_default(),
        Verdict::Incomplete => of_severity(Severity::Warning),
        Verdict::Failed => of_severity(Severity::Error),
    }
}

pub fn paint(style: Style, text: impl ToString) -> String {
    format!("{style}{}{style:#}", printable(&text.to_string()))
}

/// `painted`, with its colour or without.
pub fn finish(painted: String, color: bool) -> String {
    if color { painted } else { anstream::adapter::strip_str(&painted).to_string() }
}

/// Aligns `rows` under `headings`. The first cell of each row is painted in the row's style.
pub fn table<const N: usize>(headings: [&str; N], rows: Vec<(Style, [String; N])>) -> String {
    let mut widths = headings.map(str::len);
    let mut safe_rows = Vec::new();
    for (style, cells) in rows {
        let cells = cells.map(|cell| printable(&cell));
        for (width, cell) in widths.iter_mut().zip(&cells) {
            *width = cell.chars().count().clamp(*width, WIDEST_COLUMN);
        }
        safe_rows.push((style, cells));
    }
    let mut table = row(&headings.map(String::from), &widths, DIM, DIM);
    for (style, cells) in safe_rows {
        table += &row(&cells, &widths, style, PLAIN);
    }
    table
}

fn row(cells: &[String], widths: &[usize], first: Style, rest: Style) -> String {
    let last = cells.iter().rposition(|cell| !cell.is_empty()).unwrap_or(0);
    let mut painted = Vec::new();
    for (column, cell) in cells.iter().enumerate().take(last + 1) {
        let style = if column == 0 { first } else { rest };
        let width = if column == last { 0 } else { widths[column] };
        painted.push(format!("{style}{cell:width$}{style:#}"));
    }
    painted.join("  ") + "\n"
}
