//! The shell commands that mend an archive's form. None writes over another file, and the
//! original goes only after each step has succeeded.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use imgverify_engine::{layer::Compression, report::command::Command};

use crate::{input::Input, suffix};

/// `stem` and `suffix` as a name that no file has yet.
fn free_name(stem: &Path, suffix: &str) -> PathBuf {
    let with = |ending: &str| {
        let mut name = stem.as_os_str().to_owned();
        name.push(ending);
        PathBuf::from(name)
    };
    let numbered = (2..100).map(|number| with(&format!("-{number}{suffix}")));
    let mut names = [with(suffix)].into_iter().chain(numbered);
    names.find(|name| name.symlink_metadata().is_err()).unwrap_or_else(|| with(suffix))
}

/// Succeeds only while `target` is free: another fix may have taken it since.
fn if_free(target: &Path) -> Command {
    Command::new("test ! -e").path(target)
}

fn decoder(compression: Compression) -> Command {
    Command::new(match compression {
        Compression::None => "cat",
        Compression::Gzip => "gzip",
        Compression::Zstd => "zstd --long=31",
        Compression::Bzip2 => "bzip2",
        Compression::Lz4 => "lz4",
        Compression::Xz => "xz",
    })
}

/// Decompresses `file` to standard output, once it has proved whole. A pipeline would hide that failure.
fn tested_and_decoded(file: &Path, compression: Compression) -> Command {
    let run = |option| decoder(compression).literal(option).path_after("<", file);
    run("-t").and(run("-dc"))
}

pub fn rename(file: &Path, suffix: &str) -> String {
    let target = free_name(suffix::stem(file), suffix);
    if_free(&target).and(Command::new("mv").path(file).path(&target)).to_string()
}

/// Moves `file` into `folder`.
pub fn move_into(file: &Path, folder: &Path) -> String {
    let name = Path::new(file.file_name().unwrap_or_default());
    let stem = suffix::stem(name);
    let ending = String::from_utf8_lossy(&name.as_os_str().as_bytes()[stem.as_os_str().len()..]);
    let target = free_name(&folder.join(stem), &ending);
    if_free(&target).and(Command::new("mv").path(file).path(&target)).to_string()
}

/// Makes it a zstd file that k3s reads.
pub fn recompress(input: &Input, compression: Compression) -> String {
    let Some(file) = input.path() else { return "compress it with zstd --long=25".into() };
    let in_place = file.as_os_str().as_bytes().ends_with(b".tar.zst");
    let target =
        if in_place { free_name(file, ".new") } else { free_name(suffix::stem(file), ".tar.zst") };
    let last = if in_place { Command::new("mv").path(&target) } else { Command::new("rm") };
    let compress = Command::new("zstd --long=25 -o").path(&target);
    let convert = tested_and_decoded(file, compression).pipe(compress);
    if_free(&target).and(convert).and(last.path(file)).to_string()
}

/// Makes it a plain tar.
pub fn decompress(input: &Input, compression: Compression) -> String {
    let Some(file) = input.path() else {
        return format!("decompress it with {}", decoder(compression).literal("-d"));
    };
    let target = free_name(suffix::stem(file), ".tar");
    let convert = tested_and_decoded(file, compression).path_after(">", &target);
    if_free(&target).and(convert).and(Command::new("rm").path(file)).to_string()
}

pub fn import_decompressed(input: &Input, compression: Compression) -> String {
    let decode = decoder(compression).literal("-dc");
    let import = Command::new("ctr -n k8s.io images import -");
    match input.path() {
        Some(file) => decode.path_after("<", file).pipe(import).to_string(),
        None => format!("pipe it through {}", decode.pipe(import)),
    }
}

/// A file or folder in an unpacked archive: in the user's folder, or else in the temporary `$x`.
#[derive(Clone, Copy)]
struct Inside<'a> {
    folder: Option<&'a Path>,
    member: Option<&'a [u8]>,
}

impl Inside<'_> {
    fn after(self, command: Command) -> Command {
        match (self.folder, self.member) {
            (Some(folder), None) => command.path(folder),
            (Some(folder), Some(member)) => {
                let path = [folder.as_os_str().as_bytes(), member].join(&b'/');
                command.path(OsStr::from_bytes(&path))
            }
            (None, None) => command.literal(r#""$x""#),
            (None, Some(member)) => command.path_after(r#""$x"/"#, OsStr::from_bytes(member)),
        }
    }

    /// Packs it. The `--` keeps a member's name from being read as an option.
    fn pack(self, target: &Path) -> Command {
        let tar = self.after(Command::new("tar -C")).literal("-cf").path(target);
        self.after(tar.literal("-- $(ls -A")).suffix(")")
    }
}

pub fn pack(folder: &Path) -> String {
    let target = free_name(Path::new("images"), ".tar");
    if_free(&target).and(Inside { folder: Some(folder), member: None }.pack(&target)).to_string()
}

/// What [`repack`] changes.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    RemoveLayout,
    WriteLayout,
    /// Leaves out all but what is in `folder`. The original stays, unless that is `all` of it.
    Enter {
        folder: &'a [u8],
        all: bool,
    },
}

pub fn repack(input: &Input, change: Change<'_>) -> String {
    let Some(file) = input.path() else {
        return "verify it as a file, to get a command that repacks it".into();
    };
    let target = free_name(suffix::stem(file), "-fixed.tar");
    let unpacked = matches!(input, Input::Unpacked(_));
    let top = Inside { folder: unpacked.then_some(file), member: None };
    let layout = Inside { member: Some(b"oci-layout"), ..top };
    // Removed before it is written, because it may be a link to anywhere.
    let remove_layout = layout.after(Command::new("rm -f"));
    let write_layout = layout.after(Command::new(r#"echo '{"imageLayoutVersion":"1.0.0"}' >"#));
    let steps = match change {
        Change::RemoveLayout => remove_layout.and(top.pack(&target)),
        Change::WriteLayout => remove_layout.and(write_layout).and(top.pack(&target)),
        Change::Enter { folder, .. } => Inside { member: Some(folder), ..top }.pack(&target),
    };
    if unpacked {
        return if_free(&target).and(steps).to_string();
    }
    let make_folder = Command::new("x=$(mktemp -d").path(file).suffix(".XXXXXX)");
    let unpack = Command::new(r#"tar -C "$x" -xf"#).path(file);
    let mut clean_up = Command::new(r#"rm -r "$x""#);
    if !matches!(change, Change::Enter { all: false, .. }) {
        clean_up = clean_up.path(file);
    }
    if_free(&target).and(make_folder).and(unpack).and(steps).and(clean_up).to_string()
}
