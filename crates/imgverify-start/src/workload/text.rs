//! A string of which all, the start, or nothing is known.

use std::{
    hash::{Hash, Hasher},
    ops::Deref,
    sync::Arc,
};

use super::provenance::{Place, Provenance, Trust};

/// Of a longer string only the start is kept.
const LONGEST: usize = 128 << 10;

/// A string, and where it came from. Only the string counts when two are compared.
#[derive(Clone)]
pub struct Traced(Arc<Trace>);

/// Behind a pointer, as deep recursion keeps many texts on the stack.
struct Trace {
    text: Arc<str>,
    /// That of its least trusted part.
    provenance: Provenance,
    /// How many bytes come before the first part that is a secret or a fragment, if it has one.
    clear: usize,
}

impl Traced {
    pub(crate) fn new(text: &str, provenance: Provenance) -> Self {
        Self::of(text.into(), provenance, 0)
    }

    fn of(text: Arc<str>, provenance: Provenance, clear: usize) -> Self {
        Self(Arc::new(Trace { text, provenance, clear }))
    }

    pub(crate) fn provenance(&self) -> &Provenance {
        &self.0.provenance
    }

    /// How many bytes at its start hold no secret and no fragment.
    pub(crate) fn clear(&self) -> usize {
        if self.provenance().trust < Trust::Operand { self.0.clear } else { self.len() }
    }

    /// The same word in the place of a command.
    pub(crate) fn as_command(&self) -> Self {
        Self::of(self.0.text.clone(), self.provenance().as_command(), self.0.clear)
    }
}

impl Deref for Traced {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0.text
    }
}

impl PartialEq for Traced {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.text, &other.0.text) || **self == **other
    }
}

impl Eq for Traced {}

/// Unlike a comparison, the hash tells two sources apart, as a finding would.
impl Hash for Traced {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&**self, self.provenance(), self.clear()).hash(state);
    }
}

impl From<&str> for Traced {
    fn from(text: &str) -> Self {
        Self::new(text, Provenance::default())
    }
}

/// An argument, or the value of a variable. It may be a secret, so there is no `Debug`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Text {
    /// The whole string.
    Known(Traced),
    /// One string that starts like this.
    Starts(Traced),
    /// As a variable it may be unset, and in a list it stands for any number of strings.
    Any,
}

impl Text {
    /// One string of which nothing is known.
    pub fn unknown() -> Self {
        Self::Starts("".into())
    }

    /// This string as the value of the environment variable `name`. A report shows `$name` for
    /// any word that is made of it.
    #[must_use]
    pub fn of_variable(&self, name: &str) -> Self {
        self.with(Provenance::new(Place::Variable(name.into()), Trust::Secret), 0)
    }

    /// The cost, in bytes, of copying it or comparing it.
    pub(crate) fn weight(&self) -> usize {
        8 + self.prefix().len() / 16
    }

    pub(crate) fn traced(&self) -> Option<&Traced> {
        match self {
            Self::Known(text) | Self::Starts(text) => Some(text),
            Self::Any => None,
        }
    }

    pub(crate) fn provenance(&self) -> Provenance {
        self.traced().map(|text| text.provenance().clone()).unwrap_or_default()
    }

    pub(crate) fn clear(&self) -> usize {
        self.traced().map_or(0, Traced::clear)
    }

    /// The same string from another source, of which `clear` bytes are no secret or fragment.
    pub(crate) fn with(&self, provenance: Provenance, clear: usize) -> Self {
        match self {
            Self::Known(own) => Self::Known(Traced::of(own.0.text.clone(), provenance, clear)),
            Self::Starts(own) => Self::Starts(Traced::of(own.0.text.clone(), provenance, clear)),
            Self::Any => Self::Any,
        }
    }

    /// The same word in the place of a command.
    pub(crate) fn as_command(&self) -> Self {
        self.with(self.provenance().as_command(), self.clear())
    }

    /// `part` of this string, which is known as far as this is.
    pub(crate) fn part(&self, part: &str) -> Self {
        let part = Traced::new(part, self.provenance());
        if self.known().is_some() { Self::Known(part) } else { Self::Starts(part) }
    }

    /// A known string that was cut out of this one, or worked out from it.
    pub(crate) fn derive(&self, derived: &str) -> Self {
        let mut provenance = self.provenance();
        if provenance.place != Place::Nowhere && derived != self.prefix() {
            provenance = provenance.at_most(Trust::Fragment);
        }
        Self::from(derived).with(provenance, 0)
    }

    /// The string, if all of it is known.
    pub fn known(&self) -> Option<&str> {
        match self {
            Self::Known(text) => Some(&**text),
            _ => None,
        }
    }

    /// As much of the string as is known.
    pub(crate) fn prefix(&self) -> &str {
        self.traced().map_or("", |text| text)
    }

    pub(crate) fn is(&self, text: &str) -> bool {
        self.known() == Some(text)
    }

    pub(crate) fn is_empty(&self) -> Option<bool> {
        self.equals(&Self::from(""))
    }

    pub(crate) fn equals(&self, other: &Self) -> Option<bool> {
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
        let Some(own) = self.traced() else { return Self::unknown() };
        if self.known().is_none() || own.len() + other.prefix().len() > LONGEST {
            return Self::Starts(own.clone());
        }
        concatenate([self, other], "")
    }

    /// What is known of a string that is either this one or `other`.
    pub(crate) fn join(&self, other: &Self) -> Self {
        if self == other {
            return self.clone();
        }
        if *self == Self::Any || *other == Self::Any {
            return Self::Any;
        }
        let (own, theirs) = (self.prefix(), other.prefix());
        let length =
            own.bytes().zip(theirs.bytes()).take_while(|(own, theirs)| own == theirs).count();
        let common = &own[..own.floor_char_boundary(length)];
        Self::Starts(Traced::new(common, self.provenance().least(&other.provenance())))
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

/// The cost, in bytes, of copying a list or comparing it.
pub(crate) fn weight(texts: &[Text]) -> usize {
    texts.iter().map(Text::weight).sum()
}

/// What is known of a list that is either `left` or `right`.
pub(crate) fn join_lists(left: &[Text], right: &[Text]) -> Vec<Text> {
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
pub fn concatenate<'t>(texts: impl IntoIterator<Item = &'t Text>, separator: &str) -> Text {
    let (mut all, mut provenance, mut clear) = (String::new(), Provenance::default(), 0);
    let mut is_known = true;
    for (index, text) in texts.into_iter().enumerate() {
        is_known = *text != Text::Any && all.len() <= LONGEST;
        if !is_known {
            break;
        }
        if index > 0 {
            all.push_str(separator);
        }
        if !text.prefix().is_empty() {
            if provenance.trust >= Trust::Operand {
                clear = all.len() + text.clear();
            }
            provenance = provenance.least(&text.provenance());
        }
        all.push_str(text.prefix());
        is_known = text.known().is_some();
        if !is_known {
            break;
        }
    }
    let all = Traced::of(all.into(), provenance, clear);
    if is_known { Text::Known(all) } else { Text::Starts(all) }
}
