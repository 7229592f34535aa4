//! What the kernel does in `execve`: scripts, binfmt_misc, ELF files and their loader.

use bstr::ByteSlice;

use super::{
    Capabilities, Halt, Reason, Step,
    access::{EXECUTE, READ},
    container::{Container, Refusal},
    lookup::Search,
    machine,
};
use crate::{
    Code,
    layer::{
        meta::{CAPABILITY, FileCapabilities},
        program::{Elf, Program},
    },
    path,
    report::Draft,
    rootfs::view::Stat,
};

/// The kernel runs a chain of this many scripts.
const SCRIPTS: usize = 5;
/// The size of the kernel's buffer for a `#!` line.
const LINE: usize = 256;
/// A bound on `env` starting a script that starts `env`.
const ENV_HOPS: usize = 8;
const INTERPRETER_CODES: [Code; 2] = [Code::InterpreterMissing, Code::EntrypointDenied];

/// The last script of a chain, which the final program is given to read.
struct Script {
    path: Vec<u8>,
    interpreter: Vec<u8>,
    argument: Vec<u8>,
}

impl Container<'_> {
    /// Follows the start of `program` until some program runs.
    pub(super) fn start(&mut self, program: Vec<u8>) -> Result<(), Halt> {
        let mut last_script = self.execve(&program, false)?;
        for _ in 0..ENV_HOPS {
            let Some(script) = &last_script else { return Ok(()) };
            if path::split(&script.interpreter).1 != b"env" {
                break;
            }
            let Some(target) = self.env_target(&script.argument)? else { return Ok(()) };
            match self.execve(&target, true)? {
                Some(inner) => last_script = Some(inner),
                None => break,
            }
        }
        last_script.map_or(Ok(()), |script| self.read_script(&script))
    }

    /// One `execve`. With `execvp`, a file in no known format goes to the shell.
    fn execve(&mut self, program: &[u8], execvp: bool) -> Result<Option<Script>, Halt> {
        let symptom = |errno: &str| match execvp {
            true => format!("env: '{}': {errno}", path::split(program).1.as_bstr()),
            false => format!("exec {}: {errno}", program.as_bstr()),
        };
        let (mut next, mut script) = (program.to_vec(), None);
        self.step(Step::Program(program.into()));
        for _ in 0..=SCRIPTS {
            let (real, stat) = match self.open(&next, EXECUTE)? {
                Ok(opened) => opened,
                Err(refusal) => {
                    return Err(self.no_interpreter(&next, &refusal, symptom(refusal.errno())));
                }
            };
            if real != next {
                self.step(Step::Program(real.clone()));
            }
            let file = self.view.program(&real)?;
            if let Some(handler) =
                self.machine.handlers.iter().find(|handler| handler.takes(&next, &file.head))
            {
                if handler.preloaded {
                    // The emulator loads the program in the usual way.
                    let Some(elf) = &file.elf else { return Ok(None) };
                    return self.load(&real, &stat, elf, &symptom).map(|()| script);
                }
                self.step(Step::Handler(handler.interpreter.clone().into()));
                next = handler.interpreter.clone().into();
            } else if let Some((interpreter, argument)) = shebang(&file.head) {
                self.step(Step::Interpreter(interpreter.into()));
                let path = std::mem::replace(&mut next, interpreter.to_vec());
                script =
                    Some(Script { path, interpreter: next.clone(), argument: argument.to_vec() });
            } else if let Some(elf) =
                file.elf.as_ref().filter(|elf| elf.loadable && self.machine.runs(elf.target))
            {
                return self.load(&real, &stat, elf, &symptom).map(|()| script);
            } else if execvp && !file.head.starts_with(b"\x7fELF") && self.exists(b"/bin/sh") {
                next = b"/bin/sh".into();
                script = Some(Script {
                    path: program.into(),
                    interpreter: next.clone(),
                    argument: Vec::new(),
                });
            } else {
                return Err(self.bad_format(&real, &file, symptom("exec format error")));
            }
        }
        let draft = Draft::new(
            Code::EntrypointFormat,
            format!("{} starts a chain of more than {SCRIPTS} scripts", program.as_bstr()),
        );
        Err(self.fail(
            Reason::Format.of(program),
            draft
                .symptom(symptom("too many levels of symbolic links"))
                .fix("name a binary in the #! line"),
            "too deep",
        ))
    }

    fn no_interpreter(&mut self, interpreter: &[u8], refusal: &Refusal, symptom: String) -> Halt {
        let subject = format!("the interpreter {:?}", interpreter.as_bstr());
        let halt =
            self.refuse(&subject, interpreter, refusal, "execute", INTERPRETER_CODES, symptom);
        match refusal.is_absence() {
            true if interpreter.ends_with(b"\r") => crlf(halt),
            true if !interpreter.starts_with(b"/") => {
                halt.or_cause(|| Some("the kernel does not search PATH for a #! name".into()))
            }
            true => halt.or_cause(|| self.elsewhere(path::split(interpreter).1)),
            false => halt,
        }
    }

    fn bad_format(&self, real: &[u8], file: &Program, symptom: String) -> Halt {
        let platform = &self.machine.platform;
        let (state, fix) = match (&file.head[..], &file.elf) {
            ([], _) => ("is empty".into(), "build the image again".into()),
            ([0xef, 0xbb, 0xbf, ..] | [0xff, 0xfe, ..], _) => (
                "starts with a byte-order mark".into(),
                "save the script as UTF-8 with no byte-order mark".into(),
            ),
            ([b'#', b'!', ..], _) => (
                "has a #! line with no name, or too long a one".into(),
                "correct its first line".into(),
            ),
            (_, Some(elf)) if elf.loadable => (
                format!("is built for {}, not {platform}", machine::architecture(elf.target)),
                format!("build the program for {platform}"),
            ),
            ([0x7f, b'E', b'L', b'F', ..], _) => (
                "is cut off, or is not an executable ELF file".into(),
                "build the image again".into(),
            ),
            _ => (
                "has no #! line and is not a Linux program".into(),
                String::from("make #!/bin/sh or the like its first line"),
            ),
        };
        let draft = Draft::new(Code::EntrypointFormat, format!("{} {state}", path::show(real)));
        self.fail(Reason::Format.of(real), draft.path(real).symptom(symptom).fix(fix), &state)
    }

    /// Starts an ELF program: its loader, its new credentials, then its libraries.
    fn load(
        &mut self,
        real: &[u8],
        stat: &Stat,
        elf: &Elf,
        symptom: &dyn Fn(&str) -> String,
    ) -> Result<(), Halt> {
        let depth = self.way.len();
        let loader = match &elf.interpreter {
            Some(name) => Some((name, self.open_loader(name, elf, symptom)?)),
            None => None,
        };
        self.way.truncate(depth);
        let secure = self.change_credentials(real, stat, symptom)?;
        if elf.cut {
            let draft =
                Draft::new(Code::EntrypointFormat, format!("{} is cut off", path::show(real)))
                    .cause("its segments reach past the end of the file")
                    .symptom("the process dies at once with SIGSEGV or SIGBUS");
            return Err(self.fail(
                Reason::Format.of(real),
                draft.path(real).fix("build the image again"),
                "cut off",
            ));
        }
        if let Some((name, loader)) = loader {
            self.load_libraries(real, elf, name, &loader, secure)?;
        }
        self.way.truncate(depth);
        Ok(())
    }

    fn open_loader(
        &mut self,
        name: &[u8],
        program: &Elf,
        symptom: &dyn Fn(&str) -> String,
    ) -> Result<Vec<u8>, Halt> {
        self.step(Step::Loader(name.into()));
        let subject = format!("the ELF loader {}", name.as_bstr());
        let real = match self.open(name, EXECUTE)? {
            Ok((real, _)) => real,
            Err(refusal) => {
                let halt = self.refuse(
                    &subject,
                    name,
                    &refusal,
                    "execute",
                    INTERPRETER_CODES,
                    symptom(refusal.errno()),
                );
                let libc = if name.contains_str("ld-musl") { "musl" } else { "glibc" };
                return Err(halt.or_explain(
                    format!("the program is linked against {libc}, which the image lacks"),
                    format!("use a base image with {libc}, or link the program statically"),
                ));
            }
        };
        let file = self.view.program(&real)?;
        if file
            .elf
            .as_ref()
            .is_some_and(|elf| elf.loadable && !elf.cut && elf.target == program.target)
        {
            return Ok(real);
        }
        let errno = if file.head.is_empty() {
            "input/output error"
        } else {
            "accessing a corrupted shared library"
        };
        let draft = Draft::new(
            Code::EntrypointFormat,
            format!("{subject} is empty, cut off or for another CPU"),
        );
        Err(self.fail(
            Reason::Format.of(&real),
            draft.path(&real).symptom(symptom(errno)).fix("build the image again"),
            "unusable",
        ))
    }

    /// Applies setuid, setgid and file capabilities. Says whether the loader is in secure mode.
    fn change_credentials(
        &mut self,
        real: &[u8],
        stat: &Stat,
        symptom: &dyn Fn(&str) -> String,
    ) -> Result<bool, Halt> {
        let bounding = self.workload.bounding;
        let granted = stat
            .meta
            .xattr(CAPABILITY)
            .and_then(FileCapabilities::parse)
            .filter(|set| set.root == 0);
        let effective =
            granted.filter(|set| set.effective).map(|set| set.permitted & Capabilities::ALL.0);
        let outside = Capabilities(effective.unwrap_or(0) & !bounding.0);
        if outside.0 != 0 {
            let names = crate::text::some_of(outside.names(), 8);
            let draft = Draft::new(Code::EntrypointDenied, format!("{} has the file capability {names}, which the container lacks", path::show(real)))
                .path(real)
                .symptom(symptom("operation not permitted"))
                .fix(format!("add {names} to securityContext.capabilities, or remove it from the file with setcap -r"));
            return Err(self.fail(Reason::FileCapability.of(real), draft, ""));
        }
        let identity = &mut self.credentials.identity;
        let before = (identity.uid, identity.gid);
        if !self.workload.no_new_privileges {
            identity.uid = if stat.meta.mode & 0o4000 != 0 { stat.meta.uid } else { identity.uid };
            identity.gid =
                if stat.meta.mode & 0o2010 == 0o2010 { stat.meta.gid } else { identity.gid };
        }
        let root = identity.uid == 0;
        self.credentials.capabilities =
            if root { bounding } else { effective.map_or(self.workload.ambient, Capabilities) };
        Ok(before != (identity.uid, identity.gid) || (!root && granted.is_some()))
    }

    /// The program that `#!/usr/bin/env ARGUMENT` starts, unless the line is too clever to follow.
    fn env_target(&mut self, argument: &[u8]) -> Result<Option<Vec<u8>>, Halt> {
        let name = match argument.strip_prefix(b"-S") {
            Some(words) => words
                .fields_with(char::is_whitespace)
                .find(|word| !word.contains(&b'=') || word.starts_with(b"PATH=")),
            None => Some(argument),
        };
        let plain = |name: &&[u8]| {
            !name.is_empty() && !name.starts_with(b"-") && name.find_byteset(b"=$\"'\\").is_none()
        };
        let Some(name) = name.filter(plain) else { return Ok(None) };
        if name.contains(&b'/') {
            return Ok(Some(name.to_vec()));
        }
        // Only the first word is shown: the rest of the line is the file's contents.
        let shown = name.split_str(" ").next().unwrap_or_default().as_bstr();
        self.step(Step::Env(shown.to_vec()));
        let subject = format!("the interpreter {shown:?}");
        let search_path =
            if self.workload.path.is_empty() { "/bin:/usr/bin" } else { &self.workload.path };
        let halt = match self.search(search_path, name)? {
            Search::Found(found) => return Ok(Some(found)),
            Search::Refused(candidate, refusal) => {
                let symptom = format!("env: '{shown}': Permission denied");
                self.refuse(&subject, &candidate, &refusal, "execute", INTERPRETER_CODES, symptom)
            }
            Search::Nothing(near_miss) => {
                let draft =
                    Draft::new(Code::InterpreterMissing, format!("{subject} is not in PATH"))
                        .symptom(format!("env: '{shown}': No such file or directory"))
                        .fix("add it to the image, or correct the #! line");
                let joined = name
                    .contains(&b' ')
                    .then(|| "env gets the rest of the #! line as one name; use env -S".into());
                self.fail(Reason::NotFound.of(name), draft, "not in PATH")
                    .or_cause(|| joined.or(near_miss))
            }
        };
        Err(if name.ends_with(b"\r") { crlf(halt) } else { halt })
    }

    /// The interpreter opens its script after `execve`, when a user other than root has lost runc's capabilities.
    fn read_script(&mut self, script: &Script) -> Result<(), Halt> {
        let (interpreter, path) = (script.interpreter.as_bstr(), script.path.as_bstr());
        if script.interpreter.ends_with(b"sh")
            && script.argument.starts_with(b"-")
            && script.argument.ends_with(b"\r")
        {
            let draft = Draft::new(
                Code::EntrypointFormat,
                format!("the #! line of {path} ends in a carriage return"),
            );
            return Err(crlf(self.fail(
                Reason::Format.of(path),
                draft.symptom(format!("{interpreter}: illegal option -")),
                "CRLF",
            )));
        }
        let Err(refusal) = self.open(path, READ)? else { return Ok(()) };
        let symptom = format!("{interpreter}: can't open '{path}': Permission denied");
        Err(self.refuse(
            &format!("the script {path}"),
            path,
            &refusal,
            "read",
            INTERPRETER_CODES,
            symptom,
        ))
    }
}

fn crlf(halt: Halt) -> Halt {
    halt.reword(|draft| {
        draft.cause("the script has CRLF line ends").fix("save the script with LF line ends")
    })
}

/// The interpreter and its one argument, as the kernel's `binfmt_script` splits them.
fn shebang(head: &[u8]) -> Option<(&[u8], &[u8])> {
    let blank = |c: char| c == ' ' || c == '\t';
    let end = head.find_byteset(b"\n\0");
    let line = head[..end.unwrap_or(head.len())].strip_prefix(b"#!")?.trim_start_with(blank);
    let name_end = line.find_byteset(b" \t");
    let (name, argument) = line.split_at(name_end.unwrap_or(line.len()));
    let cut_off = end.is_none() && name_end.is_none() && head.len() >= LINE;
    (!name.is_empty() && !cut_off).then(|| (name, argument.trim_with(blank)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shebang_has_one_argument() {
        assert_eq!(shebang(b"#! /bin/x  a  b \nrest"), Some((&b"/bin/x"[..], &b"a  b"[..])));
        assert_eq!(shebang(b"#!/bin/sh\r\n"), Some((&b"/bin/sh\r"[..], &b""[..])));
        assert_eq!(shebang(b"#!/bin/sh"), Some((&b"/bin/sh"[..], &b""[..])));
        assert_eq!(shebang(b"#!  \n/bin/sh"), None);
        assert_eq!(shebang(&[&b"#!"[..], &[b'a'; 254]].concat()), None);
    }
}
