//! The command line of a shell.

use std::collections::HashMap;

use bstr::ByteSlice;
use imgverify_engine::{fs::path, report::End};

use super::{
    interpreter::{Dialect, Shell},
    state::{Options, Setting, Source, State},
};
use crate::{
    container::{Container, changes::Effect, process::Ending},
    failure::Halt,
    follow::interpreters::Input,
    kernel::{access::READ, exec::Loaded},
    runc::lookup::{Caller, PathLookup},
    shell::syntax::SCRIPT_SIZE,
    workload::{
        provenance::{Place, Provenance, Trust},
        text::{Text, Traced},
    },
};

/// What the options of a shell, or those of `set`, say.
pub(super) struct Invocation<'t> {
    pub(super) options: Options,
    /// `-c`.
    pub(super) has_command: bool,
    /// Whether the options end in `--`.
    pub(super) has_dashes: bool,
    pub(super) operands: &'t [Text],
}

impl<'t> Invocation<'t> {
    /// Applies `arguments` to `options`. `None` if one is not known, or changes too much.
    pub(super) fn parse(options: Options, arguments: &'t [Text]) -> Option<Self> {
        let mut parsed =
            Self { options, has_command: false, has_dashes: false, operands: arguments };
        while let Some((first, rest)) = parsed.operands.split_first() {
            if first.is_empty() == Some(true) || !first.prefix().starts_with(['-', '+']) {
                return (first.known().is_some() || !first.prefix().is_empty()).then_some(parsed);
            }
            parsed.operands = rest;
            let word = first.known()?;
            if word == "--" || word == "-" {
                parsed.has_dashes = word == "--";
                break;
            }
            if ["--norc", "--noprofile"].contains(&word) {
                continue;
            }
            let setting = if word.starts_with('-') { Setting::On } else { Setting::Off };
            for letter in word.chars().skip(1) {
                parsed.apply(letter, setting)?;
            }
        }
        Some(parsed)
    }

    fn apply(&mut self, letter: char, setting: Setting) -> Option<()> {
        let mut name = "";
        if letter == 'o' {
            name = self.operands.first()?.known()?;
            self.operands = &self.operands[1..];
        }
        match (letter, name) {
            ('c', _) => self.has_command = true,
            ('e', _) | (_, "errexit") => self.options.errexit = setting,
            ('u', _) | (_, "nounset") => self.options.nounset = setting,
            ('a', _) | (_, "allexport") => self.options.allexport = setting,
            ('f', _) | (_, "noglob") => self.options.noglob = setting,
            (_, "pipefail") => self.options.pipefail = setting,
            ('x' | 'v' | 'E' | 'T' | 'h' | 'm' | 'b' | 'B' | 'H' | 'C', _) => {}
            (
                _,
                "xtrace" | "verbose" | "errtrace" | "functrace" | "monitor" | "noclobber"
                | "history" | "histexpand" | "hashall" | "braceexpand" | "notify" | "ignoreeof"
                | "posix",
            ) => {}
            _ => return None,
        }
        Some(())
    }
}

/// A script's operands. By custom the first is a command, and so is one that follows `--`.
fn with_commands(operands: &[Text]) -> Vec<Text> {
    let mut marked = operands.to_vec();
    for (index, operand) in marked.iter_mut().enumerate() {
        if index == 0 || operands[index - 1].is("--") {
            *operand = operand.as_command();
        }
    }
    marked
}

impl Container<'_> {
    /// `None` if `name` is no shell, or the shell is given neither a command nor a script.
    pub(crate) fn run_shell(
        &mut self,
        name: &str,
        loaded: &Loaded,
        arguments: &[Text],
    ) -> Option<Ending> {
        if !["sh", "bash", "dash", "ash"].contains(&name) {
            return None;
        }
        let own_name = path::split(&loaded.real).1;
        let dialect = match own_name {
            b"bash" => Dialect::Bash,
            b"dash" => Dialect::Dash,
            // dash's table of builtins looks like one of applets.
            _ if own_name.starts_with(b"busybox")
                || self.applets(&loaded.real).is_some_and(|all| !all.contains(b"getopts")) =>
            {
                Dialect::Busybox
            }
            // A copy under another name.
            _ if self.program_has(&loaded.real, "Illegal option -o %s") == Some(true) => {
                Dialect::Dash
            }
            _ if self.program_has(&loaded.real, "GNU bash, version") == Some(true) => Dialect::Bash,
            _ => Dialect::Posix,
        };
        if matches!(arguments, [only] if only.is("--version") || only.is("--help")) {
            return None;
        }
        if let Some(bad) = self.bad_option(dialect, &loaded.real, arguments) {
            let script =
                if loaded.interprets { arguments.get(1).and_then(Text::known) } else { None };
            let path = script.and_then(|script| self.rooted(script.as_bytes()));
            let has_crlf = arguments.iter().take(2).any(|option| option.prefix().ends_with('\r'));
            let halt = self.refused(dialect, bad.objection, path, has_crlf);
            return Some(self.halted(halt, self.touched.len()));
        }
        let Some(invocation) = Invocation::parse(Options::default(), arguments) else {
            return Some(self.undecided(End::Undecided));
        };
        let (first, operands) = invocation.operands.split_first()?;
        let has_startup_file =
            dialect == Dialect::Bash && self.process.environment.listed("BASH_ENV").is_some();
        let (Text::Known(first), false) = (first, has_startup_file) else {
            return Some(self.undecided(End::Undecided));
        };

        let (text, source, zero, operands) = if invocation.has_command {
            let (zero, operands) = operands.split_first().unwrap_or((&loaded.arguments[0], &[]));
            let operands = if *zero == Text::Any { &[Text::Any] } else { operands };
            (first.clone(), Source::new(&format!("{name} -c"), None), zero.as_command(), operands)
        } else {
            let mark = self.touched.len();
            match self
                .find_script(first, dialect)
                .and_then(|file| self.read_script(name, dialect, &file))
            {
                Ok((real, text)) => {
                    (text, Source::new(first, Some(&real)), Text::from(&**first), operands)
                }
                Err(halt) => return Some(self.halted(halt, mark)),
            }
        };
        let state = State::new(self.process.clone(), &with_commands(operands), invocation.options);
        let mut shell = Shell {
            container: self,
            dialect,
            program: loaded.real.clone(),
            name: zero,
            is_strict: dialect != Dialect::Posix && (dialect != Dialect::Bash || name == "sh"),
            source,
            line: 0,
            has_exec: false,
            caller_has_exec: false,
            is_one_command: !text.trim().contains([';', '&', '|', '\n', '`', '(']),
            tested: Setting::Off,
            capturing: false,
            piping: false,
            input: Text::Any,
            loops: 0,
            calls: if invocation.has_command { Vec::new() } else { vec!["main".into()] },
            substituted: None,
            builtin_fault: None,
            functions: HashMap::new(),
        };
        let mut start = state.clone();
        shell.set_own_variables(&mut start);
        shell.container.budget.spend_bytes(4 * start.process.weight() + text.len() / 4);
        let branches = shell.run_text(&text, shell.source.clone(), start);
        Some(Ending { output: Text::unknown(), ..shell.finish(state, branches) })
    }

    /// bash also looks in PATH for its script.
    fn find_script(&mut self, file: &Traced, dialect: Dialect) -> Result<Traced, Halt> {
        if matches!(dialect, Dialect::Bash | Dialect::Posix)
            && !file.contains('/')
            && self.open(file.as_bytes(), READ)?.is_err()
            && let PathLookup::Found(found) = self.search(file, READ, Caller::Shell(""))?
        {
            return Ok(Traced::from(&*found.to_str_lossy()));
        }
        Ok(file.clone())
    }

    /// The resolved path and the text of the script `file`, which the shell `name` is to run.
    pub(super) fn read_script(
        &mut self,
        name: &str,
        dialect: Dialect,
        file: &Traced,
    ) -> Result<(Vec<u8>, Traced), Halt> {
        let Some(real) = self.open_for(name, &Input::script(file))? else {
            return Err(Halt::Undecided(End::Unread));
        };
        if self.process.changes.name(&real, &Effect::ON_CONTENTS) {
            return Err(Halt::Undecided(End::EarlierCommand));
        }
        self.check_is_script(dialect, &real)?;
        if self.size(&real).is_some_and(|size| size > SCRIPT_SIZE as u64) {
            return Err(Halt::Undecided(End::Limit));
        }
        let text = self.text(&real)?;
        if !self.budget.spend_bytes(text.len() / 4) || text.len() > SCRIPT_SIZE {
            return Err(Halt::Undecided(End::Limit));
        }
        // Any other file may be a list of variables, or a key that is sourced by mistake.
        let trust = if text.starts_with(b"#!") {
            Trust::Scripted
        } else if real.ends_with(b".sh") {
            Trust::Command
        } else {
            Trust::Fragment
        };
        Ok((real, Traced::new(&text.to_str_lossy(), Provenance::new(Place::Script, trust))))
    }
}
