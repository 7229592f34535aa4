//! The regular expressions of grep, sed, expr and `[[ =~ ]]`, as far as all of them agree.

use regex_lite::{Regex, RegexBuilder};

use crate::budget::Meter;

/// The largest compiled expression, in bytes.
const SIZE: usize = 16 << 10;

#[derive(Clone, Copy, Default)]
pub(crate) struct Flavour {
    pub(crate) extended: bool,
    pub(crate) ignores_case: bool,
    /// The extent of the match is used. Among alternatives, POSIX prefers another than this engine.
    pub(crate) captures: bool,
}

/// `pattern`, paid for one search of `text`. `None` if it is not understood.
pub(crate) fn compile(
    pattern: &str,
    flavour: Flavour,
    text: &str,
    budget: &Meter<'_>,
) -> Option<Regex> {
    // What a character is depends on the locale.
    if !pattern.is_ascii()
        || !text.is_ascii()
        || !budget.spend_bytes(pattern.len() * (64 + text.len()))
    {
        return None;
    }
    let (mut translated, mut rest) = (String::new(), pattern);
    while let Some(mut next) = rest.chars().next() {
        rest = &rest[1..];
        let is_escaped = next == '\\';
        if is_escaped {
            next =
                rest.chars().next().filter(|c| c.is_ascii_punctuation() && !"<>`'".contains(*c))?;
            rest = &rest[1..];
        }
        let is_operator = match next {
            '(' | ')' | '{' | '}' | '|' | '+' | '?' => is_escaped != flavour.extended,
            '.' | '*' | '[' | '^' | '$' => !is_escaped,
            _ => false,
        };
        match next {
            _ if !is_operator => translated += &regex_lite::escape(&next.to_string()),
            '[' => rest = bracket(rest, &mut translated)?,
            '{' => return None,
            '|' if flavour.captures => return None,
            '*' | '+' | '?' if translated.ends_with(['*', '+', '?', '(', '^']) => return None,
            '^' if !flavour.extended && !translated.is_empty() => return None,
            '$' if !flavour.extended && !rest.is_empty() => return None,
            _ => translated.push(next),
        }
    }
    let mut builder = RegexBuilder::new(&translated);
    builder
        .case_insensitive(flavour.ignores_case)
        .dot_matches_new_line(true)
        .size_limit(SIZE)
        .build()
        .ok()
}

/// Copies the bracket expression that `text` starts with, after its `[`, and gives the rest.
fn bracket<'t>(text: &'t str, translated: &mut String) -> Option<&'t str> {
    let mut rest = text;
    while !rest.starts_with(']') {
        rest = match rest.strip_prefix("[:") {
            Some(class) => class.split_once(":]")?.1,
            None => rest.strip_prefix(|c: char| !"[\\&~".contains(c))?,
        };
    }
    let inside = &text[..text.len() - rest.len()];
    if ["", "^"].contains(&inside) || inside.contains("--") {
        return None;
    }
    *translated += &format!("[{inside}]");
    Some(&rest[1..])
}
