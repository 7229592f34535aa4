//! Follows a command through wrappers and scripts to the program that it starts.

mod filters;
pub(crate) mod interpreters;
mod java;
mod options;
mod results;
mod servers;
mod switch;
mod utilities;
mod wrappers;
mod writers;

use std::{mem, rc::Rc};

use bstr::ByteSlice;
use imgverify_engine::{
    fs::path,
    report::{End, Reach},
};

use crate::{
    container::{
        Container,
        changes::{Effect, Scope},
        process::{Ending, Process, Status},
    },
    failure::{Failed, Halt, Reason},
    kernel::{access::Credentials, exec::Loaded},
    problem::{Fault, Need, Unopened},
    runc::lookup::Caller,
    workload::{arguments::Shown, text::Text},
};

/// With one of these in the image, any program may become root.
const WAYS_TO_ROOT: [&[u8]; 2] = [b"/usr/bin/sudo", b"/usr/bin/doas"];

/// Utilities that some distributions write as shell scripts.
const SCRIPTED: [&str; 3] = ["egrep", "fgrep", "which"];

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// What `$?` is after a command could not be started, if that is known.
fn status_in_shell(fault: &Fault) -> Option<u8> {
    match fault {
        Fault::NotInPath { .. } | Fault::NoLibrary(_) => Some(127),
        Fault::Unopened { need: Need::Command, why: Unopened::Absent, .. } => Some(127),
        Fault::Unopened { need: Need::Command, why: Unopened::Forbidden { .. }, .. } => Some(126),
        _ => None,
    }
}

impl Container<'_> {
    /// Works out what comes of `caller` executing `arguments` in `process`.
    pub(crate) fn run(
        &mut self,
        process: Process,
        arguments: &[Text],
        caller: Caller<'_>,
    ) -> Ending {
        self.process = process;
        if !self.budget.enter() {
            return self.undecided(End::Limit);
        }
        let depth = self.call_chain.len();
        let ending = self.look_up_and_run(arguments, caller);
        self.call_chain.truncate(depth);
        self.budget.leave();
        ending
    }

    fn look_up_and_run(&mut self, arguments: &[Text], caller: Caller<'_>) -> Ending {
        let bytes = arguments.iter().map(|argument| 32 + argument.prefix().len() / 2);
        if !self.budget.spend_bytes(1024 + bytes.sum::<usize>()) {
            return self.undecided(End::Limit);
        }
        let Some(Text::Known(command)) = arguments.first() else {
            return self.undecided(End::Undecided);
        };
        // An empty command comes from a variable that the script expects its user to set.
        if command.is_empty() && caller != Caller::Runc {
            let changes = self.process.changes.clone();
            let ending = Ending::new(Status::Failure(None), changes, self.reach(End::ScriptExit));
            return Ending { gives_up: true, ..ending };
        }
        let mark = self.touched.len();
        let found = self.find_command(command, caller);
        let loaded = found.and_then(|program| {
            let loaded = self.execve(&program, arguments, caller)?;
            let changes = &self.process.changes;
            if changes.name(&loaded.real, &[Effect::Anything]) {
                return Err(Halt::Undecided(End::EarlierCommand));
            }
            Ok(loaded)
        });
        match loaded {
            Ok(loaded) => self.enter_program(&loaded),
            Err(halt) => {
                if let (Halt::Unreadable(unreadable), Caller::Runc | Caller::Env) = (&halt, caller)
                {
                    self.unreadable.get_or_insert_with(|| unreadable.clone());
                }
                let mut ending = self.halted(halt, mark);
                if let (Some(failed), Caller::Shell(_)) = (&ending.fault, caller) {
                    ending.status = Status::Failure(status_in_shell(&failed.problem.fault));
                }
                ending
            }
        }
    }

    /// Goes on into a program that is loaded, if it is one whose behaviour is known.
    fn enter_program(&mut self, loaded: &Loaded) -> Ending {
        let own_name = path::split(&loaded.real).1.to_str_lossy();
        let mut arguments = &loaded.arguments[..];
        let input = mem::replace(&mut self.input, Text::Any);
        if let [_, script, operands @ ..] = arguments
            && let Some(name) = ["/bin/", "/usr/bin/"]
                .iter()
                .find_map(|folder| script.known()?.strip_prefix(folder))
            && loaded.interprets
            && SCRIPTED.contains(&name)
            && let Some(ending) =
                self.run_utility(name, script.prefix().as_bytes(), operands, &input)
        {
            return ending;
        }
        if own_name.starts_with("busybox") {
            if file_name(arguments[0].prefix()).starts_with("busybox") {
                arguments = &arguments[1..];
            }
            match arguments.first() {
                Some(Text::Known(applet)) if !applet.starts_with('-') => {
                    let name = file_name(applet);
                    let is_link = arguments.len() == loaded.arguments.len();
                    let shown =
                        if is_link { Shown::whole(name) } else { self.shown(&applet.as_command()) };
                    if let Err(halt) = self.check_applet(&loaded.real, name, &shown) {
                        return self.halted(halt, self.touched.len());
                    }
                }
                _ => return self.unknown_program(&loaded.real),
            }
        }
        let called = file_name(arguments[0].prefix());
        let operands = &arguments[1..];
        let depth = self.call_chain.len();
        let as_server = |ending: Ending| Ending {
            stays: ending.may_block && servers::looks_like_one(&loaded.real, arguments),
            ..ending
        };
        for name in [called, &own_name] {
            let ending = self
                .run_shell(name, loaded, operands)
                .or_else(|| self.run_wrapper(name, loaded, operands))
                .or_else(|| self.run_interpreter(name, &loaded.real, operands).map(as_server))
                .or_else(|| self.run_utility(name, &loaded.real, operands, &input));
            self.call_chain.truncate(depth);
            if let Some(ending) = ending {
                return ending;
            }
        }
        as_server(self.unknown_program(&loaded.real))
    }

    fn check_applet(&self, busybox: &[u8], name: &str, shown: &Shown) -> Result<(), Halt> {
        if self.applets(busybox).is_none_or(|applets| applets.contains(name.as_bytes())) {
            return Ok(());
        }
        let problem = Fault::NoApplet(shown.quoted())
            .at(busybox)
            .printing(format!("{}: applet not found", shown.name));
        Err(self.fail(Reason::Applet.of(name), problem))
    }

    /// The ending of a command that stopped at `halt`, after it looked at the paths from `mark` on.
    pub(crate) fn halted(&mut self, halt: Halt, mark: usize) -> Ending {
        let Halt::Fails(failed) = halt else {
            let end = self.end_for(&halt);
            return self.undecided(end);
        };
        if self.may_be_mended(&failed, mark) {
            return self.undecided(End::EarlierCommand);
        }
        let changes = self.process.changes.clone();
        let ending = Ending::new(Status::Failure(None), changes, self.reach(End::Failure));
        Ending { fault: Some(Rc::from(failed)), output: "".into(), ..ending }
    }

    /// Whether an earlier command may have removed the cause of a failure.
    fn may_be_mended(&mut self, failed: &Failed, mark: usize) -> bool {
        match failed.failure.reason {
            Reason::SwitchDenied | Reason::TooLarge | Reason::Refused => false,
            Reason::Unwritable | Reason::WorkingDirectory => {
                self.may_have_changed(mark, &Effect::ALL)
            }
            // A file that is only written to is not executable.
            _ if matches!(
                failed.problem.fault,
                Fault::NotInPath { .. }
                    | Fault::Unopened { need: Need::Command, why: Unopened::Absent, .. }
            ) =>
            {
                self.may_have_changed(mark, &[Effect::Anything])
                    || (self.may_have_changed(mark, &[Effect::Data])
                        && self.may_have_changed(mark, &[Effect::Mode]))
            }
            Reason::Absent | Reason::NotFound | Reason::UnknownUser => {
                self.may_have_changed(mark, &Effect::ON_CONTENTS)
            }
            // Once the file is removed, a search may find another.
            _ => {
                let effects = [Effect::Owner, Effect::Mode, Effect::Data, Effect::Anything];
                self.may_have_changed(mark, &effects)
                    || self.process.changes.name(&failed.failure.subject, &[Effect::Entry])
            }
        }
    }

    /// The ending of the current process when it goes on in a way that cannot be followed.
    pub(crate) fn undecided(&mut self, end: End) -> Ending {
        let mut changes = self.process.changes.clone();
        changes.add(Effect::Anything, self.writable_scope());
        Ending { may_block: true, ..Ending::new(Status::Unknown, changes, self.reach(end)) }
    }

    /// The ending of a program that is loaded, and may do anything.
    pub(crate) fn unknown_program(&mut self, real: &[u8]) -> Ending {
        let preparations = self.process.changes.clone();
        Ending { reach: program_reach(real), preparations, ..self.undecided(End::Program) }
    }

    /// Where a program of the current process may write.
    pub(crate) fn writable_scope(&self) -> Scope {
        let credentials = &self.process.credentials;
        let may_become_root =
            !self.workload.no_new_privileges && WAYS_TO_ROOT.iter().any(|path| self.exists(path));
        if credentials.identity.uid == 0 || may_become_root {
            return Scope::WritableBy(Credentials::unknown());
        }
        Scope::WritableBy(credentials.clone())
    }
}

pub(crate) fn program_reach(real: &[u8]) -> Reach {
    let mut reach = Reach::new(End::Program);
    reach.path = Some(path::show(real));
    reach
}
