//! Random scripts, with the real dash, bash and busybox as the judges.

use std::process::Command;

use serde_json::json;
use testkit::{
    Archive, Image, Layer, Ran,
    programs::{busybox_base, tiny, with_host_programs},
};

use super::{check_manifests, codes_of, pod};
use crate::root_tests;

const SHELLS: [&str; 3] = ["/usr/bin/dash", "/usr/bin/bash", "/bin/sh"];
const ARGUMENTS: [&str; 2] = ["-x", "present"];

const WORDS: &[&str] = &[
    "present",
    "absent",
    "/w/made",
    "''",
    "$a",
    "\"$a\"",
    "$b",
    "\"$b\"",
    "\"$1\"",
    "$2",
    "\"$@\"",
    "$*",
    "\"$*\"",
    "${a:-absent}",
    "\"${b:-present}\"",
    "${c-present}",
    "${a:+present}",
    "${c:=absent}",
    "\"${1#-}\"",
    "${a%ent}ent",
    "${b##*/}",
    "$#",
    "$?",
    "0",
    "1",
    "$(echo present)",
    "\"$(f)\"",
    "`echo absent`",
    "$(id -u)",
    "$(cat /w/name)",
    "$(command -v present)",
    "\"$(absent)\"",
    "/opt/pre*",
    "/w/m*",
    "$((1 - 1))",
    "${#a}",
    "'present absent'",
    "\"$(dirname /opt/x)/present\"",
    "${a}${b}",
    "${1:0:1}",
    "${a/ab/pre}",
    "\"${l[@]}\"",
    "${!b}",
    "$MODE",
    "{present,x}",
];
/// `W` stands for a word.
const COMMANDS: &[&str] = &[
    "present",
    "absent",
    "absent",
    "absent W",
    "true",
    "false",
    ":",
    "W",
    "W W",
    "a=W",
    "b=W",
    "a=W b=W",
    "export a=W",
    "local a=W",
    "local b",
    "unset a",
    "unset \"${!a@}\"",
    "a=W f",
    "f",
    "f W",
    "g W W",
    "shift",
    "set -- W W",
    "set --",
    "set -e",
    "set +e",
    "set -u",
    "set -o pipefail",
    "set -f",
    "exit",
    "exit 0",
    "exit 1",
    "exit $?",
    "return",
    "return 0",
    "return 1",
    "break",
    "continue",
    "exec W",
    "exec absent",
    "eval W",
    "eval 'a=present'",
    ". /opt/library",
    ". /opt/none",
    "source /opt/library",
    "command W",
    "command -v W",
    "type W",
    "[ W = W ]",
    "[ W != W ]",
    "[ W == W ]",
    "[ -n W ]",
    "[ -z W ]",
    "[ W ]",
    "[ ! W ]",
    "[ -x W ]",
    "[ -e W ]",
    "[ -f /w/made ]",
    "[ -d /w/new ]",
    "test W -eq 0",
    "[ W = W -o -n W ]",
    "[ -z W -a W != W ]",
    "[[ W == p* ]]",
    "[[ -z W || W = W ]]",
    "((n++))",
    "l=(W W)",
    "a+=W",
    "echo W",
    "echo W >/w/name",
    "echo W >/none/x",
    "absent &>/w/out",
    "cp /opt/present /w/made",
    "echo exit >/w/made",
    "chmod +x /w/made",
    "rm -f /w/made",
    "mkdir /w/new",
    "cd /opt",
    "cd /w/new",
    "./present",
    "PATH=/w:$PATH",
    "PATH=/none",
    "PATH=/none present",
    "made",
    "IFS=s",
    "read -r a </w/name",
    "trap 'exit 0' EXIT",
    "trap 'a=1' EXIT",
    "trap 'exit 0' ERR",
    "env W",
    "sh -c W",
    "a=present sh -c '$a'",
    "readonly b",
    ": ${c:?}",
    "ls /opt",
    "getopts x b",
    "wait",
];
/// `L` stands for a list of commands.
const COMPOUNDS: &[&str] = &[
    "if L; then L; fi",
    "if L; then L; else L; fi",
    "if L; then L; elif L; then L; else L; fi",
    "{ L; } && { L; }",
    "{ L; } || { L; }",
    "! { L; }",
    "( L )",
    "{ L; } | { L; }",
    "a=$( L )",
    "{ L; } >/w/out",
    "{ L; } 2>/dev/null",
    "for a in W W; do L; done",
    "for b; do L; done",
    "while [ $((n += 1)) -lt 3 ]; do L; done",
    "until [ $((n += 1)) -gt 2 ] || { L; }; do L; done",
    "case W in present) L;; -*|'') L;; *) L;; esac",
    "case W in W) L;; esac",
    "{ ( L ) & wait $!; }",
];

struct Generator(fastrand::Rng);

impl Generator {
    fn fill(&mut self, forms: &[&str], depth: usize) -> String {
        let mut text = String::new();
        for c in forms[self.0.usize(..forms.len())].chars() {
            match c {
                'W' => text += WORDS[self.0.usize(..WORDS.len())],
                'L' => text += &self.list(depth + 1),
                _ => text.push(c),
            }
        }
        text
    }

    fn list(&mut self, depth: usize) -> String {
        let mut commands = Vec::new();
        for _ in 0..self.0.usize(1..if depth == 0 { 6 } else { 3 }) {
            let is_compound = depth < 3 && self.0.usize(..3 + 2 * depth) == 0;
            commands.push(self.fill(if is_compound { COMPOUNDS } else { COMMANDS }, depth));
        }
        commands.join("; ")
    }

    fn script(&mut self) -> String {
        // With no call in a function, every script ends.
        let mut function = || loop {
            let body = self.list(1);
            if !body.split([' ', ';', '(', ')']).any(|word| word == "f" || word == "g") {
                break body;
            }
        };
        let (f, g) = (function(), function());
        let start = ["", "set -e", "a=absent b=a"][self.0.usize(..3)];
        let end = self.fill(&["", "", "exec W", "W", "absent"], 0);
        format!("f() {{ {f}; }}\ng() {{ {g}; }}\n{start}\n{}\n{end}\n", self.list(0))
    }
}

fn no_error_is_given_for_a_script_that_starts(seed: u64, count: usize) {
    let number =
        |name, usual| std::env::var(name).map_or(usual, |text: String| text.parse().unwrap());
    let (seed, count) = (number("SCRIPTS_SEED", seed), number("SCRIPTS_COUNT", count as u64));
    let mut generator = Generator(fastrand::Rng::with_seed(seed));
    let scripts: Vec<String> = (0..count).map(|_| generator.script()).collect();
    let programs = ["bash", "dash", "cat", "chmod", "cp", "dirname", "id", "mkdir", "rm"]
        .map(|name| format!("/usr/bin/{name}"));
    let mut layer = with_host_programs(busybox_base(), &programs.each_ref().map(String::as_str))
        .dir("w")
        .device("dev/null", 1, 3)
        .program("bin/present", tiny())
        .program("opt/present", tiny())
        .file("opt/library", "b=present\n[ -z \"$a\" ] || return 0\na=absent\n");
    for (number, script) in scripts.iter().enumerate() {
        layer = layer.file(format!("s/{number}"), script);
    }

    let folder = tempfile::tempdir().unwrap();
    let statuses = run_all(&layer, folder.path(), scripts.len());
    let image = Image::new("shells")
        .layer(&layer)
        .command(&["true"])
        .env(&["PATH=/usr/bin:/bin", "MODE=present"]);
    let mut pods = Vec::new();
    for number in 0..scripts.len() {
        for shell in SHELLS {
            let command = json!([shell, format!("/s/{number}"), ARGUMENTS[0], ARGUMENTS[1]]);
            pods.push(pod(&format!("p{}", pods.len()), &image, json!({"command": command})));
        }
    }
    let findings =
        check_manifests(&Archive::docker(&[&image]).save(&folder, "a.tar"), &pods).findings();

    let (mut wrong, mut started, mut not_found, mut found) = (Vec::new(), 0, 0, 0);
    assert_eq!(statuses.len(), pods.len());
    for (index, status) in statuses.into_iter().enumerate() {
        let codes = codes_of(&findings, "pod", &format!("p{index}"));
        started += usize::from(status == 0);
        not_found += usize::from(status == 127);
        found += usize::from(status == 127 && !codes.is_empty());
        if status == 0 && !codes.is_empty() {
            wrong.push(format!(
                "{} starts, with {codes}:\n{}",
                SHELLS[index % 3],
                scripts[index / 3]
            ));
        }
    }
    println!(
        "of {}, {started} start; {found} of the {not_found} that exit 127 are found",
        pods.len()
    );
    assert!(wrong.is_empty(), "{} false alarms\n{}", wrong.len(), wrong.join("\n"));
    assert!(
        started * 5 > pods.len() && not_found * 5 > pods.len(),
        "the scripts do not exercise both verdicts"
    );
    assert!(found * 2 > not_found, "only {found} of {not_found} were found");
}

/// The exit status of each script in each shell, in a root made of `layer`.
fn run_all(layer: &Layer, folder: &std::path::Path, count: usize) -> Vec<i32> {
    let driver = r#"
        mkdir root && mount -t tmpfs tmpfs root && tar -xC root && mkdir root/proc && mount -t proc proc root/proc || exit
        for ((number = 0; number < $1; number++)); do
            for shell in "${@:4}"; do
                env -i PATH=/usr/bin:/bin MODE=present /usr/sbin/chroot root "$shell" "/s/$number" "$2" "$3" </dev/null &>/dev/null
                echo $?
                ! compgen -G 'root/w/*' >/dev/null || rm -rf root/w/*
            done
        done"#;
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "--pid", "--fork", "bash", "-c", driver, "-", &count.to_string()])
        .args(ARGUMENTS)
        .args(SHELLS);
    let ran = Ran::fed(command.current_dir(folder), &layer.tar()).success();
    ran.stdout.lines().map(|status| status.parse().unwrap()).collect()
}

root_tests!(no_error_is_given_for_a_script_that_starts {
    in_three_shells: 14, 120;
});
