//! The expansion of parameters, such as `$1` and `${name:-default}`.

use brush_parser::word::{
    Parameter, ParameterExpr, ParameterTestType, SpecialParameter, SubstringMatchKind,
};

use super::{
    fields::{self, Part},
    interpreter::{Abort, Dialect, Shell, UNDECIDED},
    state::{Setting, State},
};
use crate::{
    container::process::Status,
    workload::{
        environment::Value,
        provenance::{Place, Provenance, Trust},
        text::{self, Text},
    },
};

/// What a parameter holds.
enum Contents {
    /// `None` if it is unset.
    One(Option<Text>),
    /// The items of `$@`, or with `joined` those of `$*`.
    Many { items: Vec<Text>, joined: bool },
}

impl Contents {
    /// Whether it passes the test of `${name-word}` or `${name:-word}`, if that is known.
    fn is_set(&self, test: &ParameterTestType) -> Option<bool> {
        let text = match self {
            Self::One(None) => return Some(false),
            Self::One(Some(text)) => text.clone(),
            // Shells differ on whether `$@` is set when there is no argument.
            Self::Many { items, .. }
                if items.is_empty() && matches!(test, ParameterTestType::Unset) =>
            {
                return None;
            }
            Self::Many { items, .. } if items.first() == Some(&Text::Any) => return None,
            Self::Many { items, .. } => text::concatenate(items, " "),
        };
        match test {
            _ if text == Text::Any => None,
            ParameterTestType::Unset => Some(true),
            ParameterTestType::UnsetOrNull => text.is_empty().map(|empty| !empty),
        }
    }
}

fn item(items: &[Text], index: usize) -> Option<Text> {
    if items.iter().take(index.saturating_add(1)).any(|item| *item == Text::Any) {
        return Some(Text::Any);
    }
    items.get(index).cloned()
}

fn count(items: &[Text]) -> Text {
    if items.contains(&Text::Any) { Text::unknown() } else { items.len().to_string().into() }
}

fn one(text: Text, quoted: bool) -> Vec<Part> {
    let text = if text == Text::Any { Text::unknown() } else { text };
    vec![Part::expanded(text, quoted)]
}

impl Shell<'_, '_> {
    pub(super) fn expand_parameter(
        &mut self,
        expression: &ParameterExpr,
        quoted: bool,
        state: &mut State,
    ) -> Result<Vec<Part>, Abort> {
        use ParameterExpr as Expr;
        self.check_expansion(expression)?;
        let text = match expression {
            Expr::Parameter { parameter, indirect } => {
                let contents = self.required(parameter, *indirect, state)?;
                return Ok(self.parts_of(contents, quoted, state));
            }
            Expr::UseDefaultValues { parameter, indirect, test_type, default_value } => {
                let contents = self.contents(parameter, *indirect, state)?;
                let word = default_value.as_deref();
                return match contents.is_set(test_type) {
                    Some(true) => Ok(self.parts_of(contents, quoted, state)),
                    Some(false) => self.expand_operand(word, quoted, state),
                    None => self.maybe_expand_operand(&contents, word, quoted, state),
                };
            }
            Expr::UseAlternativeValue { parameter, indirect, test_type, alternative_value } => {
                let contents = self.contents(parameter, *indirect, state)?;
                let word = alternative_value.as_deref();
                return match contents.is_set(test_type) {
                    Some(true) => self.expand_operand(word, quoted, state),
                    Some(false) => Ok(one("".into(), quoted)),
                    None => self.maybe_expand_operand(&contents, word, quoted, state),
                };
            }
            Expr::AssignDefaultValues {
                parameter: parameter @ Parameter::Named(name),
                indirect: false,
                test_type,
                default_value,
            } => {
                let contents = self.contents(parameter, false, state)?;
                let is_set = contents.is_set(test_type);
                if is_set == Some(true) {
                    return Ok(self.parts_of(contents, quoted, state));
                }
                let default =
                    fields::join(&self.expand_operand(default_value.as_deref(), quoted, state)?);
                let text = if is_set.is_some() { default } else { Text::unknown() };
                self.assign(state, name, Value::Scalar(text.clone()))?;
                text
            }
            Expr::AssignDefaultValues { .. } => return Err(UNDECIDED),
            Expr::IndicateErrorIfNullOrUnset { parameter, indirect, test_type, .. } => {
                let contents = self.contents(parameter, *indirect, state)?;
                if contents.is_set(test_type) == Some(false) {
                    return Err(Abort::Exit);
                }
                return Ok(self.parts_of(contents, quoted, state));
            }
            Expr::ParameterLength { parameter, indirect } => {
                match self.required(parameter, *indirect, state)? {
                    Contents::Many { items, .. } if self.is_bash() => count(&items),
                    Contents::One(None) => "0".into(),
                    Contents::One(Some(Text::Known(text))) if text.is_ascii() => {
                        text.len().to_string().into()
                    }
                    _ => Text::unknown(),
                }
            }
            Expr::RemoveSmallestPrefixPattern { parameter, indirect, pattern }
            | Expr::RemoveLargestPrefixPattern { parameter, indirect, pattern }
            | Expr::RemoveSmallestSuffixPattern { parameter, indirect, pattern }
            | Expr::RemoveLargestSuffixPattern { parameter, indirect, pattern } => {
                let Contents::One(text) = self.required(parameter, *indirect, state)? else {
                    return Ok(vec![Part::Unquoted(Text::Any)]);
                };
                let text = text.unwrap_or_else(|| "".into());
                self.remove(expression, &text, pattern.as_deref().unwrap_or_default(), state)?
            }
            Expr::Substring { parameter, indirect, offset, length } => {
                let contents = self.required(parameter, *indirect, state)?;
                let offset = self.arithmetic(&offset.value, state)?;
                let length = match length {
                    Some(length) => self.arithmetic(&length.value, state)?,
                    None => Some(i64::MAX),
                };
                let is_positional = matches!(parameter, Parameter::Special(_));
                return Ok(self.slice(contents, is_positional, offset.zip(length), quoted, state));
            }
            Expr::ReplaceSubstring { parameter, indirect, pattern, replacement, match_kind } => {
                let Contents::One(text) = self.required(parameter, *indirect, state)? else {
                    return Ok(vec![Part::Unquoted(Text::Any)]);
                };
                let text = text.unwrap_or_else(|| "".into());
                let replacement = replacement.as_deref().unwrap_or_default();
                self.replace(&text, pattern, replacement, match_kind, state)?
            }
            Expr::UppercasePattern { parameter, indirect, pattern }
            | Expr::LowercasePattern { parameter, indirect, pattern }
                if pattern.as_deref().unwrap_or_default().is_empty() =>
            {
                self.change_case(expression, parameter, *indirect, state)?
            }
            _ => return Ok(vec![Part::Unquoted(Text::Any)]),
        };
        Ok(one(text, quoted))
    }

    fn contents(
        &mut self,
        parameter: &Parameter,
        indirect: bool,
        state: &mut State,
    ) -> Result<Contents, Abort> {
        self.check_parameter(parameter, indirect)?;
        if matches!(parameter, Parameter::Positional(_) | Parameter::Special(_)) {
            self.spend_bytes(text::weight(&state.arguments) / 2 + self.name.weight())?;
        }
        let text = match parameter {
            Parameter::Named(name) => self.value_of(name, state).text(),
            Parameter::Positional(number) => {
                item(&state.arguments, (*number as usize).saturating_sub(1))
            }
            Parameter::NamedWithIndex { name, index } => {
                self.require_bash()?;
                let value = self.value_of(name, state);
                let index = if value == Value::ANY { None } else { self.arithmetic(index, state)? };
                index
                    .and_then(|index| usize::try_from(index).ok())
                    .map_or(Some(Text::Any), |index| item(&value.items(), index))
            }
            Parameter::NamedWithAllIndices { name, concatenate } if !indirect => {
                self.require_bash()?;
                let items = self.value_of(name, state).items();
                return Ok(Contents::Many { items, joined: *concatenate });
            }
            Parameter::Special(SpecialParameter::AllPositionalParameters { concatenate })
                if !indirect =>
            {
                let items = state.arguments.to_vec();
                return Ok(Contents::Many { items, joined: *concatenate });
            }
            Parameter::Special(SpecialParameter::PositionalParameterCount) => {
                Some(count(&state.arguments))
            }
            Parameter::Special(SpecialParameter::ShellName) => Some(self.name.clone()),
            Parameter::Special(SpecialParameter::LastExitStatus) if self.substituted.is_none() => {
                state.saved_fault.clone_from(&state.fault);
                let text: Text = match state.status {
                    Status::Success => "0".into(),
                    Status::Failure(Some(code)) => code.to_string().into(),
                    _ => Text::unknown(),
                };
                Some(text.with(Provenance::new(Place::Status, Trust::Operand), 0))
            }
            _ => Some(Text::Any),
        };
        if !indirect {
            return Ok(Contents::One(text));
        }
        self.require_bash()?;
        let name = text.as_ref().and_then(Text::known).unwrap_or_default();
        let is_plain =
            name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') && !name.contains('[');
        if !is_plain {
            return Ok(Contents::Many { items: vec![Text::Any], joined: false });
        }
        Ok(Contents::One(self.value_of(name, state).text()))
    }

    /// The contents of a parameter that `set -u` requires to be set.
    fn required(
        &mut self,
        parameter: &Parameter,
        indirect: bool,
        state: &mut State,
    ) -> Result<Contents, Abort> {
        match self.contents(parameter, indirect, state)? {
            Contents::One(None) if state.options.nounset == Setting::On => Err(Abort::Exit),
            contents => Ok(contents),
        }
    }

    fn parts_of(&self, contents: Contents, quoted: bool, state: &State) -> Vec<Part> {
        let (items, joined) = match contents {
            Contents::One(text) => return one(text.unwrap_or_else(|| "".into()), quoted),
            Contents::Many { items, joined } => (items, joined),
        };
        let separators = state.process.environment.get("IFS").unwrap_or_else(|| " ".into());
        if joined && quoted {
            let separator = separators.known().map(|all| all.get(..1).unwrap_or_default());
            let text = separator.map(|separator| text::concatenate(&items, separator));
            return one(text.unwrap_or_else(Text::unknown), true);
        }
        // In an assignment, shells differ in what they put between the items.
        if items.len() > 1 && !quoted && !separators.prefix().starts_with(' ') {
            return vec![Part::Unquoted(Text::Any)];
        }
        let mut parts = Vec::new();
        for (index, item) in items.into_iter().enumerate() {
            if index > 0 {
                parts.push(Part::Boundary);
            }
            parts.push(Part::expanded(item, quoted));
        }
        parts
    }

    /// The word after an operator such as `:-`.
    fn expand_operand(
        &mut self,
        word: Option<&str>,
        quoted: bool,
        state: &mut State,
    ) -> Result<Vec<Part>, Abort> {
        let word = word.unwrap_or_default();
        let parts = self.expand(word, quoted, state)?;
        // Inside double quotes, these have other rules than the parser applies.
        if word.starts_with('~') || (quoted && word.contains(['\'', '\\'])) {
            return Ok(one(Text::unknown(), quoted));
        }
        let as_result =
            |part| if let Part::Literal(text) = part { Part::Unquoted(text.into()) } else { part };
        Ok(parts.into_iter().map(as_result).collect())
    }

    /// As [`Self::expand_operand`], where it is not known whether the word is used.
    fn maybe_expand_operand(
        &mut self,
        contents: &Contents,
        word: Option<&str>,
        quoted: bool,
        state: &mut State,
    ) -> Result<Vec<Part>, Abort> {
        self.spend_bytes(state.weight())?;
        let mut other = state.clone();
        let expanded = self.expand_operand(word, quoted, &mut other);
        if let Err(Abort::Undecided(end)) = expanded {
            return Err(Abort::Undecided(end));
        }
        state.absorb(other);
        if self.substituted.is_some() {
            self.substituted = Some((Status::Unknown, None));
        }
        let may_be_many = matches!(contents, Contents::Many { .. })
            || word.is_some_and(|word| word.contains('@'));
        Ok(if may_be_many { vec![Part::Unquoted(Text::Any)] } else { one(Text::unknown(), quoted) })
    }

    /// `${name#pattern}` and its like.
    fn remove(
        &mut self,
        expression: &ParameterExpr,
        text: &Text,
        pattern: &str,
        state: &mut State,
    ) -> Result<Text, Abort> {
        let whole = text;
        let (Some(pattern), Some(text)) = (self.expand_pattern(pattern, state)?, text.known())
        else {
            return Ok(Text::unknown());
        };
        if !text.is_ascii() {
            return Ok(Text::unknown());
        }
        self.spend(pattern.cost_of_search(text))?;
        self.spend_bytes(4 * text.len())?;
        let mut cuts = 0..=text.len();
        let is_prefix = |cut: &usize| pattern.matches(&text[..*cut]);
        let is_suffix = |cut: &usize| pattern.matches(&text[*cut..]);
        let rest = match expression {
            ParameterExpr::RemoveSmallestPrefixPattern { .. } => {
                cuts.find(is_prefix).map(|cut| &text[cut..])
            }
            ParameterExpr::RemoveLargestPrefixPattern { .. } => {
                cuts.rfind(is_prefix).map(|cut| &text[cut..])
            }
            ParameterExpr::RemoveSmallestSuffixPattern { .. } => {
                cuts.rfind(is_suffix).map(|cut| &text[..cut])
            }
            _ => cuts.find(is_suffix).map(|cut| &text[..cut]),
        };
        Ok(whole.derive(rest.unwrap_or(text)))
    }

    /// `${name:offset:length}`, where neither number is negative.
    fn slice(
        &self,
        contents: Contents,
        is_positional: bool,
        range: Option<(i64, i64)>,
        quoted: bool,
        state: &State,
    ) -> Vec<Part> {
        let range = range.and_then(|(offset, length)| {
            usize::try_from(offset).ok().zip(usize::try_from(length).ok())
        });
        match (contents, range) {
            (Contents::One(None), _) => one("".into(), quoted),
            (Contents::One(Some(text)), Some((offset, length)))
                if text.prefix().is_ascii() && self.dialect != Dialect::Posix =>
            {
                let part: String = text.prefix().chars().skip(offset).take(length).collect();
                let is_whole = text.known().is_some() || part.len() == length;
                one(if is_whole { text.derive(&part) } else { Text::unknown() }, quoted)
            }
            (Contents::One(_), _) => one(Text::unknown(), quoted),
            (Contents::Many { mut items, joined }, Some((offset, length)))
                if self.is_bash() && !items.contains(&Text::Any) =>
            {
                if is_positional {
                    items.insert(0, self.name.clone());
                }
                let items = items.into_iter().skip(offset).take(length).collect();
                self.parts_of(Contents::Many { items, joined }, quoted, state)
            }
            (Contents::Many { .. }, _) => vec![Part::Unquoted(Text::Any)],
        }
    }

    /// `${name/pattern/replacement}`, where the pattern has no wildcard.
    fn replace(
        &mut self,
        text: &Text,
        pattern: &str,
        replacement: &str,
        kind: &SubstringMatchKind,
        state: &mut State,
    ) -> Result<Text, Abort> {
        let old = self.expand_pattern(pattern, state)?.and_then(|pattern| pattern.as_literal());
        let new = self.expand_text(replacement, state)?;
        let is_plain = |new: &&str| !new.contains('&') && !replacement.contains(['\\', '\'']);
        let sources = text.with(text.provenance().least(&new.provenance()), 0);
        let (Some(text), Some(old), Some(new)) = (text.known(), old, new.known().filter(is_plain))
        else {
            return Ok(Text::unknown());
        };
        self.spend_bytes(text.len() + text.len() * new.len() / 16)?;
        Ok(match kind {
            _ if old.is_empty() => Text::unknown(),
            SubstringMatchKind::FirstOccurrence => sources.derive(&text.replacen(&old, new, 1)),
            SubstringMatchKind::Anywhere if text.len() * new.len() < 1 << 17 => {
                sources.derive(&text.replace(&old, new))
            }
            _ => Text::unknown(),
        })
    }

    /// `${name^^}` and `${name,,}`.
    fn change_case(
        &mut self,
        expression: &ParameterExpr,
        parameter: &Parameter,
        indirect: bool,
        state: &mut State,
    ) -> Result<Text, Abort> {
        self.require_bash()?;
        let to_upper = matches!(expression, ParameterExpr::UppercasePattern { .. });
        Ok(match self.required(parameter, indirect, state)? {
            Contents::One(None) => "".into(),
            Contents::One(Some(text)) if text.known().is_some_and(str::is_ascii) => {
                let known = text.prefix();
                text.derive(&if to_upper { known.to_uppercase() } else { known.to_lowercase() })
            }
            Contents::One(_) => Text::unknown(),
            Contents::Many { .. } => return Err(UNDECIDED),
        })
    }
}
