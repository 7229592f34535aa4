//! Why a start fails, as data that can be compared, and the way that led there.

use std::fmt;

use bstr::ByteSlice;
use imgverify_engine::{
    fs::path,
    report::{Draft, End},
    rootfs::view::Unreadable,
};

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
    /// busybox was built without the applet.
    Applet,
    /// The wrapper lacks the capabilities to switch users.
    SwitchDenied,
    /// The volume cannot be mounted at the path.
    Mount,
}

impl Reason {
    pub(crate) fn of(self, subject: impl AsRef<[u8]>) -> Failure {
        Failure { reason: self, subject: subject.as_ref().to_vec() }
    }
}

/// One step on the way from the command to the program.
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

/// A failure with the way to it and its wording.
#[derive(Clone, Debug)]
pub(crate) struct Failed {
    pub(crate) failure: Failure,
    pub(crate) way: Vec<Step>,
    pub(crate) draft: Draft,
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
    pub(crate) fn early(failure: Failure, draft: Draft) -> Self {
        Self::Fails(Box::new(Failed { failure, way: Vec::new(), draft, certain: true }))
    }

    /// Rewords a failure. Any other halt stays as it is.
    pub(crate) fn reword(mut self, change: impl FnOnce(Draft) -> Draft) -> Self {
        if let Self::Fails(failed) = &mut self {
            failed.draft = change(failed.draft.clone());
        }
        self
    }

    /// Gives a failure that has no cause yet the one that `cause` finds.
    pub(crate) fn or_cause(self, cause: impl FnOnce() -> Option<String>) -> Self {
        self.reword(|mut draft| {
            draft.0.cause = draft.0.cause.or_else(cause);
            draft
        })
    }

    /// Gives a failure that has no cause yet this cause, and the fix for it.
    pub(crate) fn or_explain(self, cause: impl ToString, fix: impl ToString) -> Self {
        self.reword(|draft| match draft.0.cause {
            Some(_) => draft,
            None => draft.cause(cause).fix(fix),
        })
    }

    /// Takes out the path that was looked for, unless `name` shows all of `word` anyway.
    pub(crate) fn concealing(self, word: &str, name: &str) -> Self {
        match self {
            _ if word == name => self,
            Self::Fails(mut failed) if failed.failure.reason == Reason::Absent => {
                failed.draft.0.path = None;
                Self::Fails(failed)
            }
            Self::Unreadable(unreadable) => Self::Unreadable(Unreadable {
                why: format!("{name} cannot be looked up"),
                ..unreadable
            }),
            halt => halt,
        }
    }

    /// Says that the script has CRLF line ends.
    pub(crate) fn because_of_crlf(self) -> Self {
        self.reword(|draft| {
            draft.cause("the script has CRLF line ends").fix("save the script with LF line ends")
        })
    }

    /// Explains the failure of a `command` that has a space in it.
    pub(crate) fn or_unsplit(self, command: &str) -> Self {
        if !command.contains(' ') {
            return self;
        }
        self.or_explain(
            "the command and its arguments are one string, which nothing splits",
            "write each word as its own item of the list",
        )
    }
}

impl From<Unreadable> for Halt {
    fn from(unreadable: Unreadable) -> Self {
        Self::Unreadable(unreadable)
    }
}
