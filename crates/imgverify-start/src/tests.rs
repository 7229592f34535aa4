//! Tables for the check and for blame, on files in memory. The suite holds such cases against runc.

use imgverify_engine::{Platform, oci::image::Process, report::Origin};

use crate::{fuzz::static_program, *};

fn files(files: &[(&str, u32, &[u8])]) -> Volume {
    let files = files.iter().map(|&(path, mode, bytes)| {
        let file = VolumeFile { mode, gid: 0, contents: Some(bytes.into()), is_secret: false };
        (path.to_owned(), file)
    });
    Volume::of_files(files, &[])
}

fn image() -> Volume {
    let (program, mut for_arm) = (static_program(), static_program());
    for_arm[18] = 183;
    files(&[
        ("bin/app", 0o755, &program),
        ("bin/dash", 0o755, &program),
        ("bin/tini", 0o755, &program),
        ("opt/tool", 0o755, &program),
        ("etc/passwd", 0o644, b"app:x:1000:1000::/:/bin/dash\n"),
        ("plain", 0o644, &program),
        ("private", 0o700, &program),
        ("arm", 0o755, &for_arm),
        ("empty", 0o755, b""),
        ("text", 0o755, b"app\n"),
        ("script", 0o755, b"#!/bin/dash\nexec app\n"),
        ("crlf", 0o755, b"#!/bin/dash\r\n"),
        ("orphan", 0o755, b"#!/bin/absent\n"),
        ("endless", 0o755, b"#!/endless\n"),
        ("typo", 0o755, b"#!/bin/dash\nexec ap\n"),
    ])
}

fn workload(user: &str, working_dir: &str, command: &[&str]) -> Workload {
    let process = Process {
        user: user.into(),
        env: vec!["PATH=/bin".into()],
        entrypoint: command.iter().map(|word| (*word).into()).collect(),
        working_dir: working_dir.into(),
        ..Process::default()
    };
    Workload::new(&process, &Overrides::default())
}

fn outcome(workload: &Workload) -> Outcome {
    check(image().view(), workload, &Machine::new(Platform::new("linux", "amd64", "")))
}

/// The code, the path and the cause. It is empty if there is no problem.
fn summary(workload: &Workload) -> String {
    let Some(problem) = outcome(workload).problem else { return String::new() };
    let path = problem.path.as_deref().map_or("-".into(), String::from_utf8_lossy);
    let summary =
        format!("{} {path} {}", problem.fault.code(), problem.cause().unwrap_or_default());
    summary.trim_end().into()
}

#[test]
fn commands() {
    let cases: &[(&[&str], &str)] = &[
        (&["/bin/app"], ""),
        (&["app"], ""),
        (&["/script"], ""),
        (&["tini", "--", "app"], ""),
        (&[], "command-unset -"),
        (&["/absent"], "entrypoint-not-found /absent"),
        (&["ap"], "entrypoint-not-found -"),
        (&["/typo"], "entrypoint-not-found -"),
        (&["tini", "--", "ap"], "entrypoint-not-found -"),
        (&["/bin/app/x"], "entrypoint-not-found /bin/app/x /bin/app is not a directory"),
        (&["/bin"], "entrypoint-denied /bin"),
        (&["/plain"], "entrypoint-denied /plain /plain has mode 0644 and owner 0:0"),
        (&["/arm"], "entrypoint-format /arm"),
        (&["/empty"], "entrypoint-format /empty"),
        (&["/text"], "entrypoint-format /text"),
        (&["/endless"], "entrypoint-format -"),
        (&["/orphan"], "interpreter-missing /bin/absent"),
        (&["/crlf"], "interpreter-missing /bin/dash\r the script has CRLF line ends"),
    ];
    for (command, expected) in cases {
        assert_eq!(summary(&workload("", "", command)), *expected, "{command:?}");
    }
}

#[test]
fn users_and_working_directories() {
    for (user, working_dir, command, expected) in [
        ("app", "/opt", "./tool", ""),
        ("4242", "/new/place", "app", ""),
        ("", "", "/private", ""),
        ("app", "", "/private", "entrypoint-denied /private /private has mode 0700 and owner 0:0"),
        ("ghost", "", "app", "user-unknown /etc/passwd"),
        ("app:staff", "", "app", "user-unknown /etc/group the image has no /etc/group"),
        ("1:2:3", "", "app", "user-unknown -"),
        ("", "opt", "app", "workdir-invalid -"),
        ("", "/plain", "app", "workdir-invalid /plain"),
    ] {
        let workload =
            workload(user, working_dir, &[command]).with_capabilities(Capabilities::default());
        assert_eq!(summary(&workload), expected, "{user} {working_dir} {command}");
    }
}

#[test]
fn a_container_is_blamed_for_what_only_it_asks_for() {
    let own = outcome(&workload("", "", &["/absent"]));
    let starter = Starter::Container { own: &Vec::from_iter(&own.failure) };
    let cases: &[(&[&str], Option<&str>, Origin)] = &[
        (&["/absent"], None, Origin::Image),
        (&["/arm"], None, Origin::Image),
        (&["/orphan"], None, Origin::Image),
        (&["/other"], None, Origin::Workload),
        (&["/plain"], None, Origin::Workload),
        (&[], None, Origin::Workload),
        (&["/opt/tool"], Some("/opt"), Origin::Workload),
        (&["/data/empty"], Some("/data"), Origin::Workload),
        (&["/bin/app"], Some("/plain"), Origin::Workload),
    ];
    for (command, volume, origin) in cases {
        let mut workload = workload("", "", command);
        if let Some(destination) = volume {
            let source = Source::Known(files(&[("empty", 0o755, b"")]));
            workload.mounts.push(Mount::new(destination, source, Purpose::Volume));
        }
        let problem = outcome(&workload).blame(starter).unwrap();
        assert_eq!(
            (problem.origin, problem.severity),
            (Some(*origin), Severity::Error),
            "{command:?}"
        );
    }
}

#[test]
fn an_images_own_failure_is_an_error_unless_a_container_starts() {
    let cases: &[(&[&str], bool, Severity)] = &[
        (&["/absent"], false, Severity::Error),
        (&["/absent"], true, Severity::Warning),
        (&[], false, Severity::Note),
    ];
    for &(command, in_use, severity) in cases {
        let problem = outcome(&workload("", "", command)).blame(Starter::Image { in_use }).unwrap();
        assert_eq!(
            (problem.origin, problem.severity),
            (Some(Origin::Image), severity),
            "{command:?}"
        );
    }
}
