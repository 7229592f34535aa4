//! What a script learns of the container's files: tests, patterns of names, and `cd`.

use std::rc::Rc;

use bstr::ByteSlice;
use imgverify_engine::{
    fs::path,
    layer::meta::Kind,
    rootfs::view::{Stat, Stop},
};

use super::{
    builtins::after_dashes,
    interpreter::{Abort, Shell},
    pattern::Pattern,
    state::State,
};
use crate::{
    container::{
        Container, Refusal,
        changes::Effect,
        process::{Ending, Status},
    },
    failure::{Failed, Reason},
    follow::interpreters::Input,
    kernel::access::{EXECUTE, READ, WRITE},
    problem::Fault,
    runc::lookup::Caller,
    workload::{
        environment::Value,
        provenance,
        text::{Text, Traced},
        volume::Source,
    },
};

/// Runtimes differ in what they put here.
const OF_THE_RUNTIME: [&str; 6] =
    ["/run", "/var/run", "/.dockerenv", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];

/// What is known to be at a path when a script looks.
pub(crate) enum Presence {
    Nothing,
    File(Vec<u8>, Stat),
}

impl Container<'_> {
    /// Whether `real` is in a volume that may change, or in a place that the runtime fills.
    pub(crate) fn may_differ(&self, real: &[u8]) -> bool {
        match self.mount_at(real) {
            Some((mount, _)) => {
                !(mount.read_only
                    && matches!(&mount.source, Source::Known(volume) if !volume.shared))
            }
            None => {
                let (volumes, lower) = (&self.workload.image_volumes, real.to_ascii_lowercase());
                self.budget.spend_bytes(volumes.len() * (1 + real.len() / 64));
                // The runtime also makes the folders above a volume.
                let is_made = |volume: &Vec<u8>| {
                    path::within(volume, &lower) && matches!(self.look(real), Ok(None))
                };
                volumes.iter().any(|volume| path::within(&lower, volume) || is_made(volume))
                    || OF_THE_RUNTIME.iter().any(|top| path::within(real, top.as_bytes()))
                    || real.contains_str("nvidia")
            }
        }
    }

    /// What is at `file`, unless it depends on a volume or on one of the `effects` of earlier commands.
    pub(crate) fn find_file(&mut self, file: &str, effects: &[Effect]) -> Option<Presence> {
        if file.is_empty() {
            return Some(Presence::Nothing);
        }
        if !self.budget.spend_bytes(file.len()) || self.may_differ(&self.rooted(file.as_bytes())?) {
            return None;
        }
        let mark = self.touched.len();
        let found = match self.resolve(file.as_bytes()).ok()? {
            Ok((real, stat)) => Presence::File(real, stat),
            Err(Refusal::Unresolved(Stop::Absent(_) | Stop::NotADirectory(_))) => Presence::Nothing,
            Err(_) => return None,
        };
        let in_volume = self.touched[mark..].iter().any(|real| self.may_differ(real));
        (!in_volume && !self.may_have_changed(mark, effects)).then_some(found)
    }

    pub(super) fn test_file(&mut self, operator: &str, file: &str) -> Option<bool> {
        let access = match operator {
            "-e" | "-f" | "-d" | "-s" => None,
            "-h" | "-L" => return Some(self.link_at(file)?.is_some()),
            "-r" => Some(READ),
            "-w" => Some(WRITE),
            "-x" => Some(EXECUTE),
            _ => return None,
        };
        let (real, stat) = match self.find_file(file, &Effect::ON_EXISTENCE)? {
            Presence::Nothing => return Some(false),
            Presence::File(real, stat) => (real, stat),
        };
        // After a change of mode or owner, a user other than root may no longer get there.
        let is_root = self.process.credentials.identity.uid == 0;
        if access.is_some() || !is_root {
            self.find_file(file, &[Effect::Owner, Effect::Mode])?;
        }
        let credentials = &self.process.credentials;
        match (operator, access) {
            ("-e", _) => Some(true),
            ("-f", _) => Some(stat.kind == Kind::File),
            ("-d", _) => Some(stat.kind == Kind::Directory),
            ("-s", _) if stat.kind == Kind::File => Some(self.size(&real)? > 0),
            (_, Some(access)) if credentials.is_known() => {
                // The root may be read-only, and busybox takes root to be allowed everything.
                let may = credentials.may(access, &stat);
                if (may && access == WRITE) || (!may && is_root && stat.meta.mode & 0o111 != 0) {
                    return None;
                }
                (may || !is_root || (access == EXECUTE && stat.kind == Kind::File)).then_some(may)
            }
            _ => None,
        }
    }

    /// Why a test of `file` has failed, if it is a program, a script or a jar.
    pub(super) fn lacking_code(&mut self, operator: &str, file: &Traced) -> Option<Rc<Failed>> {
        let halt = match operator {
            _ if file.is_empty() => return None,
            "-x" if file.contains('/') => {
                self.find_command(&file.as_command(), Caller::Wrapper("test")).err()?
            }
            "-e" | "-f" | "-r" | "-s" if provenance::has_script_ending(file) => {
                let noun = if file.ends_with(".jar") { "jar" } else { "script" };
                self.open_for("test", &Input { noun, ..Input::script(file) }).err()?
            }
            _ => return None,
        };
        self.halted(halt, self.touched.len()).fault
    }

    /// The ending of `cd`, if `directory` is certain not to exist.
    fn no_directory(&mut self, directory: &str) -> Option<Ending> {
        let Presence::Nothing = self.find_file(directory, &Effect::ON_EXISTENCE)? else {
            return None;
        };
        // The name may be a secret, so the finding has the last folder that exists.
        let Err(Refusal::Unresolved(Stop::Absent(at))) = self.resolve(directory.as_bytes()).ok()?
        else {
            return None;
        };
        let problem = Fault::NoDirectory
            .at(path::absolute(path::split(&at).0))
            .printing("cd: No such file or directory");
        let halt = self.fail(Reason::WorkingDirectory.of(at), problem);
        Some(self.halted(halt, self.touched.len()))
    }

    /// The names in `directory` that match `pattern`, sorted.
    fn matching_names(&mut self, directory: &str, pattern: &Pattern) -> Option<Vec<String>> {
        let real = match self.find_file(directory, &Effect::ALL)? {
            Presence::File(real, stat) if stat.kind == Kind::Directory => {
                self.process.credentials.may(READ, &stat).then_some(real)?
            }
            _ => return Some(Vec::new()),
        };
        let holds_mount = self.mounts.iter().any(|(point, _)| path::within(point, &real));
        if holds_mount || self.process.changes.name_below(&real) || path::within(b"/etc", &real) {
            return None;
        }
        let mut names = Vec::new();
        for name in self.list(&real)? {
            let name = name.to_str().ok()?;
            if !self.budget.spend_bytes(32 + pattern.cost(name) * 256) {
                return None;
            }
            let is_hidden = name.starts_with('.') && !pattern.start().starts_with('.');
            if !is_hidden && pattern.matches_text(&name.into())? {
                names.push(name.to_owned());
            }
        }
        names.sort();
        Some(names)
    }

    /// The paths that match `glob`, if that is known.
    fn glob(&mut self, glob: &str) -> Option<Vec<String>> {
        let mut paths = vec![String::new()];
        for (index, name) in glob.split('/').enumerate() {
            let pattern = Pattern::parse(name)?;
            let separator = if index == 0 { "" } else { "/" };
            let mut longer = Vec::new();
            for path in &paths {
                let names = match pattern.as_literal() {
                    Some(literal) => vec![literal],
                    // Some shells match `.` and `..` too.
                    None if pattern.start().starts_with('.') => return None,
                    None if index == 0 => self.matching_names(".", &pattern)?,
                    None => self.matching_names(&format!("{path}/"), &pattern)?,
                };
                if !self.budget.spend_bytes(names.len() * (path.len() + name.len())) {
                    return None;
                }
                longer.extend(names.into_iter().map(|name| format!("{path}{separator}{name}")));
            }
            paths = longer;
            if !self.budget.spend(paths.len()) {
                return None;
            }
        }
        // These names come from a listing, in which a link that leads nowhere counts too.
        if Pattern::parse(glob.rsplit('/').next()?)?.as_literal().is_none() {
            return Some(paths);
        }
        let mut existing = Vec::new();
        for path in paths {
            match self.find_file(&path, &Effect::ON_EXISTENCE)? {
                Presence::File(..) => existing.push(path),
                Presence::Nothing => {}
            }
        }
        Some(existing)
    }
}

impl Shell<'_, '_> {
    /// The fields that `glob` becomes. It stays as `written` if nothing matches.
    pub(super) fn glob(&mut self, glob: &str, written: Text, state: &State) -> Vec<Text> {
        if self.spend_bytes(48 * glob.len()).is_err() {
            return vec![Text::Any];
        }
        let pattern = Pattern::parse(glob);
        if pattern.as_ref().is_some_and(|pattern| pattern.as_literal().is_some()) {
            return vec![written];
        }
        match self.as_process(state, |container| container.glob(glob)) {
            Some(paths) if paths.is_empty() => vec![written],
            Some(paths) => paths.into_iter().map(Text::from).collect(),
            None => {
                let start = pattern.map(|pattern| pattern.start()).unwrap_or_default();
                vec![Text::Starts(start.as_str().into()).with(written.provenance(), 0), Text::Any]
            }
        }
    }

    pub(super) fn change_directory(
        &mut self,
        operands: &[Text],
        state: &mut State,
    ) -> Result<Status, Abort> {
        let is_physical = operands.first().is_some_and(|option| option.is("-P"));
        let operands = after_dashes(&operands[usize::from(is_physical)..]);
        let environment = &state.process.environment;
        let target = match (operands, environment.get("PWD")) {
            ([Text::Known(target)], _) if target.starts_with('/') => Some(target.to_string()),
            _ if environment.listed("CDPATH").is_some() => None,
            ([Text::Known(target)], Some(Text::Known(current))) if !target.starts_with('-') => {
                Some([&*current, &**target].join("/"))
            }
            _ => None,
        };
        // Without `-P`, the shell removes `..` from the path as it is written.
        self.spend_bytes(target.as_ref().map_or(0, String::len))?;
        let absent = self.as_process(state, |container| {
            container.no_directory(target.as_deref().filter(|target| !target.contains(".."))?)
        });
        let target = target.map(|target| {
            if is_physical { target } else { path::show(&path::rooted(target.as_bytes())) }
        });
        if let Some(ending) = absent {
            self.builtin_fault = ending.fault;
            return Ok(Status::Failure(None));
        }
        let entered = self.as_process(state, |container| {
            match container.find_file(target.as_deref()?, &[Effect::Anything])? {
                Presence::File(real, stat) if stat.kind == Kind::Directory => {
                    container.process.credentials.may(EXECUTE, &stat).then_some(real)
                }
                _ => None,
            }
        });
        let is_certain = entered.is_some()
            && self.as_process(state, |container| container.test_file("-d", target.as_deref()?))
                == Some(true);
        state.process.cwd = entered;
        let shown = match (&state.process.cwd, target) {
            (Some(real), _) if is_physical => path::show(real).into(),
            (Some(_), Some(target)) => target.into(),
            _ => Text::unknown(),
        };
        self.assign(state, "PWD", Value::Scalar(shown))?;
        Ok(if is_certain { Status::Success } else { Status::Unknown })
    }
}
