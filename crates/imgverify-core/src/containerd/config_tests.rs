//! Each set of files is read here and by `containerd config dump`, and the two must agree.

use std::process::Command;

use super::*;

const OLD: &str = r#"[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "old"
enable_selinux = true
containerd.snapshotter = "native"
"#;
const RUNTIMES: &str = "containerd.runtimes.runc.runtime_type = \"io.containerd.runc.v2\"\n";
const NEW: &str = r#"[plugins."io.containerd.cri.v1.images"]
pinned_images.sandbox = "new"
snapshotter = "btrfs"
[plugins."io.containerd.cri.v1.runtime"]
enable_selinux = false
"#;
const SHORT: &str = r#"[plugins.cri]
sandbox_image = "short"
containerd.snapshotter = "zfs"
"#;
const UNRELATED: &str = "[plugins.\"io.containerd.grpc.v1.cri\"]\nstream_server_port = \"1\"\n";

/// Each case is a main file, and the files that it may import.
fn cases() -> Vec<Vec<(&'static str, String)>> {
    let old = format!("{OLD}{RUNTIMES}");
    let naming = |name: &str| OLD.replace("\"old\"", &format!("{name:?}"));
    let mut cases = Vec::new();
    for version in ["", "version = 2\n", "version = 3\n", "version = 4\n"] {
        for body in [OLD, &old, NEW, &format!("{old}{NEW}"), &format!("{SHORT}{RUNTIMES}")] {
            cases.push(vec![("config.toml", format!("{version}{body}"))]);
        }
    }
    for (version, body) in [(2, old.as_str()), (3, NEW)] {
        let main = format!("version = {version}\nimports = [\"TOP/d/*.toml\"]\n{body}");
        for drop_in in [
            format!("version = 2\n{UNRELATED}"),
            format!("version = 2\n{}", naming("").replace("true", "false")),
            format!("version = 2\n{}", naming("drop-in")),
            format!("version = 3\n{}", NEW.replace("new", "drop-in")),
            "version = 3\n".into(),
            naming("drop-in"),
            SHORT.into(),
        ] {
            cases.push(vec![("config.toml", main.clone()), ("d/a.toml", drop_in)]);
        }
    }
    // The order of imports, a loop among them, and patterns.
    for imports in [r#""d/a.toml", "d/b.toml""#, r#""d/*.toml""#, r#""TOP/*/[^bc].t?ml""#] {
        cases.push(vec![
            ("config.toml", format!("version = 2\nimports = [{imports}]\nroot = \"/main\"\n{old}")),
            ("d/a.toml", format!("version = 2\nimports = [\"c.conf\"]\n{}", naming("a"))),
            ("d/b.toml", format!("version = 2\nroot = \"\"\n{}", naming("b"))),
            ("d/c.conf", format!("version = 2\nimports = [\"a.toml\"]\n{}", naming("c"))),
        ]);
    }
    cases
}

/// The sandbox image, the snapshotter, `enable_selinux` and the root.
type Settings = (String, String, bool, String);

fn dumped(program: &Path, main: &Path) -> Option<Settings> {
    let mut command = Command::new(program);
    command.current_dir("/").arg("--config").arg(main).args(["config", "dump"]);
    let output = command.output().unwrap();
    if !output.status.success() {
        return None;
    }
    let dump: Table = String::from_utf8(output.stdout).unwrap().parse().unwrap();
    let is_2 = version(&dump).unwrap() > 2;
    let keys: [&[&str]; 3] = if is_2 {
        [
            &[CRI_IMAGES, "pinned_images", "sandbox"],
            &[CRI_IMAGES, "snapshotter"],
            &[CRI_RUNTIME, "enable_selinux"],
        ]
    } else {
        [&[CRI, "sandbox_image"], &[CRI, "containerd", "snapshotter"], &[CRI, "enable_selinux"]]
    };
    let [sandbox, snapshotter, selinux] =
        keys.map(|keys| get(dump["plugins"].as_table().unwrap(), keys).unwrap());
    Some((
        sandbox.as_str()?.into(),
        snapshotter.as_str()?.into(),
        selinux.as_bool()?,
        dump["root"].as_str()?.into(),
    ))
}

fn agrees_with(program: &Path) {
    let version = Command::new(program).arg("--version").output().expect("run scripts/test");
    let version = String::from_utf8(version.stdout).unwrap();
    let version = version.split_whitespace().nth(2).unwrap().trim_start_matches('v');
    let release = Release::parse(version).unwrap();
    let default = release.default_sandbox_image().unwrap();
    let mut judged = 0;
    for files in cases() {
        // A release that does not know a version may take it for its newest, and nobody relies on that.
        let newest = if release.0 == 1 { 2 } else { 3 + i64::from(release.1 >= 3) };
        if super::version(&files[0].1.parse().unwrap()) > Some(newest) {
            continue;
        }
        let top = tempfile::tempdir().unwrap();
        std::fs::create_dir(top.path().join("d")).unwrap();
        for (name, text) in &files {
            let text = text.replace("TOP", top.path().to_str().unwrap());
            std::fs::write(top.path().join(name), text).unwrap();
        }
        let main = top.path().join("config.toml");
        // A daemon does not start with a config that it refuses.
        let Some(mut expected) = dumped(program, &main) else { continue };
        if expected.0.is_empty() {
            expected.0.clone_from(&default);
        }
        let config = Config::read(&main, release, &|path| Some(path.into()));
        assert!(config.unread.is_empty(), "containerd {version}: {:?}", config.unread);
        let found = (
            config.sandbox_image().unwrap_or(&default).into(),
            config.cri_snapshotter().unwrap_or("overlayfs").into(),
            config.enable_selinux(),
            config.root().unwrap_or("/var/lib/containerd").into(),
        );
        assert_eq!(found, expected, "containerd {version}: {files:#?}");
        judged += 1;
    }
    assert!(judged >= 15, "containerd {version} refused all but {judged} cases");
}

/// Judges with each build under target/tools, so another release is tried by putting it there.
#[test]
#[ignore = "needs containerd: run scripts/test"]
fn settings_are_those_of_containerd_config_dump() {
    let pattern = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../target/tools/containerd-*/usr/bin/containerd");
    let programs = glob(&pattern, &|path| Some(path.into()));
    assert!(programs.len() >= 3, "run scripts/test");
    programs.iter().for_each(|program| agrees_with(program));
}

#[test]
fn versions_are_read_with_any_suffix() {
    for (version, release) in [
        ("1.7.23-k3s2", Some(Release(1, 7, 23))),
        ("1.6.20~ds1", Some(Release(1, 6, 20))),
        ("2.1.9+unknown", Some(Release(2, 1, 9))),
        ("", None),
        ("3ef3c07", None),
    ] {
        assert_eq!(Release::parse(version), release, "{version}");
    }
}
