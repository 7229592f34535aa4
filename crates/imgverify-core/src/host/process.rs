//! What /proc says about a daemon.

use std::{
    fs, io,
    os::unix::{fs::MetadataExt, net::UnixStream},
    path::{Path, PathBuf},
};

use imgverify_engine::fs::{host::Host, idmap::Ids};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::net;

use super::unit::Variables;

#[derive(Clone, Debug)]
pub(crate) struct Process {
    pub(crate) pid: u32,
    /// Its folder in some /proc.
    pub(crate) folder: PathBuf,
}

/// Connects to a socket without waiting: a hung daemon's backlog can be full.
pub(crate) fn connect(socket: &Path) -> io::Result<UnixStream> {
    let flags = net::SocketFlags::NONBLOCK | net::SocketFlags::CLOEXEC;
    let stream = net::socket_with(net::AddressFamily::UNIX, net::SocketType::STREAM, flags, None)?;
    net::connect(&stream, &net::SocketAddrUnix::new(socket)?)?;
    Ok(stream.into())
}

/// The user whose process listens on `socket`.
pub(crate) fn listening_user(socket: &Path) -> Option<u32> {
    Some(getsockopt(&connect(socket).ok()?, PeerCredentials).ok()?.uid())
}

/// Whether two paths lead to the same file.
pub fn same_file(one: &Path, other: &Path) -> bool {
    match (one.metadata(), other.metadata()) {
        (Ok(one), Ok(other)) => one.dev() == other.dev() && one.ino() == other.ino(),
        _ => false,
    }
}

/// The last value of a flag that has any of `names`.
pub(crate) fn flag(arguments: &[String], names: &[&str]) -> Option<String> {
    flags(arguments, names).pop()
}

/// The values of a flag that has any of `names`, written with one dash or two, and with `=` or
/// without.
pub(crate) fn flags(arguments: &[String], names: &[&str]) -> Vec<String> {
    let mut values = Vec::new();
    for (index, word) in arguments.iter().enumerate() {
        let Some(flag) = word.strip_prefix('-') else { continue };
        let flag = flag.trim_start_matches('-');
        match flag.split_once('=') {
            Some((name, value)) if names.contains(&name) => values.push(value.into()),
            None if names.contains(&flag) => values.extend(arguments.get(index + 1).cloned()),
            _ => {}
        }
    }
    values
}

impl Process {
    /// Every process in the /proc of `host`.
    pub(crate) fn all(host: &Host) -> impl Iterator<Item = Self> {
        let pid = |path: PathBuf| path.file_name()?.to_str()?.parse().ok();
        host.list("/proc").into_iter().filter_map(pid).map(|pid| Self::new(&host.0, pid))
    }

    pub(crate) fn new(host_root: &Path, pid: u32) -> Self {
        Self { pid, folder: host_root.join(format!("proc/{pid}")) }
    }

    pub(crate) fn own() -> Self {
        Self { pid: std::process::id(), folder: "/proc/self".into() }
    }

    /// The process that listens on `socket`, if it is in this pid namespace.
    pub(crate) fn serving(socket: &Path) -> Option<Self> {
        // Not rustix: its type for this cannot hold the pid 0 of a peer in another pid namespace.
        let peer = getsockopt(&connect(socket).ok()?, PeerCredentials).ok()?;
        let process = Self::new(Path::new("/"), peer.pid().try_into().ok()?);
        // With socket activation the peer is systemd.
        if process.pid == 0 || !process.folder.exists() || process.name() == "systemd" {
            return None;
        }
        Some(process)
    }

    fn read(&self, file: &str) -> Option<String> {
        let bytes = fs::read(self.folder.join(file)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into())
    }

    fn status(&self, field: &str) -> Option<String> {
        let status = self.read("status")?;
        Some(status.lines().find_map(|line| line.strip_prefix(field))?.trim().into())
    }

    pub(crate) fn parent(&self) -> Option<Self> {
        let pid: u32 = self.status("PPid:")?.parse().ok()?;
        Some(Self { pid, folder: self.folder.with_file_name(pid.to_string()) })
    }

    pub(crate) fn arguments(&self) -> Vec<String> {
        // k3s overwrites its command line with a title, padded with spaces and NULs.
        let line = self.read("cmdline").unwrap_or_default();
        line.split('\0').map(str::trim).filter(|word| !word.is_empty()).map(String::from).collect()
    }

    /// Its variables, if this process may trace it. A pod may not.
    pub(crate) fn environment(&self) -> Option<Variables> {
        let text = self.read("environ").filter(|text| !text.is_empty())?;
        let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
        Some(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    pub(crate) fn name(&self) -> String {
        let program = self.arguments().into_iter().next().unwrap_or_default();
        program.rsplit('/').next().unwrap_or_default().into()
    }

    /// A flag's value as a path in the process's view.
    pub(crate) fn path_flag(&self, names: &[&str]) -> Option<PathBuf> {
        let value = flag(&self.arguments(), names)?;
        let working_directory = self.folder.join("cwd").read_link().unwrap_or("/".into());
        Some(working_directory.join(value.trim_start_matches("unix://")))
    }

    /// The systemd service that it runs in, without `.service`.
    pub(crate) fn unit(&self) -> Option<String> {
        let groups = self.read("cgroup")?;
        let mut names = groups.lines().flat_map(|line| line.split('/'));
        Some(names.rfind(|name| name.ends_with(".service"))?.trim_end_matches(".service").into())
    }

    pub(crate) fn umask(&self) -> Option<u32> {
        u32::from_str_radix(&self.status("Umask:")?, 8).ok()
    }

    pub(crate) fn selinux_context(&self) -> Option<String> {
        Some(self.read("attr/current")?.trim_end_matches(['\0', '\n']).into())
    }

    /// Whether it has a pid namespace and a root directory of its own, like a node of kind or k3d.
    /// Rootless k3s has only the first.
    pub(crate) fn is_in_container(&self, host: &Host) -> bool {
        let pids = self.status("NSpid:").unwrap_or_default();
        pids.split_whitespace().count() > 1 && !same_file(&self.folder.join("root"), &host.0)
    }

    /// Its root directory, if this process may look through it.
    pub(crate) fn view(&self) -> Option<Host> {
        let root = self.folder.join("root");
        root.is_dir().then_some(Host(root))
    }

    /// What it has open, as it names those files.
    pub(crate) fn open_files(&self) -> impl Iterator<Item = PathBuf> {
        let descriptors = self.folder.join("fd").read_dir().into_iter().flatten().flatten();
        descriptors.filter_map(|entry| entry.path().read_link().ok())
    }

    /// The paths of the Unix sockets that it listens on.
    pub(crate) fn listening(&self) -> Vec<PathBuf> {
        const LISTENING: &str = "00010000";
        let open: Vec<_> = self.open_files().collect();
        let mut paths = Vec::new();
        for line in self.read("net/unix").unwrap_or_default().lines() {
            let fields: Vec<_> = line.split_whitespace().collect();
            if let [_, _, _, LISTENING, _, _, inode, path] = fields[..]
                && open.contains(&format!("socket:[{inode}]").into())
            {
                paths.push(path.into());
            }
        }
        paths
    }

    /// Its user and group mappings, unless it is in the initial user namespace.
    pub(crate) fn id_maps(&self) -> Option<(Ids, Ids)> {
        let users = Ids::parse(&self.read("uid_map")?);
        if users == Ids::identity() || users.0.is_empty() {
            return None;
        }
        Some((users, Ids::parse(&self.read("gid_map")?)))
    }
}
