//! Simple commands: their redirections and assignments, and calls of functions and programs.

use std::{mem, rc::Rc};

use brush_parser::ast::{
    self, CommandPrefixOrSuffixItem as Item, IoFileRedirectKind as Kind,
    IoFileRedirectTarget as Target, IoRedirect,
};

use super::{
    interpreter::{Abort, Dialect, SPECIAL_BUILTINS, Shell, UNDECIDED, exported_function},
    state::{Flow, Frame, Function, State},
};
use crate::{
    container::{
        changes::Effect,
        process::{Ending, Process, Status},
        writes::Write,
    },
    runc::lookup::Caller,
    workload::{
        environment::{Value, Variable},
        provenance::{Place, Provenance, Trust},
        text::Text,
    },
};

/// The builtins whose operands are assignments.
const DECLARING: [&str; 5] = ["export", "local", "readonly", "declare", "typeset"];
const ALWAYS_OPEN: [&str; 4] = ["/dev/null", "/dev/stdout", "/dev/stderr", "/dev/stdin"];

/// What redirections do to a command.
#[derive(Default)]
struct Redirected {
    may_fail: bool,
    diverts_output: bool,
    /// The ending of the command, if a file is certain not to open.
    failed: Option<Ending>,
}

/// A simple command with its words expanded.
#[derive(Default)]
struct Expanded {
    arguments: Vec<Text>,
    /// The arrays that a declaring builtin assigns.
    arrays: Vec<(String, Value)>,
    /// The variables that the command's own assignments have replaced.
    replaced: Vec<(String, Variable)>,
}

fn only_writes(redirect: &IoRedirect) -> bool {
    matches!(
        redirect,
        IoRedirect::OutputAndError(..)
            | IoRedirect::File(
                None | Some(1 | 2),
                Kind::Write | Kind::Append | Kind::DuplicateOutput,
                _
            )
    )
}

impl Shell<'_, '_> {
    pub(super) fn simple(&mut self, command: &ast::SimpleCommand, mut state: State) -> Vec<State> {
        let prefix = command.prefix.as_ref().map_or(&[][..], |prefix| &prefix.0);
        let suffix = command.suffix.as_ref().map_or(&[][..], |suffix| &suffix.0);
        self.container.budget.spend_bytes(16 * (prefix.len() + suffix.len()));
        let input = mem::replace(&mut self.input, Text::Any);
        let mut redirects = Vec::new();
        for item in prefix.iter().chain(suffix) {
            match item {
                Item::IoRedirect(redirect) => redirects.push(redirect),
                Item::AssignmentWord(_, word) => self.move_to(word.loc.as_ref()),
                _ => {}
            }
        }
        self.move_to(command.word_or_name.as_ref().and_then(|word| word.loc.as_ref()));

        // `exit $?` is plain `exit`, which keeps a status whose number is not known.
        let keeps_status = matches!(suffix, [Item::Word(word)] if word.value.trim_matches('"') == "$?")
            && command
                .word_or_name
                .as_ref()
                .is_some_and(|name| name.value == "exit" || name.value == "return");
        let suffix = if keeps_status { &[] } else { suffix };

        self.substituted = None;
        let expanded =
            match self.expand_command(prefix, command.word_or_name.as_ref(), suffix, &mut state) {
                Ok(expanded) => expanded,
                Err(abort) => return vec![self.abort(state, abort)],
            };
        let substituted = self.substituted.take();
        let is_special =
            expanded.arguments.first().is_some_and(|name| name.is("exec") || name.is(":"));
        let mut branches = self.redirected(&redirects, is_special, state, |shell, state| {
            if expanded.arguments.is_empty() {
                let (status, fault) = substituted.unwrap_or((Status::Success, None));
                return vec![State { status, fault, ..state }];
            }
            let name = expanded.arguments[0].prefix();
            let is_program = !state.functions.contains_key(name) && !shell.is_builtin(name);
            if is_program && redirects.iter().all(|redirect| only_writes(redirect)) {
                shell.container.input = input;
            }
            let branches = shell.call(&expanded.arguments, state);
            shell.container.input = Text::Any;
            if expanded.arrays.is_empty() {
                return branches;
            }
            shell.each(branches, |shell, state| {
                shell.attempt(state, |shell, state| {
                    expanded
                        .arrays
                        .iter()
                        .try_for_each(|(name, value)| shell.assign(state, name, value.clone()))
                })
            })
        });

        // Shells differ in whether an assignment outlasts a function or a special builtin.
        let name = expanded.arguments.first().map_or("", Text::prefix);
        for branch in &mut branches {
            self.container.budget.spend_bytes(32 * expanded.replaced.len());
            let may_last = branch.functions.contains_key(name) || SPECIAL_BUILTINS.contains(&name);
            for (name, before) in expanded.replaced.iter().rev() {
                let environment = &mut branch.process.environment;
                let after = if may_last {
                    before.join(&environment.variable(name))
                } else {
                    before.clone()
                };
                environment.put(name, after);
            }
        }
        branches
    }

    fn expand_command(
        &mut self,
        prefix: &[Item],
        name: Option<&ast::Word>,
        suffix: &[Item],
        state: &mut State,
    ) -> Result<Expanded, Abort> {
        let mut expanded = Expanded::default();
        if let Some(name) = name {
            if self.names_descriptor(name) {
                return Err(UNDECIDED);
            }
            // In `A=b c`, the command may be the rest of a value that lacks its quotes.
            let assigns = prefix.iter().any(|item| matches!(item, Item::AssignmentWord(..)));
            let trust = if assigns { Trust::Fragment } else { Trust::Scripted };
            expanded.arguments = self.expand_argument(name, trust, state)?;
        }
        let declares = name.is_some_and(|name| DECLARING.contains(&name.value.as_str()));
        for (at, item) in suffix.iter().enumerate() {
            match item {
                // In `{name}>file`, the shell picks a descriptor and stores its number.
                Item::Word(word)
                    if self.names_descriptor(word)
                        && matches!(suffix.get(at + 1), Some(Item::IoRedirect(_))) =>
                {
                    self.assign(state, word.value.trim_matches(['{', '}']), Value::ANY)?;
                }
                Item::AssignmentWord(assignment, _) if declares => match self
                    .evaluate(assignment, state)?
                {
                    (name, Value::Scalar(text)) if text != Text::Any => {
                        expanded.arguments.push(Text::from(format!("{name}=")).followed_by(&text));
                    }
                    (name, value) => {
                        expanded.arguments.push(name.as_str().into());
                        expanded.arrays.push((name, value));
                    }
                },
                Item::Word(word) | Item::AssignmentWord(_, word) => {
                    // A command follows `exec`, the name of a function, or `--`.
                    let may_be_command = match &expanded.arguments[..] {
                        [] | [_] => true,
                        [.., last] => last.is("--"),
                    };
                    let trust = if may_be_command { Trust::Scripted } else { Trust::Operand };
                    expanded.arguments.extend(self.expand_argument(word, trust, state)?);
                }
                Item::ProcessSubstitution(_, subshell) => {
                    self.process_substitution(subshell, state);
                    expanded.arguments.push(Text::Starts("/dev/fd/".into()));
                }
                Item::IoRedirect(_) => {}
            }
        }
        for item in prefix {
            let Item::AssignmentWord(assignment, _) = item else { continue };
            let (name, value) = self.evaluate(assignment, state)?;
            let before = state.process.environment.variable(&name);
            self.assign(state, &name, value)?;
            if !expanded.arguments.is_empty() {
                let variable =
                    Variable { exported: true, ..state.process.environment.variable(&name) };
                state.process.environment.put(&name, variable);
                expanded.replaced.push((name, before));
            }
        }
        Ok(expanded)
    }

    fn names_descriptor(&self, word: &ast::Word) -> bool {
        let name = word.value.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
        matches!(self.dialect, Dialect::Bash | Dialect::Posix)
            && name.is_some_and(|name| !name.is_empty() && !name.contains([',', '.']))
    }

    /// The fields of `word`. What the script spells out there gets at most `trust`.
    fn expand_argument(
        &mut self,
        word: &ast::Word,
        trust: Trust,
        state: &mut State,
    ) -> Result<Vec<Text>, Abort> {
        let written = self.source.provenance_of(word, trust);
        let mut fields = self.expand_fields(&word.value, state)?;
        for field in &mut fields {
            let Provenance { place, trust } = field.provenance();
            if place == Place::Nowhere || written.trust < trust.min(Trust::Operand) {
                *field = field.with(written.at_most(trust), 0);
            }
        }
        Ok(fields)
    }

    fn process_substitution(&mut self, subshell: &ast::SubshellCommand, state: &mut State) {
        let ending = self.subshell(state, |shell, child| {
            shell.nested(child, |shell, child| shell.list(&subshell.list, vec![child]))
        });
        state.process.changes = ending.changes;
    }

    /// Follows `body` with `redirects`, and adds the branch on which a file cannot be opened.
    /// For a special builtin, that may end the shell.
    pub(super) fn redirected(
        &mut self,
        redirects: &[&IoRedirect],
        is_special: bool,
        mut state: State,
        body: impl FnOnce(&mut Self, State) -> Vec<State>,
    ) -> Vec<State> {
        self.container.budget.spend_bytes(32 * redirects.len());
        let mut effects = Redirected::default();
        for redirect in redirects {
            match self.redirect(redirect, &mut effects, &mut state) {
                Ok(()) => {}
                // A shell may expand the word in a child process, and so survive.
                Err(Abort::Refused(_)) => return vec![self.abort(state, UNDECIDED)],
                Err(abort) => return vec![self.abort(state, abort)],
            }
            if let Some(failed) = effects.failed.take() {
                self.apply(&mut state, failed);
                return vec![if is_special && self.is_strict { self.exit(state) } else { state }];
            }
        }
        let before = state.clone();
        let mut branches = body(self, state);
        if effects.diverts_output {
            for branch in &mut branches {
                branch.output = before.output.clone();
            }
        }
        // A command that fails anyway fails alike if it is skipped.
        let fails_anyway =
            branches.iter().all(|branch| branch.flow == Flow::Next && branch.status.is_failure());
        if effects.may_fail && !fails_anyway {
            let skipped = before.with_status(Status::Failure(None));
            branches.push(if is_special && self.is_strict { self.exit(skipped) } else { skipped });
        }
        branches
    }

    fn redirect(
        &mut self,
        redirect: &IoRedirect,
        effects: &mut Redirected,
        state: &mut State,
    ) -> Result<(), Abort> {
        let (word, writes) = match redirect {
            IoRedirect::HereString(_, word) => {
                return self.expand_text(&word.value, state).map(drop);
            }
            IoRedirect::HereDocument(_, document) => {
                if document.requires_expansion {
                    self.expand_document(&document.doc.value, state)?;
                }
                return Ok(());
            }
            IoRedirect::OutputAndError(word, _) => {
                // To some shells, `command &> file` is two commands.
                if self.dialect == Dialect::Posix {
                    return Err(UNDECIDED);
                }
                effects.diverts_output = true;
                (word, true)
            }
            IoRedirect::File(descriptor, kind, target) => {
                let writes = !matches!(kind, Kind::Read | Kind::DuplicateInput);
                effects.diverts_output |= descriptor.unwrap_or(i32::from(writes)) == 1;
                match target {
                    Target::Filename(word) => (word, writes),
                    Target::Duplicate(word)
                        if word.value.parse::<u8>().is_err() && word.value != "-" =>
                    {
                        (word, writes)
                    }
                    Target::Duplicate(word) if word.value == "2" => return Ok(()),
                    Target::ProcessSubstitution(_, subshell) => {
                        self.process_substitution(subshell, state);
                        self.print(state, &Text::unknown());
                        return Ok(());
                    }
                    // More than the command's own output may be read now.
                    Target::Duplicate(_) | Target::Fd(_) => {
                        self.print(state, &Text::unknown());
                        return Ok(());
                    }
                }
            }
        };
        let file = self.expand_text(&word.value, state)?;
        if file.is("/dev/stdout") {
            self.print(state, &Text::unknown());
        }
        if ALWAYS_OPEN.iter().any(|name| file.is(name)) {
            return Ok(());
        }
        effects.may_fail = true;
        let is_descriptor = matches!(redirect, IoRedirect::File(_, _, Target::Duplicate(_)));
        if writes {
            state.process.changes = self.as_process(state, |container| {
                // To bash, an unquoted word may be a pattern.
                if !file.prefix().contains(['*', '?', '[']) && !is_descriptor {
                    effects.failed = container.failed_write(&file, Write::Open);
                }
                container.note_change(Effect::Data, &file);
                container.process.changes.clone()
            });
        }
        Ok(())
    }

    /// Calls a function, a builtin or a program.
    fn call(&mut self, arguments: &[Text], state: State) -> Vec<State> {
        // A name that is not known may be a function, or a builtin such as `exec`.
        let Some(name) = arguments[0].known() else {
            if arguments[0].prefix().contains('/') {
                return self.call_program(arguments, state);
            }
            return vec![self.abort(state, UNDECIDED)];
        };
        match state.functions.get(name).cloned() {
            Some(Some(function)) => self.call_function(name, &function, &arguments[1..], state),
            Some(None) => vec![self.abort(state, UNDECIDED)],
            None if state.process.environment.listed(&exported_function(name)).is_some() => {
                vec![self.abort(state, UNDECIDED)]
            }
            None => self.call_builtin_or_program(arguments, state),
        }
    }

    fn call_function(
        &mut self,
        name: &str,
        function: &Rc<Function>,
        arguments: &[Text],
        mut state: State,
    ) -> Vec<State> {
        let outer_arguments = mem::replace(&mut state.arguments, arguments.into());
        state.frames.push(Frame::default());
        let (outer_source, outer_line) =
            (mem::replace(&mut self.source, function.source.clone()), self.line);
        let outer_loops = mem::take(&mut self.loops);
        self.calls.push(name.into());
        let outer_exec = mem::replace(&mut self.caller_has_exec, self.has_exec);
        let mut branches =
            self.redirected_compound(&function.body.0, function.body.1.as_ref(), state);
        self.calls.pop();
        (self.has_exec, self.caller_has_exec) = (self.caller_has_exec, outer_exec);
        (self.source, self.line, self.loops) = (outer_source, outer_line, outer_loops);

        for branch in &mut branches {
            self.container
                .budget
                .spend_bytes(branch.frames.last().map_or(0, |frame| 32 * frame.len()));
            branch.arguments = outer_arguments.clone();
            for (name, saved) in branch.frames.pop().unwrap_or_default().iter() {
                branch.process.environment.put(name, saved.clone());
            }
            if branch.flow == Flow::Return {
                branch.flow = Flow::Next;
            }
        }
        branches
    }

    pub(super) fn call_program(&mut self, arguments: &[Text], mut state: State) -> Vec<State> {
        let ending = self.run_program(arguments, &state);
        if ending.fault.is_some() && state.functions.contains_key("command_not_found_handle") {
            return vec![self.abort(state, UNDECIDED)];
        }
        // So that a probe is not taken to depend on what the container's only program does.
        if self.is_one_command {
            state.preparations = Some(ending.preparations.clone());
        }
        self.apply(&mut state, ending);
        vec![state]
    }

    pub(super) fn run_program(&mut self, arguments: &[Text], state: &State) -> Ending {
        let prefix = format!("{}: line {}", self.source.name, self.line);
        let busybox =
            matches!(self.dialect, Dialect::Busybox | Dialect::Posix).then(|| self.program.clone());
        let exported = state.process.environment.inherited();
        self.container.budget.spend_bytes(2 * state.process.weight() + prefix.len());
        self.as_process(state, |container| {
            let mut process = Process { environment: exported, ..container.process.clone() };
            // The shell searches its own PATH, even if that is not exported.
            if process.environment.listed("PATH").is_none() {
                process.environment.export("PATH", Text::Any);
            }
            match &busybox {
                Some(busybox) => {
                    container.run_from_busybox(process, arguments, Caller::Shell(&prefix), busybox)
                }
                None => container.run(process, arguments, Caller::Shell(&prefix)),
            }
        })
    }
}
