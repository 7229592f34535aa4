//! The start check, with the real containerd and runc as the judge.

mod blame;
mod following;

use std::{path::Path, process::Command};

use serde_json::Value;
use testkit::{
    Archive, Image, Layer, Node, Ran, Setup,
    image::architecture,
    programs::{GROUP, PASSWD, busybox_base, compile, host_file, tiny, tiny_base},
};

use crate::{airgap, root_tests};

const SCRIPT: &str = "#!/bin/sh\nexit 0\n";
const NOT_FOUND: &str = "entrypoint-not-found";
const DENIED: &str = "entrypoint-denied";
const FORMAT: &str = "entrypoint-format";
const INTERPRETER: &str = "interpreter-missing";
const LIBRARY: &str = "library-missing";
const STARTS: &str = "";

/// Images, each with the code that says why it does not start with all capabilities dropped.
#[derive(Default)]
struct Cases(Vec<(Image, Option<&'static str>)>);

impl Cases {
    /// Adds `layer` on `base`, with the command `/app` unless `adjust` sets another.
    fn add(
        &mut self,
        name: &str,
        code: &'static str,
        base: &Layer,
        layer: Layer,
        adjust: impl FnOnce(Image) -> Image,
    ) {
        self.0.push((
            adjust(Image::new(name).layer(base).layer(&layer).command(&["/app"])),
            Some(code),
        ));
    }
}

fn same(image: Image) -> Image {
    image
}

fn as_app(image: Image) -> Image {
    image.user("app")
}

fn runs(command: &'static str) -> impl Fn(Image) -> Image {
    move |image| image.command(&[command])
}

fn app(body: impl AsRef<[u8]>) -> Layer {
    Layer::new().program("app", body)
}

fn lookups() -> Cases {
    let (mut cases, base, none) = (Cases::default(), tiny_base(), Layer::new);
    let mut add = |name, code, layer, adjust: &dyn Fn(Image) -> Image| {
        cases.add(name, code, &base, layer, adjust)
    };
    let tool = || Layer::new().dir("opt").program("opt/tool", tiny());
    let with_path = |path: &'static str| move |image: Image| image.command(&["tool"]).env(&[path]);
    add("absolute", STARTS, app(tiny()), &same);
    add("in-path", STARTS, none(), &runs("true"));
    add("cmd-only", STARTS, none(), &|image| image.command(&[]).set("Cmd", vec!["true"]));
    add("absent", NOT_FOUND, none(), &same);
    add("outside-path", NOT_FOUND, tool(), &runs("tool"));
    add("own-path", STARTS, tool(), &with_path("PATH=/nowhere:/opt"));
    add("empty-path", NOT_FOUND, none(), &|image| image.command(&["true"]).env(&["PATH="]));
    add("relative-path", NOT_FOUND, tool(), &with_path("PATH=opt"));
    add("relative-command", STARTS, tool(), &|image| {
        image.command(&["./tool"]).set("WorkingDir", "/opt")
    });
    add("unsplit", NOT_FOUND, none(), &runs("true --flag"));
    add("deleted", NOT_FOUND, none().whiteout("bin/true"), &runs("true"));
    add("opaque", NOT_FOUND, none().dir("bin").opaque("bin"), &runs("true"));
    add("no-x-bit", DENIED, app(tiny()).mode(0o644), &same);
    add("no-x-bit-in-path", DENIED, tool().mode(0o644), &with_path("PATH=/opt"));
    add("shadow-without-x", STARTS, none().file("usr/bin/true", ""), &runs("true"));
    add("directory", DENIED, none().dir("app"), &same);
    add("link", STARTS, none().symlink("app", "bin/true"), &same);
    add(
        "link-above-root",
        STARTS,
        none().symlink("up", "../../..").symlink("app", "/up/bin/../bin/true"),
        &same,
    );
    add("link-dangles", NOT_FOUND, none().symlink("app", "/usr/bin/env"), &same);
    add("link-loop", NOT_FOUND, none().symlink("app", "app"), &same);
    add("below-a-file", NOT_FOUND, none(), &runs("/bin/true/x"));
    add("hard-link", STARTS, tool().hard_link("app", "opt/tool").mode(0o755), &same);
    add("hard-link-takes-mode", DENIED, app(tiny()).hard_link("twin", "app"), &same);
    add(
        "hides-lower-link",
        STARTS,
        none().symlink("lib", "bin").program("lib/x", tiny()),
        &runs("/bin/x"),
    );
    add("workdir-created", STARTS, app(tiny()), &|image| {
        as_app(image).set("WorkingDir", "/new/place")
    });
    add("workdir-private", STARTS, app(tiny()).dir("w").mode(0o700), &|image| {
        as_app(image).set("WorkingDir", "/w")
    });
    add("workdir-file", "workdir-invalid", app(tiny()), &|image| {
        image.set("WorkingDir", "/etc/passwd")
    });
    add("workdir-relative", "workdir-invalid", app(tiny()), &|image| {
        image.set("WorkingDir", "etc")
    });
    add("user-unknown", "user-unknown", app(tiny()), &|image| image.user("ghost"));
    add("group-unknown", "user-unknown", app(tiny()), &|image| image.user("app:ghosts"));
    add("no-passwd-name", "user-unknown", app(tiny()).whiteout("etc"), &|image| image.user("root"));
    add("no-passwd-number", STARTS, app(tiny()).mode(0o710).whiteout("etc"), &|image| {
        image.user("4242")
    });
    let linked = app(tiny())
        .file("store/accounts", PASSWD.replace("app", "far"))
        .symlink("etc/passwd", "/store/accounts");
    add("passwd-elsewhere", STARTS, linked, &|image| image.user("far"));
    add("owner-only", DENIED, app(tiny()).mode(0o700), &as_app);
    add("owner-bits-bind", DENIED, app(tiny()).mode(0o077).owner(1000, 1000), &as_app);
    add("root-is-bound-too", DENIED, app(tiny()).mode(0o700).owner(1000, 1000), &same);
    add("supplementary-group", STARTS, app(tiny()).mode(0o710).owner(0, 50), &as_app);
    add(
        "group-not-listed",
        DENIED,
        app(tiny()).mode(0o710).owner(0, 50).file("etc/group", GROUP.replace(":app", ":")),
        &as_app,
    );
    add("execute-only", STARTS, app(tiny()).mode(0o111), &as_app);
    add("private-directory", DENIED, tool().dir("opt").mode(0o700), &|image| {
        as_app(with_path("PATH=/opt")(image))
    });
    add("acl-grants", STARTS, app(tiny()).mode(0o750).acl(1000, 5), &as_app);
    add("acl-denies", DENIED, app(tiny()).mode(0o755).acl(1000, 4), &as_app);
    add("capability-default", DENIED, app(tiny()).capabilities(1 << 10), &as_app);
    add("capability-beyond", DENIED, app(tiny()).capabilities(1 << 12), &same);
    cases
}

fn scripts() -> Cases {
    let (mut cases, base) = (Cases::default(), busybox_base());
    let mut add = |name, code, layer, adjust: &dyn Fn(Image) -> Image| {
        cases.add(name, code, &base, layer, adjust)
    };
    let chain = |scripts: usize| {
        (1..scripts).fold(app("#!/s1\n"), |layer, at| {
            layer.program(
                &format!("s{at}"),
                if at + 1 == scripts { SCRIPT.into() } else { format!("#!/s{}\n", at + 1) },
            )
        })
    };
    let mut foreign = tiny();
    foreign[18] = if architecture() == "amd64" { 183 } else { 62 };
    add("script", STARTS, app(SCRIPT), &as_app);
    add("script-spaces", STARTS, app("#! /bin/sh  -e \nexit 0"), &same);
    add("script-no-newline", STARTS, app("#!/bin/true"), &same);
    add("script-relative", STARTS, app("#!bin/sh\n"), &same);
    add("script-bare-name", INTERPRETER, app("#!sh\n"), &same);
    add("script-bash", INTERPRETER, app("#!/bin/bash\n"), &same);
    add("script-crlf", INTERPRETER, app("#!/bin/sh\r\nexit 0\r\n"), &same);
    add("script-crlf-option", FORMAT, app("#!/bin/sh -e\r\n"), &same);
    add("script-bom", FORMAT, app(format!("\u{feff}{SCRIPT}")), &same);
    add("script-no-shebang", FORMAT, app("exit 0\n"), &same);
    add("script-no-name", FORMAT, app("#!  \n"), &same);
    add("script-long-name", FORMAT, app(format!("#!/{}bin/sh\n", "./".repeat(150))), &same);
    add("script-long-argument", STARTS, app(format!("#!/bin/true {}\n", "a".repeat(300))), &same);
    add("script-directory", DENIED, app("#!/bin\n"), &same);
    add("script-unreadable", DENIED, app(SCRIPT).mode(0o711), &as_app);
    add(
        "script-in-private",
        DENIED,
        Layer::new().dir("p").mode(0o750).program("p/app", SCRIPT),
        &|image| as_app(runs("/p/app")(image)),
    );
    add("chain-of-five", STARTS, chain(5), &same);
    add("chain-of-six", FORMAT, chain(6), &same);
    add("env", STARTS, app("#!/usr/bin/env sh\n"), &as_app);
    add("env-absent", INTERPRETER, app("#!/usr/bin/env python3\n"), &same);
    add("env-crlf", INTERPRETER, app("#!/usr/bin/env sh\r\n"), &same);
    add("env-with-option", INTERPRETER, app("#!/usr/bin/env sh -e\n"), &same);
    add(
        "env-to-plain-text",
        STARTS,
        app("#!/usr/bin/env plain\n").program("bin/plain", "exit 0\n"),
        &same,
    );
    add("empty", FORMAT, app(""), &same);
    add("other-cpu", FORMAT, app(foreign), &same);
    add("cut-in-header", FORMAT, app(&tiny()[..40]), &same);
    add(
        "cut-in-body",
        FORMAT,
        Layer::new().program("bin/busybox", &host_file("/bin/busybox")[..100_000]),
        &runs("/bin/busybox"),
    );
    cases
}

/// A program that needs `libouter.so`, which needs `libinner.so`, for one C library.
struct Toolchain {
    folder: tempfile::TempDir,
    compiler: &'static str,
    base: Layer,
    loader: String,
}

impl Toolchain {
    fn new(compiler: &'static str) -> Self {
        let cpu = std::env::consts::ARCH;
        let (loader, libraries) = match (compiler, cpu) {
            ("musl-gcc", _) => (format!("lib/ld-musl-{cpu}.so.1"), vec![]),
            (_, "x86_64") => (
                "lib64/ld-linux-x86-64.so.2".into(),
                vec![format!("lib/{cpu}-linux-gnu/libc.so.6")],
            ),
            _ => {
                ("lib/ld-linux-aarch64.so.1".into(), vec![format!("lib/{cpu}-linux-gnu/libc.so.6")])
            }
        };
        let base = libraries
            .iter()
            .chain([&loader])
            .fold(tiny_base(), |layer, path| layer.program(path, host_file(format!("/{path}"))));
        Self { folder: tempfile::tempdir().unwrap(), compiler, base, loader }
    }

    fn library(&self, name: &str, source: &str, flags: &str) -> Vec<u8> {
        compile(
            self.folder.path(),
            self.compiler,
            name,
            source,
            &format!("-shared -fPIC -Wl,-soname,{name} {flags}"),
        )
    }

    fn program(&self, flags: &str) -> Vec<u8> {
        compile(
            self.folder.path(),
            self.compiler,
            "app",
            "int outer(void); int main(void) { return outer(); }",
            &format!("-louter {flags}"),
        )
    }
}

fn libraries(compiler: &'static str) -> Cases {
    let (mut cases, tools, musl) =
        (Cases::default(), Toolchain::new(compiler), compiler == "musl-gcc");
    let either = |with_glibc, with_musl| if musl { with_musl } else { with_glibc };
    let (inner_source, outer_source) =
        ("int inner(void) { return 0; }", "int inner(void); int outer(void) { return inner(); }");
    let versioned = |version: &str| {
        std::fs::write(tools.folder.path().join("map"), format!("{version} {{ global: inner; }};"))
            .unwrap();
        tools.library("libinner.so", inner_source, "-Wl,--version-script,map")
    };
    let (older, inner) = (versioned("V1"), versioned("V2"));
    let outer = tools.library("libouter.so", outer_source, "-linner");
    let plain = tools.program("");
    let with = |program: &[u8], folder: &str| {
        app(program)
            .file(format!("{folder}/libouter.so"), &outer)
            .file(format!("{folder}/libinner.so"), &inner)
    };
    let path =
        |tag: &str, folder: &str| tools.program(&format!("-Wl,--{tag}-new-dtags,-rpath,{folder}"));
    let mut foreign = inner.clone();
    foreign[18] ^= 1;

    let mut add = |name, code, layer, adjust: &dyn Fn(Image) -> Image| {
        cases.add(name, code, &tools.base, layer, adjust)
    };
    let library_path = |image: Image| image.env(&["PATH=/bin", "LD_LIBRARY_PATH=/none:/opt"]);
    add("default-folder", STARTS, with(&plain, "usr/lib"), &as_app);
    add("usr-local", either(LIBRARY, STARTS), with(&plain, "usr/local/lib"), &same);
    add("usr-lib64", LIBRARY, with(&plain, "usr/lib64"), &same);
    add("no-library", LIBRARY, app(&plain), &same);
    add("no-indirect-library", LIBRARY, app(&plain).file("lib/libouter.so", &outer), &same);
    add("library-path", STARTS, with(&plain, "opt"), &library_path);
    add("rpath", STARTS, with(&path("disable", "/opt"), "opt"), &same);
    add(
        "runpath-is-not-inherited",
        either(LIBRARY, STARTS),
        with(&path("enable", "/opt"), "opt"),
        &same,
    );
    let relative = Layer::new()
        .program("x/bin/real", path("disable", "$ORIGIN/../lib"))
        .symlink("app", "x/bin/real");
    add(
        "origin",
        STARTS,
        relative.file("x/lib/libouter.so", &outer).file("x/lib/libinner.so", &inner),
        &same,
    );
    add(
        "empty-library-ends-search",
        LIBRARY,
        with(&plain, "lib").file("opt/libinner.so", ""),
        &library_path,
    );
    add("cut-library", LIBRARY, with(&plain, "lib").file("lib/libinner.so", &inner[..2000]), &same);
    add("unreadable-library", LIBRARY, with(&plain, "lib").mode(0o600), &as_app);
    add(
        "unreadable-is-passed-over",
        STARTS,
        with(&plain, "lib").file("opt/libinner.so", "").mode(0o600),
        &|image| as_app(library_path(image)),
    );
    add(
        "older-version",
        either(LIBRARY, STARTS),
        with(&plain, "lib").file("lib/libinner.so", older),
        &same,
    );
    add("no-loader", INTERPRETER, with(&plain, "usr/lib").whiteout(&tools.loader), &same);
    add("empty-loader", FORMAT, with(&plain, "usr/lib").program(&tools.loader, ""), &same);
    add(
        "loader-without-x",
        DENIED,
        with(&plain, "usr/lib").file(&tools.loader, host_file(format!("/{}", tools.loader))),
        &same,
    );
    if musl {
        let list = format!("etc/ld-musl-{}.path", std::env::consts::ARCH);
        add("path-file", STARTS, with(&plain, "opt").file(&list, "/none\n/opt\n"), &same);
        add(
            "path-file-replaces-defaults",
            LIBRARY,
            with(&plain, "usr/lib").file(&list, "/opt"),
            &same,
        );
    } else {
        let cache = ld_cache(tools.folder.path(), &outer, &inner);
        add("cache", STARTS, with(&plain, "opt").file("etc/ld.so.cache", &cache), &same);
        add("stale-cache", STARTS, with(&plain, "lib").file("etc/ld.so.cache", &cache), &same);
        add(
            "conf-is-not-read",
            LIBRARY,
            with(&plain, "opt").file("etc/ld.so.conf", "/opt\n"),
            &same,
        );
        add(
            "other-cpu-is-passed-over",
            STARTS,
            with(&plain, "lib").file("opt/libinner.so", foreign),
            &library_path,
        );
        add("nodeflib", LIBRARY, with(&tools.program("-Wl,-z,nodefaultlib"), "lib"), &same);
    }
    cases
}

/// What the real ldconfig makes of these libraries in /opt.
fn ld_cache(folder: &Path, outer: &[u8], inner: &[u8]) -> Vec<u8> {
    for (name, bytes) in
        [("opt/libouter.so", outer), ("opt/libinner.so", inner), ("etc/ld.so.conf", b"/opt\n")]
    {
        testkit::archive::save(folder.join("root"), name, bytes);
    }
    Ran::of(Command::new("/sbin/ldconfig").arg("-r").arg(folder.join("root"))).success();
    host_file(folder.join("root/etc/ld.so.cache"))
}

/// Random trees, links, modes and users.
fn generated(seed: u64, count: usize) -> Cases {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut image = |number: usize| {
        let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
        let mut layer = Layer::new();
        let mut own = |layer: Layer| {
            let (mode, owner) = (
                pick(&["755", "755", "755", "755", "750", "711", "705", "700", "644", "070"]),
                pick(&["0:0", "0:50", "1000:1000", "7:0"]),
            );
            let (uid, gid) = owner.split_once(':').unwrap();
            layer
                .mode(u32::from_str_radix(mode, 8).unwrap())
                .owner(uid.parse().unwrap(), gid.parse().unwrap())
        };
        layer = own(layer.dir("a"));
        layer = own(layer.dir("a/b"));
        layer = own(layer.program("a/b/program", tiny()));
        layer = own(layer.program("a/script", SCRIPT));
        let target = pick(&[
            "a/b/program",
            "/a/script",
            "l/b/program",
            "l/../a/script",
            "a/b/../script",
            "a/absent",
        ]);
        layer = layer.symlink("l", pick(&["a", "/a", "../a", "a/b/.."])).symlink("run-me", target);
        let image = Image::new(&format!("random-{number}")).layer(&busybox_base()).layer(&layer);
        let command = pick(&["/run-me", "/run-me", "/l/script", "/a/b/program", "./run-me"]);
        (
            image.user(pick(&["", "app", "1000", "1000:0", "7", "app:staff"])).command(&[command]),
            None,
        )
    };
    Cases((0..count).map(&mut image).collect())
}

/// The start findings of one image in a report.
fn problems(report: &Ran, image: &Image) -> Vec<Value> {
    let own = |finding: &Value| {
        finding["images"].as_array().is_some_and(|ids| ids.contains(&image.id().into()))
    };
    report.findings().into_iter().filter(own).collect()
}

fn run_both_ways(node: &Node, image: &Image) -> [Ran; 2] {
    let default = "CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID SETUID SETFCAP SETPCAP NET_BIND_SERVICE SYS_CHROOT KILL AUDIT_WRITE";
    let drop_all: Vec<_> =
        default.split(' ').map(|name| format!("--cap-drop=CAP_{name}")).collect();
    // CRI leaves no_new_privileges off, and ctr turns it on.
    [&[][..], &drop_all].map(|options| {
        node.run(
            image,
            &options.iter().map(String::as_str).chain(["--allow-new-privs"]).collect::<Vec<_>>(),
        )
    })
}

fn the_verdict_is_runcs(Cases(cases): Cases) {
    let node = Setup::new("overlayfs").start();
    let archive = node
        .import(&Archive::docker(&cases.iter().map(|(image, _)| image).collect::<Vec<_>>()), &[]);
    let reports = [
        ("airgap", airgap(&archive, &[])),
        ("node", node.verify(&[])),
        ("quick", node.verify(&["--quick"])),
    ];
    let (mut wrong, mut started) = (Vec::new(), 0);
    for (image, code) in &cases {
        let judged = run_both_ways(&node, image);
        let starts = [0, 1].map(|way| judged[way].status == 0);
        started += usize::from(starts[0]);
        for (how, report) in &reports {
            let found = problems(report, image);
            let predicted =
                [found.iter().all(|finding| finding["severity"] != "error"), found.is_empty()];
            let codes: String =
                found.iter().filter_map(|finding| finding["code"].as_str()).collect();
            if predicted != starts || code.is_some_and(|code| code != codes) {
                wrong.push(format!(
                    "{} by {how}: runc {starts:?} {:?}\n    {found:?}",
                    image.name,
                    judged.each_ref().map(|ran| &ran.stderr)
                ));
            }
        }
    }
    println!("{started} of {} start", cases.len());
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert!(
        started * 4 > cases.len() && started < cases.len(),
        "the cases do not exercise both verdicts"
    );
}

root_tests!(the_verdict_is_runcs {
    for_lookups: lookups();
    for_scripts: scripts();
    for_glibc: libraries("cc");
    for_musl: libraries("musl-gcc");
    for_random_trees: generated(7, 50);
});

fn check(image: &Image) -> Ran {
    Ran::fed(
        crate::imgverify().args(["airgap", "--format", "json", "-"]),
        &Archive::docker(&[image]).tar(),
    )
}

#[test]
fn a_finding_shows_the_way_the_symptom_and_the_near_miss() {
    let script =
        tiny_base().program("usr/bin/entry", "#!/bin/bash -x SECRET\n").program("bin/bash", tiny());
    let image = Image::new("a")
        .layer(&script)
        .layer(&Layer::new())
        .layer(&Layer::new().whiteout("bin/bash"))
        .command(&["entry", "--token=SECRET"]);
    let report =
        check(&image.env(&["PATH=/SECRET:/usr/bin"])).finds(&["interpreter-missing /bin/bash"]);
    let finding = report.finding(INTERPRETER);
    assert_eq!(
        finding["way"],
        serde_json::json!(["entry", "/usr/bin/entry", "#!/bin/bash", "absent"])
    );
    assert_eq!(finding["symptom"], "exec /usr/bin/entry: no such file or directory");
    assert_eq!(finding["cause"], "/bin/bash was deleted by layer 3");
    assert!(!report.stdout.contains("SECRET"));

    let outside =
        Image::new("b").layer(&Layer::new().program("opt/tool", tiny())).command(&["tool"]);
    check(&outside)
        .finds(&[NOT_FOUND])
        .says("/opt/tool exists, outside PATH")
        .says("executable file not found in $PATH");
}

#[test]
fn what_fails_only_without_capabilities_is_no_error() {
    let image = |layer: Layer| Image::new("a").layer(&layer).user("1000").command(&["/app"]);
    check(&image(app(tiny()).mode(0o700))).finds(&["warning:entrypoint-denied /app"]);
    check(&image(app(tiny()).capabilities(1 << 10))).finds(&["note:entrypoint-denied /app"]);
    check(&image(app(tiny())).command(&[""])).finds(&["note:command-unset"]);
}

#[test]
fn a_second_pass_is_made_on_a_file_and_admitted_on_a_stream() {
    let layer = app(tiny()).file("store/accounts", PASSWD).symlink("etc/passwd", "/store/accounts");
    let image = Image::new("a").gzip_layer(&layer).user("app").command(&["/app"]);
    check(&image).finds(&["warning:unverified"]);
    let folder = tempfile::tempdir().unwrap();
    airgap(Archive::docker(&[&image]).save(&folder, "a.tar"), &[]).finds(&[]);
}
