//! The builtin commands.

use std::mem;

use bstr::ByteSlice;
use imgverify_engine::{fs::path, report::End};

use super::{
    interpreter::{Abort, Dialect, SPECIAL_BUILTINS, Shell, UNDECIDED},
    state::{Flow, Source, State},
};
use crate::{
    container::{changes::Effect, process::Status},
    failure::{Halt, Step},
    kernel::access::READ,
    problem::Objection,
    runc::lookup::{Caller, PathLookup},
    workload::{
        environment::Value,
        provenance::Place,
        text::{self, Text, Traced},
    },
};

const OF_EVERY_SHELL: &str = ": . [ alias bg break cd chdir command continue echo eval exec exit export false fc fg \
    getopts hash jobs kill local printf pwd read readonly return set shift test times trap true type ulimit umask \
    unalias unset wait";
const OF_BUSYBOX: &str = "help history let source";
const OF_BASH: &str = "bind builtin caller compgen complete compopt declare dirs disown enable help history let \
    logout mapfile popd pushd readarray shopt source suspend typeset";

/// Whether `name` is a builtin or a keyword that some other shell lacks.
pub(crate) fn is_part_of_bash(name: &str) -> bool {
    OF_BASH.split(' ').chain(["[[", "function"]).any(|known| known == name)
}

/// What `printf` prints, for a format with only `%s` and `\n`.
fn formatted(format: &Text, mut arguments: &[Text]) -> Option<Text> {
    let (written, format) = (format, format.known()?.replace("\\n", "\n"));
    let literals: Vec<&str> = format.split("%s").collect();
    if literals.iter().any(|literal| literal.contains(['%', '\\'])) || format.starts_with('-') {
        return None;
    }
    let mut parts = vec![written.part(literals[0])];
    for literal in &literals[1..] {
        if let Some((argument, rest)) = arguments.split_first() {
            parts.push(argument.clone());
            arguments = rest;
        }
        parts.push(written.part(literal));
    }
    arguments.is_empty().then(|| text::concatenate(&parts, ""))
}

/// What `echo` prints, where all shells agree.
fn echoed(arguments: &[Text], is_bash: bool) -> Option<Text> {
    let (ending, words) = match arguments.split_first() {
        Some((first, rest)) if first.is("-n") => ("", rest),
        Some((first, rest)) if first.is("-e") && is_bash => ("\n", rest),
        _ => ("\n", arguments),
    };
    let text = text::concatenate(words, " ");
    (!text.prefix().starts_with('-') && !text.prefix().contains('\\'))
        .then(|| text.followed_by(&ending.into()))
}

/// A script that has not found a program, names it in a message and exits, does so for its lack.
fn blame_what_is_named(message: &[Text], state: &mut State) {
    let Some(sought) = &state.sought else { return };
    let name = path::split(&sought.failure.subject).1.to_str_lossy().to_lowercase();
    let names_it = |text: &Text| {
        text.prefix()
            .to_lowercase()
            .split(|c: char| !c.is_alphanumeric() && !"-.".contains(c))
            .any(|word| word.trim_end_matches('.') == name)
    };
    if state.branch_fault.is_none() && !name.is_empty() && message.iter().any(names_it) {
        state.branch_fault = Some(sought.clone());
    }
}

impl Shell<'_, '_> {
    pub(super) fn is_builtin(&self, name: &str) -> bool {
        let own = match self.dialect {
            Dialect::Bash | Dialect::Posix => OF_BASH,
            Dialect::Busybox => OF_BUSYBOX,
            Dialect::Dash => ":",
        };
        OF_EVERY_SHELL.split(' ').chain(own.split(' ')).any(|builtin| builtin == name)
    }

    pub(super) fn call_builtin_or_program(
        &mut self,
        arguments: &[Text],
        state: State,
    ) -> Vec<State> {
        let (name, operands) = match arguments.split_first() {
            Some((Text::Known(name), operands)) if self.is_builtin(name) => (&**name, operands),
            Some((Text::Known(name), operands)) if is_part_of_bash(name) => {
                // Such a name is no secret.
                return self.call_program(&[&[Text::from(&**name)], operands].concat(), state);
            }
            Some((Text::Known(_), _)) => return self.call_program(arguments, state),
            Some(_) => return vec![self.abort(state, UNDECIDED)],
            None => return vec![state.with_status(Status::Success)],
        };
        let bytes = operands.iter().map(|operand| 32 + operand.prefix().len());
        if let Err(abort) = self.spend_bytes(bytes.sum()) {
            return vec![self.abort(state, abort)];
        }
        let is_portable = OF_EVERY_SHELL.split(' ').any(|builtin| builtin == name);
        match name {
            _ if self.dialect == Dialect::Posix && !is_portable => {
                vec![self.abort(state, UNDECIDED)]
            }
            "exit" | "return" => vec![self.leave(name, operands, state)],
            "exec" => vec![self.exec(operands, state)],
            "eval" => self.eval(&text::concatenate(operands, " "), state),
            "." | "source" => self.source(operands, state),
            "command" | "builtin" => self.command_builtin(operands, state),
            "type"
                if self.is_bash()
                    && operands.len() == 2
                    && (operands[0].is("-p") || operands[0].is("-P")) =>
            {
                vec![self.describe(&operands[1..], true, state)]
            }
            "type" | "hash" => vec![self.describe(operands, false, state)],
            _ => self.attempt(state, |shell, state| {
                shell.builtin_fault = None;
                state.status = shell.plain_builtin(name, operands, state)?;
                state.set_fault(shell.builtin_fault.take());
                Ok(())
            }),
        }
    }

    /// A builtin that does not branch.
    fn plain_builtin(
        &mut self,
        name: &str,
        operands: &[Text],
        state: &mut State,
    ) -> Result<Status, Abort> {
        if matches!(name, "echo" | "printf") {
            blame_what_is_named(operands, state);
        }
        match name {
            ":" | "true" => {}
            "false" => return Ok(Status::Failure(Some(1))),
            "test" => return Ok(self.test_builtin(operands, state)),
            "[" => {
                return Ok(match operands.split_last() {
                    Some((last, operands)) if last.is("]") => self.test_builtin(operands, state),
                    _ => Status::Unknown,
                });
            }
            "echo" => {
                self.print(state, &echoed(operands, self.is_bash()).unwrap_or_else(Text::unknown))
            }
            "printf" => return self.printf(operands, state),
            "pwd" if operands.is_empty() => {
                let directory = state.process.environment.get("PWD").unwrap_or(Text::Any);
                self.print(state, &directory.followed_by(&"\n".into()));
            }
            "pwd" if matches!(operands, [option] if option.is("-P")) => {
                let directory =
                    state.process.cwd.as_ref().map(|real| format!("{}\n", path::show(real)));
                self.print(state, &directory.map_or(Text::unknown(), Text::from));
            }
            "cd" | "chdir" => return self.change_directory(operands, state),
            "break" | "continue" => {
                let loops = operands.first().map_or(Some(1), |count| count.known()?.parse().ok());
                let loops =
                    loops.filter(|loops| (1..=self.loops).contains(loops)).ok_or(UNDECIDED)?;
                state.flow =
                    if name == "break" { Flow::Break(loops) } else { Flow::Continue(loops) };
            }
            "set" => return self.set(operands, state),
            "shift" => return self.shift(operands, state),
            "export" | "readonly" | "local" | "declare" | "typeset" => {
                self.declare(name, operands, state)?
            }
            "unset" => self.unset(operands, state)?,
            "read" | "mapfile" | "readarray" => return self.read(operands, state),
            "let" => {
                let value = self
                    .calculate(text::concatenate(operands, ",").known().ok_or(UNDECIDED)?, state)?;
                return Ok(Status::of(value.map(|value| value != 0)));
            }
            "getopts" => return self.getopts(operands, state),
            "trap" => return self.trap(operands, state),
            "shopt" => return self.shopt(operands, state),
            "wait" => {
                state.may_block |= !self.has_exec;
                return Ok(Status::Unknown);
            }
            "pwd" | "umask" | "ulimit" | "kill" | "jobs" | "times" | "disown" | "unalias"
            | "caller" | "compgen" => {
                self.print(state, &Text::unknown());
                return Ok(Status::Unknown);
            }
            "pushd" | "popd" => {
                self.print(state, &Text::unknown());
                return self.change_directory(&[Text::unknown()], state);
            }
            _ => return Err(UNDECIDED),
        }
        Ok(Status::Success)
    }

    /// The status of a builtin that the shell refuses, and survives.
    pub(super) fn fail_builtin(&mut self, state: &State, objection: Objection) -> Status {
        self.builtin_fault = self.refusal(state, objection).fault;
        Status::Failure(None)
    }

    /// `exit` or `return`.
    fn leave(&mut self, name: &str, operands: &[Text], mut state: State) -> State {
        if let Some(operand) = operands.first() {
            state.status = match operand.known().map(str::parse::<u8>) {
                Some(Ok(0)) => Status::Success,
                Some(Ok(code)) => Status::Failure(Some(code)),
                _ => Status::Unknown,
            };
            let is_saved = operand.provenance().place == Place::Status;
            state.fault =
                if is_saved { state.saved_fault.clone() } else { state.branch_fault.clone() };
        } else if !self.source.has_lines {
            // In a trap it is the status from before the trap.
            state.status = Status::Unknown;
        }
        if name == "exit" {
            self.exit(state)
        } else if self.calls.last().is_some_and(|call| call != "main") || !state.frames.is_empty() {
            State { flow: Flow::Return, ..state }
        } else {
            self.abort(state, UNDECIDED)
        }
    }

    fn exec(&mut self, operands: &[Text], mut state: State) -> State {
        let arguments = match operands {
            // The name that the program is given makes no difference to most.
            [option, name, rest @ ..]
                if option.is("-a") && *name != Text::Any && self.is_bash() =>
            {
                if rest.first().is_some_and(|program| program.prefix().ends_with("busybox")) {
                    return self.abort(state, UNDECIDED);
                }
                rest
            }
            [option, ..] if option.is("-a") && self.dialect == Dialect::Dash => {
                return self.abort(state, Abort::Refused(Objection::Lacks("exec -a")));
            }
            _ => after_dashes(operands),
        };
        let Some(command) = arguments.first() else {
            self.print(&mut state, &Text::unknown());
            return state.with_status(Status::Success);
        };
        if command.prefix().starts_with('-') {
            return self.abort(state, UNDECIDED);
        }
        let ending = self.run_program(arguments, &state);
        let may_block = ending.may_block;
        state.preparations = Some(ending.preparations.clone());
        // The script has named its real program, so what came before it was meant to return.
        state.may_block = false;
        self.apply(&mut state, ending);
        // If the program cannot be executed, the trap on EXIT may still run.
        if state.status.is_failure() && !state.on_exit.is("") {
            return self.exit(state);
        }
        State { flow: Flow::Gone, may_block, ..state }
    }

    fn source(&mut self, operands: &[Text], mut state: State) -> Vec<State> {
        let Some((Text::Known(file), arguments)) = operands.split_first() else {
            return vec![self.abort(state, UNDECIDED)];
        };
        let dialect = self.dialect;
        let read = self.as_process(&state, |container| {
            let mark = container.touched.len();
            let mut read = || {
                let mut file = file.clone();
                if !file.contains('/') {
                    match container.search(&file, READ, Caller::Shell(""))? {
                        PathLookup::Found(found) => file = Traced::from(&*found.to_str_lossy()),
                        _ if dialect != Dialect::Dash => {}
                        _ => return Err(Halt::Undecided(End::Undecided)),
                    }
                }
                let (real, text) = container.read_script(".", dialect, &file)?;
                if container.may_have_changed(mark, &[Effect::Anything]) {
                    return Err(Halt::Undecided(End::EarlierCommand));
                }
                Ok((Source::new(&file, Some(&real)), text))
            };
            read().map_err(|halt| Box::new(container.halted(halt, mark)))
        });
        let (source, text) = match read {
            Ok(read) if arguments.is_empty() || self.is_bash() => read,
            Ok(_) => return vec![self.abort(state, UNDECIDED)],
            Err(ending) => {
                self.apply(&mut state, *ending);
                return match (state.status.is_failure(), self.dialect) {
                    (false, _) => vec![State { flow: Flow::Gone, ..state }],
                    (true, _) if self.is_strict => vec![self.exit(state)],
                    (true, Dialect::Bash) => vec![state],
                    (true, _) => vec![self.exit(state.clone()), state],
                };
            }
        };

        let outer_arguments =
            (!arguments.is_empty()).then(|| mem::replace(&mut state.arguments, arguments.into()));
        self.container.call_chain.push(Step::Line(self.source.name.as_bytes().into(), self.line));
        self.calls.push("source".into());
        let outer_loops = mem::take(&mut self.loops);
        let mut branches = self.run_text(&text, source, state);
        self.loops = outer_loops;
        self.calls.pop();
        self.container.call_chain.pop();
        for branch in &mut branches {
            if branch.flow == Flow::Return {
                branch.flow = Flow::Next;
            }
            if let Some(outer) = &outer_arguments {
                // bash keeps what `set --` has set in there.
                branch.arguments = if *branch.arguments == *arguments {
                    outer.clone()
                } else {
                    [Text::Any].into()
                };
            }
        }
        branches
    }

    fn command_builtin(&mut self, operands: &[Text], state: State) -> Vec<State> {
        match operands.first().map_or("", Text::prefix) {
            "-v" | "-V" => vec![self.describe(&operands[1..], operands[0].is("-v"), state)],
            // `command` also keeps a special builtin's error from ending the shell.
            name if name.starts_with('-') || SPECIAL_BUILTINS.contains(&name) => {
                vec![self.abort(state, UNDECIDED)]
            }
            _ => self.nested(state, |shell, state| shell.call_builtin_or_program(operands, state)),
        }
    }

    /// `command -v`, `type` and `hash`. With `prints_path`, the output is only the program's path.
    fn describe(&mut self, operands: &[Text], prints_path: bool, mut state: State) -> State {
        let name = &match operands {
            [Text::Known(name)]
                if !name.is_empty()
                    && !name.starts_with('-')
                    && (prints_path || !name.contains('/')) =>
            {
                name.as_command()
            }
            [option, ..] if option.is("-p") && operands.len() > 2 => {
                return self.abort(state, UNDECIDED);
            }
            _ => "".into(),
        };
        let is_own = state.functions.contains_key(&**name) || self.is_builtin(name);
        // busybox may also find an applet.
        let is_applet = match self.dialect {
            Dialect::Busybox | Dialect::Posix => self
                .container
                .applets(&self.program)
                .is_none_or(|applets| applets.contains(name.as_bytes())),
            _ => false,
        };
        let (mut status, mut fault, mut output) = (Status::Unknown, None, Text::unknown());
        if !name.is_empty()
            && !is_own
            && !name.starts_with(|c: char| c.is_ascii_punctuation() && c != '/')
            && !is_keyword(name)
        {
            let prefix = format!("{}: line {}", self.source.name, self.line);
            let ending =
                self.as_process(&state, |container| container.locate(name, Caller::Shell(&prefix)));
            if let Some(ending) = ending.filter(|ending| !is_applet || ending.fault.is_none()) {
                (status, fault) = (ending.status, ending.fault);
                if prints_path && !is_applet {
                    output = ending.output;
                }
            }
        }
        self.print(&mut state, &output);
        state.set_fault(if state.may_block { None } else { fault });
        State { status, ..state }
    }

    fn printf(&mut self, operands: &[Text], state: &mut State) -> Result<Status, Abort> {
        self.spend_bytes(
            operands.first().map_or(0, |format| 32 * format.prefix().matches('%').count()),
        )?;
        match operands {
            [option, name, ..] if option.is("-v") => {
                self.assign(state, name.known().ok_or(UNDECIDED)?, Value::ANY)?
            }
            [format, arguments @ ..] => match formatted(format, arguments) {
                Some(output) => {
                    self.print(state, &output);
                    return Ok(Status::Success);
                }
                None => self.print(state, &Text::unknown()),
            },
            [] => {}
        }
        Ok(Status::Unknown)
    }
}

/// `operands`, without a leading `--`.
pub(super) fn after_dashes(operands: &[Text]) -> &[Text] {
    if operands.first().is_some_and(|first| first.is("--")) { &operands[1..] } else { operands }
}

fn is_keyword(name: &str) -> bool {
    "case coproc do done elif else esac fi for function if in select then time until while"
        .split(' ')
        .any(|keyword| keyword == name)
}
