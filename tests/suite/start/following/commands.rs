//! Wrappers, interpreters and shells from Debian, with runc as the judge.

use serde_json::json;
use testkit::{
    Archive, Image, Layer, Setup,
    programs::{busybox_base, tiny, with_host_programs},
};

use super::{DENIED, NOT_FOUND, STARTS, check_manifests, codes_of, pod};
use crate::{airgap, root_tests};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum As {
    Root,
    App,
    /// Root without CAP_SETUID.
    Confined,
    /// Root, on a root filesystem that is read-only.
    ReadOnly,
}

/// Who runs which command, and the code that says why it does not start.
pub(super) type Case = (As, Vec<&'static str>, &'static str);

const ENTRYPOINT: &str = r#"#!/usr/bin/env bash
set -Eeuo pipefail
. /opt/library.sh
if [ "${1:0:1}" = '-' ]; then set -- true "$@"; fi
if is_root; then
    mkdir -p /data && chown -R app /data
    exec gosu app "$BASH_SOURCE" "$@"
fi
options=(); for name in A B; do [ -z "${!name:-}" ] || options+=("--$name"); done
exec "$@" "${options[@]}"
"#;

pub(super) fn image() -> Image {
    let programs = [
        "/usr/bin/tini",
        "/usr/bin/dumb-init",
        "/usr/bin/catatonit",
        "/usr/sbin/gosu",
        "/usr/bin/setpriv",
        "/usr/bin/nice",
        "/usr/bin/timeout",
        "/usr/bin/nohup",
        "/usr/bin/ionice",
        "/usr/bin/taskset",
        "/usr/bin/chrt",
        "/usr/sbin/chroot",
        "/usr/bin/id",
        "/usr/bin/cp",
        "/usr/bin/mv",
        "/usr/bin/rm",
        "/usr/bin/ln",
        "/usr/bin/install",
        "/usr/bin/sed",
        "/usr/bin/chmod",
        "/usr/bin/chown",
        "/usr/bin/mkdir",
        "/usr/bin/bash",
        "/usr/bin/dash",
        "/usr/bin/perl",
    ];
    let own = Layer::new()
        .dir("opt")
        .dir("dev")
        .program("entry", ENTRYPOINT)
        .file("opt/library.sh", "is_root() { [ \"$(id -u)\" = 0 ]; }\n")
        .file("opt/plain", tiny())
        .program("opt/private", tiny())
        .mode(0o700)
        .file("opt/ok.sh", "exit 0\n")
        .file("opt/crlf.sh", "set -e\ntrue\r\n")
        .file("opt/ok.pl", "exit 0;\n")
        .file("opt/private.pl", "exit 0;\n")
        .mode(0o600)
        .file("opt/install.pl", "symlink '/bin/true', '/bin/late';\n")
        .dir("old")
        .dir("new")
        .program("new/late", tiny())
        .symlink("current", "old")
        .symlink("bin/no-applet", "busybox");
    Image::new("tools")
        .layer(&with_host_programs(busybox_base(), &programs))
        .layer(&own)
        .command(&["true"])
}

/// Each wrapper before a command that starts, and before one that does not.
fn wrappers() -> Vec<Case> {
    let mut cases = Vec::new();
    for (wrapper, command, code) in [
        ("tini -s -g --", "/opt/plain", DENIED),
        ("dumb-init --single-child -r 15:3", "absent", NOT_FOUND),
        ("catatonit -g --", "absent", NOT_FOUND),
        ("env -u A B=1 PATH=/bin", "bash", NOT_FOUND),
        ("nice -n 5 nohup", "/opt/absent", NOT_FOUND),
        ("timeout -s KILL 30", "absent", NOT_FOUND),
        ("ionice -c 3 taskset -c 0-63 chrt --batch 0", "absent", NOT_FOUND),
        ("chroot --userspec=app /", "/opt/private", DENIED),
        ("gosu app", "/opt/private", DENIED),
        ("setpriv --reuid=app --regid 1000 --init-groups tini --", "/opt/private", DENIED),
        ("busybox", "no-applet", NOT_FOUND),
    ] {
        for (last, code) in [("true", STARTS), (command, code)] {
            cases.push((As::Root, wrapper.split(' ').chain([last]).collect(), code));
        }
    }
    for (user, command, code) in [
        (As::Root, "gosu ghost true", "user-unknown"),
        (As::Root, "gosu 4242:7 true", STARTS),
        (As::Root, "gosu app:ghosts true", "user-unknown"),
        (As::App, "gosu app true", DENIED),
        (As::Confined, "gosu app true", DENIED),
        (As::Confined, "gosu root true", STARTS),
        (As::App, "setpriv --reuid 0 true", DENIED),
        (As::App, "setpriv --reuid 1000 true", STARTS),
        (As::Root, "no-applet", NOT_FOUND),
        (As::Root, "nice --version absent", STARTS),
        (As::Root, "perl -w /opt/ok.pl", STARTS),
        (As::Root, "perl -w /opt/absent.pl", NOT_FOUND),
        (As::App, "perl /opt/private.pl", DENIED),
        (As::Root, "perl -e 1 /opt/absent.pl", STARTS),
    ] {
        cases.push((user, command.split(' ').collect(), code));
    }
    cases
}

fn scripts() -> Vec<Case> {
    let mut cases = Vec::new();
    for (command, code) in [
        ("/entry true", STARTS),
        ("/entry --flag", STARTS),
        ("/entry absent", NOT_FOUND),
        ("/entry /opt/private", DENIED),
        ("sh /opt/ok.sh", STARTS),
        ("sh /opt/absent.sh", NOT_FOUND),
        ("dash /opt/crlf.sh", NOT_FOUND),
    ] {
        cases.push((As::Root, command.split(' ').collect(), code));
    }
    for (user, shell, script, code) in [
        (As::Root, "sh", "absent; true", STARTS),
        (As::Root, "sh", "set -e; absent; true", NOT_FOUND),
        (As::Root, "sh", "absent || { echo failed >&2; exit 3; }", NOT_FOUND),
        (As::Root, "dash", "command -v absent >/dev/null && exec absent; exec true", STARTS),
        (As::Root, "dash", "case $(id -u) in 0) exec absent;; *) exec true;; esac", NOT_FOUND),
        (As::App, "dash", "case $(id -u) in 0) exec absent;; *) exec true;; esac", STARTS),
        (As::Root, "dash", "source /opt/ok.sh", NOT_FOUND),
        (As::Root, "bash", "source /opt/ok.sh", STARTS),
        (As::Root, "dash", ". /opt/absent.sh; true", NOT_FOUND),
        (As::Root, "bash", "if [ $RANDOM -ge 0 ]; then exec true; else exec absent; fi", STARTS),
        (As::Root, "bash", "if [ $RANDOM -ge 9 ]; then exec lost; else exec absent; fi", NOT_FOUND),
        (As::Root, "bash", "trap 'exit 0' EXIT; absent", STARTS),
        (As::Root, "bash", "HOME=/new; PATH='~'; late", STARTS),
        (As::Root, "bash", "set -a; own() { true; }; exec bash -c own", STARTS),
        (As::Root, "bash", "own() { true; }; exec bash -c own", NOT_FOUND),
        // What earlier commands may have done.
        (As::Root, "dash", "cp /bin/true /bin/late; exec late", STARTS),
        (As::Root, "dash", "cp /bin/true /opt/late; exec late", NOT_FOUND),
        (As::Root, "dash", "cp -r /new /old; exec /old/late", NOT_FOUND),
        (As::Root, "dash", "rm -r /old; cp -r /new /old; exec /old/late", STARTS),
        (As::Root, "dash", "mv /old /older; ln -s /new /old; exec /old/late", STARTS),
        (As::Root, "dash", "rm /current; ln -s /new /current; exec /current/late", STARTS),
        (As::Root, "dash", "install /bin/true /opt/late -m 755; exec /opt/late", STARTS),
        (As::Root, "dash", "sed -n 'w /opt/late' /opt/ok.sh; exec dash /opt/late", STARTS),
        (As::Root, "dash", "chmod +x /opt/plain; exec /opt/plain", STARTS),
        (As::Root, "dash", "chmod +x /opt/ok.sh; exec /opt/plain", DENIED),
        (As::Root, "dash", "echo 'exit 0' >/bin/late; chmod +x /bin/late; exec late", STARTS),
        (As::Root, "dash", "perl /opt/install.pl; exec late", STARTS),
        (As::App, "dash", "perl /opt/install.pl; exec late", NOT_FOUND),
        (As::App, "dash", "perl /opt/ok.pl; absent", "warning:entrypoint-not-found"),
    ] {
        cases.push((user, vec![shell, "-c", script], code));
    }
    cases
}

pub(super) fn the_verdict_is_runcs(image: Image, cases: Vec<Case>) {
    let node = Setup::new("overlayfs").start();
    let archive = node.import(&Archive::docker(&[&image]), &[]);
    let (mut pods, mut runs) = (Vec::new(), Vec::new());
    for (number, (user, command, _)) in cases.iter().enumerate() {
        let (option, context) = match user {
            As::Root => ("--user=0", json!({})),
            As::App => ("--user=1000", json!({"runAsUser": 1000})),
            As::ReadOnly => ("--read-only", json!({"readOnlyRootFilesystem": true})),
            As::Confined => {
                ("--cap-drop=CAP_SETUID", json!({"capabilities": {"drop": ["SETUID"]}}))
            }
        };
        let name = format!("case-{number}");
        runs.push(node.container(&["run"], &[option, "--allow-new-privs"], &image, &name, command));
        pods.push(pod(&name, &image, json!({"command": command, "securityContext": context})));
    }

    let reports =
        [("pod", check_manifests(&archive, &pods).findings()), ("id", node.verify(&[]).findings())];
    let mut wrong = Vec::new();
    for (number, ((_, command, code), ran)) in cases.iter().zip(runs).enumerate() {
        let found = reports
            .each_ref()
            .map(|(field, findings)| codes_of(findings, field, &format!("case-{number}")));
        if (ran.status == 0) != (*code == STARTS) || found != [*code; 2] {
            wrong.push(format!(
                "{command:?}: {found:?}, not {code:?}; runc: {} {}",
                ran.status, ran.stderr
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

root_tests!(the_verdict_is_runcs {
    for_wrappers: image(), wrappers();
    for_scripts: image(), scripts();
});

#[test]
fn the_report_says_how_far_the_check_got() {
    let base = tiny_base_with_shell();
    let image = |name: &str, script: &str| {
        Image::new(name)
            .layer(&base)
            .layer(&Layer::new().program("run", format!("#!/bin/dash\n{script}")))
            .command(&["/run", "SECRET"])
    };
    let images = [
        image("a", "exec true \"$@\"\n"),
        image("b", "\n/opt/setup\nexec late\n"),
        image("c", "\n\neval \"$HOSTNAME\"\n"),
        image("d", "coproc true\n"),
        image("e", "[ -n \"$PASSWORD\" ] || exit 1\nexec true\n"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let archive = Archive::docker(&images.each_ref()).save(&folder, "a.tar");
    let report = airgap(&archive, &[]).finds(&[]).json();
    let reaches: Vec<_> =
        report["images"].as_array().unwrap().iter().map(|image| image["start"].clone()).collect();
    assert_eq!(
        reaches,
        [
            json!({"end": "program", "path": "/bin/true"}),
            json!({"end": "earlier-command", "path": "/run", "line": 4}),
            json!({"end": "undecided", "path": "/run", "line": 4}),
            json!({"end": "unparsed", "path": "/run", "line": 1}),
            json!({"end": "program", "path": "/bin/true"}),
        ]
    );
    let text = testkit::Ran::of(crate::imgverify().args(["airgap", "--verbose"]).arg(&archive));
    text.says("to the program /bin/true")
        .says("to line 4 of /run, where what runs next is not known");
}

/// Stand-ins are enough where nothing is run.
fn tiny_base_with_shell() -> Layer {
    testkit::programs::tiny_base().program("bin/dash", tiny()).program("opt/setup", tiny())
}

#[test]
fn no_argument_is_shown_but_the_program() {
    let base = tiny_base_with_shell().program("bin/gosu", tiny()).program("bin/tini", tiny());
    let image = |name, command: &[&str]| {
        Image::new(name).layer(&base).command(command).env(&["PATH=/bin", "KEY=SECRET"])
    };
    let images = [
        image("a", &["tini", "--", "app --key SECRET"]),
        image("b", &["gosu", "SECRET", "true"]),
        image("c", &["dash", "-c", "exec app --key SECRET $KEY"]),
        image("d", &["tini", "TOKEN=SECRET", "true"]),
    ];
    let folder = tempfile::tempdir().unwrap();
    let report = airgap(Archive::docker(&images.each_ref()).save(&folder, "a.tar"), &[]).exits(1);
    assert!(
        report.json()["images"].as_array().unwrap().iter().all(|image| image["status"] == "failed")
    );
    assert!(!report.says("each word as its own item").stdout.contains("SECRET"));
}
