//! Text from files, and numbers and names in messages.

use std::{fmt::Write, num::NonZero};

/// Why the bytes of a file are not text.
#[derive(thiserror::Error)]
#[error("line {line} is not valid {encoding}; save the whole file as UTF-8")]
#[non_exhaustive]
pub struct NotText {
    /// The first line that is not text, from 1.
    pub line: usize,
    /// The whole text, with U+FFFD for what is not valid.
    pub lossy: String,
    encoding: &'static str,
}

impl std::fmt::Debug for NotText {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The text can hold a password.
        f.debug_struct("NotText").field("line", &self.line).finish_non_exhaustive()
    }
}

/// The text of a file, which is UTF-8 unless a byte-order mark says UTF-16.
///
/// # Errors
/// If it is not valid in that encoding, or holds a zero character.
pub fn decode(bytes: &[u8]) -> Result<String, NotText> {
    let (text, encoding, had_errors) = encoding_rs::UTF_8.decode(bytes);
    // Files that were joined with cat keep a mark in the middle.
    let text = text.replace('\u{feff}', "");
    let (at, encoding) = if had_errors {
        (text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0), encoding.name())
    } else if let Some(at) = text.find('\0') {
        (at, "text: it has zero bytes, as UTF-16 with no byte-order mark has")
    } else {
        return Ok(text);
    };
    Err(NotText { line: text[..at].matches('\n').count() + 1, lossy: text, encoding })
}

/// Names a character in `line` that looks like a space, and that a parser does not take for one.
pub fn false_space(line: &str) -> Option<&'static str> {
    if line.contains(is_no_break_space) {
        Some("a no-break space stands for a space")
    } else if line.contains('\t') {
        Some("a tab stands for a space")
    } else {
        None
    }
}

/// Whether `c` is one of the spaces that web pages and word processors leave in copied text.
pub fn is_no_break_space(c: char) -> bool {
    matches!(c, '\u{a0}' | '\u{2007}' | '\u{202f}')
}

/// `9,412 files`, or `1 file`.
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// `9,412`.
pub fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// `12.5 MiB`.
pub fn size(bytes: u64) -> String {
    let mut units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    match units.find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => count(bytes, "byte"),
    }
}

/// A number of bytes, as curl and Kubernetes write it: `20M`, `1.5Gi`. All units are powers of 1,024.
pub fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_uppercase();
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let unit: u64 = match unit.trim_start().trim_end_matches('B') {
        "" => 1,
        "K" | "KI" => 1 << 10,
        "M" | "MI" => 1 << 20,
        "G" | "GI" => 1 << 30,
        "T" | "TI" => 1 << 40,
        _ => return None,
    };
    Some((number.parse::<f64>().ok()? * unit as f64) as u64)
}

/// Bytes in a second: a [size](parse_size) above zero, with `/s` or without.
pub fn parse_rate(text: &str) -> Option<NonZero<u64>> {
    NonZero::new(parse_size(text.trim().to_ascii_uppercase().trim_end_matches("/S"))?)
}

/// `a, b, c and 4 more`.
pub fn some_of(items: impl IntoIterator<Item = impl ToString>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {} more", shown.join(", "), grouped(more as u64)),
    }
}

/// `word` as one argument of a command that is meant to be pasted into a shell.
pub fn shell(word: impl ToString) -> String {
    let word = word.to_string();
    let plain = |c: char| c.is_ascii_alphanumeric() || "/._-:@=+,".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Escapes every character that could move a cursor, start a line or reorder the text.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || is_invisible(c) {
            let _ = write!(safe, "{}", c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

fn is_invisible(c: char) -> bool {
    match c {
        // Marks of direction, zero-width characters and line separators.
        '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' => true,
        '\u{2066}'..='\u{2069}' | '\u{feff}' => true,
        // It looks like a space.
        '\u{a0}' => true,
        // XML does not allow these.
        '\u{fffe}' | '\u{ffff}' => true,
        _ => false,
    }
}

/// A decoder's message without the value that it quotes, which could be a secret.
pub fn without_values(message: &str) -> String {
    let Some(start) = message.find(['"', '`']) else { return message.into() };
    let end = message.rfind(['"', '`']).unwrap_or(start);
    format!("{}{}", message[..start].trim_end(), &message[end + 1..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_well() {
        assert_eq!(count(1, "file"), "1 file");
        assert_eq!(count(1_009_412, "file"), "1,009,412 files");
        assert_eq!(size(3 << 19), "1.5 MiB");
        assert_eq!(some_of([1, 2, 3], 2), "1, 2 and 1 more");
    }

    #[test]
    fn sizes_and_rates_are_read_as_people_write_them() {
        for text in ["20M", "20m", "20Mi", "20MiB", "20 MB/s", "20480k", "20971520"] {
            assert_eq!(parse_rate(text).map(NonZero::get), Some(20 << 20), "{text}");
        }
        assert_eq!(parse_rate("1.5G").map(NonZero::get), Some(3 << 29));
        for text in ["", "0", "0.1", "M", "-1", "20Mbit", "1e3", "1.2.3"] {
            assert_eq!(parse_rate(text), None, "{text}");
        }
        assert_eq!(["0", "2Ti", "1/s"].map(parse_size), [Some(0), Some(2 << 40), None]);
    }

    #[test]
    fn hostile_text_stays_text() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), r"a\u{1b}[2J\n\u{202e}é");
        assert_eq!(shell("a; rm 'b'"), r"'a; rm '\''b'\'''");
        assert_eq!(
            without_values(r#"invalid type: string "K=\"x", expected a list"#),
            "invalid type: string, expected a list"
        );
    }
}
