//! Real programs to put in images.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use crate::{Layer, Ran};

pub const PASSWD: &str = "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n";
pub const GROUP: &str = "root:x:0:\napp:x:1000:\nstaff:x:50:app\n";

/// A static program of about 130 bytes that exits with status 0. It needs no compiler.
pub fn tiny() -> Vec<u8> {
    tiny_for(crate::image::architecture())
}

pub fn tiny_for(architecture: &str) -> Vec<u8> {
    let (machine, code): (u16, &[u8]) = match architecture {
        // mov x0, 0; mov x8, 93; svc 0
        "arm64" => (183, &[0, 0, 0x80, 0xd2, 0xa8, 0x0b, 0x80, 0xd2, 1, 0, 0, 0xd4]),
        // xor edi, edi; mov eax, 60; syscall
        _ => (62, &[0x31, 0xff, 0xb8, 60, 0, 0, 0, 0x0f, 0x05]),
    };
    let (base, size) = (0x40_0000u64, 120 + code.len() as u64);
    let halves = |numbers: &[u16]| {
        numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>()
    };
    let longs = |numbers: &[u64]| {
        numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>()
    };
    let header = [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec(),
        halves(&[2, machine, 1, 0]),
        longs(&[base + 120, 64, 0]),
        halves(&[0, 0, 64, 56, 1, 0, 0, 0]),
    ];
    let segment = [halves(&[1, 0, 5, 0]), longs(&[0, base, base, size, size, 4096])];
    [header.concat(), segment.concat(), code.into()].concat()
}

/// A layer with `tiny` as `/bin/true`, and the user `app`.
pub fn tiny_base() -> Layer {
    Layer::new()
        .dir("bin")
        .program("bin/true", tiny())
        .dir("etc")
        .file("etc/passwd", PASSWD)
        .file("etc/group", GROUP)
}

pub fn host_file(path: impl AsRef<Path>) -> Vec<u8> {
    fs::read(&path).unwrap_or_else(|error| {
        panic!("{}: {error}; scripts/test installs it", path.as_ref().display())
    })
}

/// A layer with Debian's static busybox as the shell, `env` and `sleep`, and the user `app`.
pub fn busybox_base() -> Layer {
    let layer =
        tiny_base().program("bin/busybox", host_file("/bin/busybox")).dir("usr").dir("usr/bin");
    layer
        .symlink("bin/sh", "busybox")
        .symlink("bin/sleep", "busybox")
        .symlink("usr/bin/env", "/bin/busybox")
}

/// Compiles `source` in `folder` as `name`, with `cc` or `musl-gcc`. What was built there before can be linked.
pub fn compile(folder: &Path, compiler: &str, name: &str, source: &str, flags: &str) -> Vec<u8> {
    fs::write(folder.join("source.c"), source).unwrap();
    let mut command = Command::new(compiler);
    command
        .current_dir(folder)
        .args(["-s", "source.c", "-L.", "-Wl,-rpath-link,.", "-o", name])
        .args(flags.split_whitespace());
    Ran::of(&mut command).success();
    fs::read(folder.join(name)).unwrap()
}

/// Adds this machine's `programs` to `layer` in `/usr/bin`, with the libraries that they need.
pub fn with_host_programs(mut layer: Layer, programs: &[&str]) -> Layer {
    let mut libraries = BTreeSet::new();
    for program in programs {
        let name = program.rsplit('/').next().unwrap();
        layer = layer.program(&format!("usr/bin/{name}"), host_file(program));
        let listed = Ran::of(Command::new("ldd").arg(program)).stdout;
        libraries.extend(
            listed.split_whitespace().filter_map(|word| word.strip_prefix('/')).map(String::from),
        );
    }
    for library in libraries {
        layer = layer.program(&library, host_file(format!("/{library}")));
    }
    layer
}
