//! Assignments, and the builtins that set variables.

use std::rc::Rc;

use brush_parser::ast::{self, AssignmentName, AssignmentValue};
use imgverify_engine::{fs::path, report::End};

use super::{
    interpreter::{Abort, Dialect, Shell, UNDECIDED, exported_function},
    state::{Setting, State},
};
use crate::{
    container::process::Status,
    problem::Objection,
    workload::{
        environment::{Value, Variable},
        provenance::{Place, Provenance, Trust},
        text::Text,
    },
};

const VARIABLES: usize = 4000;
const ARRAY_ITEMS: usize = 1000;
/// What a shell may set by itself, to values that are not known.
const OF_THE_SHELL: &str = "_ BB_ASH_VERSION EPOCHREALTIME EPOCHSECONDS GROUPS HOSTNAME HOSTTYPE LINENO MACHTYPE OLDPWD \
    OPTERR OSTYPE PIPESTATUS PPID PS1 PS2 PS4 RANDOM SECONDS SHELL SHELLOPTS SHLVL SRANDOM TERM";
const OF_BASH: &str = "BASH BASHOPTS BASHPID BASH_ARGC BASH_ARGV BASH_ARGV0 BASH_COMMAND BASH_EXECUTION_STRING \
    BASH_LINENO BASH_REMATCH BASH_SUBSHELL BASH_VERSINFO BASH_VERSION";

fn is_name(text: &str) -> bool {
    !text.starts_with(|c: char| c.is_ascii_digit())
        && !text.is_empty()
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn scalar(text: impl Into<Text>) -> Variable {
    Variable { value: Value::Scalar(text.into()), ..Variable::default() }
}

/// What the options of `declare` and its like ask for.
#[derive(Default)]
struct Attributes {
    local: bool,
    exported: bool,
    read_only: bool,
    converts: bool,
}

impl Shell<'_, '_> {
    /// Sets the variables that a shell sets as it starts.
    pub(super) fn set_own_variables(&self, state: &mut State) {
        let process = &mut state.process;
        let environment = &mut process.environment;
        let may_be_bash = matches!(self.dialect, Dialect::Bash | Dialect::Posix);
        let of_bash = if may_be_bash { OF_BASH } else { "_" };
        for name in OF_THE_SHELL.split(' ').chain(of_bash.split(' ')) {
            let exported = environment.variable(name).exported;
            environment.put(name, Variable { value: Value::ANY, exported, ..Variable::default() });
        }
        if self.is_bash() {
            environment.put("OSTYPE", scalar(Text::Starts("linux".into())));
        }
        environment.put("IFS", scalar(" \t\n"));
        environment.put("OPTIND", scalar("1"));
        if environment.listed("PATH").is_none() {
            environment.put("PATH", scalar(Text::unknown()));
        }
        // An inherited PWD is kept if it leads to the same directory.
        let cwd = process.cwd.as_deref().map_or(Text::unknown(), |cwd| path::show(cwd).into());
        let pwd = environment.listed("PWD").map_or(cwd.clone(), |inherited| inherited.join(&cwd));
        environment.export("PWD", pwd);
        if may_be_bash {
            let is_known = self.is_bash() && process.credentials.is_known();
            for name in ["UID", "EUID"] {
                let uid = if is_known {
                    process.credentials.identity.uid.to_string().into()
                } else {
                    Text::Any
                };
                environment
                    .put(name, scalar(environment.listed(name).map_or(uid, |_| Text::unknown())));
            }
        }
    }

    pub(super) fn value_of(&self, name: &str, state: &State) -> Value {
        match (name, self.dialect) {
            ("BASH_SOURCE", Dialect::Bash)
                if self.calls.first().is_some_and(|call| call == "main") =>
            {
                let own = Text::from(&*self.source.name);
                let items = if self.calls.len() == 1 { vec![own] } else { vec![own, Text::Any] };
                Value::Array(items.into())
            }
            ("FUNCNAME", Dialect::Bash) if !state.frames.is_empty() => {
                Value::Array(self.calls.iter().rev().map(|call| call.as_str().into()).collect())
            }
            ("FUNCNAME" | "BASH_SOURCE", Dialect::Bash | Dialect::Posix)
            | ("FUNCNAME", Dialect::Busybox) => Value::ANY,
            _ => {
                let value = state.process.environment.variable(name).value;
                self.container.budget.spend_bytes(name.len() + 4 * value.weight());
                let mut read = self.container.variables_read.borrow_mut();
                // The shell has replaced `HOSTNAME`, in which all replicas differ.
                if name != "HOSTNAME" && !read.contains(name) {
                    read.insert(name.into());
                }
                value
            }
        }
    }

    pub(super) fn assign(
        &mut self,
        state: &mut State,
        name: &str,
        value: Value,
    ) -> Result<(), Abort> {
        let value = match value {
            Value::Scalar(text) => Value::Scalar(self.held_by(name, &text)),
            Value::Array(items) => {
                Value::Array(items.iter().map(|item| self.held_by(name, item)).collect())
            }
            Value::Unset => Value::Unset,
        };
        let environment = &mut state.process.environment;
        let mut variable = environment.variable(name);
        if variable.read_only || !is_name(name) {
            return Err(UNDECIDED);
        }
        self.spend_bytes(32 + name.len() + value.weight() + variable.value.weight())?;
        if environment.len() > VARIABLES {
            return Err(Abort::Undecided(End::Limit));
        }
        variable.value = match (&variable.value, value) {
            _ if variable.converts => Value::ANY,
            (_, Value::Array(items)) if items.len() > ARRAY_ITEMS => Value::ANY,
            (Value::Array(items), Value::Scalar(text)) if items.len() > 1 && text != Text::Any => {
                Value::Array([text].into_iter().chain(items.iter().skip(1).cloned()).collect())
            }
            (_, value) => value,
        };
        if state.options.allexport != Setting::Off && !variable.exported {
            variable.exported = true;
            if state.options.allexport == Setting::Either {
                variable.value = Value::ANY;
            }
        }
        environment.put(name, variable);
        Ok(())
    }

    /// `text` as the value of `name`. What a script spells out for a variable may be a password.
    fn held_by(&self, name: &str, text: &Text) -> Text {
        let (own, of_script) = (text.provenance(), &self.source.provenance);
        if own.place != Place::Nowhere && own.place != of_script.place {
            return text.clone();
        }
        let trust = own.trust.min(of_script.trust).min(Trust::Fragment);
        text.with(Provenance::new(Place::Variable(name.into()), trust), 0)
    }

    /// The variable that `assignment` sets, and its new value.
    pub(super) fn evaluate(
        &mut self,
        assignment: &ast::Assignment,
        state: &mut State,
    ) -> Result<(String, Value), Abort> {
        let (name, is_element) = match &assignment.name {
            AssignmentName::VariableName(name) => (name, false),
            AssignmentName::ArrayElementName(name, _) => (name, true),
        };
        if assignment.append || is_element {
            self.require_bash()?;
        }
        let value = match &assignment.value {
            AssignmentValue::Scalar(word) => {
                let text = self.expand_text(&word.value, state)?;
                match self.value_of(name, state).text() {
                    Some(before) if assignment.append => Value::Scalar(before.followed_by(&text)),
                    _ => Value::Scalar(text),
                }
            }
            AssignmentValue::Array(elements) => {
                self.require_bash()?;
                let mut items =
                    if assignment.append { self.value_of(name, state).items() } else { Vec::new() };
                for (_, word) in elements {
                    items.extend(self.expand_fields(&word.value, state)?);
                }
                let has_indices = elements.iter().any(|(index, _)| index.is_some());
                if has_indices { Value::ANY } else { Value::Array(items.into()) }
            }
        };
        Ok((name.clone(), if is_element { Value::ANY } else { value }))
    }

    /// `export`, `readonly`, `local`, `declare` and `typeset`.
    pub(super) fn declare(
        &mut self,
        builtin: &str,
        operands: &[Text],
        state: &mut State,
    ) -> Result<(), Abort> {
        let mut attributes = Attributes {
            local: !["export", "readonly"].contains(&builtin) && !state.frames.is_empty(),
            exported: builtin == "export",
            read_only: builtin == "readonly",
            converts: false,
        };
        if matches!(self.dialect, Dialect::Dash | Dialect::Busybox) {
            let first = operands.first().map_or("", Text::prefix);
            let what = match (builtin, first) {
                ("local", _) if state.frames.is_empty() => Some("local outside a function"),
                ("local", "-a" | "-A" | "-i" | "-n" | "-r") | ("export", "-f") => {
                    Some("a declaration with options")
                }
                _ => None,
            };
            if let Some(what) = what {
                return Err(Abort::Refused(Objection::Lacks(what)));
            }
        }
        if operands.is_empty() || (builtin == "local" && state.frames.is_empty()) {
            return Err(UNDECIDED);
        }
        let mut of_functions = false;
        for operand in operands {
            if let Some(letters) = operand.prefix().strip_prefix('-') {
                self.require_bash()?;
                for letter in letters.chars() {
                    match letter {
                        'a' => {}
                        'g' => attributes.local = false,
                        'x' => attributes.exported = true,
                        'r' => attributes.read_only = true,
                        'A' | 'i' | 'l' | 'u' => attributes.converts = true,
                        'f' if builtin == "export" => of_functions = true,
                        _ => return Err(UNDECIDED),
                    }
                }
            } else if of_functions {
                let name = exported_function(operand.known().ok_or(UNDECIDED)?);
                state.process.environment.export(&name, Text::unknown());
            } else {
                self.declare_one(operand, &attributes, state)?;
            }
        }
        Ok(())
    }

    fn declare_one(
        &mut self,
        operand: &Text,
        attributes: &Attributes,
        state: &mut State,
    ) -> Result<(), Abort> {
        let (name, value) = match (operand.prefix().split_once('='), operand.known()) {
            (Some((name, value)), _) => (name, Some(operand.part(value))),
            (None, Some(name)) => (name, None),
            (None, None) => return Err(UNDECIDED),
        };
        if !is_name(name) {
            return Err(UNDECIDED);
        }
        let mut variable = state.process.environment.variable(name);
        if attributes.local
            && let Some(frame) = state.frames.last_mut()
            && !frame.contains_key(name)
        {
            self.container.budget.spend_bytes(4 * frame.len());
            Rc::make_mut(frame).insert(name.into(), variable.clone());
            // In dash, a local variable starts with the outer one's value.
            if variable.value != Value::Unset {
                variable.value =
                    if self.is_bash() && !variable.exported { Value::Unset } else { Value::ANY };
            }
        }
        variable.exported |= attributes.exported;
        variable.converts |= attributes.converts;
        state.process.environment.put(name, variable);
        if let Some(value) = value {
            self.assign(state, name, Value::Scalar(value))?;
        }
        // An array is assigned after its declaration, and so cannot be marked here.
        if attributes.read_only && operand.prefix().contains('=') {
            let variable = Variable { read_only: true, ..state.process.environment.variable(name) };
            state.process.environment.put(name, variable);
        }
        Ok(())
    }

    pub(super) fn unset(&mut self, operands: &[Text], state: &mut State) -> Result<(), Abort> {
        let of_functions = operands.first().is_some_and(|first| first.is("-f"));
        for operand in operands.iter().filter(|operand| !operand.is("-f") && !operand.is("-v")) {
            // As in `unset "${!PREFIX_@}"`.
            if operand.known().is_none() && !of_functions {
                state.process.environment.allow_unset();
                self.spend_bytes(4 * state.process.weight())?;
                continue;
            }
            let name = operand.known().ok_or(UNDECIDED)?;
            if of_functions {
                self.spend_bytes(4 * state.functions.len())?;
                Rc::make_mut(&mut state.functions).remove(name);
                continue;
            }
            let is_outer_local =
                state.frames.iter().rev().skip(1).any(|frame| frame.contains_key(name));
            let variable = state.process.environment.variable(name);
            // bash would uncover the variable's outer value, or remove a function of that name.
            if !is_name(name)
                || variable.read_only
                || is_outer_local
                || state.functions.contains_key(name)
            {
                return Err(UNDECIDED);
            }
            state.process.environment.put(name, Variable::default());
        }
        Ok(())
    }

    /// `read` and `mapfile`. Every operand that is a name is taken to be assigned.
    pub(super) fn read(&mut self, operands: &[Text], state: &mut State) -> Result<Status, Abort> {
        for operand in operands.iter().chain(&["REPLY".into(), "MAPFILE".into()]) {
            let name = operand.known().ok_or(UNDECIDED)?;
            if is_name(name) {
                self.assign(state, name, Value::ANY)?;
            }
        }
        Ok(Status::Unknown)
    }

    pub(super) fn getopts(
        &mut self,
        operands: &[Text],
        state: &mut State,
    ) -> Result<Status, Abort> {
        let name = operands.get(1).and_then(Text::known).ok_or(UNDECIDED)?;
        let at_start = operands.len() == 2
            && state.process.environment.get("OPTIND").is_some_and(|index| index.is("1"));
        let has_no_option = state
            .arguments
            .first()
            .is_none_or(|first| first.known().is_some_and(|first| !first.starts_with('-')));
        self.assign(state, name, Value::ANY)?;
        self.assign(state, "OPTARG", Value::ANY)?;
        if at_start && has_no_option {
            return Ok(Status::Failure(Some(1)));
        }
        self.assign(state, "OPTIND", Value::ANY)?;
        Ok(Status::Unknown)
    }
}
