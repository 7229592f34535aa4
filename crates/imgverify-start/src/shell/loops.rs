//! Loops. They are followed round by round while all is known, and then until nothing new is learnt.

use brush_parser::ast;

use super::{
    commands::Fork,
    interpreter::Shell,
    state::{Flow, State},
};
use crate::{
    container::process::Status,
    workload::{environment::Value, text::Text},
};

/// After this many rounds, the branches of a loop are merged into one.
const ROUNDS: usize = 64;
/// The same, for rounds in which it is not known whether the loop goes on.
const UNDECIDED_ROUNDS: usize = 2;

/// The branches after one round.
#[derive(Default)]
struct Round {
    again: Vec<State>,
    left: Vec<State>,
}

impl Round {
    fn add(&mut self, branches: Vec<State>) {
        for mut branch in branches {
            let (flow, again) = match branch.flow {
                Flow::Next | Flow::Continue(1) => (Flow::Next, true),
                Flow::Break(1) => (Flow::Next, false),
                Flow::Break(loops) => (Flow::Break(loops - 1), false),
                Flow::Continue(loops) => (Flow::Continue(loops - 1), false),
                flow => (flow, false),
            };
            branch.flow = flow;
            if again { self.again.push(branch) } else { self.left.push(branch) }
        }
    }
}

impl Shell<'_, '_> {
    fn body(&mut self, body: &ast::CompoundList, branches: Vec<State>) -> Vec<State> {
        self.loops += 1;
        let branches = self.list(body, branches);
        self.loops -= 1;
        branches
    }

    pub(super) fn for_loop(
        &mut self,
        clause: &ast::ForClauseCommand,
        mut state: State,
    ) -> Vec<State> {
        self.move_to(Some(&clause.loc));
        let items = match &clause.values {
            Some(words) => self.expand_words(words, &mut state),
            // The parser gives `for name in; do` as `for name; do`.
            None => Ok(state.arguments.to_vec()),
        };
        let items = match items {
            Ok(items) => items,
            Err(abort) => return vec![self.abort(state, abort)],
        };
        let one_round = |shell: &mut Self, item: &Text, branches: Vec<State>| {
            let value = Value::Scalar(item.clone());
            let assign = |shell: &mut Self, state: &mut State| {
                shell.assign(state, &clause.variable_name, value.clone())
            };
            let branches = shell.each(branches, |shell, state| shell.attempt(state, assign));
            let mut round = Round::default();
            round.add(shell.body(&clause.body.list, branches));
            round
        };

        if items.first().is_none_or(|item| *item == Text::Any) {
            state = state.with_status(Status::Success);
        }
        let mut branches = vec![state];
        let mut left = Vec::new();
        self.container.budget.spend_bytes(8 * items.len());
        for item in &items {
            if branches.is_empty() {
                break;
            }
            if *item == Text::Any {
                // It may stand for no item at all, or for more.
                let mut broken = Vec::new();
                branches = self.repeat(branches, |shell, branches| {
                    let round = one_round(shell, &Text::unknown(), branches.clone());
                    broken.extend(round.left);
                    Round { again: round.again, left: branches }
                });
                left.extend(broken);
            } else {
                let round = one_round(self, item, branches);
                left.extend(round.left);
                branches = round.again;
            }
            left = self.merge(left);
        }
        branches.extend(left);
        branches
    }

    /// `while` if the body runs after a success, and otherwise `until`.
    pub(super) fn while_loop(
        &mut self,
        clause: &ast::WhileOrUntilClauseCommand,
        after_success: bool,
        state: State,
    ) -> Vec<State> {
        let ast::WhileOrUntilClauseCommand(condition, body, _) = clause;
        let mut status = Status::Success;
        self.repeat(vec![state], |shell, branches| {
            let Fork { yes, no, left } =
                Fork::of(shell.testing(|shell| shell.body(condition, branches)));
            let (taken, finished) = if after_success { (yes, no) } else { (no, yes) };
            let mut round = Round::default();
            round.left.extend(finished.into_iter().map(|branch| branch.with_status(status)));
            round.add(left);
            round.add(shell.body(&body.list, taken));
            // The loop's status is that of its body's last round.
            status = round.again.iter().map(|branch| branch.status).fold(status, Status::join);
            round
        })
    }

    pub(super) fn arithmetic_loop(
        &mut self,
        clause: &ast::ArithmeticForClauseCommand,
        state: State,
    ) -> Vec<State> {
        let evaluate = |shell: &mut Self,
                        expression: &Option<ast::UnexpandedArithmeticExpr>,
                        branches: Vec<State>| {
            let text = expression.as_ref().map_or("", |expression| expression.value.trim());
            shell.each(branches, |shell, state| {
                shell.arithmetic_command(if text.is_empty() { "1" } else { text }, state)
            })
        };
        let branches = evaluate(self, &clause.initializer, vec![state]);
        self.repeat(branches, |shell, branches| {
            let Fork { yes, no, left } = Fork::of(evaluate(shell, &clause.condition, branches));
            let mut round = Round { left, ..Round::default() };
            round.left.extend(no.into_iter().map(|branch| branch.with_status(Status::Unknown)));
            round.add(shell.body(&clause.body.list, yes));
            let updated = evaluate(shell, &clause.updater, std::mem::take(&mut round.again));
            round.add(updated);
            round
        })
    }

    /// Follows rounds until no branch goes round again, or one more round would show nothing new.
    fn repeat(
        &mut self,
        mut branches: Vec<State>,
        mut one_round: impl FnMut(&mut Self, Vec<State>) -> Round,
    ) -> Vec<State> {
        let mut after: Vec<State> = Vec::new();
        let (mut rounds, mut undecided_rounds) = (0, 0);
        loop {
            let Round { again, left } = one_round(self, branches.clone());
            rounds += 1;
            if again.len() > 1 || left.iter().any(|branch| !branch.has_ended()) {
                undecided_rounds += 1;
            }
            after.extend(left);
            after = self.merge(after);
            if again.is_empty() {
                return after;
            }
            if rounds < ROUNDS && undecided_rounds < UNDECIDED_ROUNDS {
                branches = self.merge(again);
                continue;
            }

            self.container
                .budget
                .spend_bytes(3 * branches.iter().chain(&again).map(State::weight).sum::<usize>());
            let before = if branches.len() == 1 { branches.first().cloned() } else { None };
            let mut merged = again[0].clone();
            for branch in
                branches.into_iter().filter(|branch| branch.flow == Flow::Next).chain(again)
            {
                merged.absorb(branch);
            }
            if let Some(before) = before {
                // In this order, the changes compare equal if none is new.
                let mut grown = before.clone();
                grown.absorb(merged.clone());
                if grown.equals(&before) {
                    return self.after_endless_rounds(merged, after);
                }
                merged = grown;
            }
            branches = vec![merged];
        }
    }

    /// The branches that leave a loop in which `inside` may go round any number of times.
    fn after_endless_rounds(&self, inside: State, mut after: Vec<State>) -> Vec<State> {
        if after.iter().all(State::has_ended) {
            after.push(self.loop_for_ever(inside));
        } else if inside.process.changes.waited && !self.has_exec {
            // A loop that sleeps may be the container's whole job.
            for branch in &mut after {
                branch.may_block = true;
            }
        }
        after
    }
}
