//! What the kernel does in `execve`: scripts, binfmt_misc, ELF files and their loader.

use bstr::ByteSlice;
use imgverify_engine::{
    fs::path,
    layer::{
        meta::{CAPABILITY, FileCapabilities},
        program::{Elf, Program},
    },
    report::End,
    rootfs::view::Stat,
};

use super::{
    access::{EXECUTE, READ},
    capabilities::Capabilities,
    machine,
    sizes::Oversize,
};
use crate::{
    container::{Container, Refusal},
    failure::{Halt, Reason, Step},
    findings::cpu_level,
    problem::{Fault, Format, Hint, Need},
    runc::lookup::Caller,
    workload::text::Text,
};

/// The kernel runs a chain of this many scripts.
pub(crate) const SCRIPTS: usize = 5;
/// The size of the kernel's buffer for a `#!` line.
const LINE: usize = 256;

/// The binary that runs after `execve`.
pub(crate) struct Loaded {
    /// Its resolved path.
    pub(crate) real: Vec<u8>,
    /// Its arguments, with the name that it was called by first.
    pub(crate) arguments: Vec<Text>,
    /// Whether it runs as the interpreter of a `#!` line.
    pub(crate) interprets: bool,
}

/// The command that `execve` was given, for the wording of its errors.
#[derive(Clone, Copy)]
struct Call<'a> {
    caller: Caller<'a>,
    program: &'a [u8],
}

impl Call<'_> {
    fn symptom(self, errno: &str) -> String {
        self.caller.symptom(&self.program.to_str_lossy(), errno)
    }
}

fn text_of(bytes: &[u8]) -> Text {
    Text::from(&*bytes.to_str_lossy())
}

impl Container<'_> {
    /// Executes `program`, and gives the current process the credentials that it has afterwards.
    pub(crate) fn execve(
        &mut self,
        program: &[u8],
        arguments: &[Text],
        caller: Caller<'_>,
    ) -> Result<Loaded, Halt> {
        let call = Call { caller, program };
        let mut arguments = arguments.to_vec();
        let mut next = program.to_vec();
        // The last script of the chain, which the binary is given to read.
        let mut script: Option<Vec<u8>> = None;
        self.step(Step::Program(program.into()));
        self.check_sizes(&arguments, call)?;
        for _ in 0..=SCRIPTS {
            let (real, stat) = match self.open(&next, EXECUTE)? {
                Ok(opened) => opened,
                Err(refusal) => return Err(self.no_interpreter(&next, &refusal, call)),
            };
            if real != next {
                self.step(Step::Program(real.clone()));
            }
            let file = self.program(&real)?;
            let handler =
                self.machine.handlers.iter().find(|handler| handler.takes(&next, &file.head));
            let runs = |elf: &Elf| match handler {
                // An emulator loads the program in the usual way.
                Some(handler) => handler.preloaded,
                None => elf.loadable && self.machine.runs(elf.target),
            };
            if let Some(elf) = &file.elf
                && runs(elf)
            {
                self.load(&real, &stat, elf, call)?;
                if let Some(script) = &script {
                    self.open_script(&next, script, &arguments)?;
                }
                return Ok(Loaded { real, arguments, interprets: script.is_some() });
            }

            let (interpreter, option) = if let Some(handler) = handler {
                if handler.preloaded {
                    return Err(Halt::Undecided(End::Runtime));
                }
                self.step(Step::Handler(handler.interpreter.clone().into()));
                (handler.interpreter.as_bytes(), &b""[..])
            } else if let Some((interpreter, option)) = shebang(&file.head) {
                self.step(Step::Interpreter(interpreter.into()));
                (interpreter, option)
            } else if caller.falls_back_to_shell() && !file.head.starts_with(b"\x7fELF") {
                // Which shell reads it depends on the caller, so its commands are not followed.
                return Err(Halt::Undecided(End::Unparsed));
            } else {
                return Err(self.bad_format(&real, &file, call));
            };
            let mut inserted = vec![text_of(interpreter)];
            if !option.is_empty() {
                inserted.push(text_of(option));
            }
            inserted.push(text_of(&next));
            arguments.splice(..1, inserted);
            script = Some(std::mem::replace(&mut next, interpreter.to_vec()));
        }
        let problem = Fault::TooManyScripts(program.into())
            .printing(call.symptom("too many levels of symbolic links"));
        Err(self.fail(Reason::Format.of(program), problem))
    }

    fn check_sizes(&self, arguments: &[Text], call: Call<'_>) -> Result<(), Halt> {
        let of_process = self.machine.oversize(arguments, &self.process.environment);
        let what = match (call.caller, self.oversize, of_process) {
            (Caller::Runc, Some(what), _) => what.clone(),
            // A script may have raised the limit of the stack.
            (_, _, None | Some(Oversize::Total)) => return Ok(()),
            (_, _, Some(what)) => what,
        };
        let subject =
            if let Oversize::Variable(name) = &what { name.clone() } else { String::new() };
        let problem = Fault::TooLarge { what, longest: self.machine.longest_string() }
            .printing(call.symptom("argument list too long"));
        Err(self.fail(Reason::TooLarge.of(subject), problem))
    }

    fn no_interpreter(&self, interpreter: &[u8], refusal: &Refusal, call: Call<'_>) -> Halt {
        let subject = format!("the interpreter {:?}", interpreter.as_bstr());
        let symptom = call.symptom(refusal.errno());
        let halt = self.refuse(&subject, interpreter, refusal, Need::Interpreter, symptom);
        if !refusal.is_absence() {
            halt
        } else if interpreter.ends_with(b"\r") {
            halt.because(Hint::Crlf)
        } else if !interpreter.starts_with(b"/") {
            halt.or_hint(|| Some(Hint::BareInterpreter))
        } else {
            halt.or_hint(|| self.elsewhere(path::split(interpreter).1))
        }
    }

    fn bad_format(&self, real: &[u8], file: &Program, call: Call<'_>) -> Halt {
        let format = match (&file.head[..], &file.elf) {
            ([], _) => Format::Empty,
            ([0, b'a', b's', b'm', ..], _) if self.workload.runtime.is_some() => {
                return Halt::Undecided(End::Runtime);
            }
            ([0, b'a', b's', b'm', ..], _) => Format::WebAssembly,
            ([0xef, 0xbb, 0xbf, ..] | [0xff, 0xfe, ..], _) => Format::ByteOrderMark,
            ([b'#', b'!', ..], _) => Format::BadShebang,
            (_, Some(elf)) if elf.loadable => Format::Foreign {
                architecture: machine::architecture(elf.target),
                machine: self.machine.platform.clone(),
            },
            ([0x7f, b'E', b'L', b'F', ..], _) => Format::BadElf,
            _ => Format::Unknown,
        };
        let reason =
            if format == Format::WebAssembly { Reason::WebAssembly } else { Reason::Format };
        let problem = Fault::Format(format).at(real).printing(call.symptom("exec format error"));
        self.fail(reason.of(real), problem)
    }

    /// Starts an ELF program: its loader, its new credentials, then its libraries.
    fn load(&mut self, real: &[u8], stat: &Stat, elf: &Elf, call: Call<'_>) -> Result<(), Halt> {
        let depth = self.call_chain.len();
        let loader = match &elf.interpreter {
            Some(name) => Some((name, self.open_loader(name, elf, call)?)),
            None => None,
        };
        self.call_chain.truncate(depth);
        let secure = self.change_credentials(real, stat, call)?;
        if elf.cut {
            let problem =
                Fault::CutOff.at(real).printing("the process dies at once with SIGSEGV or SIGBUS");
            return Err(self.fail(Reason::Format.of(real), problem));
        }
        self.check_page_size(real, elf)?;
        match loader {
            Some((name, loader)) => self.link(real, elf, name, &loader, secure)?,
            None => self.check_cpu_level(real, elf)?,
        }
        self.call_chain.truncate(depth);
        Ok(())
    }

    fn open_loader(&mut self, name: &[u8], program: &Elf, call: Call<'_>) -> Result<Vec<u8>, Halt> {
        self.step(Step::Loader(name.into()));
        let subject = format!("the ELF loader {}", name.as_bstr());
        let real = match self.open(name, EXECUTE)? {
            Ok((real, _)) => real,
            Err(refusal) => {
                let symptom = call.symptom(refusal.errno());
                let halt = self.refuse(&subject, name, &refusal, Need::Interpreter, symptom);
                return Err(
                    halt.or_hint(|| Some(Hint::NoLibc { is_musl: name.contains_str("ld-musl") }))
                );
            }
        };
        let file = self.program(&real)?;
        let suits = |elf: &Elf| elf.loadable && !elf.cut && elf.target == program.target;
        if file.elf.as_deref().is_some_and(suits) {
            return Ok(real);
        }
        let errno = if file.head.is_empty() {
            "input/output error"
        } else {
            "accessing a corrupted shared library"
        };
        let problem = Fault::BadLoader(name.into()).at(&real).printing(call.symptom(errno));
        Err(self.fail(Reason::Format.of(&real), problem))
    }

    /// glibc refuses a file that is marked for an x86-64 level that the CPU lacks.
    pub(crate) fn check_cpu_level(&self, real: &[u8], elf: &Elf) -> Result<(), Halt> {
        let needed = u32::BITS - elf.x86_levels.leading_zeros();
        let Some(level) = self.machine.cpu_level else { return Ok(()) };
        if needed <= level {
            return Ok(());
        }
        let symptom = format!(
            "CPU ISA level is lower than required, or: CPU does not support {}",
            cpu_level(needed)
        );
        let problem = Fault::CpuLevel { needed, found: level }.at(real).printing(symptom);
        Err(self.fail(Reason::Machine.of(real), problem))
    }

    /// A segment can be mapped only if its address and its offset agree within a page.
    pub(crate) fn check_page_size(&self, real: &[u8], elf: &Elf) -> Result<(), Halt> {
        let page = self.machine.page_size;
        // An emulator maps the segments itself.
        if elf.largest_page >= page || !self.machine.runs(elf.target) {
            return Ok(());
        }
        let problem = Fault::PageSize { page, largest: elf.largest_page }
            .at(real)
            .printing("SIGSEGV at once, or: ELF load command address/offset not page-aligned");
        Err(self.fail(Reason::Machine.of(real), problem))
    }

    /// Applies setuid, setgid and file capabilities. Says whether the loader is in secure mode.
    fn change_credentials(
        &mut self,
        real: &[u8],
        stat: &Stat,
        call: Call<'_>,
    ) -> Result<bool, Halt> {
        let bounding = self.workload.bounding;
        let granted = stat
            .meta
            .xattr(CAPABILITY)
            .and_then(FileCapabilities::parse)
            .filter(|set| set.root == 0);
        let effective = match granted {
            Some(set) if set.effective => Some(Capabilities(set.permitted & Capabilities::ALL.0)),
            _ => None,
        };
        let outside = Capabilities(effective.unwrap_or_default().0 & !bounding.0);
        if outside.0 != 0 {
            let problem = Fault::FileCapability(outside)
                .at(real)
                .printing(call.symptom("operation not permitted"));
            return Err(self.fail(Reason::FileCapability.of(real), problem));
        }
        let credentials = &mut self.process.credentials;
        if !credentials.is_known() {
            return Ok(false);
        }
        let identity = &mut credentials.identity;
        let before = (identity.uid, identity.gid);
        if !self.workload.no_new_privileges && stat.meta.mode & 0o4000 != 0 {
            identity.uid = stat.meta.uid;
        }
        if !self.workload.no_new_privileges && stat.meta.mode & 0o2010 == 0o2010 {
            identity.gid = stat.meta.gid;
        }
        let root = identity.uid == 0;
        credentials.capabilities =
            if root { bounding } else { effective.unwrap_or(self.workload.ambient) };
        let is_permitted = granted.is_some_and(|set| set.permitted & bounding.0 != 0);
        let gains = effective.is_some() || (is_permitted && !self.workload.no_new_privileges);
        Ok(before != (identity.uid, identity.gid) || (!root && gains))
    }

    /// The interpreter opens its script after `execve`, when a user other than root has lost runc's capabilities.
    fn open_script(
        &mut self,
        interpreter: &[u8],
        script: &[u8],
        arguments: &[Text],
    ) -> Result<(), Halt> {
        let (interpreter, script) = (interpreter.as_bstr(), script.as_bstr());
        let option = arguments.get(1).map_or("", Text::prefix);
        if interpreter.ends_with(b"sh") && option.starts_with('-') && option.ends_with('\r') {
            let problem = Fault::CarriageReturn(script.to_vec())
                .printing(format!("{interpreter}: illegal option -"));
            return Err(self.fail(Reason::Format.of(script), problem).because(Hint::Crlf));
        }
        let Err(refusal) = self.open(script, READ)? else { return Ok(()) };
        let symptom = format!("{interpreter}: can't open '{script}': Permission denied");
        Err(self.refuse(&format!("the script {script}"), script, &refusal, Need::Script, symptom))
    }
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
