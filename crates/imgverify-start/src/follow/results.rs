//! The status and the output of the utilities with which launchers find their program.

use bstr::ByteSlice;
use imgverify_engine::{Code, fs::path, layer::meta::Kind, report::End, rootfs::view::Stop};

use super::filters;
use crate::{
    container::{
        Container, Refusal,
        changes::Effect,
        process::{Ending, Status},
    },
    failure::Halt,
    kernel::machine,
    runc::{lookup::Caller, user},
    shell::Presence,
    workload::text::{Text, Traced},
};

/// What `ls -l` prints before the name of a link. Scripts only read what follows its arrow.
const LISTED_LINK: &str = "lrwxrwxrwx 1 root root 1 Jan  1  1970";

fn is_operand(word: &str) -> bool {
    !word.starts_with('-')
}

impl Container<'_> {
    /// Whether the utility `name` succeeds and what it prints, if that is known.
    pub(super) fn result_of(
        &mut self,
        name: &str,
        real: &[u8],
        arguments: &[Text],
        input: &Text,
    ) -> Option<(bool, String)> {
        let words: Vec<&str> = arguments.iter().map(Text::known).collect::<Option<_>>()?;
        let line = match (name, &words[..]) {
            ("true" | "false", []) => return Some((name == "true", String::new())),
            ("id", _) => self.id(&words)?,
            ("whoami", []) => self.id(&["-un"])?,
            ("uname", [] | ["-s"]) => "Linux".into(),
            ("uname", ["-m"]) | ("arch", []) => match &*self.architecture_of(real)? {
                "amd64" => "x86_64".into(),
                "arm64" => "aarch64".into(),
                _ => return None,
            },
            ("dpkg", ["--print-architecture"]) => {
                self.architecture_of(real).filter(|name| name == "amd64" || name == "arm64")?
            }
            ("dirname", [file] | ["--", file]) if is_operand(file) => {
                match file
                    .trim_end_matches('/')
                    .rsplit_once('/')
                    .map(|(folder, _)| folder.trim_end_matches('/'))
                {
                    None if !file.starts_with('/') => ".".into(),
                    None | Some("") => "/".into(),
                    Some(folder) => folder.into(),
                }
            }
            ("basename", [file] | ["--", file]) if is_operand(file) => {
                let name = file.split('/').rfind(|name| !name.is_empty());
                name.unwrap_or(if file.is_empty() { "" } else { "/" }).into()
            }
            ("readlink", ["-f" | "-e", file] | ["-f" | "-e", "--", file])
            | ("realpath", [file] | ["--", file])
                if is_operand(file) =>
            {
                let mark = self.touched.len();
                let real = match self.resolve(file.as_bytes()).ok()? {
                    Ok((real, _)) => real,
                    // The last name need not exist, but the folder that the links lead to must.
                    Err(Refusal::Unresolved(Stop::Absent(at))) if words[0] == "-f" => {
                        let is_last = self.resolve_partly(file.as_bytes())? == at;
                        (is_last && !self.may_differ(&at)).then_some(at)?
                    }
                    Err(_) => return None,
                };
                if file.is_empty()
                    || self.mount_at(&real).is_some()
                    || self.may_have_changed(mark, &[Effect::Anything])
                {
                    return None;
                }
                path::show(&real)
            }
            ("readlink", [file] | ["--", file]) if is_operand(file) => match self.link_at(file)? {
                Some(target) => target,
                None => return Some((false, String::new())),
            },
            ("ls", ["-l" | "-ld" | "-dl", file]) if is_operand(file) => {
                format!("{LISTED_LINK} {file} -> {}", self.link_at(file)??)
            }
            ("expr", [text, ":", pattern]) => return filters::expr(text, pattern, self.budget),
            _ => return filters::filter(name, arguments, input.known()?, self.budget),
        };
        Some((true, line + "\n"))
    }

    /// That of the program, which differs from the machine's under an emulator.
    fn architecture_of(&self, real: &[u8]) -> Option<String> {
        Some(machine::architecture(self.program(real).ok()?.elf.as_ref()?.target))
    }

    /// The target of `file` if it is a link, where that is known.
    pub(crate) fn link_at(&mut self, file: &str) -> Option<Option<String>> {
        let (folder, name) = file.rsplit_once('/').unwrap_or((".", file));
        if ["", ".", ".."].contains(&name) {
            return Some(None);
        }
        let effects = [Effect::Entry, Effect::Anything];
        let Presence::File(folder, _) =
            self.find_file(&format!("{folder}/"), &[Effect::Anything])?
        else {
            return Some(None);
        };
        let (real, mark) = (path::join(&folder, name.as_bytes()), self.touched.len());
        self.touched.push(real.clone());
        // kubelet's files are links, which a volume's listing does not show.
        if self.mount_at(&real).is_some() || self.may_differ(&real) {
            return None;
        }
        match self.look(&real).ok()? {
            Some(stat) if stat.kind == Kind::Symlink => {
                let is_removed = self.process.changes.name(&real, &effects);
                (!is_removed && !self.may_have_changed(mark, &[Effect::Anything]))
                    .then_some(Some(stat.link.to_str().ok()?.into()))
            }
            _ => (!self.may_have_changed(mark, &[Effect::Anything])).then_some(None),
        }
    }

    /// The ending of a search for the command `name`, as by `which` or `command -v`, if it is known.
    pub(crate) fn locate(&mut self, name: &Traced, caller: Caller<'_>) -> Option<Ending> {
        let (mark, depth) = (self.touched.len(), self.call_chain.len());
        let ending = match self.find_command(&name.as_command(), caller) {
            Ok(found) if !self.may_have_changed(mark, &Effect::ALL) => {
                let output = if found.starts_with(b"/") {
                    format!("{}\n", found.as_bstr()).into()
                } else {
                    Text::unknown()
                };
                let changes = self.process.changes.clone();
                Some(Ending {
                    output,
                    ..Ending::new(Status::Success, changes, self.reach(End::Program))
                })
            }
            // Some shells also name a file that cannot be executed.
            Err(Halt::Fails(failed))
                if failed.problem.fault.code() == Code::EntrypointNotFound
                    || !matches!(caller, Caller::Shell(_)) =>
            {
                Some(self.halted(Halt::Fails(failed), mark)).filter(|ending| ending.fault.is_some())
            }
            _ => None,
        };
        self.call_chain.truncate(depth);
        ending
    }

    fn id(&mut self, arguments: &[&str]) -> Option<String> {
        let credentials = self.process.credentials.clone();
        let uid = credentials.identity.uid.to_string();
        match arguments {
            ["-u" | "-g", name] if !name.starts_with('-') => {
                let field = if arguments[0] == "-u" { 2 } else { 3 };
                Some(user::number(self.accounts("/etc/passwd")?.row(name)?, field).to_string())
            }
            _ if !credentials.is_known() => None,
            ["-u"] => Some(uid),
            ["-g"] => Some(credentials.identity.gid.to_string()),
            ["-un" | "-nu"] | ["-u", "-n"] => {
                Some(self.accounts("/etc/passwd")?.row(&uid)?[0].clone())
            }
            _ => None,
        }
    }
}
