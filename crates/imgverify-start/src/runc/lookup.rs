//! What comes before `execve`: the working directory, and the search of PATH.

use imgverify_engine::{fs::path, layer::meta::Kind, report::End, rootfs::view::Stop};

use crate::{
    container::{Container, Refusal},
    failure::{Halt, Reason, Step},
    kernel::access::EXECUTE,
    problem::{Fault, Hint, Need},
    shell,
    workload::{
        arguments::Shown,
        text::{Text, Traced},
    },
};

/// What glibc or musl searches if PATH is unset.
const FALLBACK_PATH: &str = "/usr/local/bin:/bin:/usr/bin";
/// The programs that the NVIDIA runtime adds to a container as it starts.
const NVIDIA_PROGRAMS: [&str; 7] = [
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
];

/// Who looks a command up and executes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller<'a> {
    Runc,
    /// `env` in a `#!` line.
    Env,
    /// A wrapper, by its name.
    Wrapper(&'a str),
    /// A shell, by the prefix of its messages.
    Shell(&'a str),
}

impl Caller<'_> {
    /// Roughly what it prints when `execve` fails with Go's text `errno`.
    pub(crate) fn symptom(self, command: &str, errno: &str) -> String {
        let mut capitalised = errno.to_owned();
        if let Some(first) = capitalised.get_mut(..1) {
            first.make_ascii_uppercase();
        }
        match self {
            Self::Runc => format!("exec {command}: {errno}"),
            Self::Env => format!("env: '{command}': {capitalised}"),
            Self::Shell(prefix) if errno.starts_with("no such") => {
                format!("{prefix}: {command}: not found")
            }
            Self::Wrapper(name) | Self::Shell(name) => {
                format!("{name}: {command}: {capitalised}")
            }
        }
    }

    /// Whether it hands a file in no known format to the shell, as `execvp` does.
    pub(crate) fn falls_back_to_shell(self) -> bool {
        !matches!(self, Self::Runc | Self::Wrapper("gosu"))
    }
}

/// What a search of PATH gave.
pub(crate) enum PathLookup {
    Found(Vec<u8>),
    /// The candidate that came nearest, and what is wrong with it.
    Refused(Vec<u8>, Refusal),
    /// Nothing, with the near miss if there is one.
    Nothing(Option<Hint>),
}

impl Container<'_> {
    /// Creates and enters the working directory. runc does it as root, so no mode matters.
    pub(crate) fn enter_working_dir(&mut self) -> Result<(), Halt> {
        let wanted = &self.workload.working_dir;
        if !wanted.starts_with('/') {
            let problem =
                Fault::RelativeWorkingDir(wanted.clone()).printing("Cwd must be an absolute path");
            return Err(Halt::early(Reason::WorkingDirectory.of(wanted), problem));
        }
        for name in path::names(wanted.as_bytes()) {
            let own = path::rooted(&path::join(&self.working_dir, name));
            self.working_dir = match self.resolve(name)? {
                Ok((real, stat)) if stat.kind == Kind::Directory => real,
                Err(Refusal::Undecided(_)) => own,
                Err(Refusal::Unresolved(Stop::Absent(at))) if at == own => own,
                blocked => {
                    let kind = blocked.ok().map(|(_, stat)| stat.kind);
                    let errno = if kind.is_some() { "not a directory" } else { "file exists" };
                    let problem = Fault::BlockedWorkingDir(wanted.clone(), kind)
                        .at(&own)
                        .printing(format!("mkdir {}: {errno}", path::show(&own)));
                    return Err(Halt::early(Reason::WorkingDirectory.of(&own), problem));
                }
            };
            self.process.cwd = Some(self.working_dir.clone());
        }
        Ok(())
    }

    /// The path that `caller` would pass to `execve`.
    pub(crate) fn find_command(
        &mut self,
        command: &Traced,
        caller: Caller<'_>,
    ) -> Result<Vec<u8>, Halt> {
        let shown = self.shown(command);
        let name = shown.name.clone();
        let found = self.find_as(command, shown, caller);
        found.map_err(|halt| match halt.concealing(command, &name) {
            Halt::Fails(_)
                if NVIDIA_PROGRAMS.contains(&command.trim_start_matches("/usr/bin/")) =>
            {
                Halt::Undecided(End::Runtime)
            }
            halt if command.ends_with('\r') => halt.because(Hint::Crlf),
            halt if matches!(caller, Caller::Shell(_)) && shell::is_part_of_bash(command) => {
                halt.because(Hint::OnlyInBash)
            }
            halt if caller == Caller::Env && command.contains(' ') => {
                halt.or_hint(|| Some(Hint::UnsplitForEnv))
            }
            halt => halt.or_unsplit(command),
        })
    }

    /// Looks `command` up. It is named as `shown`, unless it turns out to name a file.
    fn find_as(
        &mut self,
        command: &str,
        mut shown: Shown,
        caller: Caller<'_>,
    ) -> Result<Vec<u8>, Halt> {
        let (need, what, step): (_, _, fn(Vec<u8>) -> Step) = match caller {
            Caller::Env => (Need::Interpreter, "interpreter", Step::Env),
            _ => (Need::Command, "command", Step::Program),
        };
        let depth = self.call_chain.len();
        self.step(step(shown.name.as_str().into()));
        let search = if command.contains('/') {
            match self.open(command.as_bytes(), EXECUTE)? {
                Ok(_) => PathLookup::Found(command.into()),
                Err(refusal) => PathLookup::Refused(command.into(), refusal),
            }
        } else {
            self.search(command, EXECUTE, caller)?
        };
        let names_a_file = match &search {
            PathLookup::Found(_) => true,
            PathLookup::Refused(path, refusal) => self.is_there(path, refusal),
            PathLookup::Nothing(_) => false,
        };
        if names_a_file {
            shown = Shown::whole(command);
            self.call_chain.truncate(depth);
            self.step(step(command.into()));
        }
        let (name, subject) = (&shown.name, format!("the {what} {}", shown.quoted()));
        let symptom = |of_runc: &str, errno: &str| match caller {
            Caller::Runc => format!("exec: {name:?}: {of_runc}"),
            _ => caller.symptom(name, errno),
        };

        if command.contains('/') {
            let PathLookup::Refused(_, refusal) = search else { return Ok(command.into()) };
            let of_runc = match &refusal {
                Refusal::Unresolved(_) => format!("stat {name}: {}", refusal.errno()),
                Refusal::NotAFile(_, Kind::Directory) => "is a directory".into(),
                _ => refusal.errno().into(),
            };
            if matches!(refusal, Refusal::Undecided(End::Volume)) {
                self.warn_if_hidden(command.as_bytes());
            }
            let symptom = symptom(&of_runc, refusal.errno());
            let halt = self.refuse(&subject, command.as_bytes(), &refusal, need, symptom);
            return Err(halt.or_hint(|| self.elsewhere(path::split(command.as_bytes()).1)));
        }

        let not_in_path = "executable file not found in $PATH";
        match search {
            PathLookup::Found(found) if caller == Caller::Runc && !found.starts_with(b"/") => {
                let symptom =
                    symptom("cannot run executable found relative to current directory", "");
                let problem =
                    Fault::RelativePath { subject, command: command.into() }.into_problem();
                Err(self.fail(Reason::RelativePath.of(command), problem.printing(symptom)))
            }
            PathLookup::Found(found) => Ok(found),
            PathLookup::Refused(candidate, refusal) => {
                self.step(Step::Program(candidate.clone()));
                let symptom = symptom(not_in_path, refusal.errno());
                Err(self.refuse(&subject, &candidate, &refusal, need, symptom))
            }
            PathLookup::Nothing(near_miss) => {
                let problem = Fault::NotInPath { subject, need }
                    .printing(symptom(not_in_path, "no such file or directory"));
                let outside = || {
                    let path = self.find_anywhere(command.as_bytes())?;
                    Some(match self.mount_at(&path) {
                        Some((mount, _)) => {
                            Hint::HiddenElsewhere { volume: mount.destination.clone(), path }
                        }
                        None => Hint::OutsidePath(path),
                    })
                };
                let halt = self.fail(Reason::NotFound.of(command), problem);
                Err(halt.or_hint(|| near_miss.or_else(outside)))
            }
        }
    }

    /// Tries `name` in each entry of PATH. Every failure just moves on to the next.
    pub(crate) fn search(
        &mut self,
        name: &str,
        access: u32,
        caller: Caller<'_>,
    ) -> Result<PathLookup, Halt> {
        let search_path = match self.process.environment.listed("PATH") {
            Some(search_path) => search_path,
            None if caller == Caller::Runc => Text::from(""),
            None if matches!(caller, Caller::Shell(_)) => Text::Any,
            None => FALLBACK_PATH.into(),
        };
        self.budget.charge(2 * search_path.prefix().len())?;
        let mut entries: Vec<&str> = search_path.prefix().split(':').collect();
        let mut undecided = None;
        if search_path.known().is_none() {
            entries.pop();
            undecided = Some(End::Undecided);
        } else if search_path.is("") && caller == Caller::Runc {
            entries.clear();
        }

        let (mut refused, mut near_miss, mut in_volumes) = (None, None, Vec::new());
        for entry in entries {
            // bash expands it as it searches.
            if entry.starts_with('~') && matches!(caller, Caller::Shell(_)) {
                undecided = Some(End::Undecided);
            }
            let entry = if entry.is_empty() { "." } else { entry };
            self.budget.spend_bytes(entry.len() + name.len());
            let candidate = path::clean(&path::join(entry.as_bytes(), name.as_bytes()));
            match self.open(&candidate, access)? {
                Ok(_) => return Ok(PathLookup::Found(candidate)),
                Err(Refusal::Undecided(end)) => {
                    undecided = Some(end);
                    in_volumes.push(candidate);
                }
                Err(Refusal::Unresolved(Stop::Absent(at))) => {
                    if near_miss.is_none() {
                        near_miss = self.near_miss(&path::rooted(&candidate), &at);
                    }
                }
                Err(refusal) => {
                    let is_file = matches!(refusal, Refusal::Forbidden(..) | Refusal::NoExec(_));
                    if refused.is_none() && (is_file || self.exists(&candidate)) {
                        refused = Some((candidate, refusal));
                    }
                }
            }
        }
        if let Some(end) = undecided {
            for candidate in in_volumes {
                self.warn_if_hidden(&candidate);
            }
            return Err(Halt::Undecided(end));
        }
        Ok(match refused {
            Some((candidate, refusal)) => PathLookup::Refused(candidate, refusal),
            None => PathLookup::Nothing(near_miss),
        })
    }
}
