//! What a shell refuses as it runs: options and expansions that it lacks, and files that are no scripts.

use brush_parser::word::{Parameter, ParameterExpr};
use bstr::ByteSlice;

use super::{
    interpreter::{Abort, Dialect, Shell},
    state::State,
};
use crate::{
    Problem,
    container::{Container, process::Ending},
    failure::{Halt, Reason},
    problem::{Fault, Hint, Objection},
    workload::text::Text,
};

const OF_EVERY_SHELL: &str = "allexport errexit noclobber noglob nounset verbose xtrace";
const OF_BASH: &str = "braceexpand emacs errtrace functrace hashall histexpand history ignoreeof interactive-comments \
    keyword monitor noexec nolog notify onecmd physical pipefail posix privileged vi";
/// The options of bash that another shell may lack, by their letters.
const LETTERS: [(char, &str); 6] = [
    ('B', "braceexpand"),
    ('E', "errtrace"),
    ('T', "functrace"),
    ('h', "hashall"),
    ('H', "histexpand"),
    ('P', "physical"),
];
/// The starts of an ELF program, a zip file or jar, and a gzip file.
const BINARY: [&[u8]; 3] = [b"\x7fELF", b"PK\x03\x04", b"\x1f\x8b"];

/// An option that a shell refuses.
pub(super) struct BadOption {
    pub(super) objection: Objection,
    /// For a name after `-o`, the options before it, which have been set by then.
    pub(super) earlier: Option<Vec<Text>>,
}

impl Dialect {
    fn name(self) -> &'static str {
        match self {
            Self::Bash => "bash",
            Self::Dash => "dash",
            Self::Busybox => "busybox sh",
            Self::Posix => "sh",
        }
    }
}

impl Container<'_> {
    /// Whether the program at `real` has `text` in it, if that can be seen.
    pub(super) fn program_has(&mut self, real: &[u8], text: &str) -> Option<bool> {
        let bytes = self.text(real).map_err(|halt| self.end_for(&halt)).ok()?;
        self.budget.spend_bytes(bytes.len() / 64).then(|| bytes.contains_str(text))
    }

    /// Builds of dash differ, so its own table of options decides.
    fn lacks_option(&mut self, dialect: Dialect, real: &[u8], name: &str) -> Option<Objection> {
        let of_bash = OF_BASH.split(' ').find(|known| *known == name);
        let lacks = match (dialect, name) {
            (Dialect::Posix, _) => false,
            _ if OF_EVERY_SHELL.split(' ').any(|known| known == name) => false,
            (Dialect::Bash, _) => of_bash.is_none(),
            _ if name.ends_with('\r') => true,
            (Dialect::Busybox, _) => {
                name != "errtrace" && LETTERS.iter().any(|(_, of_bash)| *of_bash == name)
            }
            _ => {
                self.program_has(real, "noclobber\0")?
                    && !self.program_has(real, &format!("{name}\0"))?
            }
        };
        lacks.then_some(of_bash.map_or(Objection::UnknownOption, Objection::LacksOption))
    }

    /// The first of the options in `arguments` that the shell at `real` is certain to refuse.
    pub(super) fn bad_option(
        &mut self,
        dialect: Dialect,
        real: &[u8],
        arguments: &[Text],
    ) -> Option<BadOption> {
        let mut at = 0;
        loop {
            let (start, word) = (at, arguments.get(at)?.known()?);
            let letters = word.strip_prefix(['-', '+']).filter(|rest| !["", "-"].contains(rest))?;
            at += 1;
            if letters.starts_with('-') {
                return (dialect == Dialect::Dash)
                    .then_some(BadOption { objection: Objection::UnknownOption, earlier: None });
            }
            for (index, letter) in letters.char_indices() {
                let objection = match letter {
                    'o' => {
                        let name = arguments
                            .get(at)?
                            .known()
                            .filter(|name| !name.is_empty() && !name.starts_with(['-', '+']))?;
                        at += 1;
                        self.lacks_option(dialect, real, name)
                    }
                    '\r' => Some(Objection::UnknownOption),
                    // To dash it means another option.
                    'E' if dialect == Dialect::Dash => None,
                    _ => match LETTERS.iter().find(|(known, _)| *known == letter) {
                        Some((_, name)) => self.lacks_option(dialect, real, name),
                        None => None,
                    },
                };
                if let Some(objection) = objection {
                    let earlier = (letter == 'o')
                        .then(|| [&arguments[..start], &[word[..=index].into()]].concat());
                    return Some(BadOption { objection, earlier });
                }
            }
        }
    }

    /// Ends the check because a shell will not go on with the script at `path`, or with that of `-c`.
    pub(super) fn refused(
        &self,
        dialect: Dialect,
        objection: Objection,
        path: Option<Vec<u8>>,
        has_crlf: bool,
    ) -> Halt {
        let symptom = match objection {
            Objection::Lacks(_) => "syntax error, bad substitution or the like",
            Objection::LacksOption(_) | Objection::UnknownOption => "illegal option",
            Objection::Syntax => "syntax error",
            Objection::NotAScript => "cannot execute binary file, or a syntax error",
        };
        let is_of_crlf =
            has_crlf && matches!(objection, Objection::Syntax | Objection::UnknownOption);
        let failure =
            Reason::Refused.of(path.clone().unwrap_or_else(|| format!("{objection:?}").into()));
        let problem = Fault::Refused(dialect.name(), objection)
            .printing(format!("{}: {symptom}", dialect.name()));
        self.fail(failure, Problem { path, hint: is_of_crlf.then_some(Hint::Crlf), ..problem })
    }

    /// Fails if the file at `real` is in a binary format.
    pub(super) fn check_is_script(&self, dialect: Dialect, real: &[u8]) -> Result<(), Halt> {
        let is_binary = self
            .program(real)
            .is_ok_and(|file| BINARY.iter().any(|magic| file.head.starts_with(magic)));
        if is_binary {
            return Err(self.refused(dialect, Objection::NotAScript, Some(real.into()), false));
        }
        Ok(())
    }
}

impl Shell<'_, '_> {
    /// The ending of the current command, which the shell refuses.
    pub(super) fn refusal(&mut self, state: &State, objection: Objection) -> Ending {
        let (dialect, path, has_crlf) =
            (self.dialect, self.source.path.clone(), self.source.has_crlf);
        self.as_process(state, |container| {
            let halt =
                container.refused(dialect, objection, path.map(|path| path.to_vec()), has_crlf);
            container.halted(halt, container.touched.len())
        })
    }

    /// dash and busybox exit at an expansion that only bash has.
    pub(super) fn check_expansion(&self, expression: &ParameterExpr) -> Result<(), Abort> {
        use ParameterExpr as Expr;
        let is_dash = self.dialect == Dialect::Dash;
        let what = match expression {
            _ if !is_dash && self.dialect != Dialect::Busybox => return Ok(()),
            Expr::Substring { .. } if is_dash => "${name:offset}",
            Expr::ReplaceSubstring { .. } if is_dash => "${name/pattern/text}",
            Expr::UppercasePattern { .. }
            | Expr::UppercaseFirstChar { .. }
            | Expr::LowercasePattern { .. }
            | Expr::LowercaseFirstChar { .. } => "a change of case",
            Expr::Transform { .. } | Expr::VariableNames { .. } | Expr::MemberKeys { .. } => {
                "an expansion of bash"
            }
            _ => return Ok(()),
        };
        Err(Abort::Refused(Objection::Lacks(what)))
    }

    /// The same, for an array's item or a name that is taken from a variable.
    pub(super) fn check_parameter(
        &self,
        parameter: &Parameter,
        indirect: bool,
    ) -> Result<(), Abort> {
        let what = match parameter {
            _ if !matches!(self.dialect, Dialect::Dash | Dialect::Busybox) => return Ok(()),
            Parameter::NamedWithIndex { .. } | Parameter::NamedWithAllIndices { .. } => "an array",
            Parameter::Named(_) | Parameter::Positional(_) if indirect => "${!name}",
            _ => return Ok(()),
        };
        Err(Abort::Refused(Objection::Lacks(what)))
    }
}
