//! Splits the options of a command from its operands, as getopt does.

use crate::workload::text::Text;

/// A wrapper with more options than this is not followed.
const MOST: usize = 256;

/// The options that a program takes, each with its dashes and parted by spaces.
#[derive(Clone, Copy)]
pub(crate) struct Syntax {
    pub(crate) flags: &'static str,
    pub(crate) with_value: &'static str,
}

/// An option, and its value if it takes one.
pub(crate) type Given = (&'static str, Text);

fn find(list: &'static str, option: &str) -> Option<&'static str> {
    list.split(' ').find(|known| *known == option)
}

impl Syntax {
    /// The options before the first operand, and the rest. `None` if an option is not known.
    pub(crate) fn split(self, mut arguments: &[Text]) -> Option<(Vec<Given>, &[Text])> {
        let mut given = Vec::new();
        while let Some((argument, rest)) = arguments.split_first() {
            let word = argument.prefix();
            if argument.is("--") {
                return Some((given, rest));
            }
            if !word.starts_with('-') || argument.is("-") {
                break;
            }
            let pending = if word.starts_with("--") {
                self.long_option(argument, &mut given)?
            } else {
                self.short_options(argument.known()?, &mut given)?
            };
            arguments = rest;
            if let Some(option) = pending {
                let (value, rest) = arguments.split_first()?;
                if *value == Text::Any {
                    return None;
                }
                given.push((option, value.clone()));
                arguments = rest;
            }
        }
        Some((given, arguments))
    }

    /// Reads one argument, and gives the option whose value is the next.
    fn long_option(self, argument: &Text, given: &mut Vec<Given>) -> Option<Option<&'static str>> {
        if let Some((name, value)) = argument.prefix().split_once('=') {
            let value = argument.part(value);
            given.push((find(self.with_value, name).or(find(self.flags, name))?, value));
        } else if let Some(flag) = find(self.flags, argument.known()?) {
            given.push((flag, "".into()));
        } else {
            return Some(Some(find(self.with_value, argument.known()?)?));
        }
        Some(None)
    }

    /// Reads one argument, and gives the option whose value is the next.
    fn short_options(self, word: &str, given: &mut Vec<Given>) -> Option<Option<&'static str>> {
        for (at, letter) in word.char_indices().skip(1) {
            if given.len() > MOST {
                return None;
            }
            let (name, rest) = (format!("-{letter}"), &word[at + letter.len_utf8()..]);
            if let Some(flag) = find(self.flags, &name) {
                given.push((flag, "".into()));
                continue;
            }
            let option = find(self.with_value, &name)?;
            if rest.is_empty() {
                return Some(Some(option));
            }
            given.push((option, rest.into()));
            break;
        }
        Some(None)
    }
}
