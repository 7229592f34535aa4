//! Arithmetic. A value of `None` is not known.

use brush_parser::ast::{
    ArithmeticExpr, ArithmeticTarget, BinaryOperator, UnaryAssignmentOperator, UnaryOperator,
};

use super::{
    interpreter::{Abort, Shell, UNDECIDED},
    state::State,
};
use crate::{
    container::process::Status,
    shell::syntax,
    workload::{environment::Value, text::Text},
};

/// A decimal number as `test` and arithmetic both read it.
pub(super) fn number(text: &Text) -> Option<i64> {
    let text = text.known()?;
    let value: i64 = text.parse().ok()?;
    (value.to_string() == text).then_some(value)
}

fn may_assign(text: &str) -> bool {
    let without_comparisons = ["==", "!=", " <=", " >="]
        .iter()
        .fold(text.to_owned(), |text, sign| text.replace(sign, ""));
    without_comparisons.contains('=') || text.contains("++") || text.contains("--")
}

fn binary(operator: BinaryOperator, left: i64, right: i64) -> Option<i64> {
    use BinaryOperator as Operator;
    match operator {
        Operator::Add => left.checked_add(right),
        Operator::Subtract => left.checked_sub(right),
        Operator::Multiply => left.checked_mul(right),
        Operator::Divide => left.checked_div(right),
        Operator::Modulo => left.checked_rem(right),
        Operator::LessThan => Some((left < right).into()),
        Operator::LessThanOrEqualTo => Some((left <= right).into()),
        Operator::GreaterThan => Some((left > right).into()),
        Operator::GreaterThanOrEqualTo => Some((left >= right).into()),
        Operator::Equals => Some((left == right).into()),
        Operator::NotEquals => Some((left != right).into()),
        Operator::LogicalAnd => Some((left != 0 && right != 0).into()),
        Operator::LogicalOr => Some((left != 0 || right != 0).into()),
        Operator::Comma => Some(right),
        _ => None,
    }
}

impl Shell<'_, '_> {
    /// `(( text ))`.
    pub(super) fn arithmetic_command(&mut self, text: &str, state: State) -> Vec<State> {
        self.attempt(state, |shell, state| {
            shell.require_bash()?;
            shell.spend_bytes(text.len())?;
            // The parser also takes `( (command) )` for arithmetic.
            if !text.contains('$') && syntax::arithmetic(text, shell.container.budget).is_none() {
                return Err(UNDECIDED);
            }
            let value = shell.arithmetic(text, state)?;
            (state.status, state.fault) = (Status::of(value.map(|value| value != 0)), None);
            Ok(())
        })
    }

    /// Expands `text`, and calculates it.
    pub(super) fn arithmetic(
        &mut self,
        text: &str,
        state: &mut State,
    ) -> Result<Option<i64>, Abort> {
        let expanded = self.deeper(|shell| shell.expand_document(text, state))?;
        match expanded.known() {
            Some(expanded) => self.calculate(expanded, state),
            None if may_assign(text) => Err(UNDECIDED),
            None => Ok(None),
        }
    }

    pub(super) fn calculate(
        &mut self,
        text: &str,
        state: &mut State,
    ) -> Result<Option<i64>, Abort> {
        self.spend_bytes(256 + text.len())?;
        // Whether such an assignment is made depends on the left side.
        let is_conditional = text.contains("&&") || text.contains("||") || text.contains('?');
        match syntax::arithmetic(text, self.container.budget) {
            Some(expression) if !(is_conditional && may_assign(text)) => {
                self.value(&expression, state)
            }
            _ if may_assign(text) => Err(UNDECIDED),
            _ => Ok(None),
        }
    }

    fn value(
        &mut self,
        expression: &ArithmeticExpr,
        state: &mut State,
    ) -> Result<Option<i64>, Abort> {
        Ok(match expression {
            ArithmeticExpr::Literal(value) => Some(*value),
            ArithmeticExpr::Reference(target) => self.load(target, state),
            ArithmeticExpr::UnaryOp(operator, operand) => {
                self.value(operand, state)?.and_then(|value| match operator {
                    UnaryOperator::UnaryPlus => Some(value),
                    UnaryOperator::UnaryMinus => value.checked_neg(),
                    UnaryOperator::BitwiseNot => Some(!value),
                    UnaryOperator::LogicalNot => Some((value == 0).into()),
                })
            }
            ArithmeticExpr::BinaryOp(operator, left, right) => {
                let operands = self.value(left, state)?.zip(self.value(right, state)?);
                operands.and_then(|(left, right)| binary(*operator, left, right))
            }
            ArithmeticExpr::Conditional(condition, yes, no) => {
                match self.value(condition, state)? {
                    Some(condition) => self.value(if condition != 0 { yes } else { no }, state)?,
                    None => None,
                }
            }
            ArithmeticExpr::Assignment(target, value) => {
                let value = self.value(value, state)?;
                self.store(target, value, state)?
            }
            ArithmeticExpr::BinaryAssignment(operator, target, right) => {
                let operands = self.load(target, state).zip(self.value(right, state)?);
                let value = operands.and_then(|(left, right)| binary(*operator, left, right));
                self.store(target, value, state)?
            }
            ArithmeticExpr::UnaryAssignment(operator, target) => {
                use UnaryAssignmentOperator::{
                    PostfixDecrement, PostfixIncrement, PrefixIncrement,
                };
                self.require_bash()?;
                let before = self.load(target, state);
                let step =
                    if matches!(operator, PrefixIncrement | PostfixIncrement) { 1 } else { -1 };
                let after =
                    self.store(target, before.and_then(|value| value.checked_add(step)), state)?;
                if matches!(operator, PostfixIncrement | PostfixDecrement) { before } else { after }
            }
        })
    }

    fn load(&self, target: &ArithmeticTarget, state: &State) -> Option<i64> {
        let ArithmeticTarget::Variable(name) = target else { return None };
        match self.value_of(name, state).text() {
            Some(text) if !text.is("") => number(&text),
            _ => Some(0),
        }
    }

    fn store(
        &mut self,
        target: &ArithmeticTarget,
        value: Option<i64>,
        state: &mut State,
    ) -> Result<Option<i64>, Abort> {
        let ArithmeticTarget::Variable(name) = target else { return Err(UNDECIDED) };
        let text = value.map_or(Text::unknown(), |value| value.to_string().into());
        self.assign(state, name, Value::Scalar(text))?;
        Ok(value)
    }
}
