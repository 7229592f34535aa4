//! Tells image references from other values, outside a container's own `image`.
//!
//! `redis:6379` and `user:password` are valid image names, and a finding prints what is taken for
//! an image. So the less a value's name says, the more its form must say.

mod form;
mod hint;
mod parts;
#[cfg(test)]
mod tests;

use self::form::Form;
pub use self::{hint::Hint, parts::in_parts};
use super::template;

/// An image that a value names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Named {
    /// A normalised name, with its tag or digest.
    Exact(String),
    /// A repository whose tag the operator chooses.
    AnyTag(String),
}

impl Named {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Exact(name) | Self::AnyTag(name) => name,
        }
    }
}

/// The image that `value` names as a whole, if its name gives `hint`.
pub fn in_value(hint: Hint, value: &str) -> Option<Named> {
    let form = Form::of(value.trim())?;
    let is_image = match hint {
        Hint::Excluded => false,
        Hint::Container => return Some(form.exact()),
        Hint::Image => form.is_pinned() || form.could_be_repository(),
        Hint::Related => (form.is_pinned() && form.has_path()) || form.has_version(),
        Hint::Nothing => form.is_unmistakable(),
    };
    is_image.then(|| form.named())
}

/// The pinned images in a command line, a list or a config file, each with its line from 0.
/// `hint` is that of the whole text.
pub fn in_text(hint: Hint, text: &str) -> Vec<(u64, Named)> {
    let mut found = Vec::new();
    if hint == Hint::Excluded {
        return found;
    }
    // Among other words, `a:b` could be anything.
    let usual = if hint == Hint::Nothing { Hint::Nothing } else { Hint::Related };
    let mut hint = usual;
    for (number, line) in (0..).zip(text.lines()) {
        if line.trim_start().starts_with('#') {
            continue;
        }
        let mut previous = "";
        for word in line.split(|c: char| c.is_whitespace() || "\"',;".contains(c)) {
            match word {
                // A backslash continues a command on the next line.
                "" | "\\" => {}
                "=" | ":" => hint = Hint::of(previous),
                _ => {
                    if let Some(named @ Named::Exact(_)) = in_word(hint, word) {
                        found.push((number, named));
                    }
                    hint = Hint::of_flag_or_key(word).unwrap_or(usual);
                    previous = word;
                }
            }
        }
        if !line.ends_with('\\') {
            hint = usual;
        }
    }
    found
}

/// Whether `text` is a placeholder where an image belongs, by itself or as `--image=VALUE`.
pub fn is_placeholder_for_image(hint: Hint, text: &str) -> bool {
    let (hint, value) = match text.split_once('=') {
        Some((flag, value)) if flag.starts_with('-') && !flag.contains(' ') => {
            (Hint::of(flag), value)
        }
        _ => (hint, text),
    };
    let is_other_text = value.contains('\n') || value.contains("://");
    hint == Hint::Image && !is_other_text && template::has_placeholder(value)
}

/// The image in `VALUE` or `NAME=VALUE`.
pub fn in_word(hint: Hint, word: &str) -> Option<Named> {
    if word.contains("://") {
        return None;
    }
    let Some((names, value)) = word.rsplit_once('=') else { return in_value(hint, word) };
    // In --set=a.image=VALUE the nearest name counts, and in --images=a=VALUE the one before.
    for name in names.rsplit('=') {
        if Hint::of(name) != Hint::Nothing {
            return in_value(Hint::of(name), value);
        }
    }
    match hint {
        Hint::Container | Hint::Image => in_value(Hint::Related, value),
        _ => in_value(hint, value),
    }
}
