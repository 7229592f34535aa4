//! Interpreters that are given a script or a jar to run.

use imgverify_engine::fs::path;

use super::options::Syntax;
use crate::{
    container::{Container, Refusal, process::Ending},
    failure::{Halt, Step},
    kernel::access::READ,
    problem::Need,
    workload::{
        arguments::Shown,
        text::{Text, Traced},
    },
};

/// An option that is not listed, such as `-c` or `-m`, may stand in for a script.
const PYTHON: Syntax = Syntax { flags: "-b -B -d -E -I -O -P -q -s -S -u -v", with_value: "-W -X" };
const NODE: Syntax = Syntax {
    flags: "--enable-source-maps --expose-gc --inspect --no-deprecation --no-warnings --trace-warnings",
    with_value: "-r --require --import --max-old-space-size --max_old_space_size --unhandled-rejections",
};
const PERL: Syntax = Syntax { flags: "-w -W -T -t", with_value: "-I" };
const RUBY: Syntax = Syntax { flags: "-w --yjit --jit", with_value: "-I -r" };
const PHP: Syntax = Syntax { flags: "-n -q", with_value: "-c -d" };

/// The file that the interpreter `name` is to run, and the endings that it tries on that name.
fn script_of<'a>(
    name: &str,
    arguments: &'a [Text],
) -> Option<(&'a Traced, &'static [&'static str])> {
    let first_operand =
        |syntax: Syntax| known(syntax.split(arguments)?.1.first()?).filter(|file| &***file != "-");
    let file = match name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') {
        "python" | "pypy" => first_operand(PYTHON)?,
        "perl" => first_operand(PERL)?,
        "ruby" => first_operand(RUBY)?,
        "php" => first_operand(PHP)?,
        "java" => jar_of(arguments)?,
        "dotnet" => known(arguments.first()?).filter(|file| file.ends_with(".dll"))?,
        "node" | "nodejs" => {
            // Other programs are called node too, and a preloaded module can add endings.
            let file = first_operand(NODE)?;
            let is_javascript = [".js", ".mjs", ".cjs"].iter().any(|ending| file.ends_with(ending));
            let is_plain_path = file.contains('/') && arguments[0].is(file);
            return (is_javascript || is_plain_path)
                .then_some((file, &["", ".js", ".json", ".node"]));
        }
        _ => return None,
    };
    Some((file, &[""]))
}

fn known(text: &Text) -> Option<&Traced> {
    match text {
        Text::Known(known) => Some(known),
        _ => None,
    }
}

fn jar_of(arguments: &[Text]) -> Option<&Traced> {
    let mut arguments = arguments.iter();
    let mut has_jar = false;
    while let Some(argument) = arguments.next() {
        match argument.prefix() {
            "-jar" => has_jar = true,
            "-cp" | "-classpath" | "--class-path" | "--add-opens" | "--add-exports"
            | "--add-modules" => {
                arguments.next();
            }
            "-server" | "-ea" => {}
            option
                if ["-D", "-X", "-javaagent:", "-agentlib:"]
                    .iter()
                    .any(|start| option.starts_with(start)) => {}
            option if option.starts_with("--add-") && option.contains('=') => {}
            file if has_jar && !file.starts_with(['-', '@']) => return known(argument),
            _ => return None,
        }
    }
    None
}

impl Container<'_> {
    /// `None` if `name` is no interpreter, or these arguments name no file for it.
    pub(crate) fn run_interpreter(
        &mut self,
        name: &str,
        real: &[u8],
        arguments: &[Text],
    ) -> Option<Ending> {
        let (file, endings) = script_of(name, arguments)?;
        let mark = self.touched.len();
        Some(match self.open_for(name, file, endings) {
            Ok(_) => self.unknown_program(real),
            Err(halt) => self.halted(halt, mark),
        })
    }

    /// Opens `file` with one of `endings` for the interpreter `name`. Gives `None` for a directory or a device.
    pub(crate) fn open_for(
        &mut self,
        name: &str,
        file: &Traced,
        endings: &[&str],
    ) -> Result<Option<Vec<u8>>, Halt> {
        let mut first_refusal = None;
        for ending in endings {
            match self.open([file, *ending].concat().as_bytes(), READ)? {
                Ok((real, _)) => return Ok(Some(real)),
                Err(Refusal::NotAFile(..)) => return Ok(None),
                Err(Refusal::Undecided(end)) => return Err(Halt::Undecided(end)),
                Err(refusal) => first_refusal = first_refusal.or(Some(refusal)),
            }
        }
        let Some(refusal) = first_refusal else { return Ok(None) };
        let is_there = self.is_there(file.as_bytes(), &refusal);
        let shown = if is_there { Shown::whole(file) } else { self.shown(&file.as_command()) };
        self.step(Step::Program(shown.name.as_str().into()));
        let subject =
            format!("the {} {}", if name == "java" { "jar" } else { "script" }, shown.bare());
        let symptom = format!("{name}: can't open '{}': {}", shown.name, refusal.errno());
        let halt = self
            .refuse(&subject, file.as_bytes(), &refusal, Need::Script, symptom)
            .concealing(file, &shown.name);
        if file.ends_with('\r') {
            return Err(halt.because_of_crlf());
        }
        Err(halt.or_hint(|| self.elsewhere(path::split(file.as_bytes()).1)).or_unsplit(file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_script_is_told_from_options_and_modules() {
        for (command, script) in [
            ("python3.12 -u -W ignore main.py x.py", Some("main.py")),
            ("python3 -m http.server", None),
            ("python3 -uc main.py", None),
            ("node --max-old-space-size=512 dist/main.js", Some("dist/main.js")),
            ("node dist/main", Some("dist/main")),
            ("node -r ts-node/register src/main", None),
            ("node start", None),
            ("java -Xmx1g -Da=b -jar app.jar other.jar", Some("app.jar")),
            ("java -cp app.jar Main -jar x.jar", None),
            ("dotnet app.dll", Some("app.dll")),
            ("dotnet run", None),
        ] {
            let (name, arguments) = command.split_once(' ').unwrap();
            let arguments: Vec<Text> = arguments.split(' ').map(Text::from).collect();
            assert_eq!(script_of(name, &arguments).map(|(file, _)| &**file), script, "{command}");
        }
    }
}
