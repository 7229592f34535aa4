//! What runc does before `execve`: the working directory, and the search of PATH.

use bstr::ByteSlice;

use super::{
    Halt, Reason, Step,
    access::EXECUTE,
    container::{Container, Refusal},
};
use crate::{Code, layer::meta::Kind, path, report::Draft, rootfs::view::Stop};

const COMMAND_CODES: [Code; 2] = [Code::EntrypointNotFound, Code::EntrypointDenied];

/// What a search of PATH gave.
pub(super) enum Search {
    Found(Vec<u8>),
    /// The candidate that came nearest, and what is wrong with it.
    Refused(Vec<u8>, Refusal),
    /// Nothing, with the near miss if there is one.
    Nothing(Option<String>),
}

impl Container<'_> {
    /// Creates and enters the working directory. runc does it as root, so no mode matters.
    pub(super) fn enter_working_dir(&mut self) -> Result<(), Halt> {
        let wanted = &self.workload.working_dir;
        let invalid = |why: String, symptom: String| {
            Draft::new(Code::WorkdirInvalid, format!("the working directory {wanted:?} {why}"))
                .symptom(symptom)
                .fix("give an absolute path that is a directory or does not exist")
        };
        if !wanted.starts_with('/') {
            return Err(Halt::early(
                Reason::WorkingDirectory.of(wanted),
                invalid("is not absolute".into(), "Cwd must be an absolute path".into()),
            ));
        }
        for name in path::names(wanted.as_bytes()) {
            let own = path::rooted(&path::join(&self.cwd, name));
            self.cwd = match self.resolve(name)? {
                Ok((real, stat)) if stat.kind == Kind::Directory => real,
                Err(Refusal::Volume) => own,
                Err(Refusal::Unresolved(Stop::Absent(at))) if at == own => own,
                blocked => {
                    let (why, errno) = match blocked {
                        Ok((_, stat)) => (format!("a {}", stat.kind), "not a directory"),
                        Err(_) => ("a link that leads nowhere".into(), "file exists"),
                    };
                    let at = path::show(&own);
                    let draft = invalid(
                        format!("cannot be created: {at} is {why}"),
                        format!("mkdir {at}: {errno}"),
                    );
                    return Err(Halt::early(Reason::WorkingDirectory.of(&own), draft.path(&own)));
                }
            };
        }
        Ok(())
    }

    /// Go's `exec.LookPath`. Gives the path that runc would pass to `execve`.
    pub(super) fn look_path(&mut self, command: &str) -> Result<Vec<u8>, Halt> {
        self.step(Step::Program(command.into()));
        let subject = format!("the command {command:?}");
        if command.contains('/') {
            let Err(refusal) = self.open(command.as_bytes(), EXECUTE)? else {
                return Ok(command.into());
            };
            let errno = match &refusal {
                Refusal::Unresolved(_) => format!("stat {command}: {}", refusal.errno()),
                Refusal::NotAFile(_, Kind::Directory) => "is a directory".into(),
                _ => refusal.errno().into(),
            };
            let symptom = format!("exec: {command:?}: {errno}");
            let halt = self.refuse(
                &subject,
                command.as_bytes(),
                &refusal,
                "execute",
                COMMAND_CODES,
                symptom,
            );
            return Err(halt
                .or_cause(|| self.elsewhere(path::split(command.as_bytes()).1))
                .or_unsplit(command));
        }

        let symptom = format!("exec: {command:?}: executable file not found in $PATH");
        match self.search(&self.workload.path, command.as_bytes())? {
            Search::Found(found) if found.starts_with(b"/") => Ok(found),
            Search::Found(_) => Err(self.fail(
                Reason::RelativePath.of(command),
                Draft::new(
                    Code::EntrypointNotFound,
                    format!("{subject} is found only through a relative entry of PATH"),
                )
                .symptom(format!(
                    "exec: {command:?}: cannot run executable found relative to current directory"
                ))
                .fix(format!("write the command as ./{command}")),
                "relative",
            )),
            Search::Refused(candidate, refusal) => {
                self.step(Step::Program(candidate.clone()));
                Err(self.refuse(&subject, &candidate, &refusal, "execute", COMMAND_CODES, symptom))
            }
            Search::Nothing(near_miss) => {
                let draft =
                    Draft::new(Code::EntrypointNotFound, format!("{subject} is not in PATH"))
                        .symptom(symptom)
                        .fix("add it to the image, give its full path, or add its folder to PATH");
                Err(self
                    .fail(Reason::NotFound.of(command), draft, "not in PATH")
                    .or_cause(|| near_miss)
                    .or_unsplit(command))
            }
        }
    }

    /// Tries `name` in each entry of `search_path`. Every failure just moves on to the next.
    pub(super) fn search(&mut self, search_path: &str, name: &[u8]) -> Result<Search, Halt> {
        let (mut refused, mut near_miss, mut volume) = (None, None, false);
        for entry in search_path.split(':').filter(|_| !search_path.is_empty()) {
            let entry = if entry.is_empty() { "." } else { entry };
            let candidate = path::clean(&path::join(entry.as_bytes(), name));
            match self.open(&candidate, EXECUTE)? {
                Ok(_) => return Ok(Search::Found(candidate)),
                Err(Refusal::Volume) => volume = true,
                Err(Refusal::Unresolved(Stop::Absent(at))) if near_miss.is_none() => {
                    near_miss = self.near_miss(&path::rooted(&candidate), &at);
                }
                Err(refusal) if refused.is_none() && self.exists(&candidate) => {
                    refused = Some((candidate, refusal))
                }
                Err(_) => {}
            }
        }
        match refused {
            _ if volume => Err(Halt::Volume),
            Some((candidate, refusal)) => Ok(Search::Refused(candidate, refusal)),
            None => {
                let outside = || {
                    self.view
                        .find(name)
                        .map(|found| format!("{} exists, outside PATH", found.as_bstr()))
                };
                Ok(Search::Nothing(near_miss.or_else(outside)))
            }
        }
    }

    /// The near miss that a file called `name` is somewhere else.
    pub(super) fn elsewhere(&self, name: &[u8]) -> Option<String> {
        self.view
            .find(name)
            .filter(|found| self.exists(found))
            .map(|found| format!("the image has {} instead", found.as_bstr()))
    }
}
