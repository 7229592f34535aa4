//! Why a start fails, as data that can be compared, and the steps that led there.

use std::fmt;

use bstr::ByteSlice;
use imgverify_engine::{fs::path, report::End, rootfs::view::Unreadable};

use crate::{Problem, problem::Hint};

/// What identifies a failure, apart from its wording. Two trees fail alike if these are equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Failure {
    pub reason: Reason,
    /// The rooted path that failed, or the name that was searched for.
    pub subject: Vec<u8>,
}

/// What is wrong with the subject of a [`Failure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    CommandUnset,
    UnknownUser,
    WorkingDirectory,
    /// The path does not exist.
    Absent,
    /// No folder of a search path has the name.
    NotFound,
    /// Only a relative entry of PATH has the name.
    RelativePath,
    /// The user may not enter the directory.
    Unsearchable,
    NotAFile,
    /// The user may not read or execute the file.
    Forbidden,
    /// The file's bytes are not what the kernel or the loader can use.
    Format,
    /// The program has a file capability that the container lacks.
    FileCapability,
    /// The library lacks a symbol version.
    Version,
    /// No object defines the symbol.
    Symbol,
    /// The file needs a newer CPU, or a smaller page size.
    Machine,
    /// The file is a WebAssembly module.
    WebAssembly,
    /// The file is on a `noexec` mount.
    NoExec,
    /// A script may not write to the file, or in the folder.
    Unwritable,
    /// The shell will not go on with the script.
    Refused,
    /// busybox was built without the applet.
    Applet,
    /// The wrapper lacks the capabilities to switch users.
    SwitchDenied,
    /// An argument, the variable or all of them are more than the kernel takes.
    TooLarge,
    /// The volume cannot be mounted at the path.
    Mount,
}

impl Reason {
    pub(crate) fn of(self, subject: impl AsRef<[u8]>) -> Failure {
        Failure { reason: self, subject: subject.as_ref().to_vec() }
    }
}

/// One step of the call chain from the command to the program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// A command as it is written, or a file that it resolves to.
    Program(Vec<u8>),
    /// The name in a `#!` line.
    Interpreter(Vec<u8>),
    /// The name that `env` searches for.
    Env(Vec<u8>),
    /// The interpreter of a binfmt_misc handler.
    Handler(Vec<u8>),
    Loader(Vec<u8>),
    Library(Vec<u8>),
    /// A line of a script. For `sh -c`, the script is the shell.
    Line(Vec<u8>, u32),
}

impl Step {
    /// The last name of the file that this step stands for.
    pub fn file_name(&self) -> &[u8] {
        path::split(self.name()).1
    }

    pub(crate) fn name(&self) -> &[u8] {
        match self {
            Self::Program(name)
            | Self::Interpreter(name)
            | Self::Env(name)
            | Self::Handler(name)
            | Self::Loader(name)
            | Self::Library(name)
            | Self::Line(name, _) => name,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Program(name) => write!(f, "{}", name.as_bstr()),
            Self::Interpreter(name) => write!(f, "#!{}", name.as_bstr()),
            Self::Env(name) => write!(f, "env {}", name.as_bstr()),
            Self::Handler(name) => write!(f, "binfmt_misc {}", name.as_bstr()),
            Self::Loader(name) => write!(f, "loader {}", name.as_bstr()),
            Self::Library(name) => write!(f, "needs {}", name.as_bstr()),
            Self::Line(script, line) => write!(f, "line {line} of {}", script.as_bstr()),
        }
    }
}

/// A failure with all that is known of it.
#[derive(Clone, Debug)]
pub(crate) struct Failed {
    pub(crate) failure: Failure,
    pub(crate) problem: Problem,
    /// False if the script gets here only after a program that may run for ever.
    pub(crate) certain: bool,
}

/// Why a check stopped before the program ran.
#[derive(Clone, Debug)]
pub(crate) enum Halt {
    Fails(Box<Failed>),
    /// It cannot be told whether the program runs.
    Undecided(End),
    Unreadable(Unreadable),
}

impl Halt {
    /// A failure that comes before the command is looked up.
    pub(crate) fn early(failure: Failure, problem: Problem) -> Self {
        Self::Fails(Box::new(Failed { failure, problem, certain: true }))
    }

    /// Gives a failure that has no hint yet the one that `find` finds. Any other halt stays as it is.
    pub(crate) fn or_hint(mut self, find: impl FnOnce() -> Option<Hint>) -> Self {
        if let Self::Fails(failed) = &mut self
            && failed.problem.hint.is_none()
        {
            failed.problem.hint = find();
        }
        self
    }

    /// Takes out the path that was looked for, unless `name` shows all of `word` anyway.
    pub(crate) fn concealing(self, word: &str, name: &str) -> Self {
        match self {
            _ if word == name => self,
            Self::Fails(mut failed) if failed.failure.reason == Reason::Absent => {
                failed.problem.path = None;
                Self::Fails(failed)
            }
            Self::Unreadable(unreadable) => Self::Unreadable(Unreadable {
                why: format!("{name} cannot be looked up"),
                ..unreadable
            }),
            halt => halt,
        }
    }

    /// Gives a failure `hint`, in the place of any that it has.
    pub(crate) fn because(mut self, hint: Hint) -> Self {
        if let Self::Fails(failed) = &mut self {
            failed.problem.hint = Some(hint);
        }
        self
    }

    /// Says that secure mode is why the loader passed a library over, if the image has it.
    pub(crate) fn in_secure_mode(mut self) -> Self {
        if let Self::Fails(failed) = &mut self
            && let Some(Hint::OutsideLibraryPath(path)) = &failed.problem.hint
        {
            failed.problem.hint = Some(Hint::SecureMode(path.clone()));
        }
        self
    }

    /// Explains the failure of a `command` that has a space in it.
    pub(crate) fn or_unsplit(self, command: &str) -> Self {
        self.or_hint(|| command.contains(' ').then_some(Hint::Unsplit))
    }
}

impl From<Unreadable> for Halt {
    fn from(unreadable: Unreadable) -> Self {
        Self::Unreadable(unreadable)
    }
}
