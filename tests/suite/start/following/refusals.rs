//! What the shells and the kernel refuse, each beside a twin that starts, with runc as the judge.

use serde_json::json;
use testkit::{
    Archive, Image, Layer, Setup,
    programs::{tiny, tiny_base, with_host_programs},
};

use super::{
    DENIED, FORMAT, NOT_FOUND, STARTS, check_manifests, codes_of,
    commands::{self, As, Case, the_verdict_is_runcs},
    pod,
};
use crate::{airgap, root_tests};

fn image() -> Image {
    let own = with_host_programs(Layer::new(), &["/usr/bin/touch"])
        .file("opt/crlf-if.sh", "if true; then\r\n  true\r\nfi\r\n")
        .file("opt/crlf-set.sh", "set -euo pipefail\r\nexec true\n")
        .file("opt/app.py", "import os\nprint(\"hello\")\n")
        .file("opt/server.pl", "kill 'TERM', 1;\n")
        .dir("own")
        .owner(1000, 1000)
        .dir("copy")
        .program("copy/sh", testkit::programs::host_file("/usr/bin/dash"));
    commands::image().layer(&own)
}

/// `sh` is busybox.
fn scripts() -> Vec<Case> {
    let mut cases = Vec::new();
    for (script, fails_in, starts_in, code) in [
        ("set -o pipefail; true", "dash", "sh", FORMAT),
        ("set -o pipefail; true", "/copy/sh", "bash", FORMAT),
        ("set -eT; true", "sh", "bash", FORMAT),
        ("true\na=(1 2)", "sh", "bash", FORMAT),
        ("read a <<< b", "dash", "bash", FORMAT),
        ("function f() { true; }", "dash", "sh", FORMAT),
        ("function f {\nexit 3\n}", "dash", "bash", FORMAT),
        ("read a < <(echo b)", "dash", "bash", FORMAT),
        ("a=b; echo ${a:0:1}", "dash", "sh", FORMAT),
        ("echo ${BASH_SOURCE[0]}", "sh", "bash", FORMAT),
        ("set -e; trap true SIGTERM", "dash", "sh", FORMAT),
        ("[ a == a ] || exit 1", "dash", "sh", FORMAT),
        ("[[ -n a ]] || exit 1", "dash", "bash", NOT_FOUND),
        ("exec {lock}>/own/lock; true", "dash", "bash", NOT_FOUND),
        ("exec >/absent/log; true", "dash", "bash", DENIED),
    ] {
        cases.push((As::Root, vec![fails_in, "-c", script], code));
        cases.push((As::Root, vec![starts_in, "-c", script], STARTS));
    }
    for (shell, script, code) in [
        ("bash", "if true; then\ntrue\n", FORMAT),
        ("bash", "true\nfi", FORMAT),
        ("bash", "echo 'a", FORMAT),
        ("bash", "select a in; do true; done; for b do true; done", STARTS),
        ("dash", "exec true\na=(1 2)", STARTS),
        ("dash", "function f {\nexec true\n}", STARTS),
        ("dash", "false && echo ${a:0:1}; true", STARTS),
    ] {
        cases.push((As::Root, vec![shell, "-c", script], code));
    }
    for (command, code) in [
        ("dash -o pipefail /opt/ok.sh", FORMAT),
        ("bash -o pipefail /opt/ok.sh", STARTS),
        ("bash /opt/crlf-if.sh", FORMAT),
        ("bash /opt/crlf-set.sh", FORMAT),
        ("dash /opt/app.py", FORMAT),
        ("bash /bin/true", FORMAT),
        ("sh /usr/bin/id", FORMAT),
    ] {
        cases.push((As::Root, command.split(' ').collect(), code));
    }
    cases
}

fn writes_and_servers() -> Vec<Case> {
    let mut cases = Vec::new();
    for (user, script, code) in [
        (As::App, "echo >/opt/pid; true", DENIED),
        (As::App, "echo >/own/pid; true", STARTS),
        (As::App, "echo >/opt/pid || true", STARTS),
        (As::App, "mkdir -p /opt/a/b; true", DENIED),
        (As::App, "mkdir -p /opt /own/a/b; touch /own/a/b/c", STARTS),
        (As::App, "sed -i s/a/b/ /opt/ok.sh; true", DENIED),
        (As::App, "cp /opt/ok.sh /etc; true", DENIED),
        (As::App, "cp /opt/ok.sh /own; true", STARTS),
        (As::App, "chown root /own; true", DENIED),
        (As::App, "chown app /own; chmod 700 /own", STARTS),
        (As::App, "chmod 700 /opt; true", DENIED),
        (As::Root, "touch /absent/a; true", DENIED),
        (As::Root, "chown app /opt; exec gosu app touch /opt/a", STARTS),
        (As::Root, "cd /absent; true", "workdir-invalid"),
        (As::Root, "mkdir /absent; cd /absent", STARTS),
        (As::ReadOnly, "touch /own/a; true", DENIED),
        (As::ReadOnly, "mkdir -p /own; echo >/dev/null", STARTS),
        // The server has the container stopped, as kubelet does in the end.
        (As::App, "trap 'exit 0' TERM; perl /opt/server.pl; exec absent", STARTS),
        (As::App, "trap 'exit 0' TERM; perl /opt/ok.pl; exec absent", NOT_FOUND),
    ] {
        cases.push((user, vec!["dash", "-ec", script], code));
    }
    cases
}

root_tests!(the_verdict_is_runcs {
    for_scripts: image(), scripts();
    for_writes_and_servers: image(), writes_and_servers();
});

/// Each image has `count` variables of `size` bytes, with the name, the `=` and the NUL.
fn the_kernel_limits_variables(cases: &[(usize, usize, &str)]) {
    let node = Setup::new("overlayfs").start();
    for &(count, size, code) in cases {
        let variables: Vec<String> =
            (0..count).map(|number| format!("V{number:02}={}", "x".repeat(size - 5))).collect();
        let image =
            Image::new(&format!("v{count}-{size}")).layer(&tiny_base()).command(&["/bin/true"]);
        let image = image.env(&variables.iter().map(String::as_str).collect::<Vec<_>>());
        let archive = node.import(&Archive::docker(&[&image]), &[]);
        assert_eq!(node.run(&image, &[]).status == 0, code == STARTS, "{count} of {size}");
        let findings = airgap(&archive, &[]).findings();
        let codes: String =
            findings.iter().filter_map(|finding| finding["code"].as_str()).collect();
        assert_eq!(codes, code, "{count} of {size}");
    }
}

root_tests!(the_kernel_limits_variables {
    each_and_in_all: &[(1, 131_072, STARTS), (1, 131_073, FORMAT), (15, 131_072, STARTS), (17, 131_072, FORMAT)];
});

#[test]
fn what_only_a_pod_asks_for_is_its_own_fault() {
    let layer = tiny_base().program("bin/dash", tiny());
    let image = Image::new("a").layer(&layer).command(&["true"]);
    let pods = [
        pod(
            "long",
            &image,
            json!({"args": ["true"], "env": [{"name": "A", "value": "x".repeat(140_000)}]}),
        ),
        pod("array", &image, json!({"command": ["dash", "-c", "a=(hunter2)"]})),
    ];
    let folder = tempfile::tempdir().unwrap();
    let report = check_manifests(&Archive::docker(&[&image]).save(&folder, "a.tar"), &pods);
    let findings = report.findings();
    assert_eq!(["long", "array"].map(|name| codes_of(&findings, "pod", name)), [FORMAT; 2]);
    assert!(findings.iter().all(|finding| finding["origin"] == "workload"));
    assert!(!report.stdout.contains("hunter2"));
}

#[test]
fn nothing_is_certain_in_a_volume_of_the_image() {
    let layer = tiny_base().program("bin/dash", tiny());
    let image = Image::new("a").layer(&layer).command(&["dash", "-ec", "echo >/srv/Data/pid"]);
    let folder = tempfile::tempdir().unwrap();
    airgap(Archive::docker(&[&image]).save(&folder, "a.tar"), &[]).exits(1);
    let image = image.set("Volumes", json!({"/srv/Data": {}}));
    airgap(Archive::docker(&[&image]).save(&folder, "b.tar"), &[]).finds(&[]);
}
