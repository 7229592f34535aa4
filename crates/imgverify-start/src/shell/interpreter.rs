//! The shell that is being followed, and how its branches end.

use std::{collections::HashMap, mem, rc::Rc};

use brush_parser::ast;
use imgverify_engine::report::{End, Reach};

use super::{
    state::{self, Flow, Function, Setting, Source, State},
    syntax::Flaw,
};
use crate::{
    container::{
        Container,
        process::{Ending, Status},
    },
    failure::{Failed, Step},
    problem::Objection,
    workload::{
        provenance::Trust,
        text::{Text, Traced},
    },
};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Dialect {
    Bash,
    Dash,
    Busybox,
    /// Some other `sh`, of which only POSIX is assumed.
    Posix,
}

/// Why a command cannot go on.
#[derive(Clone, Copy)]
pub(super) enum Abort {
    /// The shell exits with an error, as for `${name:?}`.
    Exit,
    /// The shell exits, because it cannot do what the script asks.
    Refused(Objection),
    Undecided(End),
}

pub(super) const UNDECIDED: Abort = Abort::Undecided(End::Undecided);

/// POSIX's special builtins, but for those that neither take assignments nor fail.
pub(super) const SPECIAL_BUILTINS: [&str; 10] =
    [":", ".", "source", "eval", "exec", "export", "readonly", "set", "shift", "unset"];

/// The variable in which bash passes the function `name` on.
pub(super) fn exported_function(name: &str) -> String {
    format!("BASH_FUNC_{name}%%")
}

/// If the known start of `text` is a command with its first arguments, the rest is taken to be
/// more of them, as in `eval exec "$JAVA" $OPTIONS`.
fn with_unknown_arguments(text: &Text) -> Option<Traced> {
    let (mut quote, mut end) = (None, None);
    for (at, next) in text.prefix().char_indices() {
        match (quote, next) {
            (_, '\\' | '`' | '(') | (None, ';' | '&' | '|' | '\n' | '<' | '>' | '#' | '{') => {
                return None;
            }
            (None, '"' | '\'') => quote = Some(next),
            (None, ' ') => end = Some(at),
            _ if quote == Some(next) => quote = None,
            _ => {}
        }
    }
    let start = &text.prefix()[..end?];
    if start.split_whitespace().next()?.contains('=') {
        return None;
    }
    // The shell's flags are never known, and so stand for any words.
    let whole =
        Text::from(format!("{start} $-")).with(text.provenance(), text.clear().min(start.len()));
    whole.traced().cloned()
}

pub(super) struct Shell<'c, 'a> {
    pub(super) container: &'c mut Container<'a>,
    pub(super) dialect: Dialect,
    /// Whether an error in a special builtin ends it, as POSIX asks. bash does that only as `sh`.
    pub(super) is_strict: bool,
    /// The resolved path of the shell's program.
    pub(super) program: Vec<u8>,
    /// `$0`.
    pub(super) name: Text,
    pub(super) source: Source,
    pub(super) line: u32,
    /// Whether an `exec COMMAND` follows the current command, which is then meant to return.
    pub(super) has_exec: bool,
    /// The same, for the call of the current function or sourced file.
    pub(super) caller_has_exec: bool,
    /// Whether the whole script is one command, as is usual for `sh -c`.
    pub(super) is_one_command: bool,
    /// Whether the status is being tested, so that `set -e` does not apply. Shells differ in
    /// whether that holds inside `eval`, `.` and `$( )`.
    pub(super) tested: Setting,
    /// Whether the output is being read by `$( )`.
    pub(super) capturing: bool,
    /// Whether the output goes into a pipe.
    pub(super) piping: bool,
    /// What the next simple command reads from a pipe.
    pub(super) input: Text,
    /// How many loops are open.
    pub(super) loops: u32,
    /// `FUNCNAME`, outermost first.
    pub(super) calls: Vec<String>,
    /// The result of the last `$( )` in the current command.
    pub(super) substituted: Option<(Status, Option<Rc<Failed>>)>,
    /// The fault that explains the status of the current builtin.
    pub(super) builtin_fault: Option<Rc<Failed>>,
    /// By the address of the definition, so that branches that define the same function stay alike.
    pub(super) functions: HashMap<*const ast::FunctionDefinition, Rc<Function>>,
}

impl Shell<'_, '_> {
    pub(super) fn is_bash(&self) -> bool {
        self.dialect == Dialect::Bash
    }

    /// For syntax that only bash is known to read as the parser does.
    pub(super) fn require_bash(&self) -> Result<(), Abort> {
        if self.is_bash() { Ok(()) } else { Err(UNDECIDED) }
    }

    pub(super) fn spend(&self, steps: usize) -> Result<(), Abort> {
        if self.container.budget.spend(steps) { Ok(()) } else { Err(Abort::Undecided(End::Limit)) }
    }

    pub(super) fn spend_bytes(&self, bytes: usize) -> Result<(), Abort> {
        self.container.budget.spend_bytes(bytes);
        self.spend(0)
    }

    /// Merges the branches that are alike, and then others until few are left.
    pub(super) fn merge(&self, mut branches: Vec<State>) -> Vec<State> {
        if !state::may_merge(&branches) {
            return branches;
        }
        let weight: usize = branches.iter().map(State::weight).sum();
        if self.spend_bytes(weight * (1 + branches.len() / 8)).is_err() {
            // The outcome no longer counts, and any one branch comes to an end.
            branches.truncate(1);
            return branches;
        }
        state::merge(branches, self.container.budget.spent())
    }

    pub(super) fn move_to(&mut self, location: Option<&brush_parser::SourceSpan>) {
        if self.source.has_lines
            && let Some(location) = location
        {
            self.line = location.start.line.try_into().unwrap_or(u32::MAX);
            self.has_exec = self.caller_has_exec || location.start.index < self.source.last_exec;
        }
    }

    /// Does `work` in the container as the process of `state`, with the current line in the call chain.
    pub(super) fn as_process<T>(
        &mut self,
        state: &State,
        work: impl FnOnce(&mut Container<'_>) -> T,
    ) -> T {
        let depth = self.container.call_chain.len();
        self.container.call_chain.push(Step::Line(self.source.name.as_bytes().into(), self.line));
        self.container.budget.spend_bytes(self.source.name.len() / 4);
        self.container.process = state.process.clone();
        let result = work(self.container);
        self.container.call_chain.truncate(depth);
        result
    }

    fn reach(&self, end: End) -> Reach {
        let mut reach = Reach::new(end);
        reach.path = Some(self.source.name.to_string());
        reach.line = Some(self.line);
        reach
    }

    /// Ends a branch at a command that cannot go on.
    pub(super) fn abort(&mut self, mut state: State, abort: Abort) -> State {
        match abort {
            Abort::Exit => {
                self.exit(State { gives_up: true, ..state.with_status(Status::Failure(None)) })
            }
            Abort::Refused(objection) => {
                let ending = self.refusal(&state, objection);
                self.apply(&mut state, ending);
                self.exit(state)
            }
            Abort::Undecided(end) => {
                let ending = self.as_process(&state, |container| container.undecided(end));
                self.apply(&mut state, ending);
                State { flow: Flow::Gone, may_block: true, ..state }
            }
        }
    }

    /// The branches after `work`, which may change the state before it aborts.
    pub(super) fn attempt(
        &mut self,
        mut state: State,
        work: impl FnOnce(&mut Self, &mut State) -> Result<(), Abort>,
    ) -> Vec<State> {
        match work(self, &mut state) {
            Ok(()) => vec![state],
            Err(abort) => vec![self.abort(state, abort)],
        }
    }

    /// Ends a branch with its current status.
    pub(super) fn exit(&self, mut state: State) -> State {
        state.flow = Flow::Exit;
        if !state.status.is_failure() {
            state.reach.get_or_insert_with(|| self.reach(End::ScriptEnd));
        } else if state.fault.is_none() {
            state.gives_up |= state.status != Status::Failure(None);
            state.reach = Some(self.reach(End::ScriptExit));
        } else if state.reach.is_none() {
            state.reach = Some(self.reach(End::Failure));
        }
        state
    }

    /// Ends a branch that stays in a loop.
    pub(super) fn loop_for_ever(&self, state: State) -> State {
        let reach = Some(self.reach(End::ScriptEnd));
        State { flow: Flow::Gone, reach, may_block: true, ..state.with_status(Status::Unknown) }
    }

    /// Takes the result of a child process into `state`.
    pub(super) fn apply(&self, state: &mut State, ending: Ending) {
        state.status = ending.status;
        state.set_fault(ending.fault);
        state.process.changes = ending.changes;
        state.reach = Some(ending.reach);
        state.gives_up |= ending.gives_up && ending.status.is_failure();
        state.may_block |= ending.may_block && !self.has_exec && !self.capturing;
        state.stays |= ending.stays && !self.capturing;
        self.print(state, &ending.output);
    }

    pub(super) fn print(&self, state: &mut State, text: &Text) {
        if self.capturing || self.piping {
            state.output = state.output.followed_by(text);
            self.container.budget.spend_bytes(state.output.prefix().len() / 4);
        }
    }

    /// What all the branches of a shell or subshell that began as `start` have in common.
    pub(super) fn finish(&mut self, start: State, branches: Vec<State>) -> Ending {
        let mut ended = Vec::new();
        for branch in branches {
            match branch.flow {
                Flow::Gone => ended.push(branch),
                Flow::Exit => ended.extend(self.run_exit_trap(branch)),
                _ => ended.extend(self.run_exit_trap(self.exit(branch))),
            }
        }
        for branch in ended.iter_mut().filter(|branch| branch.stays && branch.status.is_failure()) {
            branch.reach = Some(self.reach(End::ScriptEnd));
        }
        let endings = ended.into_iter().map(|branch| Ending {
            status: if branch.stays { Status::Unknown } else { branch.status },
            stays: branch.stays,
            fault: if branch.status.is_failure() && !branch.stays { branch.fault } else { None },
            preparations: branch.preparations.unwrap_or_else(|| branch.process.changes.clone()),
            changes: branch.process.changes,
            output: branch.output,
            reach: branch.reach.unwrap_or_else(|| self.reach(End::ScriptEnd)),
            may_block: branch.may_block,
            gives_up: branch.gives_up,
        });
        let joined = endings.reduce(Ending::join);
        joined.unwrap_or_else(|| {
            self.as_process(&start, |container| container.undecided(End::Undecided))
        })
    }

    fn run_exit_trap(&mut self, mut branch: State) -> Vec<State> {
        let handler = mem::replace(&mut branch.on_exit, "".into());
        if handler.is("") {
            return vec![branch];
        }
        let mut after = self.eval(&handler, State { flow: Flow::Next, ..branch.clone() });
        for state in &mut after {
            if !state.has_ended() {
                (state.status, state.reach) = (branch.status, branch.reach.clone());
            }
            // A handler often ends in `exit $saved_status`.
            if state.flow != Flow::Gone {
                state.fault.clone_from(&branch.fault);
            }
        }
        after
    }

    /// Follows `body` in a copy of the shell, of which only the result is kept.
    pub(super) fn subshell(
        &mut self,
        state: &State,
        body: impl FnOnce(&mut Self, State) -> Vec<State>,
    ) -> Ending {
        let child = State {
            on_exit: "".into(),
            output: "".into(),
            gives_up: false,
            stays: false,
            ..state.clone()
        };
        self.container.budget.spend_bytes(256 + state.process.weight());
        let loops = mem::take(&mut self.loops);
        let branches = body(self, child.clone());
        self.loops = loops;
        self.finish(child, branches)
    }

    /// Follows `text` as commands of the current line.
    pub(super) fn eval(&mut self, text: &Text, state: State) -> Vec<State> {
        let source = Source { has_lines: false, ..self.source.clone() };
        match text {
            Text::Known(text) => self.run_text(text, source, state),
            _ => match with_unknown_arguments(text) {
                Some(text) => self.run_text(&text, source, state),
                None => vec![self.abort(state, UNDECIDED)],
            },
        }
    }

    /// Parses `text` and follows it.
    pub(super) fn run_text(
        &mut self,
        text: &Traced,
        mut source: Source,
        state: State,
    ) -> Vec<State> {
        source.provenance = text.provenance().as_command().at_most(Trust::Scripted);
        self.container.budget.spend_bytes(self.source.name.len() / 4);
        source.has_crlf = text.contains("\r\n");
        source.clear = text.get(..text.clear()).map_or(0, |clear| clear.chars().count());
        let (outer_source, outer_line) = (mem::replace(&mut self.source, source), self.line);
        if self.source.has_lines {
            self.line = 1;
        }
        let tested = self.tested;
        let outer_exec = mem::replace(&mut self.caller_has_exec, self.has_exec);
        if tested == Setting::On {
            self.tested = Setting::Either;
        }
        let branches = match self.container.parsed.script(text, self.dialect, self.container.budget)
        {
            Ok(script) => {
                if self.source.has_lines {
                    self.source.last_exec = script.last_exec;
                }
                self.source.glued = script.glued.clone();
                let branches =
                    self.nested(state, |shell, state| shell.program(&script.program, state));
                match script.flaw {
                    Some(flaw) => self.each(branches, |shell, state| {
                        vec![shell.stop_at(flaw, outer_line == 0, state)]
                    }),
                    None => branches,
                }
            }
            Err(end) => vec![self.abort(state, Abort::Undecided(end))],
        };
        self.tested = tested;
        (self.has_exec, self.caller_has_exec) = (self.caller_has_exec, outer_exec);
        // The outermost script keeps its last line, which is where it ends.
        if outer_line > 0 {
            (self.source, self.line) = (outer_source, outer_line);
        }
        branches
    }

    /// Ends the current text at `flaw`. bash goes on after the `.` or `eval` that has read it.
    fn stop_at(&mut self, flaw: Flaw, is_outermost: bool, mut state: State) -> State {
        if self.source.has_lines {
            self.line = flaw.line.try_into().unwrap_or(u32::MAX);
        }
        match flaw.objection {
            // The parser may have cut the text of `$( )` out wrongly.
            Some(Objection::Syntax) if !self.source.has_lines => {
                self.abort(state, Abort::Undecided(End::Unparsed))
            }
            Some(objection) if is_outermost || self.is_strict => {
                self.abort(state, Abort::Refused(objection))
            }
            Some(objection) => {
                let ending = self.refusal(&state, objection);
                self.apply(&mut state, ending);
                state
            }
            None => self.abort(state, Abort::Undecided(End::Unparsed)),
        }
    }

    /// Works out a value one level deeper, if the budget allows.
    pub(super) fn deeper<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Abort>,
    ) -> Result<T, Abort> {
        if !self.container.budget.enter() {
            return Err(Abort::Undecided(End::Limit));
        }
        let value = work(self);
        self.container.budget.leave();
        value
    }

    /// Follows `body` one level deeper, if the budget allows.
    pub(super) fn nested(
        &mut self,
        state: State,
        body: impl FnOnce(&mut Self, State) -> Vec<State>,
    ) -> Vec<State> {
        if !self.container.budget.enter() {
            return vec![self.abort(state, Abort::Undecided(End::Limit))];
        }
        let branches = body(self, state);
        self.container.budget.leave();
        branches
    }
}
