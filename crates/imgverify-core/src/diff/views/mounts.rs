//! Makes the mounts that containerd gives for a view, in a mount namespace of one thread's own.
//!
//! From containerd 2.2 a view can be several mounts: erofs gives one for each layer, and then an
//! overlay whose options name those by position.

use std::{
    ffi::CString,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::{
    fs::{self, Mode, OFlags},
    io::Errno,
    mount::{self, MountFlags, MountPropagationFlags},
    thread::UnshareFlags,
};

use crate::containerd::api::Mount;

/// A folder that every Linux has, and that neither holds a store nor is needed to mount one.
const MOUNT_POINTS: &str = "/sys/fs";

/// Turns the daemon's paths into this process's.
pub(super) type Reach<'a> = &'a (dyn Fn(&Path) -> Option<PathBuf> + Sync);

/// Makes `mounts` in order, and opens the last. The calling thread must end afterwards.
///
/// An error of the kind `Unsupported` says that this kernel or this program cannot make them.
pub(super) fn mount_privately(mounts: &[Mount], reach: Reach<'_>) -> io::Result<OwnedFd> {
    #[allow(unsafe_code)]
    // SAFETY: the call is unsafe only for `FILES`, which would hide descriptors from other threads.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount::mount("tmpfs", MOUNT_POINTS, "tmpfs", MountFlags::empty(), c"mode=700")?;

    let mut targets = Vec::new();
    for given in mounts {
        let target = format!("{MOUNT_POINTS}/{}", targets.len());
        fs::mkdir(&target, Mode::RWXU)?;
        make(&resolve(given, &targets, reach)?, &target)?;
        targets.push(target);
    }
    let top = targets.last().ok_or_else(|| unsupported("it has no mounts".into()))?;
    Ok(fs::open(top, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

fn unsupported(reason: String) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, reason)
}

/// The mount as the kernel takes it. `earlier` holds the targets of those before it.
fn resolve(given: &Mount, earlier: &[String], reach: Reach<'_>) -> io::Result<Mount> {
    // `format/` asks for templates to be filled in. `mkdir/` serves only writable snapshots.
    let kind = given.kind.trim_start_matches("format/").trim_start_matches("mkdir/");
    if kind.contains('/') {
        return Err(unsupported(format!("imgverify cannot make a mount of the type {kind}")));
    }
    let locate = |path: &str| {
        if path.contains("{{") {
            return fill_in(path, earlier)
                .ok_or_else(|| unsupported(format!("imgverify cannot fill in {path}")));
        }
        let found = if path.starts_with('/') { reach(Path::new(path)) } else { None };
        Ok(found.map_or(path.into(), |found| found.display().to_string()))
    };
    let mut options = Vec::new();
    for option in &given.options {
        match option.split_once('=') {
            Some((name @ ("lowerdir" | "device"), paths)) => {
                let paths: Vec<_> = paths.split(':').map(locate).collect::<io::Result<_>>()?;
                options.push(format!("{name}={}", paths.join(":")));
            }
            // These are for containerd's mount manager.
            _ if option.starts_with("X-containerd.") => {}
            _ => options.push(option.clone()),
        }
    }
    Ok(Mount { kind: kind.into(), source: locate(&given.source)?, options })
}

/// Fills in a path that starts with `{{ mount N }}` or `{{ overlay FIRST LAST }}`.
fn fill_in(path: &str, earlier: &[String]) -> Option<String> {
    let (template, rest) = path.strip_prefix("{{")?.split_once("}}")?;
    let words: Vec<_> = template.split_whitespace().collect();
    let targets = match words[..] {
        ["mount", index] => earlier.get(index.parse::<usize>().ok()?)?.clone(),
        ["overlay", first, last] => {
            earlier.get(first.parse().ok()?..=last.parse().ok()?)?.join(":")
        }
        _ => return None,
    };
    Some(targets + rest)
}

fn make(wanted: &Mount, target: &str) -> io::Result<()> {
    let has = |name: &str| wanted.options.iter().any(|option| option == name);
    if wanted.kind == "bind" || has("bind") || has("rbind") {
        return Ok(mount::mount_bind(&wanted.source, target)?);
    }
    let mut data: Vec<_> = wanted.options.iter().map(String::as_str).collect();
    data.retain(|option| !["ro", "rw", "loop"].contains(option));
    // An erofs that spans several files cannot have just one of them on a loop device.
    let spans_files = data.iter().any(|option| option.starts_with("device="));
    if has("loop") && !spans_files {
        return mount_loop(wanted, &data.join(","), target);
    }
    let flags = MountFlags::RDONLY | MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOSUID;
    let data = CString::new(data.join(","))?;
    match mount::mount(&wanted.source, target, &wanted.kind, flags, &*data) {
        Err(Errno::NODEV | Errno::NOTBLK) => {
            Err(unsupported(format!("this kernel cannot mount this {}", wanted.kind)))
        }
        mounted => Ok(mounted?),
    }
}

/// mount(8) sets up a loop device that frees itself. As a child it shares this thread's namespace.
fn mount_loop(wanted: &Mount, data: &str, target: &str) -> io::Result<()> {
    let options = format!("ro,loop,nodev,noexec,nosuid,{data}");
    let mut command = Command::new("mount");
    command.args(["-n", "-t", &wanted.kind, "-o", &options, "--", &wanted.source, target]);
    let output = command.stdin(Stdio::null()).output()?;
    if output.status.success() {
        return Ok(());
    }
    let message = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(message.lines().next().unwrap_or_default().to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A mount as one line: its type, its source and its options.
    fn resolved(line: &str) -> Result<String, io::ErrorKind> {
        let mut fields = line.split('|').map(String::from);
        let (kind, source) = (fields.next().unwrap(), fields.next().unwrap());
        let given = Mount { kind, source, options: fields.collect() };
        let earlier = ["/0", "/1", "/2"].map(String::from);
        let reach = |path: &Path| Some(format!("/host{}", path.display()).into());
        let mount = resolve(&given, &earlier, &reach).map_err(|error| error.kind())?;
        Ok(format!("{}|{}|{}", mount.kind, mount.source, mount.options.join("|")))
    }

    #[test]
    fn the_mounts_of_each_containerd_are_resolved() {
        for (given, expected) in [
            ("overlay|overlay|lowerdir=/a:/b", "overlay|overlay|lowerdir=/host/a:/host/b"),
            ("erofs|/l|loop|X-containerd.dmverity=auto", "erofs|/host/l|loop"),
            ("erofs|/meta|device=/l", "erofs|/host/meta|device=/host/l"),
            ("format/bind|{{ mount 1 }}|rbind", "bind|/1|rbind"),
            (
                "format/mkdir/overlay|overlay|lowerdir={{ overlay 0 2 }}|index=off",
                "overlay|overlay|lowerdir=/0:/1:/2|index=off",
            ),
        ] {
            assert_eq!(resolved(given).as_deref(), Ok(expected));
        }
        for given in ["mkfs/ext4|/disk", "format/bind|{{ mount 3 }}", "format/bind|{{ source 0 }}"]
        {
            assert_eq!(resolved(given), Err(io::ErrorKind::Unsupported), "{given}");
        }
    }
}
