//! The start error that CRI recorded for a container.

use serde_json::Value;

use super::records::Time;
use crate::start;

/// Shorter values are too common in an error text to be secrets.
const SECRET_LENGTH: usize = 5;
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

#[derive(Clone, Debug)]
pub(crate) struct StartError {
    /// The whole text, without the values of variables and later arguments.
    pub(crate) text: String,
    /// The runtime's own error, without what differs between two containers that fail alike.
    pub(crate) gist: String,
    /// Whether runc could not find or reach the command or the working directory.
    pub(crate) is_of_lookup: bool,
    pub(crate) recorded_at: Time,
}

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
        let text = redact(status["Message"].as_str()?, arguments, environment);
        let mut gist = text.strip_suffix(": unknown").unwrap_or(&text);
        while let Some(rest) = WRAPPINGS.iter().find_map(|wrapping| gist.strip_prefix(wrapping)) {
            gist = rest;
        }
        Some(Self {
            is_of_lookup: gist.contains("exec: \"") || gist.contains("chdir to cwd"),
            gist: without_ids(gist),
            recorded_at: status["FinishedAt"].as_i64().unwrap_or(0).into(),
            text,
        })
    }
}

fn redact(message: &str, arguments: &[String], environment: &[String]) -> String {
    let values = environment
        .iter()
        .map(|entry| entry.split_once('=').map_or(&entry[..], |(_, value)| value));
    let mut secrets: Vec<&str> =
        values.chain(arguments.iter().skip(1).map(String::as_str)).collect();
    let command = arguments.first().map_or("", String::as_str);
    let program = start::shown(command);
    // A command that was not split has its arguments in it, and runc quotes them with escapes.
    let unsplit = command[program.len()..].trim_start();
    let quoted = format!("{unsplit:?}");
    secrets.extend([unsplit, &quoted[1..quoted.len() - 1]]);
    secrets.retain(|secret| secret.len() >= SECRET_LENGTH && !program.contains(secret));
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    // runc quotes a whole entry that it rejects, with escapes that no value would match.
    let mut message = match message.split_once("invalid environment variable") {
        Some((before, _)) => format!("{before}invalid environment variable"),
        None => message.to_owned(),
    };
    for secret in secrets {
        message = message.replace(secret, "[redacted]");
    }
    message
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
