//! Colour and columns. Text from an image passes through here, and comes out as plain text.

use clap::builder::styling::{AnsiColor, Style};
use imgverify::text::printable;
use imgverify::{Severity, Verdict};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();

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

/// Aligns `rows` under `headings`. The first cell of each row is painted in the row's style.
pub fn table<const N: usize>(headings: [&str; N], rows: Vec<(Style, [String; N])>) -> String {
    let rows =
        rows.into_iter().map(|(style, cells)| (style, PLAIN, cells.map(|cell| printable(&cell))));
    let rows: Vec<_> = [(DIM, DIM, headings.map(String::from))].into_iter().chain(rows).collect();
    // One very long name must not push every other row apart.
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row.2[column].chars().count()).max().unwrap_or(0).min(72)
    });
    let line = |(first, rest, cells): &(Style, Style, [String; N])| {
        let used = cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        let cell = |column: usize| {
            let (style, width) = (
                if column == 0 { first } else { rest },
                if column + 1 == used { 0 } else { widths[column] },
            );
            format!("{style}{:width$}{style:#}", cells[column])
        };
        (0..used).map(cell).collect::<Vec<_>>().join("  ") + "\n"
    };
    rows.iter().map(line).collect()
}
