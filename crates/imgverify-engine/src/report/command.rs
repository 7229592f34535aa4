//! Shell commands that a user is told to run. All quoting is done here.

use std::{
    ffi::OsStr,
    fmt::{self, Write},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use crate::report::text;

/// A command line to paste into a shell. It displays as one line of printable text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[must_use]
pub struct Command(String);

impl Command {
    /// Starts with fixed shell text, such as `chmod 755`, which is not quoted.
    pub fn new(start: &'static str) -> Self {
        Self(start.into())
    }

    /// Starts with the program at an absolute path.
    pub fn program(path: &Path) -> Self {
        Self(quote_path(path))
    }

    /// Appends fixed shell text, such as `images rm --sync`, which is not quoted.
    pub fn literal(self, text: &'static str) -> Self {
        self.append(" ", text)
    }

    /// Appends one argument. For a file's name use [`path`](Self::path).
    pub fn arg(self, word: impl AsRef<OsStr>) -> Self {
        self.append(" ", &quote(word.as_ref().as_bytes()))
    }

    /// Appends each of `words` as one argument.
    pub fn args(self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        words.into_iter().fold(self, Self::arg)
    }

    /// Appends a file's name, so that no program takes it for an option or a remote file.
    pub fn path(self, path: impl AsRef<Path>) -> Self {
        self.append(" ", &quote_path(path.as_ref()))
    }

    /// Appends a file's name directly after fixed shell text, as in `<FILE` or `"$x"/FILE`.
    pub fn path_after(self, prefix: &'static str, path: impl AsRef<Path>) -> Self {
        self.literal(prefix).append("", &quote_path(path.as_ref()))
    }

    /// Appends fixed shell text with no space before it, such as the `)` of a substitution.
    pub fn suffix(self, text: &'static str) -> Self {
        self.append("", text)
    }

    /// Runs `next` if this succeeds.
    pub fn and(self, next: Self) -> Self {
        self.append(" && ", &next.0)
    }

    /// Gives this command's output to `next`.
    pub fn pipe(self, next: Self) -> Self {
        self.append(" | ", &next.0)
    }

    fn append(mut self, separator: &str, text: &str) -> Self {
        self.0.push_str(separator);
        self.0.push_str(text);
        self
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn quote_path(path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    let first_name = bytes.split(|byte| *byte == b'/').next().unwrap_or_default();
    // tar takes `a:b` for a file on the host a.
    if first_name.starts_with(b"-") || first_name.contains(&b':') {
        quote(&[b"./", bytes].concat())
    } else {
        quote(bytes)
    }
}

fn quote(word: &[u8]) -> String {
    if let Ok(word) = str::from_utf8(word)
        && text::printable(word) == word
    {
        return text::shell(word);
    }
    // Reports escape what cannot be printed, so such bytes are written as $'\ooo'.
    let mut quoted = String::from("$'");
    for &byte in word {
        if matches!(byte, b' '..=b'~') && !matches!(byte, b'\'' | b'\\' | b'!') {
            quoted.push(byte.into());
        } else {
            let _ = write!(quoted, "\\{byte:03o}");
        }
    }
    quoted + "'"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_gets_every_word_back() {
        let every_byte: Vec<u8> = (1..=255).collect();
        let words: [&[u8]; 8] = [
            b"",
            b"plain",
            b"a b; $(c) 'd'",
            b"a\n1\n",
            b"caf\xe9",
            "é\u{202e}".as_bytes(),
            b"\\n\t'",
            &every_byte,
        ];
        for word in words {
            let command = Command::new("printf %s").arg(OsStr::from_bytes(word)).to_string();
            assert_eq!(text::printable(&command), command);
            let output = std::process::Command::new("bash").args(["-c", &command]).output();
            assert_eq!(output.unwrap().stdout, word, "{command}");
        }
    }

    #[test]
    fn a_path_is_never_an_option_or_a_host() {
        let command = Command::new("mv").path("-f").path("a:1.tar").path("/b/-c").arg("-v");
        assert_eq!(command.to_string(), "mv ./-f ./a:1.tar /b/-c -v");
    }
}
