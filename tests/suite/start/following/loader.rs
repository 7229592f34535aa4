//! Symbols, CPU levels and alignment, with the real loaders as the judges.

use testkit::{
    Archive, Image, Layer, Setup,
    programs::{compile, host_file, tiny, tiny_base, with_host_programs},
};

use super::STARTS;
use crate::{airgap, root_tests};

const LIBRARY: &str = "library-missing";

fn cases() -> Vec<(Image, &'static str)> {
    let folder = tempfile::tempdir().unwrap();
    let musl = format!("lib/ld-musl-{}.so.1", std::env::consts::ARCH);
    let base = with_host_programs(tiny_base(), &["/usr/bin/nice"])
        .program(&musl, host_file(format!("/{musl}")));
    let mut cases = Vec::new();
    let mut add = |name: String, code, layer: Layer, env: &[&str]| {
        cases
            .push((Image::new(&name).layer(&base).layer(&layer).command(&["/app"]).env(env), code));
    };
    let calls =
        "void gone(void); int main(int count, char **all) { if (count > 9) gone(); return 0; }";
    let reads = "extern int data; int main(void) { return data; }";
    let weak =
        "void gone(void) __attribute__((weak)); int main(void) { if (gone) gone(); return 0; }";
    for compiler in ["cc", "musl-gcc"] {
        let library = |source| compile(folder.path(), compiler, "libx.so", source, "-shared -fPIC");
        let (older, newer) = (library("int other;"), library("int data; void gone(void) {}"));
        let lazy = if compiler == "cc" { STARTS } else { LIBRARY };
        for (name, source, flags, env, code) in [
            ("lazy", calls, "-Wl,-z,lazy", &[][..], lazy),
            ("now", calls, "-Wl,-z,now", &[], LIBRARY),
            ("asked-now", calls, "-Wl,-z,lazy", &["LD_BIND_NOW=1"], LIBRARY),
            ("data", reads, "-fPIC", &[], LIBRARY),
            ("copied-data", reads, "-fno-pic -no-pie", &[], LIBRARY),
            ("weak", weak, "-Wl,-z,now,--no-as-needed", &[], STARTS),
            ("preloaded", calls, "-Wl,-z,now", &["LD_PRELOAD=/opt/libx.so"], STARTS),
        ] {
            let program = compile(folder.path(), compiler, "app", source, &format!("{flags} -lx"));
            let with = |library| {
                Layer::new()
                    .program("app", &program)
                    .file("lib/libx.so", library)
                    .file("opt/libx.so", &newer)
            };
            add(format!("{compiler}-{name}"), code, with(&older), env);
            if cfg!(target_arch = "x86_64") && (compiler, name) == ("cc", "now") {
                let variant = with(&older).file("lib/glibc-hwcaps/x86-64-v2/libx.so", &newer);
                add("cc-hwcaps".into(), STARTS, variant, env);
            }
            if ["now", "copied-data"].contains(&name) {
                add(format!("{compiler}-{name}-twin"), STARTS, with(&newer), env);
            }
        }
    }

    // What stands in for a library, and what secure mode ignores.
    let library =
        compile(folder.path(), "cc", "libx.so", "int data;", "-shared -fPIC -Wl,-soname,libx.so");
    let plain = compile(folder.path(), "cc", "app", reads, "-lx");
    let beside = compile(folder.path(), "cc", "app", reads, "-lx -Wl,-rpath,$ORIGIN/opt");
    let preload = &["LD_PRELOAD=/opt/libx.so"][..];
    for (name, program, mode, place, env, code) in [
        ("preload", &plain, 0o755, "opt", preload, STARTS),
        ("preload-setuid", &plain, 0o4755, "opt", preload, LIBRARY),
        ("origin", &beside, 0o755, "opt", &[], STARTS),
        ("origin-setuid", &beside, 0o4755, "opt", &[], LIBRARY),
        ("old-subfolder", &plain, 0o755, "lib/tls", &[], STARTS),
        ("other-subfolder", &plain, 0o755, "lib/other", &[], LIBRARY),
    ] {
        let layer = Layer::new().program("app", program).mode(mode).owner(1000, 1000);
        add(name.into(), code, layer.file(format!("{place}/libx.so"), &library), env);
    }
    let listed =
        Layer::new().file("opt/libx.so", &library).file("etc/ld.so.preload", "/opt/libx.so\n");
    add("preload-file".into(), STARTS, listed.program("app", &plain), &[]);

    // A glibc program on a link to musl's loader, as with Alpine's libc6-compat.
    let glibc_loader = if cfg!(target_arch = "aarch64") {
        "lib/ld-linux-aarch64.so.1"
    } else {
        "lib64/ld-linux-x86-64.so.2"
    };
    for (name, source, code) in [
        ("compat", "int main(void) { return 0; }", STARTS),
        (
            "compat-lacks",
            "char *gnu_get_libc_version(void); int main(void) { return !gnu_get_libc_version(); }",
            LIBRARY,
        ),
    ] {
        let program = compile(folder.path(), "cc", "app", source, "");
        add(
            name.into(),
            code,
            Layer::new().program("app", program).symlink(glibc_loader, &format!("/{musl}")),
            &[],
        );
    }

    // Moving the segment and the entry point keeps the program whole, but not always its alignment.
    for (distance, code) in [(0x10000u64, STARTS), (0x800, "entrypoint-format")] {
        let mut program = tiny();
        for field in [24, 80] {
            let address = u64::from_le_bytes(program[field..field + 8].try_into().unwrap());
            program[field..field + 8].copy_from_slice(&(address + distance).to_le_bytes());
        }
        add(format!("moved-{distance}"), code, Layer::new().program("app", program), &[]);
    }

    if cfg!(target_arch = "x86_64") {
        // No CPU has the level that the second is marked for.
        for (levels, code) in [(1, STARTS), (0x11, "cpu-unsupported")] {
            add(
                format!("levels-{levels}"),
                code,
                Layer::new().program("app", marked_for(levels)),
                &[],
            );
        }
    }
    cases
}

/// A glibc program whose note says that it needs these x86-64 `levels`, one bit each.
fn marked_for(levels: u8) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let mut program =
        compile(folder.path(), "cc", "app", "int main(void) { return 0; }", "-Wl,-z,x86-64-v2");
    let property = [2, 0x80, 0, 0xc0, 4, 0, 0, 0];
    let at = program.windows(8).position(|bytes| bytes == property).unwrap();
    program[at + 8] = levels;
    program
}

fn the_verdict_is_the_loaders(cases: Vec<(Image, &str)>) {
    let node = Setup::new("overlayfs").start();
    let archive = node
        .import(&Archive::docker(&cases.iter().map(|(image, _)| image).collect::<Vec<_>>()), &[]);
    let platform = if cfg!(target_arch = "x86_64") { "linux/amd64/v4" } else { "linux/arm64" };
    let reports = [airgap(&archive, &["--platform", platform]), node.verify(&[])]
        .map(|report| report.findings());
    let mut wrong = Vec::new();
    for (image, code) in &cases {
        let ran = node.run(image, &["--allow-new-privs"]);
        let found = reports.each_ref().map(|findings| {
            let own = findings.iter().filter(|finding| {
                finding["images"].as_array().unwrap().contains(&image.id().into())
            });
            own.filter_map(|finding| finding["code"].as_str()).collect::<String>()
        });
        if (ran.status == 0) != (*code == STARTS) || found != [*code; 2] {
            wrong.push(format!(
                "{}: {found:?}, not {code:?}; runc: {} {}",
                image.name, ran.status, ran.stderr
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

root_tests!(the_verdict_is_the_loaders {
    for_glibc_and_musl: cases();
});

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "needs a C compiler: run scripts/test"]
fn a_cpu_level_counts_only_where_the_platform_names_one() {
    let base = with_host_programs(tiny_base(), &["/usr/bin/nice"]);
    let image = Image::new("v3").layer(&base.program("app", marked_for(0b111))).command(&["/app"]);
    let folder = tempfile::tempdir().unwrap();
    let archive = Archive::docker(&[&image]).save(&folder, "a.tar");
    airgap(&archive, &["--platform", "linux/amd64/v2"])
        .finds(&["cpu-unsupported /app"])
        .says("x86-64-v3");
    airgap(&archive, &["--platform", "linux/amd64/v3"]).finds(&[]);
    airgap(&archive, &["--platform", "linux/amd64"]).finds(&[]);
}
