//! Tells image references from other values, outside a container's own `image`.
//!
//! `redis:6379` and `user:password` are valid image names, and a finding prints what is taken for
//! an image. So the less a value's name says, the more its form must say.

mod form;
mod hint;
mod parts;
pub mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use self::form::Form;
pub use self::{
    hint::Hint,
    parts::{Joined, Parts, Shared},
};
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

/// What else an operator may make of a name. Only its code tells, so either image will do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Otherwise {
    /// It may leave the registry out that seems to belong to the name.
    As(Named),
    /// It may put the name, which is one word, under a registry that the manifests do not show.
    AtAnyRegistry,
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
pub fn in_text(hint: Hint, text: &str, shared: Option<&Shared>) -> Vec<Joined> {
    let mut whole = whole_in_text(hint, text);
    let mut found = Vec::new();
    for section in settings::in_text(text) {
        for joined in Parts::of(section, hint).join(shared) {
            // Among other words, a name in one piece counts only by the stricter rule.
            let mut is_image = joined.positions.len() > 1;
            is_image |= whole.remove(&(joined.line, joined.image.clone()));
            if let Some(Otherwise::As(alone)) = &joined.otherwise {
                is_image |= whole.remove(&(joined.line, alone.clone()));
            }
            if is_image && matches!(joined.image, Named::Exact(_)) {
                found.push(joined);
            }
        }
    }
    found.extend(whole.into_iter().map(|(line, image)| Joined::whole(image, line)));
    found
}

fn whole_in_text(hint: Hint, text: &str) -> BTreeSet<(u64, Named)> {
    let mut found = BTreeSet::new();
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
                        found.insert((number, named));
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
