//! Running a program, and looking at a report.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use serde_json::Value;

/// What a program did.
#[derive(Debug)]
pub struct Ran {
    pub command: String,
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Keeps the settings of whoever runs the tests away from a program, and the program away from
/// this machine's cache.
pub fn isolate(command: &mut Command) -> &mut Command {
    [
        "CONTAINERD_ADDRESS",
        "CONTAINERD_NAMESPACE",
        "CONTAINERD_SNAPSHOTTER",
        "NODE_NAME",
        "CLICOLOR_FORCE",
        "DOCKER_CONFIG",
        "HTTP_PROXY",
        "HTTPS_PROXY",
        "NO_PROXY",
        "http_proxy",
        "https_proxy",
        "no_proxy",
    ]
    .into_iter()
    .fold(command, Command::env_remove)
    .env("IMGVERIFY_CACHE", "")
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        Self::fed(command, &[])
    }

    /// Runs `command` with `input` on its standard input.
    pub fn fed(command: &mut Command, input: &[u8]) -> Self {
        let spawned =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| {
            panic!("{command:?}: {error}; scripts/test installs what the tests need")
        });
        let mut stdin = child.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            // A program may well stop reading early.
            scope.spawn(move || stdin.write_all(input).is_ok());
            child.wait_with_output().unwrap()
        });
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let words: Vec<_> = command.get_args().map(|word| word.to_string_lossy()).collect();
        Self {
            command: words.join(" "),
            status: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}\n{}{}", self.command, self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn success(self) -> Self {
        self.exits(0)
    }

    /// Asserts that the output, on either stream, holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no {text:?} from {}\n{}{}",
            self.command,
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.stdout.lines().count(), 1, "{self:?}");
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// The findings of a JSON report. How full the test machine's disk is, is no test's doing.
    #[track_caller]
    pub fn findings(&self) -> Vec<Value> {
        let findings = self.json()["findings"]
            .as_array()
            .cloned()
            .unwrap_or_else(|| panic!("no findings: {self:?}"));
        findings.into_iter().filter(|finding| finding["code"] != "disk-low").collect()
    }

    /// Each finding as `code`, `warning:code` or `note:code`, followed by its path if it has one; sorted.
    #[track_caller]
    pub fn summary(&self) -> Vec<String> {
        let line = |finding: &Value| {
            let text = |field: &str| finding[field].as_str().unwrap_or_default();
            format!("{}:{} {}", text("severity"), text("code"), text("path"))
                .trim()
                .replace("error:", "")
        };
        let mut lines: Vec<_> = self.findings().iter().map(line).collect();
        lines.sort();
        lines
    }

    /// Asserts that these are all the findings, as `summary` writes them, and that the exit status agrees.
    #[track_caller]
    pub fn finds(self, expected: &[&str]) -> Self {
        let mut expected = expected.to_vec();
        expected.sort_unstable();
        assert_eq!(self.summary(), expected, "{}\n{}", self.command, self.stdout);
        let error =
            expected.iter().any(|line| !line.starts_with("warning:") && !line.starts_with("note:"));
        let gap = expected.iter().any(|line| {
            line.starts_with("warning:unverified") || line.starts_with("warning:layer-discarded")
        });
        self.exits(if error { 1 } else { 3 * i32::from(gap) })
    }

    /// The first finding with `code`.
    #[track_caller]
    pub fn finding(&self, code: &str) -> Value {
        let findings = self.json()["findings"].as_array().cloned().unwrap_or_default();
        findings
            .into_iter()
            .find(|finding| finding["code"] == code)
            .unwrap_or_else(|| panic!("no {code}: {self:?}"))
    }
}

/// Waits until `ready`, for at most a minute.
#[track_caller]
pub fn wait_for(what: &str, mut ready: impl FnMut() -> bool) {
    let started = std::time::Instant::now();
    while !ready() {
        assert!(started.elapsed().as_secs() < 60, "gave up waiting for {what}");
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}
