//! One branch through a script, and how branches are merged.

use std::{
    collections::{BTreeMap, HashSet},
    rc::Rc,
    sync::Arc,
};

use brush_parser::ast;
use imgverify_engine::report::Reach;

use crate::{
    container::{
        changes::FileChanges,
        process::{self, Process, Status},
    },
    failure::Failed,
    workload::{
        environment::{Value, Variable},
        provenance::{Place, Provenance, Trust},
        text::{self, Text},
    },
};

/// With more branches than this, they are merged, and what differs between them becomes unknown.
const BRANCHES: usize = 12;
/// After this many steps fewer are kept apart, so that a long script ends within the budget.
const LONG_CHECK: usize = 20_000;
const BRANCHES_IF_LONG: usize = 3;

/// What the shell does next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flow {
    Next,
    /// It leaves this many loops.
    Break(u32),
    Continue(u32),
    Return,
    Exit,
    /// It has become another program, or cannot be followed.
    Gone,
}

/// An option of the shell.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Setting {
    #[default]
    Off,
    On,
    Either,
}

impl Setting {
    /// What `test` gives with the option on or off, if it is the same for each that may be.
    pub(super) fn decide(self, test: impl Fn(bool) -> Option<bool>) -> Option<bool> {
        match self {
            Self::Either => test(false).filter(|truth| test(true) == Some(*truth)),
            _ => test(self == Self::On),
        }
    }

    fn join(self, other: Self) -> Self {
        if self == other { self } else { Self::Either }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Options {
    pub(super) errexit: Setting,
    pub(super) nounset: Setting,
    pub(super) pipefail: Setting,
    pub(super) allexport: Setting,
    /// Also on for the options of bash that change what a pattern matches.
    pub(super) noglob: Setting,
    pub(super) nocasematch: Setting,
}

impl Options {
    fn join(self, other: Self) -> Self {
        Self {
            errexit: self.errexit.join(other.errexit),
            nounset: self.nounset.join(other.nounset),
            pipefail: self.pipefail.join(other.pipefail),
            allexport: self.allexport.join(other.allexport),
            noglob: self.noglob.join(other.noglob),
            nocasematch: self.nocasematch.join(other.nocasematch),
        }
    }
}

/// Where commands come from.
#[derive(Clone, Default)]
pub(super) struct Source {
    /// The script as it was named, or for `sh -c` the shell.
    pub(super) name: Rc<str>,
    /// Its rooted path, if it is a file.
    pub(super) path: Option<Rc<[u8]>>,
    pub(super) has_crlf: bool,
    /// As [`Script::last_exec`](crate::shell::syntax::Script::last_exec).
    pub(super) last_exec: usize,
    /// False inside `eval` and `$( )`, whose lines are not the file's.
    pub(super) has_lines: bool,
    /// Where its text came from.
    pub(super) provenance: Provenance,
    /// How many characters come before the first secret or fragment in its text.
    pub(super) clear: usize,
    /// As [`Script::glued`](crate::shell::syntax::Script::glued).
    pub(super) glued: Arc<HashSet<usize>>,
}

impl Source {
    pub(super) fn new(name: &str, path: Option<&[u8]>) -> Self {
        Self { name: name.into(), path: path.map(Rc::from), has_lines: true, ..Self::default() }
    }

    /// The provenance of what `word` spells out, in a position that gives it at most `trust`.
    pub(super) fn provenance_of(&self, word: &ast::Word, trust: Trust) -> Provenance {
        match &word.loc {
            Some(span) if !self.glued.contains(&span.start.index) => {
                if self.provenance.trust < Trust::Operand && span.end.index <= self.clear {
                    Provenance::new(Place::Script, trust.min(Trust::Command))
                } else {
                    self.provenance.at_most(trust)
                }
            }
            _ => self.provenance.at_most(Trust::Fragment),
        }
    }
}

pub(super) struct Function {
    pub(super) body: ast::FunctionBody,
    pub(super) source: Source,
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

/// The variables that `local` has replaced in one call of a function.
pub(super) type Frame = Rc<BTreeMap<String, Variable>>;

#[derive(Clone)]
pub(super) struct State {
    pub(super) process: Process,
    /// `$1` and so on.
    pub(super) arguments: Rc<[Text]>,
    pub(super) options: Options,
    /// `None` stands for a name that has a function only on some of the merged branches.
    pub(super) functions: Rc<BTreeMap<String, Option<Rc<Function>>>>,
    pub(super) frames: Vec<Frame>,
    /// The commands of `trap`; empty if there is none.
    pub(super) on_exit: Text,
    pub(super) on_error: Text,
    pub(super) flow: Flow,
    pub(super) status: Status,
    /// What the last command could not start.
    pub(super) fault: Option<Rc<Failed>>,
    /// The fault of the condition that led into the current branch.
    pub(super) branch_fault: Option<Rc<Failed>>,
    /// The last program or script that was looked for and not found.
    pub(super) sought: Option<Rc<Failed>>,
    /// The fault of the command whose `$?` was read last.
    pub(super) saved_fault: Option<Rc<Failed>>,
    /// What has been written so far, inside `$( )`.
    pub(super) output: Text,
    /// How far the last command was followed, if it was a program.
    pub(super) reach: Option<Reach>,
    /// The changes before the program that has taken the shell's place.
    pub(super) preparations: Option<FileChanges>,
    /// Whether it has passed a program that may run for ever.
    pub(super) may_block: bool,
    /// Whether it has passed one that looks like a server.
    pub(super) stays: bool,
    pub(super) gives_up: bool,
}

impl State {
    pub(super) fn new(process: Process, arguments: &[Text], options: Options) -> Self {
        Self {
            process,
            arguments: arguments.into(),
            options,
            functions: Rc::default(),
            frames: Vec::new(),
            on_exit: "".into(),
            on_error: "".into(),
            flow: Flow::Next,
            status: Status::Success,
            fault: None,
            branch_fault: None,
            sought: None,
            saved_fault: None,
            output: "".into(),
            reach: None,
            preparations: None,
            may_block: false,
            stays: false,
            gives_up: false,
        }
    }

    #[must_use]
    pub(super) fn with_status(self, status: Status) -> Self {
        Self { status, fault: None, ..self }
    }

    /// Notes why the last command failed. After a program that may run for ever, that is not certain.
    pub(super) fn set_fault(&mut self, fault: Option<Rc<Failed>>) {
        self.fault = match fault {
            Some(fault) if self.may_block => {
                Some(Rc::new(Failed { certain: false, ..Failed::clone(&fault) }))
            }
            fault => fault,
        };
        if self.fault.is_some() {
            self.sought.clone_from(&self.fault);
        }
    }

    /// The cost, in bytes, of comparing it with another branch or merging the two.
    pub(super) fn weight(&self) -> usize {
        let saved = self.frames.iter().flat_map(|frame| frame.iter());
        let frames: usize =
            saved.map(|(name, variable)| name.len() + variable.value.weight()).sum();
        let functions: usize = self.functions.keys().map(|name| 2 + name.len() / 16).sum();
        let texts = self.on_exit.weight() + self.on_error.weight() + self.output.weight();
        self.process.weight() + text::weight(&self.arguments) + frames + functions + texts
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.flow, Flow::Exit | Flow::Gone)
    }

    /// The branch on which the last command succeeded, and the one on which it failed.
    pub(super) fn split(self) -> (Option<Self>, Option<Self>) {
        match self.status {
            Status::Success => (Some(self), None),
            Status::Failure(_) => (None, Some(self)),
            Status::Unknown => (
                Some(self.clone().with_status(Status::Success)),
                Some(self.with_status(Status::Failure(None))),
            ),
        }
    }

    /// Whether the two go on in the same way, whatever their variables are.
    fn has_course_of(&self, other: &Self) -> bool {
        self.flow == other.flow
            && self.status == other.status
            && self.arguments == other.arguments
            && self.options == other.options
            && self.functions == other.functions
            && (&self.on_exit, &self.on_error) == (&other.on_exit, &other.on_error)
    }

    fn has_variables_of(&self, other: &Self) -> bool {
        self.process.environment == other.process.environment
            && self.process.cwd == other.process.cwd
            && self.frames == other.frames
    }

    /// Whether nothing that is known differs between the two.
    pub(super) fn equals(&self, other: &Self) -> bool {
        self.has_course_of(other)
            && self.has_variables_of(other)
            && self.process.changes == other.process.changes
            && (&self.output, self.may_block) == (&other.output, other.may_block)
    }

    /// Makes this branch stand for `other` too. Both have the same flow.
    pub(super) fn absorb(&mut self, other: Self) {
        self.process.environment = self.process.environment.join(&other.process.environment);
        if self.process.cwd != other.process.cwd {
            self.process.cwd = None;
        }
        self.preparations = match (self.preparations.take(), other.preparations) {
            (None, None) => None,
            (own, theirs) => {
                let mut own = own.unwrap_or_else(|| self.process.changes.clone());
                own.merge(theirs.as_ref().unwrap_or(&other.process.changes));
                Some(own)
            }
        };
        self.process.changes.merge(&other.process.changes);
        self.arguments = text::join_lists(&self.arguments, &other.arguments).into();
        self.options = self.options.join(other.options);
        if self.functions != other.functions {
            let own = self.functions.clone();
            for name in own.keys().chain(other.functions.keys()) {
                if own.get(name) != other.functions.get(name) {
                    Rc::make_mut(&mut self.functions).insert(name.clone(), None);
                }
            }
        }
        for (own, other) in self.frames.iter_mut().zip(&other.frames) {
            *own = join_frames(own, other);
        }
        self.on_exit = self.on_exit.join(&other.on_exit);
        self.on_error = self.on_error.join(&other.on_error);
        self.status = self.status.join(other.status);
        self.fault = process::join_faults(self.fault.take(), other.fault);
        self.branch_fault = process::join_faults(self.branch_fault.take(), other.branch_fault);
        self.sought = self.sought.take().or(other.sought);
        self.saved_fault = process::join_faults(self.saved_fault.take(), other.saved_fault);
        self.output = self.output.join(&other.output);
        if other.reach.as_ref().map(|reach| reach.end) > self.reach.as_ref().map(|reach| reach.end)
        {
            self.reach = other.reach;
        }
        self.may_block |= other.may_block;
        self.stays |= other.stays;
        self.gives_up |= other.gives_up;
    }
}

fn join_frames(own: &Frame, other: &Frame) -> Frame {
    if own == other {
        return own.clone();
    }
    let mut joined = BTreeMap::new();
    for name in own.keys().chain(other.keys()) {
        let saved = match (own.get(name), other.get(name)) {
            (Some(own), Some(other)) => own.join(other),
            _ => Variable::exported(Value::ANY),
        };
        joined.insert(name.clone(), saved);
    }
    joined.into()
}

fn merge_where(branches: Vec<State>, alike: impl Fn(&State, &State) -> bool) -> Vec<State> {
    let mut merged: Vec<State> = Vec::new();
    for branch in branches {
        match merged.iter_mut().find(|earlier| alike(earlier, &branch)) {
            Some(earlier) => earlier.absorb(branch),
            None => merged.push(branch),
        }
    }
    merged
}

fn same_result(left: &State, right: &State) -> bool {
    left.flow == right.flow && left.status.is_failure() == right.status.is_failure()
}

/// Whether any two of `branches` could be merged.
pub(super) fn may_merge(branches: &[State]) -> bool {
    branches
        .iter()
        .enumerate()
        .any(|(at, left)| branches[..at].iter().any(|right| same_result(left, right)))
}

/// Merges the branches that are alike, and then others until few are left.
pub(super) fn merge(branches: Vec<State>, steps_spent: usize) -> Vec<State> {
    let most = if steps_spent < LONG_CHECK { BRANCHES } else { BRANCHES_IF_LONG };
    let mut branches = merge_where(branches, |left, right| {
        (left.has_ended() && same_result(left, right) && left.on_exit == right.on_exit)
            || (left.has_course_of(right) && left.has_variables_of(right))
    });
    if branches.len() > most {
        branches = merge_where(branches, State::has_course_of);
    }
    if branches.len() > most {
        // Two handlers of EXIT would merge into one that is not known, and may do anything.
        let keeps_traps = branches.len() <= 2 * BRANCHES;
        branches = merge_where(branches, |left, right| {
            same_result(left, right) && !(keeps_traps && left.on_exit != right.on_exit)
        });
    }
    branches
}
