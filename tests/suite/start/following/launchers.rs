//! Launchers, the wrappers that switch users, and the files of interpreters.

use serde_json::json;
use testkit::{
    Archive, Image, Layer,
    programs::{host_file, tiny, tiny_base, with_host_programs},
};

use super::{
    DENIED, NOT_FOUND, STARTS, check_manifests, codes_of,
    commands::{self, As, Case, the_verdict_is_runcs},
    pod,
};
use crate::root_tests;

/// It has the habits of the launchers of Java's tools.
const LAUNCHER: &str = r#"#!/usr/bin/dash
[ -f "$HOME/.toolrc" ] && . ~/.toolrc
case "`uname`" in CYGWIN*) exec cygpath;; esac
self=$0
while [ -h "$self" ]; do
    target=$(expr "$(ls -ld "$self")" : '.*-> \(.*\)$')
    if echo "$target" | grep -q '^/'; then self=$target; else self=$(dirname "$self")/$target; fi
done
top=`cd "\`dirname \"$self\"\`/.." && pwd -P`
if [ ! -r "$top/$(echo "${PART:-lib}" | sed 's/^/a-/').sh" ]; then echo broken; exit 1; fi
found=$(which "${RUNNER:-true}")
if [ -z "$found" ]; then echo "Install ${RUNNER:-true} first."; exit 1; fi
eval exec "${FINAL:-$found}" "-Dmask=$(umask)"
"#;

fn image() -> Image {
    let programs =
        "dirname expr grep ls uname which chpst s6-setuidgid s6-envuidgid s6-applyuidgid sudo";
    let mut programs: Vec<String> =
        programs.split(' ').map(|name| format!("/usr/bin/{name}")).collect();
    let modules = format!("/usr/lib/{}-linux-gnu/security", std::env::consts::ARCH);
    let plugins = ["/usr/libexec/sudo/sudoers.so".to_owned(), format!("{modules}/pam_permit.so")];
    programs.extend(plugins.clone());
    let mut own =
        with_host_programs(Layer::new(), &programs.iter().map(String::as_str).collect::<Vec<_>>());
    for plugin in &plugins {
        own = own.file(&plugin[1..], host_file(plugin));
    }
    let own = own
        .file("etc/sudoers", "Defaults secure_path=\"/usr/bin:/bin\"\nroot ALL=(ALL:ALL) ALL\n")
        .mode(0o440)
        .file(
            "etc/pam.d/sudo",
            format!("auth required {0}\naccount required {0}\nsession required {0}\n", plugins[1]),
        )
        .program("usr/local/bin/local", tiny())
        .file("home/app/.toolrc", "RUNNER=absent\n")
        .program("opt/tool/bin/tool", LAUNCHER)
        .file("opt/tool/a-lib.sh", "")
        .symlink("opt/alternative", "tool/bin/tool")
        .symlink("bin/tool", "/opt/alternative");
    commands::image().layer(&own)
}

fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (user, command, code) in [
        (As::Root, "tool", STARTS),
        (As::App, "tool", NOT_FOUND),
        (As::Root, "gosu app tool", NOT_FOUND),
        (As::Root, "env PART=other tool", NOT_FOUND),
        (As::Root, "env FINAL=/opt/plain tool", DENIED),
        (As::Root, "chpst -u app:staff -n 1 true", STARTS),
        (As::Root, "chpst -u app /opt/private", DENIED),
        (As::Root, "chpst -u ghost true", "user-unknown"),
        (As::Root, "s6-setuidgid 1000:1000 true", STARTS),
        (As::Root, "s6-setuidgid 1000:1000 /opt/private", DENIED),
        (As::Root, "sudo -E -u app true", STARTS),
        (As::Root, "sudo -u app local", NOT_FOUND),
        (As::Root, "sudo -u ghost true", "user-unknown"),
        (As::App, "sudo true", DENIED),
    ] {
        cases.push((user, command.split(' ').collect(), code));
    }
    for (script, code) in [
        ("absent; saved=$?; echo done; exit $saved", NOT_FOUND),
        ("absent; saved=$?; [[ $saved -eq 127 ]]", STARTS),
        ("absent; if [ $? -ne 0 ]; then exit 1; fi", NOT_FOUND),
        (
            "shopt -s checkwinsize nocasematch; [[ YES =~ ^(yes|true)$ ]] && exec absent; true",
            NOT_FOUND,
        ),
        ("shopt -s checkwinsize; [[ YES =~ ^(yes|true)$ ]] && exec absent; true", STARTS),
        ("shopt -s nocasematch; case YES in yes) true;; *) exec absent;; esac", STARTS),
    ] {
        cases.push((As::Root, vec!["bash", "-c", script], code));
    }
    cases
}

root_tests!(the_verdict_is_runcs {
    for_launchers: image(), cases();
});

/// Stand-ins are enough where nothing is run.
#[test]
fn an_interpreter_needs_the_files_that_it_is_given() {
    let mut layer = tiny_base().file("app.zip", "PK").file("app.jar", "PK").file("main.js", "");
    for name in ["java", "node", "python3"] {
        layer = layer.program(&format!("bin/{name}"), tiny());
    }
    let image = Image::new("a").layer(&layer).command(&["true"]);
    let cases = [
        ("python3 app.zip/tool", "A=b", STARTS),
        ("python3 other.zip/tool", "A=b", NOT_FOUND),
        ("python3 -c pass", "PYTHONHOME=/absent", NOT_FOUND),
        ("python3 -E -c pass", "PYTHONHOME=/absent", STARTS),
        ("node node main.js", "A=b", NOT_FOUND),
        ("node main.js", "NODE_OPTIONS=--require /main", STARTS),
        ("node main.js", "NODE_OPTIONS=--require /absent.js", NOT_FOUND),
        ("java -jar app.jar", "JAVA_TOOL_OPTIONS=-javaagent:/app.jar=a", STARTS),
        ("java -jar app.jar", "JAVA_TOOL_OPTIONS=-javaagent:/absent.jar=a", NOT_FOUND),
        ("java -cp /absent.jar:/app.jar Main", "A=b", STARTS),
        ("java Main", "CLASSPATH=/absent.jar:/lib/*", NOT_FOUND),
    ];
    let mut pods = Vec::new();
    for (command, variable, _) in cases {
        let (name, value) = variable.split_once('=').unwrap();
        let command: Vec<&str> = command.split(' ').collect();
        let container = json!({"command": command, "env": [{"name": name, "value": value}]});
        pods.push(pod(&format!("p{}", pods.len()), &image, container));
    }
    let folder = tempfile::tempdir().unwrap();
    let archive = Archive::docker(&[&image]).save(&folder, "a.tar");
    let findings = check_manifests(&archive, &pods).findings();
    for (number, (command, variable, code)) in cases.into_iter().enumerate() {
        assert_eq!(codes_of(&findings, "pod", &format!("p{number}")), code, "{variable} {command}");
    }
}
