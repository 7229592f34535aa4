//! Common utilities, and which files they may change.

use imgverify_engine::{fs::path, layer::meta::Kind, report::End};

use super::program_reach;
use crate::{
    container::{
        Container,
        changes::{Effect, Scope},
        process::{Ending, Process, Status},
    },
    kernel::access::EXECUTE,
    runc::lookup::{Caller, PathLookup},
    workload::text::{self, Text},
};

/// These start no other program, and write only to their standard output.
const READ_ONLY: &str = "[ arch base64 basename cat cmp cut date df diff dirname dpkg-query du echo egrep envsubst expr \
    false fgrep file fold free getconf getent getopt grep groups head hexdump hostname id ip jq ldd locale logger ls md5sum \
    mountpoint nl nproc nslookup od paste pgrep pidof ping printenv printf ps pwd pwgen readlink realpath rev seq \
    sha1sum sha256sum sha512sum sleep stat stty sync sysctl tac tail test tput tr true tty uname uptime wc which whoami yes";
/// What the tools for accounts write to.
const ACCOUNT_FILES: [&str; 2] = ["/etc/passwd", "/etc/group"];
/// A `sleep` this long keeps a container running.
const LONG_SLEEP: u32 = 60;
/// And one this long is not meant to end.
const ENDLESS_SLEEP: f32 = 600.0;

/// What `name` does to the files in its operands.
fn effect_on_operands(name: &str) -> Option<Effect> {
    Some(match name {
        "chown" | "chgrp" => Effect::Owner,
        "chmod" | "setfacl" | "setcap" => Effect::Mode,
        "mkdir" | "rm" | "rmdir" | "unlink" | "mkfifo" => Effect::Entry,
        "touch" | "tee" | "truncate" | "dos2unix" => Effect::Data,
        _ => return None,
    })
}

fn is_read_only(name: &str) -> bool {
    READ_ONLY.split(' ').any(|known| known == name)
}

fn is_option(argument: &Text) -> bool {
    argument.prefix().starts_with('-')
}

fn has_option(arguments: &[Text], letter: char, long: &str) -> bool {
    arguments.iter().any(|argument| match argument.prefix().strip_prefix('-') {
        Some(rest) if rest.starts_with('-') => argument.prefix().starts_with(long),
        Some(letters) => letters.contains(letter),
        None => *argument == Text::Any,
    })
}

fn has_option_after_operand(arguments: &[Text]) -> bool {
    arguments.iter().skip_while(|argument| is_option(argument)).any(is_option)
}

/// The operands of sed that are not its program.
pub(super) fn files_of_sed(arguments: &[Text]) -> Vec<&Text> {
    let takes_program = |option: &Text| {
        is_option(option) && option.prefix().ends_with(['e', 'f']) && !option.is("--in-place")
    };
    let mut expects_program =
        !arguments.iter().any(|option| takes_program(option) || option.prefix().starts_with("--e"));
    let mut files = Vec::new();
    for argument in arguments {
        if is_option(argument) {
            expects_program |= takes_program(argument);
        } else if !std::mem::take(&mut expects_program) || *argument == Text::Any {
            files.push(argument);
        }
    }
    files
}

impl Container<'_> {
    /// `None` if `name` is no utility, or may do anything with these arguments.
    pub(crate) fn run_utility(
        &mut self,
        name: &str,
        real: &[u8],
        arguments: &[Text],
        input: &Text,
    ) -> Option<Ending> {
        if let ("which", [Text::Known(command)]) = (name, arguments)
            && !command.is_empty()
            && !command.starts_with('-')
            && let Some(ending) = self.locate(command, Caller::Wrapper(name))
        {
            return Some(ending);
        }
        // Any program is taken to print its help or its version and do nothing else.
        let only_prints = arguments.iter().any(|argument| argument.is("--help"))
            || matches!(arguments, [only] if only.is("--version"))
            || (name == "java"
                && arguments.last().is_some_and(|last| last.is("-version"))
                && !arguments
                    .iter()
                    .any(|word| word.is("-jar") || word.is("-cp") || word.is("-classpath")));
        if !only_prints {
            let failed = self.failed_writer(name, arguments);
            self.note_changes(name, arguments)?;
            if let Some(failed) = failed {
                let changes = self.process.changes.clone();
                return Some(Ending { changes, output: Text::unknown(), ..failed });
            }
        }
        let mut ending =
            Ending::new(Status::Unknown, self.process.changes.clone(), program_reach(real));
        if name == "mktemp" && arguments.iter().all(|option| option.is("-d") || option.is("-u")) {
            ending.output = self.temporary_file();
        } else if let Some((succeeds, output)) = self.result_of(name, real, arguments, input) {
            ending.status = Status::of(Some(succeeds));
            // The output may repeat any of these, and so is no more fit to be shown.
            let sources = arguments.iter().chain([input]).map(Text::provenance);
            let provenance = sources.reduce(|least, next| least.least(&next)).unwrap_or_default();
            ending.output = Text::unknown().with(provenance, 0).derive(&output);
        }
        ending.changes.waited |= name == "sleep";
        ending.may_block = match name {
            "sleep" => !arguments.iter().all(|time| time.known().is_some_and(is_short)),
            "tail" => {
                has_option(arguments, 'f', "--follow") || has_option(arguments, 'F', "--follow")
            }
            "ping" | "yes" => true,
            // With a terminal it waits for ever.
            "cat" => arguments.is_empty(),
            _ => false,
        };
        // A time that is not known is likely to be short.
        let is_long = |time: &Text| time.known().is_some_and(is_for_ever);
        ending.stays = ending.may_block
            && (name == "tail" || (name == "sleep" && arguments.iter().any(is_long)));
        Some(ending)
    }

    /// As [`Self::run`], for a busybox that may have been built to prefer its applets to PATH.
    pub(crate) fn run_from_busybox(
        &mut self,
        process: Process,
        arguments: &[Text],
        caller: Caller<'_>,
        busybox: &[u8],
    ) -> Ending {
        let ending = self.run(process.clone(), arguments, caller);
        let name = arguments.first().map_or("", Text::prefix);
        if !ending.status.is_failure() || name.contains('/') || name.is_empty() {
            return ending;
        }
        self.process = process;
        match self.applets(busybox) {
            Some(applets) if applets.contains(name.as_bytes()) => {}
            None if is_read_only(name) => {}
            _ => return ending,
        }
        // If PATH leads to busybox too, it makes no difference.
        if let Ok(PathLookup::Found(found)) = self.search(name, EXECUTE, caller)
            && self
                .resolve(&found)
                .is_ok_and(|opened| opened.is_ok_and(|(real, _)| real == busybox))
        {
            return ending;
        }
        match self.run_utility(name, busybox, &arguments[1..], &Text::Any) {
            Some(of_applet) => ending.join(of_applet),
            None => self.undecided(End::Undecided),
        }
    }

    /// Adds what `name` may change to the current process. `None` if that is not known.
    fn note_changes(&mut self, name: &str, arguments: &[Text]) -> Option<()> {
        let operands = || arguments.iter().filter(|argument| !is_option(argument));
        if let Some(effect) = effect_on_operands(name) {
            operands().for_each(|operand| self.note_change(effect, operand));
            return Some(());
        }
        match name {
            // The last operand may be the option's value, and so any of them the target.
            "cp" | "mv" | "ln" | "install" | "rsync" if has_option_after_operand(arguments) => {
                operands().for_each(|operand| self.note_change(Effect::Anything, operand));
                if name != "rsync" {
                    self.note_copy(name, arguments);
                }
            }
            "cp" | "mv" | "ln" | "install" => self.note_copy(name, arguments),
            // Its `w` command writes to a file.
            "sed" if operands().any(|operand| operand.prefix().contains("w /")) => return None,
            "sed" if has_option(arguments, 'i', "--in-place") => {
                files_of_sed(arguments)
                    .into_iter()
                    .for_each(|file| self.note_change(Effect::Data, file));
            }
            "sed" => {}
            "sort" if !has_option(arguments, 'o', "--output") => {}
            "find" => self.note_find(arguments)?,
            "xargs" => {
                let command = arguments
                    .iter()
                    .position(|argument| !["-0", "-r"].contains(&argument.prefix()))?;
                self.note_changes_of(arguments[command].known()?, &[Text::Any])?;
            }
            "mktemp" => match operands().next() {
                None if !has_option(arguments, 'p', "--tmpdir") => {
                    self.note_change(Effect::Data, &self.temporary_file());
                }
                _ => self.note_change(Effect::Data, &Text::Any),
            },
            "useradd" | "adduser" | "usermod" | "groupadd" | "addgroup" | "groupmod"
            | "deluser" | "userdel" => {
                ACCOUNT_FILES
                    .iter()
                    .for_each(|file| self.note_change(Effect::Data, &Text::from(*file)));
                self.note_change(Effect::Entry, &Text::Any);
                self.note_change(Effect::Owner, &Text::Any);
                // A new home gets the files of /etc/skel.
                self.note_change(Effect::Data, &"/home".into());
                for pair in arguments.windows(2) {
                    if ["-d", "-h", "--home", "--home-dir"].contains(&pair[0].prefix()) {
                        self.note_change(Effect::Data, &pair[1]);
                    }
                }
            }
            "awk" | "gawk" | "mawk" => {
                let programs = operands().filter_map(Text::known);
                let may_write = programs
                    .clone()
                    .any(|text| text.contains(['>', '|']) || text.contains("system"));
                if may_write || programs.count() == 0 || has_option(arguments, 'f', "--file") {
                    return None;
                }
            }
            "tar" | "unzip" if !has_option(arguments, 'P', "--absolute-names") => {
                self.note_unpacking(arguments)
            }
            "rsync" => self.note_change(Effect::Anything, operands().next_back()?),
            "dpkg" if arguments.first()?.is("--print-architecture") => {}
            "env" if arguments.is_empty() => {}
            "uniq" if operands().count() < 2 => {}
            _ if is_read_only(name) => {}
            _ => return None,
        }
        Some(())
    }

    /// As [`Self::note_changes`], for a command that `find` or `xargs` starts.
    fn note_changes_of(&mut self, name: &str, arguments: &[Text]) -> Option<()> {
        if ["find", "xargs"].contains(&name) { None } else { self.note_changes(name, arguments) }
    }

    /// An archive is unpacked in the working directory, or in one that an argument names.
    fn note_unpacking(&mut self, arguments: &[Text]) {
        self.note_change(Effect::Anything, &".".into());
        for argument in arguments {
            match argument.prefix().find('/') {
                Some(slash) if is_option(argument) && argument.known().is_some() => {
                    self.note_change(Effect::Anything, &argument.prefix()[slash..].into());
                }
                _ if is_option(argument) && argument.known().is_none() => {
                    self.note_change(Effect::Anything, &Text::Any)
                }
                _ => self.note_change(Effect::Anything, argument),
            }
        }
    }

    fn note_copy(&mut self, name: &str, arguments: &[Text]) {
        let operands: Vec<&Text> =
            arguments.iter().filter(|argument| !is_option(argument)).collect();
        if name == "install" && has_option(arguments, 'd', "--directory") {
            for operand in operands {
                self.note_change(Effect::Entry, operand);
                self.note_change(Effect::Mode, operand);
            }
            return;
        }
        let (target, sources) = match operands.split_last() {
            Some((target, sources))
                if !sources.is_empty() && !has_option(arguments, 't', "--target") =>
            {
                (*target, sources)
            }
            _ => return self.note_change(Effect::Anything, &Text::Any),
        };
        let mark = self.touched.len();
        let resolved = target.known().and_then(|target| self.resolve(target.as_bytes()).ok()?.ok());
        // A directory that was removed first is replaced, and not copied into.
        let into_directory = resolved.is_some_and(|(_, stat)| stat.kind == Kind::Directory)
            && !self.may_have_changed(mark, &[Effect::Entry, Effect::Anything])
            && !arguments
                .iter()
                .any(|argument| is_option(argument) && argument.prefix().contains(['T', 'n', 'p']));
        for source in sources {
            if self.budget.is_spent() {
                return;
            }
            if name == "mv" {
                self.note_change(Effect::Entry, source);
            }
            match source.known().and_then(|source| source.rsplit('/').next()) {
                Some(last) if into_directory && last != ".." => {
                    let copy = target.followed_by(&format!("/{last}").into());
                    self.note_change(Effect::Anything, &copy);
                }
                _ => self.note_change(Effect::Anything, target),
            }
        }
    }

    fn note_find(&mut self, arguments: &[Text]) -> Option<()> {
        let is_top =
            |argument: &&Text| !is_option(argument) && !argument.is("!") && !argument.is("(");
        let after_options =
            arguments.iter().skip_while(|argument| ["-H", "-L", "-P"].contains(&argument.prefix()));
        let mut tops: Vec<Text> = after_options.take_while(is_top).cloned().collect();
        if tops.is_empty() {
            tops.push(".".into());
        }
        for (at, argument) in arguments.iter().enumerate() {
            match argument.prefix() {
                "-delete" if self.budget.is_spent() => return None,
                "-delete" => tops.iter().for_each(|top| self.note_change(Effect::Entry, top)),
                "-exec" | "-execdir" => {
                    if !self.budget.spend_bytes(text::weight(arguments)) {
                        return None;
                    }
                    let command = &arguments[at + 1..];
                    let end = command.iter().position(|word| word.is(";") || word.is("+"))?;
                    let (name, words) = command[..end].split_first()?;
                    let name = name.known()?.rsplit('/').next()?;
                    // These would get names below the tops, which are not known.
                    if ["cp", "mv", "ln", "install"].contains(&name) {
                        return None;
                    }
                    self.note_changes_of(name, &[words, &tops].concat())?;
                }
                option if option.starts_with("-fprint") || option.starts_with("-ok") => {
                    return None;
                }
                _ => {}
            }
        }
        Some(())
    }

    /// Notes that the current process may have `effect` on `target` and all below it.
    pub(crate) fn note_change(&mut self, effect: Effect, target: &Text) {
        if !self.budget.spend_bytes(256 + 4 * self.process.changes.weight()) {
            return;
        }
        let named = match (target.known(), target.prefix().rsplit_once('/')) {
            (Some(""), _) => return,
            (Some(whole), _) => Some(whole.to_owned()),
            // The rest of the name is not known, so it may be any file of its directory.
            (None, Some((directory, _))) if !directory.is_empty() => Some(directory.to_owned()),
            (None, None) if !target.prefix().is_empty() => Some(".".to_owned()),
            (None, _) => None,
        };
        let mark = self.touched.len();
        let resolved = named.and_then(|named| {
            let (parent, name) = named.rsplit_once('/').unwrap_or((".", &named));
            let parent = self.resolve_partly(format!("{parent}/").as_bytes())?;
            // It may change a link, or what the link leads to.
            Some([
                path::rooted(&path::join(&parent, name.as_bytes())),
                self.resolve_partly(named.as_bytes())?,
            ])
        });
        // An earlier command may have put a link on the way.
        let changes = &self.process.changes;
        self.budget.spend_bytes((self.touched.len() - mark) * changes.weight());
        let is_redirected = |real: &Vec<u8>| changes.name(path::split(real).0, &[Effect::Anything]);
        let redirected =
            self.touched[mark..].iter().chain(resolved.iter().flatten()).any(is_redirected);
        match resolved {
            Some(paths) if !redirected => {
                paths
                    .into_iter()
                    .for_each(|real| self.process.changes.add(effect, Scope::Below(real)));
            }
            _ => {
                let scope = self.writable_scope();
                self.process.changes.add(effect, scope);
            }
        }
    }

    fn temporary_file(&self) -> Text {
        let folder = self.process.environment.listed("TMPDIR").unwrap_or_else(|| "/tmp".into());
        folder.followed_by(&Text::Starts("/tmp.".into()))
    }
}

fn is_for_ever(time: &str) -> bool {
    time.ends_with(['h', 'd'])
        || time.trim_end_matches('s').parse::<f32>().is_ok_and(|seconds| seconds >= ENDLESS_SLEEP)
}

fn is_short(time: &str) -> bool {
    time.trim_end_matches('s').parse::<f32>().is_ok_and(|seconds| seconds < LONG_SLEEP as f32)
}
