//! The start error that CRI recorded for a container.

use std::collections::HashSet;

use serde_json::Value;

use crate::inventory::details::StartError;

/// A shorter value counts only where it is a word of its own.
const SECRET_LENGTH: usize = 5;
/// Shorter words are too common in an error text to be parts of secrets.
const WORD_LENGTH: usize = 3;
/// Of a longer error only the start is kept.
const LONGEST: usize = 4096;
/// Words of the runtime's own errors, which arguments and variables often have too.
const USUAL_WORDS: &str = "and argument bin cgroup chdir config container containerd create cwd denied dev \
    device directory during error etc exec executable exit failed false file for format found hook init invalid \
    json kubelet lib local mount not open operation PATH permission permitted pods proc process read rootfs run \
    runc running runtime sbin set shim start stat status such sys task the tmp true unable unknown user usr var write";
/// What the layers between CRI and runc put before an error.
const WRAPPINGS: [&str; 8] = [
    "failed to create containerd task: ",
    "failed to start containerd task ",
    "failed to create shim task: ",
    "OCI runtime create failed: ",
    "OCI runtime start failed: ",
    "runc create failed: ",
    "unable to start container process: ",
    "error during container init: ",
];

impl StartError {
    /// Reads CRI's `status` file. `arguments` and `environment` are those of the container.
    pub(super) fn read(
        status: &Value,
        arguments: &[String],
        environment: &[String],
    ) -> Option<Self> {
        if status["Reason"] != "StartError" {
            return None;
        }
        let message = status["Message"].as_str()?;
        let mut gist = message.strip_suffix(": unknown").unwrap_or(message);
        while let Some(rest) = WRAPPINGS.iter().find_map(|wrapping| gist.strip_prefix(wrapping)) {
            gist = rest;
        }
        Some(Self {
            is_of_lookup: gist.contains("exec: \"") || gist.contains("chdir to cwd"),
            gist: without_ids(&redact(gist, arguments, environment)),
            recorded_at: status["FinishedAt"].as_i64().unwrap_or(0).into(),
            text: redact(message, arguments, environment),
        })
    }
}

/// Takes out each value and each argument past the program, whole or word by word.
fn redact(message: &str, arguments: &[String], environment: &[String]) -> String {
    // runc quotes a whole entry that it rejects.
    const REJECTED: &str = "invalid environment variable";
    let mut message =
        &message[..message.find(REJECTED).map_or(message.len(), |at| at + REJECTED.len())];
    if message.len() > LONGEST {
        message =
            message[..message.floor_char_boundary(LONGEST)].trim_end_matches(char::is_alphanumeric);
    }

    let command = arguments.first().map_or("", String::as_str);
    let program = imgverify_start::visible_command(command);
    let values = environment
        .iter()
        .map(|entry| entry.split_once('=').map_or(&entry[..], |(_, value)| value));
    let later = arguments.iter().skip(1).map(String::as_str);
    // A command that was not split has its arguments in it.
    let unsplit = command[program.len()..].trim_start();
    let mut secrets = HashSet::new();
    for secret in values.chain(later).chain([unsplit]) {
        secrets.extend([secret.to_owned(), quoted(secret)]);
    }

    let mut is_secret = vec![false; message.len()];
    for secret in
        secrets.iter().filter(|secret| secret.len() >= SECRET_LENGTH && !program.contains(*secret))
    {
        for (at, _) in message.match_indices(secret) {
            is_secret[at..at + secret.len()].fill(true);
        }
    }
    let mut secret_words: HashSet<&str> = secrets.iter().flat_map(|secret| words(secret)).collect();
    for word in words(USUAL_WORDS).chain(words(program)) {
        secret_words.remove(word);
    }
    let mut at = 0;
    for piece in message.split_inclusive(|c: char| !c.is_alphanumeric()) {
        let word = words(piece).next().unwrap_or_default();
        if word.len() >= WORD_LENGTH && secret_words.contains(word) {
            is_secret[at..at + word.len()].fill(true);
        }
        at += piece.len();
    }

    let mut redacted = String::new();
    for (at, c) in message.char_indices() {
        if !is_secret[at] {
            redacted.push(c);
        } else if at == 0 || !is_secret[at - 1] {
            redacted.push_str("[redacted]");
        }
    }
    redacted
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric())
}

/// What Go's `%q` puts between its quotes.
fn quoted(text: &str) -> String {
    let mut quoted = String::new();
    for c in text.chars() {
        match "\x07\x08\t\n\x0b\x0c\r\"\\".find(c) {
            Some(index) => quoted.extend(['\\', char::from(b"abtnvfr\"\\"[index])]),
            None if c.is_ascii_control() => quoted.push_str(&format!("\\x{:02x}", u32::from(c))),
            None if c.is_control() || (c.is_whitespace() && c != ' ') => {
                quoted.push_str(&format!("\\u{:04x}", u32::from(c)))
            }
            None => quoted.push(c),
        }
    }
    quoted
}

/// Replaces the ids of containers and the UIDs of pods.
fn without_ids(text: &str) -> String {
    let is_part_of_id = |c: char| c.is_ascii_hexdigit() || c == '-' || c == '_';
    let mut plain = String::new();
    for piece in text.split_inclusive(|c| !is_part_of_id(c)) {
        let run = piece.trim_end_matches(|c| !is_part_of_id(c));
        plain.push_str(if run.len() >= 32 { "ID" } else { run });
        plain.push_str(&piece[run.len()..]);
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(message: &str) -> StartError {
        let status = serde_json::json!({"Reason": "StartError", "Message": message});
        let arguments = ["entry", "--key=opensesame"].map(String::from);
        StartError::read(&status, &arguments, &["TOKEN=hunter22".into(), "APP=entry".into()])
            .unwrap()
    }

    #[test]
    fn a_recorded_error_loses_its_secrets() {
        assert_eq!(
            read(r#"exec: "entry": hunter22 --key=opensesame"#).text,
            r#"exec: "entry": [redacted] [redacted]"#
        );
        assert_eq!(
            read(r#"init: invalid environment variable "A=b\x00c""#).text,
            "init: invalid environment variable"
        );
    }

    #[test]
    fn a_command_that_was_not_split_loses_its_arguments() {
        let message = r#"exec: "/bin/a -p \"hunter2\"": stat /bin/a -p "hunter2": no such file"#;
        assert_eq!(
            redact(message, &[r#"/bin/a -p "hunter2""#.into()], &[]),
            r#"exec: "/bin/a [redacted]": stat /bin/a [redacted]: no such file"#
        );
    }

    #[test]
    fn a_part_of_a_value_and_a_short_value_are_taken_out() {
        let environment =
            ["URL=postgres://u:opensesame@db/x", "PIN=4711", "KEY=one\nline"].map(String::from);
        assert_eq!(
            redact(
                r#"hook: opensesame 4711 "one\nline": no such file"#,
                &["app".into()],
                &environment
            ),
            r#"hook: [redacted] [redacted] "[redacted]": no such file"#
        );
        assert_eq!(
            redact(r#"exec: "a://u:pw@b""#, &["a://u:pw@b".into()], &[]),
            r#"exec: "[redacted]""#
        );
    }

    #[test]
    fn two_containers_that_fail_alike_have_one_gist() {
        let message = format!(
            "failed to create containerd task: failed to create shim task: OCI runtime create failed: \
             open /sys/fs/cgroup/{}/memory.max: no such file: unknown",
            "5e".repeat(32)
        );
        let error = read(&message);
        assert_eq!(error.gist, "open /sys/fs/cgroup/ID/memory.max: no such file");
        assert!(!error.is_of_lookup);
    }
}
