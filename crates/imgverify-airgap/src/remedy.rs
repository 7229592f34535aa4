//! The shell commands that mend an archive's form. None writes over another file, and the
//! original goes only after each step has succeeded.

use std::path::Path;

use imgverify_core::{layer::Compression, text::shell};

use crate::{importer::stem, input::Input};

/// `stem` and `suffix` as a name that no file has yet, quoted.
fn free_name(stem: &str, suffix: &str) -> String {
    let numbered = (2..100).map(|number| format!("{stem}-{number}{suffix}"));
    let plain = format!("{stem}{suffix}");
    let free = |name: &String| Path::new(name).symlink_metadata().is_err();
    shell([plain.clone()].into_iter().chain(numbered).find(free).unwrap_or(plain))
}

/// Runs `steps` only while `target` is free: another fix may have taken it since.
fn guarded(target: &str, steps: String) -> String {
    format!("test ! -e {target} && {steps}")
}

fn decoder(compression: Compression) -> String {
    match compression {
        Compression::Zstd => "zstd --long=31".into(),
        other => other.to_string(),
    }
}

pub fn rename(name: &str, suffix: &str) -> String {
    let target = free_name(stem(name), suffix);
    guarded(&target, format!("mv {} {target}", shell(name)))
}

/// Makes it a zstd file that k3s reads.
pub fn recompress(input: &Input, compression: Compression) -> String {
    if input.is_stream() {
        return "compress it with zstd --long=25".into();
    }
    let (name, decoder) = (input.name(), decoder(compression));
    let file = shell(&name);
    // A pipeline hides the failure of its first program, so that is tried alone first.
    let steps = format!("{decoder} -t <{file} && {decoder} -dc <{file} | zstd --long=25 -o");
    if name.ends_with(".tar.zst") {
        let target = free_name(&name, ".new");
        guarded(&target, format!("{steps} {target} && mv {target} {file}"))
    } else {
        let target = free_name(stem(&name), ".tar.zst");
        guarded(&target, format!("{steps} {target} && rm {file}"))
    }
}

pub fn import_decompressed(input: &Input, compression: Compression) -> String {
    let (decoder, import) = (decoder(compression), "ctr -n k8s.io images import -");
    match input.is_stream() {
        true => format!("pipe it through {decoder} -dc | {import}"),
        false => format!("{decoder} -dc <{} | {import}", shell(input.name())),
    }
}

/// Packs `folder`, which is quoted. The `--` keeps a member's name from being read as an option.
fn tar(folder: &str, target: &str) -> String {
    format!("tar -C {folder} -cf {target} -- $(ls -A {folder})")
}

pub fn pack(folder: &str) -> String {
    let target = free_name("images", ".tar");
    guarded(&target, tar(&shell(folder), &target))
}

/// What [`repack`] changes.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    RemoveLayout,
    WriteLayout,
    /// Leaves out all but what is in `folder`. The original stays, unless that is `all` of it.
    Enter {
        folder: &'a str,
        all: bool,
    },
}

pub fn repack(input: &Input, change: Change<'_>) -> String {
    let file = shell(input.name());
    let top = if matches!(input, Input::Unpacked(_)) { &file } else { r#""$x""# };
    // Removed first, because it may be a link to anywhere.
    let remove = format!("rm -f {top}/oci-layout");
    let target = free_name(stem(&input.name()), "-fixed.tar");
    let steps = match change {
        Change::RemoveLayout => format!("{remove} && {}", tar(top, &target)),
        Change::WriteLayout => format!(
            r#"{remove} && echo '{{"imageLayoutVersion":"1.0.0"}}' >{top}/oci-layout && {}"#,
            tar(top, &target)
        ),
        Change::Enter { folder, .. } => tar(&format!("{top}/{}", shell(folder)), &target),
    };
    let original = match change {
        Change::Enter { all: false, .. } => String::new(),
        _ => format!(" {file}"),
    };
    let unpack = format!("x=$(mktemp -d {file}.XXXXXX) && tar -C {top} -xf {file}");
    match input {
        Input::Stream(_) => "verify it as a file, to get a command that repacks it".into(),
        Input::Unpacked(_) => guarded(&target, steps),
        Input::File(_) => guarded(&target, format!("{unpack} && {steps} && rm -r {top}{original}")),
    }
}
