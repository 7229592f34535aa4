//! Lists, pipelines, and the compound commands that are no loops.

use std::{mem, rc::Rc};

use brush_parser::ast::{
    self, AndOr, CaseItemPostAction, Command, CompoundCommand, ExtendedTestExpr, SeparatorOperator,
};

use super::{
    interpreter::{Abort, Shell, UNDECIDED, exported_function},
    state::{Flow, Function, Setting, State},
};
use crate::{
    container::process::{Ending, Status},
    workload::{environment::Unlisted, text::Text},
};

/// Where any variable may be set, each test of one forks. A long script is then followed only this far.
const STEPS_IF_ANY_VARIABLE: usize = 30_000;

/// The branches that leave a condition.
#[derive(Default)]
pub(super) struct Fork {
    pub(super) yes: Vec<State>,
    pub(super) no: Vec<State>,
    /// Those that left before they were tested.
    pub(super) left: Vec<State>,
}

impl Fork {
    pub(super) fn of(branches: Vec<State>) -> Self {
        let mut fork = Self::default();
        for branch in branches {
            if branch.flow == Flow::Next {
                let (yes, no) = branch.split();
                fork.yes.extend(yes);
                fork.no.extend(no);
            } else {
                fork.left.push(branch);
            }
        }
        fork
    }
}

impl Shell<'_, '_> {
    pub(super) fn program(&mut self, program: &ast::Program, state: State) -> Vec<State> {
        let lists = &program.complete_commands;
        let mut branches =
            vec![if lists.is_empty() { state.with_status(Status::Success) } else { state }];
        for list in lists {
            if branches.iter().all(|branch| branch.flow != Flow::Next) {
                break;
            }
            branches = self.list(list, branches);
        }
        branches
    }

    /// Follows `step` on each branch that goes on.
    pub(super) fn each(
        &mut self,
        branches: Vec<State>,
        mut step: impl FnMut(&mut Self, State) -> Vec<State>,
    ) -> Vec<State> {
        let mut after = Vec::new();
        for branch in branches {
            if branch.flow != Flow::Next {
                after.push(branch);
            } else if let Err(abort) = self.spend_bytes(256 + branch.process.weight() / 2) {
                after.push(self.abort(branch, abort));
            } else if branch.process.environment.unlisted == Unlisted::Unknown
                && self.container.budget.spent() > STEPS_IF_ANY_VARIABLE
            {
                after.push(self.abort(branch, UNDECIDED));
            } else {
                after.extend(step(self, branch));
            }
        }
        self.merge(after)
    }

    pub(super) fn list(
        &mut self,
        list: &ast::CompoundList,
        mut branches: Vec<State>,
    ) -> Vec<State> {
        for ast::CompoundListItem(commands, separator) in &list.0 {
            if branches.iter().all(|branch| branch.flow != Flow::Next) {
                break;
            }
            branches = self.each(branches, |shell, mut state| {
                if matches!(separator, SeparatorOperator::Sequence) {
                    return shell.and_or(commands, state);
                }
                let ending = shell.subshell(&state, |shell, child| shell.and_or(commands, child));
                shell.print(&mut state, &Text::unknown());
                state.process.changes = ending.changes;
                vec![state.with_status(Status::Success)]
            });
        }
        branches
    }

    /// Follows `body` with its status tested.
    pub(super) fn testing(&mut self, body: impl FnOnce(&mut Self) -> Vec<State>) -> Vec<State> {
        let outer = mem::replace(&mut self.tested, Setting::On);
        let branches = body(self);
        self.tested = outer;
        branches
    }

    /// Follows what a condition guards. If it exits, what the condition could not start is the reason.
    fn conditional(
        &mut self,
        branches: Vec<State>,
        mut body: impl FnMut(&mut Self, State) -> Vec<State>,
    ) -> Vec<State> {
        self.each(branches, |shell, mut state| {
            let outer = mem::replace(&mut state.branch_fault, state.fault.clone());
            let mut after = body(shell, state);
            for branch in &mut after {
                branch.branch_fault.clone_from(&outer);
            }
            after
        })
    }

    fn and_or(&mut self, commands: &ast::AndOrList, state: State) -> Vec<State> {
        if commands.additional.is_empty() {
            return self.pipeline(&commands.first, state);
        }
        let mut branches = self.testing(|shell| shell.pipeline(&commands.first, state));
        for (index, next) in commands.additional.iter().enumerate() {
            self.container.budget.spend_bytes(64 * branches.len());
            let Fork { yes, no, left } = Fork::of(branches);
            let (pipeline, taken, skipped) = match next {
                AndOr::And(pipeline) => (pipeline, yes, no),
                AndOr::Or(pipeline) => (pipeline, no, yes),
            };
            let run = |shell: &mut Self| {
                shell.conditional(taken, |shell, state| shell.pipeline(pipeline, state))
            };
            branches =
                if index + 1 == commands.additional.len() { run(self) } else { self.testing(run) };
            branches.extend(skipped);
            branches.extend(left);
            branches = self.merge(branches);
        }
        branches
    }

    fn pipeline(&mut self, pipeline: &ast::Pipeline, state: State) -> Vec<State> {
        if pipeline.timed.is_some() && !self.is_bash() {
            return vec![self.abort(state, UNDECIDED)];
        }
        let run = |shell: &mut Self| match &pipeline.seq[..] {
            [command] => shell.command(command, state),
            commands => shell.pipe(commands, state),
        };
        if !pipeline.bang {
            return run(self);
        }
        let mut branches = self.testing(run);
        for branch in branches.iter_mut().filter(|branch| branch.flow == Flow::Next) {
            branch.status = match branch.status {
                Status::Success => Status::Failure(Some(1)),
                Status::Failure(_) => Status::Success,
                Status::Unknown => Status::Unknown,
            };
        }
        branches
    }

    fn pipe(&mut self, commands: &[Command], mut state: State) -> Vec<State> {
        let Some((last, earlier)) = commands.split_last() else {
            return vec![self.abort(state, UNDECIDED)];
        };
        let mut failed: Option<Ending> = None;
        let (mut may_block, mut all_succeed, mut input) = (false, true, Text::Any);
        for command in earlier {
            if let Err(abort) = self.spend(0) {
                return vec![self.abort(state, abort)];
            }
            let outer = mem::replace(&mut self.piping, true);
            let ending = self.piped(command, input, &state);
            self.piping = outer;
            input = ending.output.clone();
            all_succeed &= ending.status == Status::Success;
            state.process.changes = ending.changes.clone();
            may_block |= ending.may_block;
            state.stays |= ending.stays;
            if ending.status.is_failure() {
                failed = failed.or(Some(ending));
            }
        }
        let mut ending = self.piped(last, input, &state);
        ending.may_block |= may_block;
        // A filter that finds nothing is no decision of the script.
        ending.gives_up &= !matches!(last, Command::Simple(_));
        if state.options.pipefail != Setting::Off && !ending.status.is_failure() && !all_succeed {
            ending.status = Status::Unknown;
            if let (Setting::On, Some(failed)) = (state.options.pipefail, failed) {
                (ending.status, ending.fault, ending.reach) =
                    (Status::Failure(None), failed.fault, failed.reach);
            }
        }
        self.apply(&mut state, ending);
        self.check_status(vec![state])
    }

    /// Follows one command of a pipeline, which reads `input`.
    fn piped(&mut self, command: &Command, input: Text, state: &State) -> Ending {
        if matches!(command, Command::Simple(_)) {
            self.input = input;
        }
        self.subshell(state, |shell, child| shell.command(command, child))
    }

    /// Applies `set -e` and the trap on ERR after a command.
    pub(super) fn check_status(&mut self, branches: Vec<State>) -> Vec<State> {
        if self.tested == Setting::On {
            return branches;
        }
        let mut after = Vec::new();
        for branch in branches {
            if branch.flow != Flow::Next
                || (branch.options.errexit == Setting::Off && branch.on_error.is(""))
            {
                after.push(branch);
                continue;
            }
            let (succeeded, failed) = branch.split();
            after.extend(succeeded);
            for branch in failed.map(|failed| self.run_error_trap(failed)).unwrap_or_default() {
                match (branch.flow, branch.options.errexit, self.tested) {
                    (Flow::Next, Setting::On, Setting::Off) => after.push(self.exit(branch)),
                    (Flow::Next, Setting::On | Setting::Either, _) => {
                        after.extend([self.exit(branch.clone()), branch])
                    }
                    _ => after.push(branch),
                }
            }
        }
        after
    }

    /// The branches with the handler and without, as functions and subshells may not inherit it.
    fn run_error_trap(&mut self, failed: State) -> Vec<State> {
        if failed.on_error.is("") {
            return vec![failed];
        }
        let mut branches =
            self.eval(&failed.on_error, State { on_error: "".into(), ..failed.clone() });
        for branch in &mut branches {
            branch.on_error = failed.on_error.clone();
            if branch.flow == Flow::Next {
                branch.status = failed.status;
            }
            branch.fault.clone_from(&failed.fault);
        }
        branches.push(failed);
        branches
    }

    fn command(&mut self, command: &Command, mut state: State) -> Vec<State> {
        state.reach = None;
        match command {
            Command::Simple(simple) => {
                let branches = self.simple(simple, state);
                self.check_status(branches)
            }
            Command::Compound(compound, redirects) => {
                self.redirected_compound(compound, redirects.as_ref(), state)
            }
            Command::Function(definition) => {
                let function = self.functions.entry(definition).or_insert_with(|| {
                    Rc::new(Function { body: definition.body.clone(), source: self.source.clone() })
                });
                self.container
                    .budget
                    .spend_bytes(state.functions.keys().map(|name| 4 + name.len() / 16).sum());
                Rc::make_mut(&mut state.functions)
                    .insert(definition.fname.value.clone(), Some(function.clone()));
                if state.options.allexport != Setting::Off {
                    let name = exported_function(&definition.fname.value);
                    state.process.environment.export(&name, Text::unknown());
                }
                vec![state.with_status(Status::Success)]
            }
            Command::ExtendedTest(test, _) => {
                self.move_to(Some(&test.loc));
                let branches = self.attempt(state, |shell, state| {
                    shell.builtin_fault = None;
                    state.status = Status::of(shell.extended_test(&test.expr, state)?);
                    let is_joined =
                        matches!(test.expr, ExtendedTestExpr::And(..) | ExtendedTestExpr::Or(..));
                    shell.settle_fault(!is_joined, state);
                    state.set_fault(shell.builtin_fault.take());
                    Ok(())
                });
                self.check_status(branches)
            }
        }
    }

    pub(super) fn redirected_compound(
        &mut self,
        compound: &CompoundCommand,
        redirects: Option<&ast::RedirectList>,
        state: State,
    ) -> Vec<State> {
        let redirects: Vec<_> = redirects.iter().flat_map(|list| &list.0).collect();
        self.nested(state, |shell, state| {
            shell.redirected(&redirects, false, state, |shell, state| {
                shell.compound(compound, state)
            })
        })
    }

    fn compound(&mut self, compound: &CompoundCommand, mut state: State) -> Vec<State> {
        match compound {
            CompoundCommand::BraceGroup(group) => self.list(&group.list, vec![state]),
            CompoundCommand::Subshell(subshell) => {
                let ending =
                    self.subshell(&state, |shell, child| shell.list(&subshell.list, vec![child]));
                self.apply(&mut state, ending);
                self.check_status(vec![state])
            }
            CompoundCommand::IfClause(clause) => self.if_clause(clause, state),
            CompoundCommand::CaseClause(clause) => {
                self.move_to(Some(&clause.loc));
                match self.expand_text(&clause.value.value, &mut state) {
                    Ok(subject) => self.case_clause(&subject, &clause.cases, state),
                    Err(abort) => vec![self.abort(state, abort)],
                }
            }
            CompoundCommand::ForClause(clause) => self.for_loop(clause, state),
            CompoundCommand::WhileClause(clause) => self.while_loop(clause, true, state),
            CompoundCommand::UntilClause(clause) => self.while_loop(clause, false, state),
            CompoundCommand::ArithmeticForClause(clause) => self.arithmetic_loop(clause, state),
            CompoundCommand::Arithmetic(command) => {
                self.move_to(Some(&command.loc));
                let branches = self.arithmetic_command(&command.expr.value, state);
                self.check_status(branches)
            }
            CompoundCommand::Coprocess(_) => vec![self.abort(state, UNDECIDED)],
        }
    }

    fn if_clause(&mut self, clause: &ast::IfClauseCommand, state: State) -> Vec<State> {
        let others =
            clause.elses.iter().flatten().map(|other| (other.condition.as_ref(), &other.body));
        let mut undecided = vec![state];
        let mut after = Vec::new();
        for (condition, body) in [(Some(&clause.condition), &clause.then)].into_iter().chain(others)
        {
            if undecided.is_empty() {
                break;
            }
            let mut taken = mem::take(&mut undecided);
            if let Some(condition) = condition {
                let fork = Fork::of(self.testing(|shell| shell.list(condition, taken)));
                after.extend(fork.left);
                (taken, undecided) = (fork.yes, fork.no);
            }
            after.extend(self.conditional(taken, |shell, state| shell.list(body, vec![state])));
            after = self.merge(after);
        }
        for branch in undecided {
            after.push(State { reach: None, ..branch.with_status(Status::Success) });
        }
        after
    }

    fn case_clause(&mut self, subject: &Text, items: &[ast::CaseItem], state: State) -> Vec<State> {
        let mut unmatched = Some(state);
        let mut after = Vec::new();
        for item in items {
            self.container.budget.spend_bytes(64);
            let Some(mut state) = unmatched.take() else { break };
            let matches = match self.matches_item(subject, item, &mut state) {
                Ok(matches) => matches,
                Err(abort) => {
                    after.push(self.abort(state, abort));
                    break;
                }
            };
            if matches != Some(true) {
                unmatched = Some(state.clone());
            }
            if matches != Some(false) {
                match &item.cmd {
                    Some(body) => after.extend(self.list(body, vec![state])),
                    None => after.push(state.with_status(Status::Success)),
                }
                after = self.merge(after);
            }
        }
        after.extend(unmatched.map(|branch| branch.with_status(Status::Success)));
        after
    }

    fn matches_item(
        &mut self,
        subject: &Text,
        item: &ast::CaseItem,
        state: &mut State,
    ) -> Result<Option<bool>, Abort> {
        let mut matches = Some(false);
        for word in &item.patterns {
            match self.matches(subject, &word.value, state)? {
                Some(true) => {
                    matches = Some(true);
                    break;
                }
                Some(false) => {}
                None => matches = None,
            }
        }
        // `;&` and `;;&` go on into the next item.
        if matches != Some(false) && !matches!(item.post_action, CaseItemPostAction::ExitCase) {
            return Err(UNDECIDED);
        }
        Ok(matches)
    }
}
