//! Where a word came from, which decides whether a report may show it.
//!
//! A word that names no file may be a secret that a mistake has put in the place of a command.
//! A word that does name a file of the container is always shown.

use std::sync::Arc;

/// Programs that scripts often run, whose names tell nothing. A version may follow.
const WELL_KNOWN: &str = "apk apt-get awk bash bundle cat chmod chown cp curl dotnet dumb-init envsubst git go \
    gosu grep gunicorn java jq ln mkdir mysqld nc nginx node npm npx perl php php-fpm pip pnpm postgres psql \
    python redis-server ruby sed sh sleep su-exec sudo tar tini uvicorn wget yarn";
const PROGRAM_FOLDERS: [&str; 6] = ["./", "/app/", "/bin/", "/opt/", "/sbin/", "/usr/"];
const SCRIPT_ENDINGS: [&str; 10] =
    [".sh", ".py", ".js", ".mjs", ".cjs", ".rb", ".pl", ".php", ".jar", ".dll"];
/// A longer name is more likely a key than a program.
const LONGEST_NAME: usize = 30;

/// How sure it is that a word was meant as a program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Trust {
    /// It is the value of an environment variable, or a part of one.
    Secret,
    /// It was cut out of something, or stands where a missing quote would put the rest of a value.
    Fragment,
    /// It is a whole argument, in no special place.
    Operand,
    /// It stands where a command belongs, in arguments or in a script that is one.
    Command,
    /// It stands where a command belongs, in a file with a `#!` line.
    Scripted,
    /// It is the first argument, a part of a `#!` line, or the check's own text.
    #[default]
    Program,
}

/// What a report says in the place of a word.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    #[default]
    Nowhere,
    /// The current line of a script.
    Script,
    /// The command itself is argument 1.
    Argument(usize),
    Variable(Arc<str>),
    /// `$?`.
    Status,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Provenance {
    pub(crate) place: Place,
    pub(crate) trust: Trust,
}

impl Provenance {
    pub(crate) fn new(place: Place, trust: Trust) -> Self {
        Self { place, trust }
    }

    /// That of a word that is made of both.
    pub(crate) fn least(&self, other: &Self) -> Self {
        if other.trust < self.trust { other.clone() } else { self.clone() }
    }

    pub(crate) fn at_most(&self, trust: Trust) -> Self {
        Self::new(self.place.clone(), self.trust.min(trust))
    }

    /// That of the word in the place of a command.
    pub(crate) fn as_command(&self) -> Self {
        let trust = if self.trust == Trust::Operand { Trust::Command } else { self.trust };
        Self::new(self.place.clone(), trust)
    }

    /// As much of the start of `command` as a report may show, if it names no file.
    pub(crate) fn visible<'t>(&self, command: &'t str) -> Option<&'t str> {
        // What follows a blank was meant as arguments.
        let word = command.split([' ', '\t', '\n']).next().unwrap_or_default();
        let name = word.trim_end_matches('\r');
        let is_visible = match self.trust {
            Trust::Secret => false,
            Trust::Fragment => is_well_known(name),
            Trust::Operand => is_well_known(name) || is_script(name),
            Trust::Command => is_well_known(name) || is_script(name) || is_plain(name, 0),
            Trust::Scripted => is_well_known(name) || is_script(name) || is_plain(name, 3),
            Trust::Program => return without_value(word),
        };
        is_visible.then_some(word)
    }
}

/// Whether `word` is a name or a path in lower case, with at most this many `digits`.
fn is_plain(word: &str, digits: usize) -> bool {
    word.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "/._-".contains(c))
        && !word.starts_with(|c: char| c == '-' || c.is_ascii_digit())
        && word.chars().filter(char::is_ascii_digit).count() <= digits
        && word.split('/').all(|name| name.len() <= LONGEST_NAME)
}

fn is_well_known(word: &str) -> bool {
    let stem = word.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let is_in_folder = PROGRAM_FOLDERS.iter().any(|folder| word.starts_with(folder));
    (is_in_folder || WELL_KNOWN.split(' ').any(|known| known == stem)) && is_plain(word, 3)
}

pub(crate) fn has_script_ending(word: &str) -> bool {
    SCRIPT_ENDINGS.iter().any(|ending| word.ends_with(ending))
}

fn is_script(word: &str) -> bool {
    has_script_ending(word) && is_plain(&word.to_ascii_lowercase(), 6)
}

/// A first word, less the value of `NAME=value` or `--name=value`. A URL and `-pVALUE` give nothing.
fn without_value(word: &str) -> Option<&str> {
    let name = word.split('=').next().unwrap_or_default();
    let is_name =
        name.starts_with("--") || name.chars().all(|c| c.is_ascii_uppercase() || c == '_');
    let has_short_value = name.starts_with('-') && !name.starts_with("--") && name.len() > 2;
    if name.contains([':', '@', '?', '&', ';', '{'])
        || has_short_value
        || (name != word && !is_name)
    {
        return None;
    }
    Some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_less_a_word_is_trusted_the_more_it_must_look_like_a_program() {
        use Trust::{Command, Fragment, Operand, Program, Scripted, Secret};
        for (word, least) in [
            ("python3.12", Some(Fragment)),
            ("/usr/bin/server", Some(Fragment)),
            ("My.App.dll", Some(Operand)),
            ("server", Some(Command)),
            ("neo4j", Some(Scripted)),
            ("Xvfb", Some(Program)),
            ("postgres://u:pw@db/x", None),
            ("-phunter", None),
            ("c2VjcmV0==", None),
        ] {
            let shows =
                |trust: &Trust| Provenance::new(Place::Script, *trust).visible(word).is_some();
            let trusts = [Secret, Fragment, Operand, Command, Scripted, Program];
            assert_eq!(trusts.into_iter().find(shows), least, "{word}");
        }
    }
}
