//! `test`, `[` and `[[`. A result of `None` is not known.

use brush_parser::ast::{BinaryPredicate, ExtendedTestExpr, UnaryPredicate};

use super::{
    arithmetic::number,
    fields,
    interpreter::{Abort, Dialect, Shell, UNDECIDED},
    state::State,
};
use crate::{
    container::process::Status,
    problem::Objection,
    regex::{self, Flavour},
    workload::{provenance::Place, text::Text},
};

const BINARY: [&str; 14] =
    ["=", "==", "!=", "<", ">", "-eq", "-ne", "-lt", "-le", "-gt", "-ge", "-nt", "-ot", "-ef"];

/// An expression that a shell may refuse, or read in more than one way.
struct Ambiguous;

fn and(left: Option<bool>, right: Option<bool>) -> Option<bool> {
    match (left, right) {
        (Some(false), _) | (_, Some(false)) => Some(false),
        (Some(true), Some(true)) => Some(true),
        _ => None,
    }
}

fn or(left: Option<bool>, right: Option<bool>) -> Option<bool> {
    not(and(not(left), not(right)))
}

fn not(truth: Option<bool>) -> Option<bool> {
    truth.map(|truth| !truth)
}

fn compare_numbers(operator: &str, left: &Text, right: &Text) -> Option<bool> {
    let (left, right) = (number(left)?, number(right)?);
    Some(match operator {
        "-eq" => left == right,
        "-ne" => left != right,
        "-lt" => left < right,
        "-le" => left <= right,
        "-gt" => left > right,
        "-ge" => left >= right,
        _ => return None,
    })
}

impl Shell<'_, '_> {
    /// `test` and `[`.
    pub(super) fn test_builtin(&mut self, words: &[Text], state: &mut State) -> Status {
        if let [Text::Known(left), operator, right] = words
            && self.dialect == Dialect::Dash
            && operator.is("==")
            && !["!", "("].contains(&&**left)
            && *right != Text::Any
        {
            return self.fail_builtin(state, Objection::Lacks("== in a test"));
        }
        let truth = self.test(words, state);
        self.note_operands(words, state);
        self.settle_fault(words.len() <= 3, state);
        Status::of(truth)
    }

    /// A test of `$?` stands for the command that gave it.
    fn note_operands(&mut self, operands: &[Text], state: &State) {
        if operands.iter().any(|operand| operand.provenance().place == Place::Status) {
            self.builtin_fault.clone_from(&state.saved_fault);
        }
    }

    /// What a test has found lacking is the reason for its result only if it `is_single`.
    pub(super) fn settle_fault(&mut self, is_single: bool, state: &mut State) {
        if !is_single && let Some(fault) = self.builtin_fault.take() {
            state.sought = Some(fault);
        }
    }

    fn test(&mut self, words: &[Text], state: &State) -> Option<bool> {
        if words.contains(&Text::Any) {
            return None;
        }
        let is_joined = words.len() > 3 && words.iter().any(|word| word.is("-a") || word.is("-o"));
        if !is_joined {
            return self.primary(words, state).ok()?;
        }
        let mut any = Some(false);
        for alternative in words.split(|word| word.is("-o")) {
            let mut all = Some(true);
            for term in alternative.split(|word| word.is("-a")) {
                let has_operator_as_operand = term.iter().any(|word| word.is("(") || word.is(")"))
                    || (term.len() != 2
                        && term.first().is_some_and(|first| first.prefix().starts_with('-')))
                    || term.iter().skip(1).any(|word| word.is("!"));
                // With four words, POSIX applies a leading `!` to all the rest.
                if term.is_empty()
                    || has_operator_as_operand
                    || (words.len() == 4 && words[0].is("!"))
                {
                    return None;
                }
                all = and(all, self.primary(term, state).ok()?);
            }
            any = or(any, all);
        }
        any
    }

    /// An expression with no `-a` or `-o`, by POSIX's rules for each number of words.
    fn primary(&mut self, words: &[Text], state: &State) -> Result<Option<bool>, Ambiguous> {
        match words {
            [] => Ok(Some(false)),
            [word] => Ok(not(word.is_empty())),
            [left, Text::Known(operator), right] if BINARY.contains(&&**operator) => {
                match &**operator {
                    "=" => Ok(left.equals(right)),
                    "==" if matches!(self.dialect, Dialect::Bash | Dialect::Busybox) => {
                        Ok(left.equals(right))
                    }
                    "!=" => Ok(not(left.equals(right))),
                    _ => compare_numbers(operator, left, right).map(Some).ok_or(Ambiguous),
                }
            }
            [_, operator, _] if operator.is("-a") || operator.is("-o") => Err(Ambiguous),
            [first, rest @ ..] if first.is("!") && rest.len() < 4 => {
                Ok(not(self.primary(rest, state)?))
            }
            [Text::Known(operator), operand]
                if operator.len() == 2 && operator.starts_with('-') =>
            {
                Ok(self.unary(operator, operand, state))
            }
            _ => Err(Ambiguous),
        }
    }

    fn unary(&mut self, operator: &str, operand: &Text, state: &State) -> Option<bool> {
        match operator {
            "-z" => operand.is_empty(),
            "-n" => not(operand.is_empty()),
            _ => {
                let Text::Known(file) = operand else { return None };
                let truth = self.as_process(state, |container| container.test_file(operator, file));
                if truth == Some(false) {
                    self.builtin_fault =
                        self.as_process(state, |container| container.lacking_code(operator, file));
                }
                truth
            }
        }
    }

    pub(super) fn extended_test(
        &mut self,
        expression: &ExtendedTestExpr,
        state: &mut State,
    ) -> Result<Option<bool>, Abort> {
        // busybox has `[[` as a plain command, whose words are split.
        if self.dialect == Dialect::Busybox {
            let text = expression.to_string();
            self.spend_bytes(text.len())?;
            if !text.contains("$(") {
                return Ok(None);
            }
        }
        self.require_bash()?;
        self.deeper(|shell| shell.extended_expression(expression, state))
    }

    fn matches_regex(
        &mut self,
        subject: &Text,
        word: &str,
        state: &mut State,
    ) -> Result<Option<bool>, Abort> {
        let pattern = fields::pattern(&self.expand(word, false, state)?);
        let (Some(pattern), Some(subject)) = (pattern, subject.known()) else { return Ok(None) };
        let budget = self.container.budget;
        Ok(state.options.nocasematch.decide(|ignores_case| {
            let flavour = Flavour { extended: true, ignores_case, captures: false };
            Some(regex::compile(&pattern, flavour, subject, budget)?.is_match(subject))
        }))
    }

    fn extended_expression(
        &mut self,
        expression: &ExtendedTestExpr,
        state: &mut State,
    ) -> Result<Option<bool>, Abort> {
        Ok(match expression {
            ExtendedTestExpr::Parenthesized(inner) => self.extended_test(inner, state)?,
            ExtendedTestExpr::Not(inner) => not(self.extended_test(inner, state)?),
            ExtendedTestExpr::And(left, right) | ExtendedTestExpr::Or(left, right) => {
                let is_or = matches!(expression, ExtendedTestExpr::Or(..));
                let left = self.extended_test(left, state)?;
                if left == Some(is_or) {
                    return Ok(left);
                }
                let right = match self.extended_test(right, state) {
                    Err(Abort::Exit) if left.is_none() => return Err(UNDECIDED),
                    right => right?,
                };
                if is_or { or(left, right) } else { and(left, right) }
            }
            ExtendedTestExpr::UnaryTest(predicate, word) => {
                let operand = self.expand_text(&word.value, state)?;
                if !matches!(predicate, UnaryPredicate::ShellVariableIsSetAndAssigned) {
                    return Ok(self.unary(&predicate.to_string(), &operand, state));
                }
                match operand
                    .known()
                    .filter(|name| name.starts_with(char::is_alphabetic) && !name.contains('['))
                {
                    Some(name) => self
                        .value_of(name, state)
                        .text()
                        .map_or(Some(false), |text| (text != Text::Any).then_some(true)),
                    None => None,
                }
            }
            ExtendedTestExpr::BinaryTest(predicate, left, right) => {
                let left = self.expand_text(&left.value, state)?;
                self.note_operands(std::slice::from_ref(&left), state);
                match predicate {
                    BinaryPredicate::StringMatchesRegex => {
                        self.matches_regex(&left, &right.value, state)?
                    }
                    BinaryPredicate::StringExactlyMatchesPattern => {
                        self.matches(&left, &right.value, state)?
                    }
                    BinaryPredicate::StringDoesNotExactlyMatchPattern => {
                        not(self.matches(&left, &right.value, state)?)
                    }
                    _ => compare_numbers(
                        &predicate.to_string(),
                        &left,
                        &self.expand_text(&right.value, state)?,
                    ),
                }
            }
        })
    }
}
