//! A string of which all, the start, or nothing is known.

use std::sync::Arc;

/// Of a longer string only the start is kept.
const LONGEST: usize = 128 << 10;

/// An argument, or the value of a variable. It may be a secret, so there is no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub enum Text {
    /// The whole string.
    Known(Arc<str>),
    /// One string that starts like this.
    Starts(Arc<str>),
    /// As a variable it may be unset, and in a list it stands for any number of strings.
    Any,
}

impl Text {
    /// One string of which nothing is known.
    pub fn unknown() -> Self {
        Self::Starts("".into())
    }

    /// The value of the variable `name`, unless that names a secret. Where a script forgets its
    /// quotes, a piece of a value becomes a command, which a finding would show.
    pub fn of_variable(name: &str, value: Self) -> Self {
        const WORDS: [&str; 7] = ["APIKEY", "CREDENTIALS", "KEY", "PW", "PWD", "SECRET", "TOKEN"];
        let name = name.to_ascii_uppercase();
        let last = name.rsplit(['_', '-', '.']).next().unwrap_or_default();
        let is_secret = name != "PWD" && (WORDS.contains(&last) || last.contains("PASS"));
        if is_secret && value.is_empty() == Some(false) { Self::unknown() } else { value }
    }

    /// The string, if all of it is known.
    pub fn known(&self) -> Option<&str> {
        match self {
            Self::Known(text) => Some(text),
            _ => None,
        }
    }

    /// As much of the string as is known.
    pub(super) fn prefix(&self) -> &str {
        match self {
            Self::Known(text) | Self::Starts(text) => text,
            Self::Any => "",
        }
    }

    pub(super) fn is(&self, text: &str) -> bool {
        self.known() == Some(text)
    }

    pub(super) fn is_empty(&self) -> Option<bool> {
        self.equals(&Self::from(""))
    }

    pub(super) fn equals(&self, other: &Self) -> Option<bool> {
        let may_be_equal = match (self.known(), other.known()) {
            (Some(own), Some(other)) => return Some(own == other),
            (Some(own), None) => own.starts_with(other.prefix()),
            (None, Some(other)) => other.starts_with(self.prefix()),
            (None, None) => true,
        };
        if may_be_equal { None } else { Some(false) }
    }

    /// This string with `other` after it.
    #[must_use]
    pub fn followed_by(&self, other: &Self) -> Self {
        let Self::Known(own) = self else { return Self::Starts(self.prefix().into()) };
        if own.len() + other.prefix().len() > LONGEST {
            return Self::Starts(own.clone());
        }
        let both = [own, other.prefix()].concat().into();
        if other.known().is_some() { Self::Known(both) } else { Self::Starts(both) }
    }

    /// What is known of a string that is either this one or `other`.
    pub(super) fn join(&self, other: &Self) -> Self {
        if self == other {
            return self.clone();
        }
        if *self == Self::Any || *other == Self::Any {
            return Self::Any;
        }
        let pairs = self.prefix().chars().zip(other.prefix().chars());
        let common: String =
            pairs.take_while(|(own, other)| own == other).map(|pair| pair.0).collect();
        Self::Starts(common.into())
    }
}

impl From<&str> for Text {
    /// Bytes that were not UTF-8 have been replaced, so the string is known only up to them.
    fn from(text: &str) -> Self {
        match text.split_once(char::REPLACEMENT_CHARACTER) {
            Some((start, _)) => Self::Starts(start.into()),
            None => Self::Known(text.into()),
        }
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

/// What is known of a list that is either `left` or `right`.
pub(super) fn join_lists(left: &[Text], right: &[Text]) -> Vec<Text> {
    let mut joined: Vec<Text> =
        left.iter().zip(right).map(|(left, right)| left.join(right)).collect();
    if let Some(first_any) = joined.iter().position(|text| *text == Text::Any) {
        if left != right {
            joined.truncate(first_any + 1);
        }
    } else if left.len() != right.len() {
        joined.push(Text::Any);
    }
    joined
}

/// The strings with `separator` between them.
pub(super) fn concatenate(texts: &[Text], separator: &str) -> Text {
    let mut all = String::new();
    for (index, text) in texts.iter().enumerate() {
        if *text == Text::Any || all.len() > LONGEST {
            return Text::Starts(all.into());
        }
        if index > 0 {
            all.push_str(separator);
        }
        all.push_str(text.prefix());
        if text.known().is_none() {
            return Text::Starts(all.into());
        }
    }
    Text::Known(all.into())
}
