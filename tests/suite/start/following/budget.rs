//! Small inputs that ask for much work. Each ends at the limit, and takes nothing from the others.

use std::{path::Path, process::Command};

use serde_json::{Value, json};
use testkit::{
    Archive, Image, Layer, Ran, Setup,
    archive::save,
    programs::{compile, host_file, tiny, tiny_base},
};

use super::{NOT_FOUND, codes_of, pod};

const UNVERIFIED: &str = "warning:unverified";

fn image(name: &str, script: &str) -> Image {
    let base = tiny_base().program("bin/bash", tiny());
    let own = Layer::new().program("entry", format!("#!/bin/bash\n{script}\n"));
    Image::new(name).layer(&base).layer(&own).command(&["/entry"])
}

/// A script that runs `body` 2 to the power of `doublings` times.
fn repeated(body: &str, doublings: usize) -> String {
    let callers: String = (1..=doublings)
        .map(|n| format!("f{n}() {{ f{0} \"$@\"; f{0} \"$@\"; }}\n", n - 1))
        .collect();
    format!("f0() {{ {body}; }}\n{callers}f{doublings} \"$@\"")
}

/// Sets `name` to `seed`, doubled so many times.
fn doubled(name: &str, seed: &str, doublings: usize) -> String {
    format!("{name}='{seed}'; {}", format!("{name}=${name}${name}; ").repeat(doublings))
}

/// Checks `images` and `objects` within 1 GiB of memory.
fn check(images: &[&Image], objects: &[Value]) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -d 1048576; exec "$0" airgap --jobs 2 --format json "$@""#]);
    command.arg(testkit::node::program()).arg(Archive::docker(images).save(&folder, "a.tar"));
    if !objects.is_empty() {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        command.arg("--manifests").arg(save(&folder, "pods.json", list.to_string()));
    }
    Ran::of(testkit::run::isolate(&mut command))
}

/// `costly` is not passed, and the fault of another image is still found.
#[track_caller]
fn ends_at_the_limit(costly: &Image) {
    let report = check(&[costly, &image("other", "exec absent")], &[]);
    let report = report.finds(&[UNVERIFIED, NOT_FOUND]).says("past the work limit");
    assert_eq!(report.finding("unverified")["images"], json!([costly.id()]));
}

#[test]
fn a_long_ifs_is_charged_for() {
    let variables = doubled("IFS", "é", 15) + &doubled("a", "x", 16);
    ends_at_the_limit(&image("a", &(variables + &repeated(": $a", 12))));
}

#[test]
fn many_arguments_are_charged_for() {
    let mut command = vec!["x"; 50_000];
    command[0] = "/entry";
    let shifts = "for a; do shift; done; exec absent";
    for script in [shifts, &repeated("shift; : $#", 12)] {
        ends_at_the_limit(&image("a", script).command(&command));
    }
}

#[test]
fn a_long_path_is_charged_for() {
    let script = doubled("PATH", ":", 16)
        + "PATH=/bin$PATH; "
        + &repeated("/bin/bash -c 'command -v true'", 12);
    ends_at_the_limit(&image("a", &script));
    let long = format!("PATH={}/bin", format!("/bin{}:", "/../bin".repeat(500)).repeat(30));
    ends_at_the_limit(&image("a", &repeated("absent", 12)).env(&[&long]));
}

#[test]
fn other_costly_scripts_are_charged_for() {
    let variables: String = (0..3000).map(|n| format!("v{n}=1\n")).collect();
    for script in [
        variables + &repeated("[ $RANDOM = 1 ] && a=$RANDOM", 12),
        repeated(&format!(": {}", "a ".repeat(20_000)), 12),
        repeated(&format!(": <<E\n{}\nE\n:", "a".repeat(200_000)), 12),
        doubled("a", "x", 16) + &repeated(": ${#a} ${a:65000}", 12),
        doubled("a", "a-z", 14) + &repeated("case a in [$a]) ;; esac", 12),
        doubled("a", "/a", 15) + &repeated(": >$a", 12),
        doubled("a", "%s", 15) + &repeated("b=$(printf $a)", 12),
        format!("{}{}{}", "case a in a) ".repeat(6), ":\n".repeat(100_000), "esac\n".repeat(6)),
    ] {
        ends_at_the_limit(&image("a", &script));
    }
}

/// An image whose `/app` needs 400 libraries in `/opt`, and one that is absent.
fn with_libraries(script: &str, folder: &Path) -> Image {
    let library = compile(folder, "musl-gcc", "lib0.so", "int a;", "-shared -fPIC");
    let (mut layer, mut flags) = (Layer::new(), "-Wl,--no-as-needed,-rpath,/opt".to_owned());
    for number in 0..=400 {
        save(folder, &format!("lib{number}.so"), &library);
        flags += &format!(" -l{number}");
        if number < 400 {
            layer = layer.file(format!("opt/lib{number}.so"), &library);
        }
    }
    let loader = format!("lib/ld-musl-{}.so.1", std::env::consts::ARCH);
    let app = compile(folder, "musl-gcc", "app", "int main(void) {}", &flags);
    image("a", script)
        .layer(&layer.program("app", app).program(&loader, host_file(format!("/{loader}"))))
}

#[test]
#[ignore = "needs musl-gcc: run scripts/test"]
fn the_search_for_libraries_is_charged_for() {
    let folder = tempfile::tempdir().unwrap();
    let image = with_libraries("for a in $N; do for b in $N; do /app; done; done", folder.path());
    ends_at_the_limit(&image.clone().env(&[&format!("N={}", "1 ".repeat(71))]));
    let once = image.command(&["/app"]);
    check(&[&once], &[]).finds(&["library-missing"]).says("lib400.so");
    ends_at_the_limit(&once.env(&[&format!("LD_LIBRARY_PATH={}", "a:".repeat(60_000))]));
}

#[test]
fn variables_in_a_manifest_are_charged_for() {
    let image = image("a", "exec true");
    let long = json!({"name": "A", "value": "x".repeat(100_000)});
    let mut copies = vec![long.clone()];
    copies.extend((0..30_000).map(|n| json!({"name": format!("B{n}"), "value": "$(A)"})));
    let mounts = vec![json!({"name": "v", "mountPath": "/v"}); 5000];
    for costly in [
        json!({"env": copies}),
        json!({"env": [long], "args": vec!["$(A)"; 30_000]}),
        json!({"volumeMounts": mounts}),
    ] {
        let pods =
            [pod("costly", &image, costly), pod("other", &image, json!({"command": ["absent"]}))];
        let findings = check(&[&image], &pods).says("past the work limit").findings();
        assert_eq!(
            ["costly", "other"].map(|name| codes_of(&findings, "pod", name)),
            [UNVERIFIED, NOT_FOUND]
        );
    }
}

/// A thousand pods, each with a variable `N` of its own.
fn replicas(image: &Image) -> Vec<Value> {
    let replica = |n: usize| {
        pod(&format!("p{n}"), image, json!({"env": [{"name": "N", "value": n.to_string()}]}))
    };
    (0..1000).map(replica).collect()
}

#[test]
fn many_containers_share_one_budget() {
    let (costly, other) = (image("a", &repeated(": $N", 20)), image("b", "exec absent"));
    let mut pods = replicas(&costly);
    pods.push(pod("cheap", &costly, json!({"command": ["absent"]})));
    pods.push(pod("other", &other, json!({})));
    let findings = check(&[&costly, &other], &pods).findings();
    let codes = ["p0", "p999", "cheap", "other"].map(|name| codes_of(&findings, "pod", name));
    assert_eq!(codes, [UNVERIFIED, UNVERIFIED, NOT_FOUND, NOT_FOUND]);
}

#[test]
fn replicas_are_worked_out_once_and_do_not_run_out() {
    let script = repeated(": $HOSTNAME", 11) + "\n[ -e /v/late ] || exec ${PROGRAM:-true}";
    let image = image("a", &script);
    let mut pods = replicas(&image);
    pods.push(pod("true", &image, json!({"env": [{"name": "PROGRAM", "value": "true"}]})));
    pods.push(pod("absent", &image, json!({"env": [{"name": "PROGRAM", "value": "absent"}]})));
    // The same workload again, on other files.
    let without =
        image.clone().named("example.test/b:v1").layer(&Layer::new().whiteout("bin/true"));
    pods.push(pod("without", &without, json!({"env": [{"name": "N", "value": "0"}]})));
    let findings = check(&[&image, &without], &pods).finds(&[NOT_FOUND, NOT_FOUND]).findings();
    let codes = ["p999", "true", "absent", "without"].map(|name| codes_of(&findings, "pod", name));
    assert_eq!(codes, ["", "", NOT_FOUND, NOT_FOUND]);
}

#[test]
fn many_distinct_containers_do_not_run_out() {
    let image = image("a", &(repeated(": $N", 6) + "\nexec true"));
    check(&[&image], &replicas(&image)).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_costly_image_does_not_keep_a_node_from_its_repair() {
    let (costly, other) = (image("a", &repeated(": $N", 20)), image("b", "exec true"));
    let other = other.layer(&Layer::new().program("app", tiny())).command(&["/app"]);
    let node = Setup::new("overlayfs").start();
    node.import(&Archive::docker(&[&costly, &other]), &[]);
    for n in 0..8 {
        node.container(
            &["containers", "create"],
            &[&format!("--env=N={n}")],
            &costly,
            &format!("c{n}"),
            &[],
        )
        .success();
    }
    let app = node.snapshot_with("app").join("app");
    node.sh(&format!("rm {}", app.display())).success();
    let findings = node.verify(&[]).finds(&["file-missing /app", UNVERIFIED]).findings();
    assert_eq!(codes_of(&findings, "id", "c7"), UNVERIFIED);
    node.repair(&["--apply"]);
    node.verify(&[]).finds(&[UNVERIFIED]);
}
