//! The patterns of `case` and of file names.

use crate::workload::text::Text;

/// This many comparisons count as a step of the budget.
const COMPARISONS_PER_STEP: usize = 512;

#[derive(PartialEq, Eq)]
enum Element {
    Literal(char),
    /// `*`.
    Any,
    /// `?` or a bracket expression, as a set of ASCII characters.
    OneOf(u128),
}

pub(super) struct Pattern(Vec<Element>);

fn set_of(belongs: impl Fn(&u8) -> bool) -> u128 {
    (0..128u8).filter(belongs).fold(0, |set, byte| set | 1 << byte)
}

/// The set of the bracket expression at the start of `text`, which follows its `[`, and the rest.
fn bracket(text: &str) -> Option<(u128, &str)> {
    // Shells differ on `[^...]`.
    if text.starts_with('^') {
        return None;
    }
    let (negated, mut rest) = text.strip_prefix('!').map_or((false, text), |rest| (true, rest));
    let mut set = 0;
    loop {
        if let Some(class) = rest.strip_prefix("[:") {
            let (name, after) = class.split_once(":]")?;
            set |= match name {
                "digit" => set_of(u8::is_ascii_digit),
                "alpha" => set_of(u8::is_ascii_alphabetic),
                "alnum" => set_of(u8::is_ascii_alphanumeric),
                "space" => set_of(|byte| byte.is_ascii_whitespace() || *byte == 11),
                _ => return None,
            };
            rest = after;
            continue;
        }
        let length = match *rest.as_bytes() {
            [b']', ..] if set != 0 => return Some((if negated { !set } else { set }, &rest[1..])),
            [b'\\', byte, ..] if byte.is_ascii() => {
                set |= 1 << byte;
                2
            }
            [low, b'-', high, ..] if high != b']' => {
                if !low.is_ascii_alphanumeric() || !high.is_ascii_alphanumeric() || low > high {
                    return None;
                }
                set |= set_of(|byte| (low..=high).contains(byte));
                3
            }
            [byte, ..] if byte.is_ascii() => {
                set |= 1 << byte;
                1
            }
            _ => return None,
        };
        rest = &rest[length..];
    }
}

impl Pattern {
    /// `None` for what shells may read in different ways, such as the extended patterns of bash.
    pub(super) fn parse(mut text: &str) -> Option<Self> {
        let mut elements = Vec::new();
        while let Some(first) = text.chars().next() {
            text = &text[first.len_utf8()..];
            elements.push(match first {
                '*' => Element::Any,
                '?' => Element::OneOf(u128::MAX),
                '(' => return None,
                '[' if text.contains(']') => {
                    let (set, rest) = bracket(text)?;
                    text = rest;
                    Element::OneOf(set)
                }
                '\\' => {
                    let escaped = text.chars().next()?;
                    text = &text[escaped.len_utf8()..];
                    Element::Literal(escaped)
                }
                _ => Element::Literal(first),
            });
            if elements.len() > 1024 {
                return None;
            }
        }
        Some(Self(elements))
    }

    /// `None` if it has a set of characters.
    pub(super) fn in_lower_case(&self) -> Option<Self> {
        let lower = |element: &Element| match element {
            Element::Literal(c) if c.is_ascii() => Some(Element::Literal(c.to_ascii_lowercase())),
            Element::Any => Some(Element::Any),
            _ => None,
        };
        self.0.iter().map(lower).collect::<Option<_>>().map(Self)
    }

    /// The characters before the first wildcard.
    pub(super) fn start(&self) -> String {
        self.0
            .iter()
            .map_while(|element| if let Element::Literal(c) = element { Some(*c) } else { None })
            .collect()
    }

    pub(super) fn as_literal(&self) -> Option<String> {
        self.0.iter().all(|element| matches!(element, Element::Literal(_))).then(|| self.start())
    }

    /// The steps that one match of `text` may take.
    pub(super) fn cost(&self, text: &str) -> usize {
        self.0.len() * text.len() / COMPARISONS_PER_STEP
    }

    /// The steps that a match of every prefix or suffix of `text` may take.
    pub(super) fn cost_of_search(&self, text: &str) -> usize {
        (self.0.len() * text.len()).saturating_mul(text.len()) / COMPARISONS_PER_STEP
    }

    pub(super) fn matches_text(&self, text: &Text) -> Option<bool> {
        let prefix = text.prefix();
        // How many bytes are one character depends on the locale.
        if !prefix.is_ascii() && self.0.iter().any(|element| matches!(element, Element::OneOf(_))) {
            return None;
        }
        if text.known().is_some() {
            return Some(self.matches(prefix));
        }
        if self.0.last() == Some(&Element::Any) && self.matches(prefix) {
            return Some(true);
        }
        let start = self.start();
        if start.starts_with(prefix) || prefix.starts_with(&start) { None } else { Some(false) }
    }

    pub(super) fn matches(&self, text: &str) -> bool {
        let (mut elements, mut rest) = (&self.0[..], text);
        // Where to go on if the last `*` must take one more character.
        let mut retry: Option<(&[Element], &str)> = None;
        while let Some(next) = rest.chars().next() {
            let fits = match elements.first() {
                Some(Element::Any) => {
                    elements = &elements[1..];
                    retry = Some((elements, rest));
                    continue;
                }
                Some(Element::Literal(c)) => *c == next,
                Some(Element::OneOf(set)) => next.is_ascii() && set >> u32::from(next) & 1 == 1,
                None => false,
            };
            if fits {
                (elements, rest) = (&elements[1..], &rest[next.len_utf8()..]);
                continue;
            }
            let Some((after_star, taken_from)) = retry else { return false };
            let mut remaining = taken_from.chars();
            remaining.next();
            (elements, rest) = (after_star, remaining.as_str());
            retry = Some((elements, rest));
        }
        elements.iter().all(|element| *element == Element::Any)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_a_shell() {
        for (pattern, text, matches) in [
            ("*", "", true),
            ("a*b*c", "aXbXbc", true),
            ("a*b", "aXbX", false),
            ("-?", "-h", true),
            ("\\*", "a", false),
            ("[!0-9]*", "1a", false),
            ("[[:digit:]x]", "x", true),
            ("[]]", "]", true),
            ("[", "[", true),
        ] {
            assert_eq!(
                Pattern::parse(pattern).unwrap().matches(text),
                matches,
                "{pattern} on {text}"
            );
        }
        assert!(Pattern::parse("@(a|b)").is_none());
    }

    #[test]
    fn the_start_of_a_string_decides_only_what_it_can() {
        let starts = |pattern, text: &str| {
            Pattern::parse(pattern).unwrap().matches_text(&Text::Starts(text.into()))
        };
        assert_eq!(starts("--*", "--key="), Some(true));
        assert_eq!(starts("run", "--key="), Some(false));
        assert_eq!(starts("*.conf", "--key="), None);
        assert_eq!(starts("--key=a", "--key="), None);
    }
}
