//! What /proc says about a daemon.

use std::{
    fs, io,
    os::unix::{fs::MetadataExt, net::UnixStream},
    path::{Path, PathBuf},
};

use rustix::net;

use super::Host;
use crate::idmap::Ids;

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

/// Whether two paths lead to the same file.
pub(crate) fn same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

impl Process {
    pub(crate) fn new(host_root: &Path, pid: u32) -> Self {
        Self { pid, folder: host_root.join(format!("proc/{pid}")) }
    }

    pub(crate) fn own() -> Self {
        Self { pid: std::process::id(), folder: "/proc/self".into() }
    }

    /// The process that listens on `socket`, if it is in this pid namespace.
    pub(crate) fn serving(socket: &Path) -> Option<Self> {
        // Not rustix: its type for this cannot hold the pid 0 of a peer in another pid namespace.
        let peer = nix::sys::socket::getsockopt(
            &connect(socket).ok()?,
            nix::sys::socket::sockopt::PeerCredentials,
        )
        .ok()?;
        let process = Self::new(Path::new("/"), peer.pid().try_into().ok().filter(|pid| *pid > 0)?);
        // With socket activation the peer is systemd.
        (process.folder.exists() && process.name() != "systemd").then_some(process)
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read(self.folder.join(file)).ok().map(|bytes| String::from_utf8_lossy(&bytes).into())
    }

    pub(crate) fn arguments(&self) -> Vec<String> {
        // k3s overwrites its command line with a title, padded with spaces and NULs.
        let line = self.read("cmdline").unwrap_or_default();
        line.split('\0').map(str::trim).filter(|word| !word.is_empty()).map(String::from).collect()
    }

    pub(crate) fn name(&self) -> String {
        self.arguments()
            .first()
            .and_then(|program| program.rsplit('/').next())
            .unwrap_or_default()
            .into()
    }

    /// The value of a flag that has any of `names`, written with one dash or two, and with `=` or without.
    pub(crate) fn flag(&self, names: &[&str]) -> Option<String> {
        let arguments = self.arguments();
        arguments.iter().enumerate().rev().find_map(|(index, word)| {
            let flag = word.strip_prefix('-')?.trim_start_matches('-');
            match flag.split_once('=') {
                Some((name, value)) => names.contains(&name).then(|| value.into()),
                None => arguments.get(index + 1).filter(|_| names.contains(&flag)).cloned(),
            }
        })
    }

    /// A flag's value as a path in the process's view.
    pub(crate) fn path_flag(&self, names: &[&str]) -> Option<PathBuf> {
        let value = self.flag(names)?;
        Some(
            self.folder
                .join("cwd")
                .read_link()
                .unwrap_or("/".into())
                .join(value.trim_start_matches("unix://")),
        )
    }

    pub(crate) fn umask(&self) -> Option<u32> {
        let status = self.read("status")?;
        u32::from_str_radix(status.lines().find_map(|line| line.strip_prefix("Umask:"))?.trim(), 8)
            .ok()
    }

    /// Its root directory, if this process may look through it.
    pub(crate) fn view(&self) -> Option<Host> {
        Some(self.folder.join("root")).filter(|root| root.is_dir()).map(Host)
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
        let socket = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, _, _, LISTENING, _, _, inode, path]
                if open.contains(&format!("socket:[{inode}]").into()) =>
            {
                Some(path.into())
            }
            _ => None,
        };
        self.read("net/unix").unwrap_or_default().lines().filter_map(socket).collect()
    }

    /// Its user and group mappings, unless it is in the initial user namespace.
    pub(crate) fn id_maps(&self) -> Option<(Ids, Ids)> {
        let (users, groups) =
            (Ids::parse(&self.read("uid_map")?), Ids::parse(&self.read("gid_map")?));
        (users != Ids::identity() && !users.0.is_empty()).then_some((users, groups))
    }
}
