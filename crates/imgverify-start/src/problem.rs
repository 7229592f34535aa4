//! What is wrong with a start, as data. `blame.rs` says whose fault it is, and `findings.rs` words it.

use imgverify_engine::{
    Code, Platform, Severity,
    layer::meta::{Kind, Meta},
    report::Origin,
};

use crate::{
    Capabilities, Occasion, Purpose, Step, kernel::sizes::Oversize, runc::mounts::Obstacle,
};

/// Why a workload does not start, may not, or could not be checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub(crate) fault: Fault,
    pub(crate) hint: Option<Hint>,
    pub(crate) condition: Option<Condition>,
    /// The rooted path at fault.
    pub path: Option<Vec<u8>>,
    /// What runc, the loader or the shell would print.
    pub(crate) symptom: Option<String>,
    /// The steps from the command to the fault.
    pub call_chain: Vec<Step>,
    pub severity: Severity,
    pub origin: Option<Origin>,
}

/// A `subject` names a file as a sentence would, with no word that may be a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    OutOfBudget,
    Unreadable(String),
    OtherOs(String),

    /// The image has no command. Its containers may have.
    NoCommand,
    NoCommandInContainer,
    InvalidUser(String),
    UnknownAccount(Account, String),
    UnmappedId {
        id: u32,
        highest: u32,
    },
    RelativeWorkingDir(String),
    /// A file of this kind is in the way, or else a link that leads nowhere.
    BlockedWorkingDir(String, Option<Kind>),
    Mount {
        destination: String,
        purpose: Purpose,
        obstacle: Obstacle,
    },
    /// The volume at this destination has unknown contents, and covers the command.
    MayBeHidden(String),
    NotInPath {
        subject: String,
        need: Need,
    },
    RelativePath {
        subject: String,
        command: String,
    },
    Unopened {
        subject: String,
        need: Need,
        uid: u32,
        why: Unopened,
    },

    TooLarge {
        what: Oversize,
        longest: usize,
    },
    TooManyScripts(Vec<u8>),
    Format(Format),
    CutOff,
    /// The ELF loader with this name is empty, cut off or for another CPU.
    BadLoader(Vec<u8>),
    /// The option in the `#!` line of this script ends in a carriage return.
    CarriageReturn(Vec<u8>),
    FileCapability(Capabilities),
    CpuLevel {
        needed: u32,
        found: u32,
    },
    PageSize {
        page: u64,
        largest: u64,
    },

    NoLibrary(Vec<u8>),
    BadLibrary(Vec<u8>, LibraryFault),
    NoVersion {
        library: Vec<u8>,
        version: Vec<u8>,
    },
    NoSymbol {
        name: Vec<u8>,
        is_glibc_on_musl: bool,
    },

    /// The shell of this name will not go on with a script.
    Refused(&'static str, Objection),
    Unwritable {
        uid: u32,
        why: Unwritable,
    },
    /// A script changes to a folder that does not exist.
    NoDirectory,
    NoApplet(String),
    SwitchToUnknown {
        wrapper: String,
        account: Account,
    },
    SwitchDenied {
        wrapper: String,
        uid: u32,
        lacking: Capabilities,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Account {
    User,
    Group,
}

impl Account {
    pub(crate) fn file(self) -> &'static str {
        match self {
            Self::User => "/etc/passwd",
            Self::Group => "/etc/group",
        }
    }
}

/// Why a shell refuses a script. It holds no text from there, which may be a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Objection {
    /// bash has this syntax.
    Lacks(&'static str),
    /// bash has the option of this name.
    LacksOption(&'static str),
    UnknownOption,
    Syntax,
    NotAScript,
}

/// What a file is needed as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Command,
    /// A script's interpreter, or an ELF loader.
    Interpreter,
    /// What an interpreter reads.
    Script,
    Library,
}

/// Why a process cannot open a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unopened {
    Absent,
    Unsearchable,
    NotAFile(Kind),
    NoExec,
    Forbidden { has_x_bit: bool, in_volume: bool },
}

/// Why a script cannot write to a file, or in a folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unwritable {
    ReadOnly,
    Forbidden,
    /// It may not change the mode or the owner.
    NotOwner,
    /// A folder on the way below it does not exist.
    NoFolder,
}

/// Why the kernel cannot execute a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Empty,
    WebAssembly,
    ByteOrderMark,
    BadShebang,
    Foreign { architecture: String, machine: Platform },
    BadElf,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LibraryFault {
    OtherCpu,
    CutOff,
    Empty,
    NotElf,
}

/// The likely cause of a fault.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Hint {
    Crlf,
    /// The command is built into bash, and the shell is another.
    OnlyInBash,
    /// The command has its arguments in it.
    Unsplit,
    UnsplitForEnv,
    /// An interpreter is given a command in the place of its script.
    CommandForInterpreter,
    /// The name in a `#!` line is not a path.
    BareInterpreter,
    NoLibc {
        is_musl: bool,
    },
    NoFile,
    Mode(Meta),
    NotADirectory(Vec<u8>),
    Loop(Vec<u8>),
    /// The volume at this destination covers the image's file.
    Hidden(String),
    HiddenElsewhere {
        volume: String,
        path: Vec<u8>,
    },
    NotInVolume(String),
    DanglingLink {
        path: Vec<u8>,
        target: Vec<u8>,
        deleted_by: Option<usize>,
    },
    Deleted {
        path: Vec<u8>,
        by: usize,
    },
    Elsewhere(Vec<u8>),
    OutsidePath(Vec<u8>),
    OutsideLibraryPath(Vec<u8>),
    /// The same, for a program that gains rights.
    SecureMode(Vec<u8>),
    ForeignLibrary {
        path: Vec<u8>,
        architecture: String,
    },
}

/// When a fault shows, if not at every start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    /// Only after a program that may run for ever.
    AfterProgram,
    NoCapabilities,
    Probe(Occasion),
}

impl Fault {
    pub(crate) fn code(&self) -> Code {
        match self {
            Self::OutOfBudget | Self::Unreadable(_) | Self::OtherOs(_) => Code::Unverified,
            Self::NoCommand | Self::NoCommandInContainer => Code::CommandUnset,
            Self::InvalidUser(_) | Self::UnknownAccount(..) | Self::SwitchToUnknown { .. } => {
                Code::UserUnknown
            }
            Self::UnmappedId { .. } => Code::IdmapTooSmall,
            Self::NoDirectory | Self::RelativeWorkingDir(_) | Self::BlockedWorkingDir(..) => {
                Code::WorkdirInvalid
            }
            Self::Mount { .. } => Code::MountInvalid,
            Self::MayBeHidden(_) | Self::RelativePath { .. } | Self::NoApplet(_) => {
                Code::EntrypointNotFound
            }
            Self::NotInPath { need, .. } | Self::Unopened { need, why: Unopened::Absent, .. } => {
                match need {
                    Need::Command | Need::Script => Code::EntrypointNotFound,
                    Need::Interpreter => Code::InterpreterMissing,
                    Need::Library => Code::LibraryMissing,
                }
            }
            Self::Unopened { need: Need::Library, .. }
            | Self::NoLibrary(_)
            | Self::BadLibrary(..)
            | Self::NoVersion { .. }
            | Self::NoSymbol { .. } => Code::LibraryMissing,
            Self::Unwritable { .. }
            | Self::Unopened { .. }
            | Self::FileCapability(_)
            | Self::SwitchDenied { .. } => Code::EntrypointDenied,
            Self::TooLarge { .. }
            | Self::TooManyScripts(_)
            | Self::Format(_)
            | Self::Refused(..)
            | Self::CutOff
            | Self::BadLoader(_)
            | Self::CarriageReturn(_)
            | Self::PageSize { .. } => Code::EntrypointFormat,
            Self::CpuLevel { .. } => Code::CpuUnsupported,
        }
    }

    /// The problem, with the severity and origin that it has unless more is known.
    pub(crate) fn into_problem(self) -> Problem {
        let code = self.code();
        let (severity, origin) = match self {
            Self::MayBeHidden(_) => (Severity::Warning, Some(Origin::Workload)),
            Self::Unwritable { why: Unwritable::ReadOnly, .. }
            | Self::UnmappedId { .. }
            | Self::Unopened { why: Unopened::NoExec, .. } => {
                (Severity::Error, Some(Origin::Workload))
            }
            _ => (code.explain().severity, code.usual_origin()),
        };
        Problem {
            fault: self,
            hint: None,
            condition: None,
            path: None,
            symptom: None,
            call_chain: Vec::new(),
            severity,
            origin,
        }
    }

    /// The problem of no one path, with the `symptom` that the runtime would print.
    pub(crate) fn printing(self, symptom: impl Into<String>) -> Problem {
        self.into_problem().printing(symptom)
    }

    /// The problem of the rooted `path`.
    pub(crate) fn at(self, path: &[u8]) -> Problem {
        Problem { path: Some(path.into()), ..self.into_problem() }
    }
}

impl Problem {
    /// That of a check that has spent its budget.
    pub fn out_of_budget() -> Self {
        Fault::OutOfBudget.into_problem()
    }

    pub(crate) fn printing(self, symptom: impl Into<String>) -> Self {
        Self { symptom: Some(symptom.into()), ..self }
    }

    /// Whether it is that a file is not found, or that the user may not open it.
    pub fn is_of_access(&self) -> bool {
        matches!(
            self.fault.code(),
            Code::EntrypointNotFound | Code::EntrypointDenied | Code::LibraryMissing
        )
    }
}
