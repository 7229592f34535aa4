//! Writes the files that a user asks for. Each gets its name in one step, once it is whole.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::Path,
};

/// The mode of a file that only its owner may read.
pub const PRIVATE: u32 = 0o600;
/// The mode that a shell gives a new file, less the umask.
const NEW_FILE: u32 = 0o666;

/// Whether `path` must be written in place. A rename would replace /dev/null itself.
pub fn is_special(path: &Path) -> bool {
    let is_device = path.starts_with("/dev") && !path.starts_with("/dev/shm");
    is_device || path.metadata().is_ok_and(|old| !old.is_file())
}

/// Makes a file in the folder of `path`. It is removed unless it is put in place.
pub fn beside(path: &Path, mode: u32) -> io::Result<tempfile::NamedTempFile> {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    tempfile::Builder::new()
        .prefix(".imgverify-")
        .suffix(".tmp")
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(folder)
}

/// Gives `file` the owner, group and mode of `old`, as far as this user may.
fn inherit(file: &File, old: &Metadata) -> io::Result<()> {
    let mut mode = old.mode() & 0o777;
    if fchown(file, None, Some(old.gid())).is_err() {
        // The rights of the old group must not pass to another.
        mode &= !0o070 | (mode & 0o007) << 3;
    }
    file.set_permissions(Permissions::from_mode(mode))?;
    // Only root may give a file away. For others it stays their own.
    let _ = fchown(file, Some(old.uid()), None);
    Ok(())
}

/// Replaces a file in one step, and keeps who may read it. A new file obeys the umask.
///
/// # Errors
/// If the file, or a new one beside it, cannot be written.
pub fn replace(path: &Path, contents: &str) -> io::Result<()> {
    if is_special(path) {
        return fs::write(path, contents);
    }
    let mut file = beside(path, if path.exists() { PRIVATE } else { NEW_FILE })?;
    file.write_all(contents.as_bytes())?;
    put_in_place(file, path)
}

/// Tries the first step of [`replace`], and leaves nothing behind.
///
/// # Errors
/// If no file can be made beside `path`.
pub fn check_writable(path: &Path) -> io::Result<()> {
    if is_special(path) { Ok(()) } else { beside(path, PRIVATE).map(drop) }
}

/// Gives a file from [`beside`] its name, and the rights of the file that it replaces.
pub fn put_in_place(file: tempfile::NamedTempFile, path: &Path) -> io::Result<()> {
    if let Ok(old) = path.metadata() {
        inherit(file.as_file(), &old)?;
    }
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|error| error.error)
}
