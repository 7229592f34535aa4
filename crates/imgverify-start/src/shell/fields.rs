//! The parts of an expanded word, and how they are split into fields.

use std::collections::BTreeSet;

use crate::workload::{
    provenance::{Provenance, Trust},
    text::{self, Text},
};

pub(super) enum Part {
    /// Text as it is written, with no quotes. It is not split, but may be a pattern.
    Literal(String),
    Quoted(Text),
    /// What an expansion without quotes gave. It is split, and may be a pattern.
    Unquoted(Text),
    /// The boundary between two items of `"$@"`.
    Boundary,
}

impl Part {
    /// What an expansion gave, inside double quotes or not.
    pub(super) fn expanded(text: Text, quoted: bool) -> Self {
        if quoted { Self::Quoted(text) } else { Self::Unquoted(text) }
    }

    fn text(&self) -> Text {
        match self {
            Self::Literal(text) => text.as_str().into(),
            Self::Quoted(text) | Self::Unquoted(text) => text.clone(),
            Self::Boundary => " ".into(),
        }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Literal(text) => text.len(),
            Self::Quoted(text) | Self::Unquoted(text) => text.prefix().len(),
            Self::Boundary => 0,
        }
    }
}

pub(super) struct Field {
    pub(super) text: Text,
    /// The field as a pattern, if it has a wildcard.
    pub(super) glob: Option<String>,
}

pub(super) fn join(parts: &[Part]) -> Text {
    text::concatenate(&parts.iter().map(Part::text).collect::<Vec<_>>(), "")
}

fn push_escaped(pattern: &mut String, text: &str) {
    for c in text.chars() {
        if c.is_ascii_punctuation() && c != '/' {
            pattern.push('\\');
        }
        pattern.push(c);
    }
}

/// The parts as a pattern, with backslashes in the place of quotes.
pub(super) fn pattern(parts: &[Part]) -> Option<String> {
    let mut pattern = String::new();
    for part in parts {
        let text = part.text();
        match part {
            Part::Quoted(_) | Part::Boundary => push_escaped(&mut pattern, text.known()?),
            _ => pattern.push_str(text.known().filter(|text| !text.contains('\\'))?),
        }
    }
    Some(pattern)
}

/// Collects fields from left to right.
#[derive(Default)]
struct Splitter {
    fields: Vec<Field>,
    /// The current field, as far as it is known.
    text: String,
    provenance: Provenance,
    /// How many bytes of it come before the first secret or fragment.
    clear: usize,
    pattern: String,
    started: bool,
    incomplete: bool,
    has_wildcard: bool,
}

impl Splitter {
    /// Notes the provenance of `text`, which is pushed next and has `clear` bytes of no secret.
    fn trace(&mut self, text: &str, provenance: &Provenance, clear: usize) {
        if text.is_empty() {
            return;
        }
        if self.provenance.trust >= Trust::Operand {
            self.clear = self.text.len() + clear.min(text.len());
        }
        self.provenance = self.provenance.least(provenance);
    }

    fn push(&mut self, text: &str, quoted: bool) {
        self.started = true;
        self.has_wildcard |= !quoted && text.contains(['*', '?', '[', '(']);
        if self.incomplete {
            return;
        }
        self.text.push_str(text);
        if quoted {
            push_escaped(&mut self.pattern, text);
        } else {
            self.pattern.push_str(&text.replace('\\', "\\\\"));
        }
    }

    fn end_field(&mut self) {
        let Self { fields, text, provenance, clear, pattern, started, incomplete, has_wildcard } =
            std::mem::take(self);
        self.fields = fields;
        let text = if incomplete { Text::Starts(text.as_str().into()) } else { text.into() };
        let text = text.with(provenance, clear);
        match (started, has_wildcard, text.known()) {
            (false, ..) => {}
            (true, true, None) => self.fields.extend(unknown_fields(&text)),
            (true, true, Some(known)) if known != "[" => {
                self.fields.push(Field { text, glob: Some(pattern) })
            }
            _ => self.fields.push(Field { text, glob: None }),
        }
    }

    /// Ends with a field that may go on in any way, and may be followed by any others.
    fn give_up(mut self) -> Vec<Field> {
        self.fields.extend(unknown_fields(&Text::from(self.text).with(self.provenance, 0)));
        self.fields
    }
}

fn unknown_fields(text: &Text) -> Vec<Field> {
    let start = text.prefix();
    let start = &start[..start.find(['*', '?', '[', '(']).unwrap_or(start.len())];
    let first = (!start.is_empty()).then(|| Text::Starts(start.into()).with(text.provenance(), 0));
    first.into_iter().chain([Text::Any]).map(|text| Field { text, glob: None }).collect()
}

/// Collecting them would sort all characters first.
fn distinct(text: &str) -> BTreeSet<char> {
    let mut set = BTreeSet::new();
    set.extend(text.chars());
    set
}

/// Splits `parts` at `separators`, which are IFS if that is known.
pub(super) fn split(parts: &[Part], separators: Option<&str>) -> Vec<Field> {
    let mut splitter = Splitter::default();
    let mut set: Option<BTreeSet<char>> = None;
    for part in parts {
        match part {
            Part::Boundary => splitter.end_field(),
            Part::Literal(text) => splitter.push(text, false),
            // One item of `"$@"` that stands for any number.
            Part::Quoted(Text::Any) if !splitter.started => {
                splitter.fields.extend(unknown_fields(&Text::Any))
            }
            Part::Quoted(Text::Any) => return splitter.give_up(),
            Part::Quoted(text) => {
                splitter.trace(text.prefix(), &text.provenance(), text.clear());
                splitter.push(text.prefix(), true);
                splitter.incomplete |= text.known().is_none();
            }
            Part::Unquoted(text) if text.is("") => {}
            Part::Unquoted(text) => {
                let Some(separators) = separators else { return splitter.give_up() };
                if text.prefix().is_empty() {
                    return splitter.give_up();
                }
                let separators = &*set.get_or_insert_with(|| distinct(separators));
                // Other separators can delimit empty fields, by rules that are not worked out here.
                let is_hard = |c: char| separators.contains(&c) && !" \t\n".contains(c);
                let pieces: Vec<&str> = text.prefix().split(|c| separators.contains(&c)).collect();
                if text.prefix().contains(is_hard) && pieces.contains(&"") {
                    return splitter.give_up();
                }
                let mut provenance = text.provenance();
                for (index, piece) in pieces.into_iter().enumerate() {
                    if index > 0 {
                        splitter.end_field();
                        provenance = provenance.at_most(Trust::Fragment);
                    }
                    splitter.trace(piece, &provenance, 0);
                    if !piece.is_empty() {
                        splitter.push(piece, false);
                    }
                }
                if text.known().is_none() {
                    return splitter.give_up();
                }
            }
        }
    }
    splitter.end_field();
    splitter.fields
}
