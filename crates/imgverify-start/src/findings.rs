//! The wording of a start's problems.

use std::fmt;

use bstr::ByteSlice;
use imgverify_engine::{
    fs::path,
    layer::meta::ACCESS_ACL,
    report::{Draft, text},
};

use crate::{
    Occasion, Problem, Purpose,
    kernel::sizes::{self, Oversize},
    problem::{
        Account, Condition, Fault, Format, Hint, LibraryFault, Need, Objection, Unopened,
        Unwritable,
    },
    runc::mounts::Obstacle,
};

const REBUILD: &str = "build the image again";
const SAME_RELEASE: &str = "build on the same distribution release as the image's base";

/// The sentences for one fault.
#[derive(Default)]
struct Words {
    message: String,
    cause: Option<String>,
    fix: Option<String>,
    /// What to put after the last step of the call chain.
    end: Option<String>,
}

fn say(message: impl Into<String>) -> Words {
    Words { message: message.into(), ..Words::default() }
}

impl Words {
    fn cause(self, cause: impl Into<String>) -> Self {
        Self { cause: Some(cause.into()), ..self }
    }

    fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    fn end(self, end: impl Into<String>) -> Self {
        Self { end: Some(end.into()), ..self }
    }
}

impl Problem {
    /// The finding.
    pub fn word(&self) -> Draft {
        let Words { message, cause, fix, .. } = self.words();
        let message = match self.condition {
            None => message,
            Some(Condition::AfterProgram) => format!("if the program before it ends, {message}"),
            Some(Condition::NoCapabilities) => format!("with all capabilities dropped, {message}"),
            Some(Condition::Probe(occasion)) => format!("the {occasion} fails: {message}"),
        };
        let mut draft = Draft::new(self.fault.code(), message)
            .severity(self.severity)
            .origin(self.origin)
            .with(self.path.as_deref(), Draft::path)
            .with(cause, Draft::cause)
            .with(fix, Draft::fix)
            .with(self.symptom(), Draft::symptom)
            .way(self.way());
        if let Fault::CpuLevel { needed, found } = self.fault {
            draft = draft.expected(cpu_level(needed)).found(cpu_level(found));
        }
        draft
    }

    /// Why, where that can be seen.
    pub fn cause(&self) -> Option<String> {
        self.words().cause
    }

    /// What to do, if the image or the workload is at fault.
    pub fn fix(&self) -> Option<String> {
        self.words().fix
    }

    /// What the runtime would print.
    pub fn symptom(&self) -> Option<String> {
        let Some(Condition::Probe(occasion)) = self.condition else { return self.symptom.clone() };
        let consequence = match occasion {
            Occasion::Readiness => "the pod is never Ready",
            Occasion::Startup => "the container never counts as started",
            Occasion::Liveness => "the probe never passes",
            Occasion::PostStart => "kubelet kills the container with FailedPostStartHook",
            Occasion::PreStop => "the container is stopped without it, with FailedPreStopHook",
        };
        Some(format!("{}; {consequence}", self.symptom.as_deref().unwrap_or_default()))
    }

    /// The call chain, as a finding's `way` shows it.
    pub fn way(&self) -> Vec<String> {
        let mut way = Vec::new();
        if let Some(Condition::Probe(occasion)) = self.condition {
            way.push(occasion.to_string());
        }
        way.extend(self.call_chain.iter().map(ToString::to_string));
        way.extend(self.words().end);
        way
    }

    fn words(&self) -> Words {
        let at = path::show(self.path.as_deref().unwrap_or_default());
        let words = of_fault(&self.fault, &at);
        match &self.hint {
            Some(hint) => with_hint(words, hint, &at),
            None => words,
        }
    }
}

/// `at` is the path at fault.
fn of_fault(fault: &Fault, at: &str) -> Words {
    let working_dir = |wanted: &str, why: &str| {
        say(format!("the working directory {wanted:?} {why}"))
            .fix("give an absolute path that is a directory or does not exist")
    };
    let add_account = |account: &Account| format!("use a numeric id, or add the {account} to {at}");
    let give_command = "give a command in each pod or container that uses it";
    match fault {
        Fault::OutOfBudget => say("the start could not be checked: it is past the work limit")
            .cause("its scripts, arguments, variables or libraries take too many steps to follow")
            .fix("start the container once to see that it runs, and accept this with --allow unverified"),
        Fault::Unreadable(why) => say(format!("the start could not be checked: {why}")),
        Fault::OtherOs(os) => say(format!("the start of a {os} image cannot be checked")),

        Fault::NoCommand => {
            say("the image has no command, so its start was not checked").fix(give_command)
        }
        Fault::NoCommandInContainer => {
            say("neither the container nor its image has a command").fix(give_command)
        }
        Fault::InvalidUser(user) => say(format!("{user:?} is not a valid user"))
            .fix("write user or user:group, with ids below 2147483648"),
        Fault::UnknownAccount(account, name) => {
            say(format!("the {account} {name:?} is not in {at}")).fix(add_account(account))
        }
        Fault::UnmappedId { id, highest } => {
            say(format!("the container runs with the id {id}, and its user namespace ends at {highest}"))
                .fix(format!("use ids up to {highest}, or remove hostUsers: false"))
        }
        Fault::RelativeWorkingDir(wanted) => working_dir(wanted, "is not absolute"),
        Fault::BlockedWorkingDir(wanted, kind) => {
            let kind = kind.map_or("link that leads nowhere".into(), |kind| kind.to_string());
            working_dir(wanted, &format!("cannot be created: {at} is a {kind}"))
        }
        Fault::Mount { destination, purpose, obstacle } => of_mount(destination, *purpose, obstacle),
        Fault::MayBeHidden(volume) => say(format!("the volume at {volume} may hide {at}"))
            .cause("the image has the command there, and what the volume holds is not known")
            .fix("if the volume does not supply the command, mount it elsewhere"),
        Fault::NotInPath { subject, need } => {
            say(format!("{subject} is not in PATH")).end("not in PATH").fix(match need {
                Need::Interpreter => "add it to the image, or correct the #! line",
                _ => "add it to the image, give its full path, or add its folder to PATH",
            })
        }
        Fault::RelativePath { subject, command } => {
            say(format!("{subject} is found only through a relative entry of PATH"))
                .fix(format!("write the command as ./{command}"))
                .end("relative")
        }
        Fault::Unopened { subject, need, uid, why } => of_unopened(subject, *need, *uid, *why, at),

        Fault::TooLarge { what, longest } => {
            let message = match what {
                Oversize::Argument(number) => format!("argument {number} does not fit in {longest} bytes"),
                Oversize::Variable(name) => format!("the variable {name} does not fit in {longest} bytes"),
                Oversize::Total => format!("the arguments and variables do not fit in {} bytes", sizes::TOTAL),
            };
            let cause = match what {
                Oversize::Total => "the kernel passes no more to a program with the usual stack of 8 MiB",
                _ => "the kernel passes no longer string to a program",
            };
            say(message).cause(cause).fix("pass large values in a mounted file").end("too long")
        }
        Fault::TooManyScripts(program) => {
            let most = crate::kernel::exec::SCRIPTS;
            say(format!("{} starts a chain of more than {most} scripts", program.as_bstr()))
                .fix("name a binary in the #! line")
                .end("too deep")
        }
        Fault::Format(format) => of_format(format, at),
        Fault::CutOff => say(format!("{at} is cut off"))
            .cause("its segments reach past the end of the file")
            .fix(REBUILD)
            .end("cut off"),
        Fault::BadLoader(name) => {
            say(format!("the ELF loader {} is empty, cut off or for another CPU", name.as_bstr()))
                .fix(REBUILD)
                .end("unusable")
        }
        Fault::CarriageReturn(script) => {
            say(format!("the #! line of {} ends in a carriage return", script.as_bstr())).end("CRLF")
        }
        Fault::FileCapability(lacking) => {
            let names = text::some_of(lacking.names(), 8);
            say(format!("{at} has the file capability {names}, which the container lacks")).fix(format!(
                "add {names} to securityContext.capabilities, or remove it from the file with setcap -r"
            ))
        }
        Fault::CpuLevel { needed, .. } => say(format!("{at} needs an {} CPU", cpu_level(*needed)))
            .fix("use an image for a lower level, or give the virtual machine the host's CPU model")
            .end("CPU too old"),
        Fault::PageSize { page, largest } => {
            say(format!("{at} is not aligned for pages of {page} bytes"))
                .cause(format!("its segments allow pages of at most {largest} bytes"))
                .fix("link it with -z max-page-size=65536, or use a kernel with smaller pages")
                .end("misaligned")
        }

        Fault::NoLibrary(name) => say(format!("the library {} is not found", name.as_bstr()))
            .fix("add the library to the image; if it is there, add its folder to LD_LIBRARY_PATH or run ldconfig in the build")
            .end("not found"),
        Fault::BadLibrary(name, fault) => {
            let state = match fault {
                LibraryFault::OtherCpu => "is for another CPU",
                LibraryFault::CutOff => "is cut off",
                LibraryFault::Empty => "is empty",
                LibraryFault::NotElf => "is not an ELF file",
            };
            say(format!("the library {} {state}", name.as_bstr())).fix(REBUILD).end(state)
        }
        Fault::NoVersion { library, version } => {
            say(format!("the library {} lacks the version {}", library.as_bstr(), version.as_bstr()))
                .cause("the program was built against a newer library than the image has")
                .fix(SAME_RELEASE)
                .end("too old")
        }
        Fault::NoSymbol { name, is_glibc_on_musl } => {
            let words = say(format!("no library defines the symbol {}, which {at} needs", name.as_bstr()))
                .end("symbol not found");
            if *is_glibc_on_musl {
                words
                    .cause("it was built for glibc, and the image has musl")
                    .fix("use a base image with glibc, or build the program for musl")
            } else {
                words
                    .cause("it was built against another version of a library than the image has")
                    .fix(SAME_RELEASE)
            }
        }

        Fault::Refused(shell, objection) => of_objection(shell, *objection, at),
        Fault::Unwritable { uid, why } => of_unwritable(*uid, *why, at),
        Fault::NoDirectory => say(format!("the script changes to a folder below {at} that does not exist"))
            .fix("add the folder to the image, or mount a volume there")
            .end("absent"),
        Fault::NoApplet(name) => say(format!("{at} has no applet {name}"))
            .fix("install the program itself, or a busybox that was built with it")
            .end("no such applet"),
        // The name is an argument, so the finding does not show it.
        Fault::SwitchToUnknown { wrapper, account } => {
            say(format!("{wrapper} switches to a {account} that is not in {at}"))
                .fix(add_account(account))
                .end(format!("no such {account}"))
        }
        Fault::SwitchDenied { wrapper, uid, lacking } => {
            let words = say(format!("{wrapper} may not switch users")).end("operation not permitted");
            if *uid != 0 {
                return words
                    .cause(format!("it runs as user {uid}, and only root may"))
                    .fix("let the container start as root, or give a command that does not switch");
            }
            let names = lacking.names().collect::<Vec<_>>().join(" and ");
            words
                .cause(format!("the container lacks the capability {names}"))
                .fix(format!("add {names} to securityContext.capabilities"))
        }
    }
}

fn of_mount(destination: &str, purpose: Purpose, obstacle: &Obstacle) -> Words {
    let subject = match purpose {
        Purpose::Volume => "a volume",
        Purpose::Runtime => "the runtime's own file",
        Purpose::Token | Purpose::LikelyToken => "the service account token",
    };
    let words = say(format!("{subject} cannot be mounted at {destination}"));
    match obstacle {
        Obstacle::FolderOnFile => words
            .cause("a folder is mounted on a file")
            .fix("mount one key with subPath, and check that the key exists"),
        Obstacle::FileOnFolder => words
            .cause("a file is mounted on a folder")
            .fix("end mountPath in the file's own name, outside any ConfigMap or Secret volume"),
        Obstacle::BelowFile(file) => words
            .cause(format!("{} is not a directory", path::show(file)))
            .fix("choose another mountPath"),
        Obstacle::ReadOnly(outer) => words
            .cause(format!("its mount point would have to be made in the read-only mount at {outer}"))
            .fix(match purpose {
                Purpose::Token | Purpose::LikelyToken => {
                    "mount that volume on a folder of its own, or set automountServiceAccountToken: false"
                }
                _ => "mount the outer volume on a folder of its own",
            }),
    }
}

fn of_unopened(subject: &str, need: Need, uid: u32, why: Unopened, at: &str) -> Words {
    match why {
        Unopened::Absent => say(format!("{subject} does not exist"))
            .fix("add it to the image, or correct the path")
            .end("absent"),
        Unopened::Unsearchable => say(format!("user {uid} cannot reach {subject}"))
            .fix(format!("let that user search {at} (chmod a+x), or run as another user"))
            .end(format!("no entry to {at}")),
        Unopened::NotAFile(kind) => {
            say(format!("{subject} is a {kind}")).fix("name a program").end(kind.to_string())
        }
        Unopened::NoExec => say(format!("{subject} is on a noexec mount"))
            .fix("keep the volume on a filesystem without noexec, or pass the script to its interpreter")
            .end("noexec"),
        Unopened::Forbidden { has_x_bit, in_volume } => {
            let message = match need {
                Need::Script | Need::Library => format!("user {uid} may not read {subject}"),
                _ if has_x_bit => format!("user {uid} may not execute {subject}"),
                _ => format!("{subject} lacks its x bit"),
            };
            let fix = if in_volume {
                "give the file the mode 0555 in its volume; for a ConfigMap or Secret, set defaultMode".into()
            } else {
                format!("chmod a+rx {at} in the image")
            };
            say(message).fix(fix).end("permission denied")
        }
    }
}

const USE_BASH: &str = "run the script with bash, or write it for a POSIX shell";

fn of_objection(shell: &str, objection: Objection, at: &str) -> Words {
    let lacks = |what: &str| {
        say(format!("the script uses {what}, which this image's {shell} lacks")).fix(USE_BASH)
    };
    let words = match objection {
        Objection::Lacks(what) => lacks(what),
        Objection::LacksOption(name) => lacks(&format!("the option {name}")),
        Objection::UnknownOption => {
            say(format!("{shell} is given an option that it does not know"))
                .fix("correct the option")
        }
        Objection::Syntax => say(format!("{shell} finds a syntax error in the script"))
            .fix(format!("correct the script; {shell} -n shows the error")),
        Objection::NotAScript => say(format!("{shell} is given {at}, which is no script"))
            .fix("run a program with no shell before it, or with sh -c"),
    };
    words.end(format!("refused by {shell}"))
}

fn of_unwritable(uid: u32, why: Unwritable, at: &str) -> Words {
    let words = match why {
        Unwritable::ReadOnly => say(format!("the script writes to {at}, which is read-only"))
            .fix("mount a writable volume, such as an emptyDir, where it writes"),
        Unwritable::Forbidden => say(format!("the script writes to {at}, which user {uid} may not"))
            .fix("let that user write there in the image, or mount a writable volume where it writes"),
        Unwritable::NotOwner => say(format!("the script changes the owner or mode of {at}, which user {uid} may not"))
            .fix("set them in the image's build, or start as root with the capabilities CHOWN and FOWNER"),
        Unwritable::NoFolder => say(format!("the script writes in a folder below {at} that does not exist"))
            .fix("add the folder to the image, or mount a volume there"),
    };
    words.end("cannot write")
}

fn of_format(format: &Format, at: &str) -> Words {
    let words = |state: &str, fix: &str| say(format!("{at} {state}")).fix(fix).end(state);
    match format {
        Format::Empty => words("is empty", REBUILD),
        Format::WebAssembly => words(
            "is a WebAssembly module",
            "run it with the runtimeClassName of a WebAssembly shim",
        ),
        Format::ByteOrderMark => words(
            "starts with a byte-order mark",
            "save the script as UTF-8 with no byte-order mark",
        ),
        Format::BadShebang => {
            words("has a #! line with no name, or too long a one", "correct its first line")
        }
        Format::Foreign { architecture, machine } => words(
            &format!("is built for {architecture}, not {machine}"),
            &format!("build the program for {machine}"),
        ),
        Format::BadElf => words("is cut off, or is not an executable ELF file", REBUILD),
        Format::Unknown => words(
            "has no #! line and is not a Linux program",
            "make #!/bin/sh or the like its first line",
        ),
    }
}

fn with_hint(words: Words, hint: &Hint, at: &str) -> Words {
    match hint {
        Hint::Crlf => {
            words.cause("the script has CRLF line ends").fix("save the script with LF line ends")
        }
        Hint::OnlyInBash => words.cause("it is a part of bash, and the shell is not bash").fix(USE_BASH),
        Hint::Unsplit => words
            .cause("the command and its arguments are one string, which nothing splits")
            .fix("write each word as its own item of the list"),
        Hint::UnsplitForEnv => words
            .cause("env gets the rest of the #! line as one name; use env -S")
            .fix("correct the #! line"),
        Hint::CommandForInterpreter => words
            .cause("the entrypoint is the interpreter already, and takes the command for its script")
            .fix("give only the script as the argument, or replace the entrypoint"),
        Hint::BareInterpreter => words.cause("the kernel does not search PATH for a #! name"),
        Hint::NoLibc { is_musl } => {
            let libc = if *is_musl { "musl" } else { "glibc" };
            words
                .cause(format!("the program is linked against {libc}, which the image lacks"))
                .fix(format!("use a base image with {libc}, or link the program statically"))
        }
        Hint::NoFile => words.cause(format!("the image has no {at}")),
        Hint::Mode(meta) => {
            let acl = if meta.xattr(ACCESS_ACL).is_some() { ", with an ACL" } else { "" };
            words.cause(format!(
                "{at} has mode {:04o} and owner {}:{}{acl}",
                meta.mode, meta.uid, meta.gid
            ))
        }
        Hint::NotADirectory(path) => {
            words.cause(format!("{} is not a directory", path::show(path)))
        }
        Hint::Loop(path) => words.cause(format!("the links at {} form a loop", path::show(path))),
        Hint::Hidden(volume) => words
            .cause(format!("the volume at {volume} hides the image's file"))
            .fix("mount the volume elsewhere, or mount single files with subPath"),
        Hint::HiddenElsewhere { volume, path } => {
            words.cause(format!("the volume at {volume} hides {}", path.as_bstr()))
        }
        Hint::NotInVolume(volume) => words
            .cause(format!("the volume at {volume} has no such file"))
            .fix("add it to the volume, or correct the path"),
        Hint::DanglingLink { path, target, deleted_by } => {
            let state = deleted_by
                .map_or("does not exist".into(), |layer| format!("was deleted by layer {layer}"));
            words.cause(format!(
                "{} is a link to {}, which {state}",
                path::show(path),
                target.as_bstr()
            ))
        }
        Hint::Deleted { path, by } => {
            words.cause(format!("{} was deleted by layer {by}", path::show(path)))
        }
        Hint::Elsewhere(path) => words.cause(format!("the image has {} instead", path.as_bstr())),
        Hint::OutsidePath(path) => words.cause(format!("{} exists, outside PATH", path.as_bstr())),
        Hint::OutsideLibraryPath(path) => {
            words.cause(format!("{} exists, outside the loader's search path", path.as_bstr()))
        }
        Hint::SecureMode(path) => words
            .cause(format!(
                "{} exists, but for a program with setuid, setgid or a file capability the loader ignores LD_LIBRARY_PATH, LD_PRELOAD and $ORIGIN",
                path.as_bstr()
            ))
            .fix("list the library's folder in /etc/ld.so.conf.d and run ldconfig in the build, or link with an absolute RUNPATH"),
        Hint::ForeignLibrary { path, architecture } => {
            words.cause(format!("{} is for {architecture}", path::show(path)))
        }
    }
}

pub(crate) fn cpu_level(level: u32) -> String {
    if level == 1 { "x86-64".into() } else { format!("x86-64-v{level}") }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::User { "user" } else { "group" })
    }
}
