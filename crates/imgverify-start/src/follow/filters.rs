//! What expr, grep, sed, cut and tr make of a text that is known.

use super::options::Syntax;
use crate::{
    budget::Meter,
    regex::{self, Flavour},
    workload::text::Text,
};

/// Whether it succeeds, and what it prints.
type Filtered = (bool, String);

/// `expr TEXT : PATTERN`.
pub(super) fn expr(text: &str, pattern: &str, budget: &Meter<'_>) -> Option<Filtered> {
    let flavour = Flavour { captures: true, ..Flavour::default() };
    let regex =
        regex::compile(&format!("^{}", pattern.trim_start_matches('^')), flavour, text, budget)?;
    let value = match (regex.captures(text), regex.captures_len() > 1) {
        (Some(found), true) => found.get(1).map_or("", |group| group.as_str()).to_owned(),
        (Some(found), false) => found[0].len().to_string(),
        (None, true) => String::new(),
        (None, false) => "0".into(),
    };
    Some((!value.is_empty() && value.parse() != Ok(0), value + "\n"))
}

/// The filter `name`, with `input` from a pipe.
pub(super) fn filter(
    name: &str,
    arguments: &[Text],
    input: &str,
    budget: &Meter<'_>,
) -> Option<Filtered> {
    let (flags, with_value) = match name {
        "grep" | "egrep" | "fgrep" => ("-E -F -i -q -s -v", ""),
        "sed" => ("-n -E -r", "-e"),
        "cut" => ("", "-d -f"),
        "tr" => ("", ""),
        _ => return None,
    };
    let (options, operands) = Syntax { flags, with_value }.split(arguments)?;
    let has = |wanted: &str| options.iter().any(|(option, _)| *option == wanted);
    let values = |wanted: &'static str| {
        options.iter().filter(move |(option, _)| *option == wanted).map(|(_, value)| value.prefix())
    };
    let operands: Vec<&str> = operands.iter().map(Text::prefix).collect();
    if !budget.spend_bytes(4 * input.len()) || !(input.is_empty() || input.ends_with('\n')) {
        return None;
    }
    let extended = name == "egrep" || has("-E") || has("-r");
    let mut lines: Vec<String> = input.split_terminator('\n').map(String::from).collect();
    let mut succeeds = true;
    match (name, &operands[..]) {
        ("grep" | "egrep" | "fgrep", [pattern]) if !pattern.contains('\n') => {
            if name == "fgrep" || has("-F") {
                if has("-i") {
                    return None;
                }
                lines.retain(|line| line.contains(pattern) != has("-v"));
            } else {
                let flavour = Flavour { extended, ignores_case: has("-i"), captures: false };
                let regex = regex::compile(pattern, flavour, input, budget)?;
                lines.retain(|line| regex.is_match(line) != has("-v"));
            }
            succeeds = !lines.is_empty();
            if has("-q") {
                lines.clear();
            }
        }
        ("sed", [command]) if !has("-e") => {
            lines = substitute(command, extended, has("-n"), lines, budget)?
        }
        ("sed", []) if has("-e") && !has("-n") => {
            for command in values("-e") {
                lines = substitute(command, extended, false, lines, budget)?;
            }
        }
        ("cut", []) => {
            let delimiter = values("-d").next().filter(|delimiter| delimiter.len() == 1)?;
            let field = values("-f").next()?.parse::<usize>().ok()?.checked_sub(1)?;
            for line in lines.iter_mut().filter(|line| line.contains(delimiter)) {
                *line = line.split(delimiter).nth(field).unwrap_or_default().into();
            }
        }
        ("tr", ["[:upper:]", "[:lower:]"] | ["A-Z", "a-z"]) => {
            lines.iter_mut().for_each(|line| line.make_ascii_lowercase())
        }
        _ => return None,
    }
    Some((succeeds, lines.into_iter().map(|line| line + "\n").collect()))
}

/// sed's `s/PATTERN/TEXT/`. With `is_quiet`, only what its flag `p` prints is left.
fn substitute(
    command: &str,
    extended: bool,
    is_quiet: bool,
    lines: Vec<String>,
    budget: &Meter<'_>,
) -> Option<Vec<String>> {
    let rest = command.strip_prefix('s')?;
    let parts: Vec<&str> = rest.split(rest.chars().next()?).collect();
    let ["", pattern, replacement, flags] = parts[..] else { return None };
    let is_understood = if is_quiet { flags == "p" } else { ["", "g"].contains(&flags) };
    if !is_understood || pattern.is_empty() {
        return None;
    }
    let (mut template, mut characters) = (String::new(), replacement.chars());
    while let Some(next) = characters.next() {
        match next {
            '\\' => {
                template += &format!("${{{}}}", characters.next().filter(char::is_ascii_digit)?)
            }
            '&' => template += "${0}",
            '$' => template += "$$",
            _ => template.push(next),
        }
    }
    let flavour = Flavour { extended, ignores_case: false, captures: true };
    let regex = regex::compile(pattern, flavour, &lines.concat(), budget)?;
    let mut printed = Vec::new();
    for line in lines {
        // With `g`, there may be a search and a replacement at each character.
        let rounds = if flags == "g" { 1 + line.len() } else { 1 };
        if !budget.spend_bytes(
            rounds.saturating_mul(line.len()).saturating_mul(pattern.len() + template.len()) / 4,
        ) {
            return None;
        }
        if !is_quiet || regex.is_match(&line) {
            printed.push(
                regex.replacen(&line, usize::from(flags != "g"), template.as_str()).into_owned(),
            );
        }
    }
    Some(printed)
}
