//! Interpreters, and the files that their arguments and variables make them open.

use imgverify_engine::{fs::path, rootfs::view::Stop};

use super::{java, options::Syntax};
use crate::{
    container::{
        Container, Refusal,
        process::{Ending, Status},
    },
    failure::{Halt, Step},
    kernel::access::READ,
    problem::{Hint, Need},
    workload::{
        arguments::Shown,
        environment::Environment,
        text::{Text, Traced},
    },
};

/// An option that is not listed, such as `-c` or `-m`, may stand in for a script.
const PYTHON: Syntax = Syntax { flags: "-b -B -d -E -I -O -P -q -s -S -u -v", with_value: "-W -X" };
const NODE: Syntax = Syntax {
    flags: "--enable-source-maps --expose-gc --inspect --no-deprecation --no-warnings --trace-warnings",
    with_value: "-r --require --import --env-file --max-http-header-size --dns-result-order --max-old-space-size --max_old_space_size --unhandled-rejections",
};
const PERL: Syntax = Syntax { flags: "-w -W -T -t -X", with_value: "-I" };
const RUBY: Syntax = Syntax { flags: "-w --yjit --jit", with_value: "-I -r" };
const PHP: Syntax = Syntax { flags: "-n -q", with_value: "-c -d -f" };

/// The variables from which interpreters take options and files.
pub(crate) const VARIABLES: [&str; 8] = [
    "CLASSPATH",
    "JAVA_TOOL_OPTIONS",
    "JDK_JAVA_OPTIONS",
    "_JAVA_OPTIONS",
    "NODE_OPTIONS",
    "PYTHONHOME",
    "PYTHONPATH",
    "RUBYOPT",
];
/// What node tries after the name of a module.
const NODE_ENDINGS: &[&str] = &["", ".js", ".json", ".node"];

/// Something that an interpreter cannot start without.
pub(crate) struct Input {
    /// What a finding calls it.
    pub(crate) noun: &'static str,
    /// Any one of these will do.
    pub(crate) files: Vec<Traced>,
    /// What the interpreter tries after each name.
    pub(crate) endings: &'static [&'static str],
}

impl Input {
    /// `None` if `file` is not known, or stands for standard input.
    pub(super) fn new(noun: &'static str, file: &Text) -> Option<Self> {
        match file {
            Text::Known(file) if !["", "-"].contains(&&**file) => {
                Some(Self { noun, files: vec![file.clone()], endings: &[""] })
            }
            _ => None,
        }
    }

    pub(crate) fn script(file: &Traced) -> Self {
        Self { noun: "script", files: vec![file.clone()], endings: &[""] }
    }

    /// A module that is named by its path. Any other is searched for, in ways that are not followed.
    fn module(file: &Text, endings: &'static [&'static str]) -> Option<Self> {
        if !["/", "./", "../"].iter().any(|start| file.prefix().starts_with(start)) {
            return None;
        }
        Self::new("module", file).map(|input| Self { endings, ..input })
    }
}

/// The options in the variable `name`, unless they are quoted.
pub(super) fn options_in(environment: &Environment, name: &str) -> Vec<Text> {
    let Some(value) = environment.listed(name) else { return Vec::new() };
    match value.known() {
        Some(words) if !words.contains(['"', '\'', '\\']) => {
            words.split_ascii_whitespace().map(|word| value.part(word)).collect()
        }
        _ => vec![Text::Any],
    }
}

/// `name` without its version.
fn language(name: &str) -> &str {
    name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.')
}

/// What the interpreter `name` must open, in order. `None` if it is no interpreter, or has an
/// option that is not known.
fn inputs_of(name: &str, arguments: &[Text], environment: &Environment) -> Option<Vec<Input>> {
    let (syntax, variable) = match language(name) {
        "python" | "pypy" => (PYTHON, ""),
        "perl" => (PERL, ""),
        "php" => (PHP, ""),
        "ruby" => (RUBY, "RUBYOPT"),
        "node" | "nodejs" => (NODE, "NODE_OPTIONS"),
        "java" => return Some(java::inputs(arguments, environment)),
        "dotnet" => {
            let file = arguments.iter().find(|argument| !argument.is("exec"))?;
            if !file.prefix().ends_with(".dll") {
                return None;
            }
            return Some(vec![Input::new("script", file)?]);
        }
        _ => return None,
    };
    let of_variable = syntax.split(&options_in(environment, variable)).map(|(options, _)| options);
    let (options, operands) = syntax.split(arguments)?;
    let mut script = operands.first().and_then(|file| Input::new("script", file));
    let mut inputs = Vec::new();
    for (option, value) in of_variable.iter().flatten().chain(&options) {
        match (language(name), *option) {
            ("php", "-f") => script = Input::new("script", value),
            ("ruby", "-r") => inputs.extend(Input::module(value, &["", ".rb", ".so"])),
            ("node" | "nodejs", "--env-file") => inputs.extend(Input::new("file", value)),
            ("node" | "nodejs", "-r" | "--require" | "--import") => {
                inputs.extend(Input::module(value, NODE_ENDINGS));
                // A preloaded module can change how later ones are found, as tsx does.
                let is_plain = |file: &Traced| *option != "--import" && file.ends_with(".js");
                inputs.extend(script.filter(|script| is_plain(&script.files[0])));
                return Some(inputs);
            }
            _ => {}
        }
    }
    if variable == "NODE_OPTIONS" {
        if of_variable.is_none() {
            script = None;
        }
        script = script.map(|script| Input { endings: NODE_ENDINGS, ..script });
    }
    // PHP opens `phar://` and its like itself.
    inputs.extend(script.filter(|script| !script.files[0].contains("://")));
    Some(inputs)
}

impl Container<'_> {
    /// `None` if `name` is no interpreter, or needs no file that is known.
    pub(crate) fn run_interpreter(
        &mut self,
        name: &str,
        real: &[u8],
        arguments: &[Text],
    ) -> Option<Ending> {
        let environment = &self.process.environment;
        let variables = VARIABLES.iter().filter_map(|name| environment.listed(name));
        self.budget.spend_bytes(variables.map(|value| 16 * value.prefix().len()).sum());
        let mut inputs = inputs_of(name, arguments, environment).unwrap_or_default();
        if language(name) == "python" && environment.listed("PYTHONPATH").is_none() {
            let is_ignored = |argument: &Text| match argument.known() {
                Some(word) => word.starts_with('-') && word.contains(['E', 'I', 'V', 'h', 'v']),
                None => true,
            };
            let home = environment
                .listed("PYTHONHOME")
                .filter(|home| !home.prefix().contains(':') && !arguments.iter().any(is_ignored));
            inputs.splice(
                ..0,
                home.and_then(|home| Input::new("folder of the standard library", &home)),
            );
        }
        if inputs.is_empty() {
            return None;
        }
        for input in inputs {
            let mark = self.touched.len();
            let Err(halt) = self.open_for(name, &input) else { continue };
            let halt = if input.endings == NODE_ENDINGS {
                self.judge_for_node(real, &input.files[0], halt)?
            } else {
                halt
            };
            let mut ending = self.halted(halt, mark);
            if ending.status.is_failure() {
                ending.status = Status::Failure((name == "java").then_some(1));
            }
            return Some(ending);
        }
        Some(self.unknown_program(real))
    }

    /// Other programs are called node too, and take words such as `start`. `None` if `file` may be one.
    fn judge_for_node(&mut self, real: &[u8], file: &str, halt: Halt) -> Option<Halt> {
        if file.contains('/') || [".js", ".mjs", ".cjs"].iter().any(|end| file.ends_with(end)) {
            return Some(halt);
        }
        let is_command =
            ["node", "nodejs", "npm", "npx", "yarn", "pnpm", "sh", "bash"].contains(&file);
        if is_command {
            return Some(halt.because(Hint::CommandForInterpreter));
        }
        let program = self.program(real).ok()?;
        let elf = program.elf.as_ref()?;
        let is_nodejs = elf.needed.iter().any(|library| library.starts_with(b"libnode."))
            || elf.symbols.as_ref().is_some_and(|all| all.defines(b"node_module_register"));
        (is_nodejs && file != "inspect").then_some(halt)
    }

    /// Opens `input` for the interpreter `name`. Gives `None` for what is no plain file.
    pub(crate) fn open_for(&mut self, name: &str, input: &Input) -> Result<Option<Vec<u8>>, Halt> {
        let mut first_refusal = None;
        for file in &input.files {
            for ending in input.endings {
                match self.open([file, *ending].concat().as_bytes(), READ)? {
                    Ok((real, _)) => return Ok(Some(real)),
                    Err(Refusal::NotAFile(..)) => return Ok(None),
                    // Python runs a folder inside a zip file.
                    Err(Refusal::Unresolved(Stop::NotADirectory(_))) if name.starts_with("py") => {
                        return Ok(None);
                    }
                    Err(Refusal::Undecided(end)) => return Err(Halt::Undecided(end)),
                    Err(refusal) => first_refusal = first_refusal.or(Some(refusal)),
                }
            }
        }
        let (Some(file), Some(refusal)) = (input.files.first(), first_refusal) else {
            return Ok(None);
        };
        let is_there = self.is_there(file.as_bytes(), &refusal);
        let shown = if is_there { Shown::whole(file) } else { self.shown(&file.as_command()) };
        self.step(Step::Program(shown.name.as_str().into()));
        let subject = format!("the {} {}", input.noun, shown.bare());
        let symptom = format!("{name}: can't open '{}': {}", shown.name, refusal.errno());
        let halt = self
            .refuse(&subject, file.as_bytes(), &refusal, Need::Script, symptom)
            .concealing(file, &shown.name);
        if file.ends_with('\r') {
            return Err(halt.because(Hint::Crlf));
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
            ("node -r ./trace main.js", Some("./trace")),
            ("node --import tsx main.js", None),
            ("php -f index.php other.php", Some("index.php")),
            ("php phar://app.phar/x", None),
            ("java -Xmx1g -Da=b -jar app.jar other.jar", Some("app.jar")),
            ("java -cp app.jar Main -jar x.jar", Some("app.jar")),
            ("java -cp lib/* Main", Some("lib/")),
            ("java -cp app.jar jdk.jshell.Main", None),
            ("java -javaagent:a.jar=b -jar app.jar", Some("a.jar")),
            ("java -cp app.jar -p modules -m app", None),
            ("dotnet app.dll", Some("app.dll")),
            ("dotnet run", None),
        ] {
            let (name, arguments) = command.split_once(' ').unwrap();
            let arguments: Vec<Text> = arguments.split(' ').map(Text::from).collect();
            let inputs = inputs_of(name, &arguments, &Environment::default()).unwrap_or_default();
            assert_eq!(inputs.first().map(|input| &*input.files[0]), script, "{command}");
        }
    }
}
