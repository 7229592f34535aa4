//! Why a run could not take place. Damage is never an error: it is a finding in the report.

use std::{io, path::PathBuf};

use rustix::io::Errno;

use crate::{
    Limit,
    report::repair::{Repair, Unfinished},
};

/// A run could not take place. Each message is one sentence that says what to do.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder that the run needs cannot be read.
    #[error("cannot read {}: {source}; {}", path.display(), advice(source))]
    #[non_exhaustive]
    Read {
        /// The file or folder.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// A repair could not write. The node is no worse than before.
    #[error("cannot write {}: {source}; {}, then run it again", path.display(), advice(source))]
    #[non_exhaustive]
    Write {
        /// The file or folder.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// containerd's socket does not accept a connection.
    #[error("cannot connect to {}: {source}; {}", address.display(), socket_advice(source))]
    #[non_exhaustive]
    Connect {
        /// The socket.
        address: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// containerd accepted the connection, and then gave no answer.
    #[error(
        "timed out after {seconds} s waiting for containerd at {}; restart it, or read its store with --root",
        address.display()
    )]
    #[non_exhaustive]
    Timeout {
        /// The socket.
        address: PathBuf,
        /// How long the call waited.
        seconds: u64,
    },
    /// containerd refused a call.
    #[error(
        "{call} failed at {}: {message}; check that this is a working containerd, or read its store with --root",
        address.display()
    )]
    #[non_exhaustive]
    Daemon {
        /// The socket.
        address: PathBuf,
        /// The gRPC call.
        call: &'static str,
        /// What the daemon or the transport said.
        message: String,
    },
    /// Discovery found neither a daemon nor a store.
    #[error(
        "found no containerd on this host; name its socket with --address, or its store with --root"
    )]
    NoNode,
    /// Discovery found more than one daemon or store.
    #[error("found several containerd instances; choose one: {}", choices.join(", "))]
    #[non_exhaustive]
    SeveralNodes {
        /// For each, the option that selects it.
        choices: Vec<String>,
    },
    /// The folder holds no containerd store.
    #[error(
        "{} is not a containerd root; give the folder that holds io.containerd.content.v1.content",
        path.display()
    )]
    #[non_exhaustive]
    NotARoot {
        /// The folder.
        path: PathBuf,
    },
    /// A namespace, snapshotter or image was asked for that the node does not have.
    #[error("there is no {kind} {name:?} on this node; {}", choices(known))]
    #[non_exhaustive]
    Unknown {
        /// `namespace`, `snapshotter` or `image`.
        kind: &'static str,
        /// The name as it was given.
        name: String,
        /// The names that exist.
        known: Vec<String>,
    },
    /// The input is past a stated limit.
    #[error(
        "{subject} is past the {limit}; no real image comes near it, so check where it came from"
    )]
    #[non_exhaustive]
    Limit {
        /// The limit.
        limit: Limit,
        /// What passed it.
        subject: String,
    },
    /// A list, a checksum file, a Kubernetes manifest or an argument cannot be understood.
    #[error("{place}: {problem}")]
    #[non_exhaustive]
    Input {
        /// The file and line, or the argument.
        place: String,
        /// What is wrong there.
        problem: String,
    },
    /// A rootless daemon's user namespace cannot be entered.
    #[error(
        "cannot enter the user namespace of containerd (pid {pid}): {source}; run as its user or as root"
    )]
    #[non_exhaustive]
    Namespace {
        /// The daemon.
        pid: u32,
        /// The cause.
        source: io::Error,
    },
    /// Another repair holds this node's lock.
    #[error("another repair is running on {}; wait for it to end", root.display())]
    #[non_exhaustive]
    RepairRunning {
        /// The containerd root.
        root: PathBuf,
    },
    /// A source no longer holds the bytes that the plan found in it. Nothing was replaced with them.
    #[error("{origin} changed after the repair was planned; run the repair again")]
    #[non_exhaustive]
    SourceChanged {
        /// The blob or archive.
        origin: String,
    },
    /// A repair failed, or was cancelled, after it had begun to change the node.
    /// [`Error::unfinished`] gives the cause, and what was done.
    #[error(transparent)]
    #[non_exhaustive]
    Unfinished(Box<dyn std::error::Error + Send + Sync>),
    /// The run was stopped through its [`Cancel`](crate::Cancel) handle.
    #[error("cancelled")]
    Cancelled,
    /// A fault in imgverify, or the system refused it a thread.
    #[error("internal fault: {source}; please report it")]
    #[non_exhaustive]
    Internal {
        /// The cause.
        source: io::Error,
    },
}

/// The result of a run.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Wraps a failure to read `path`.
pub fn reading<E: Into<io::Error>>(path: impl Into<PathBuf>) -> impl FnOnce(E) -> Error {
    |source| Error::Read { path: path.into(), source: source.into() }
}

/// Wraps a failure to write `path`.
pub fn writing<E: Into<io::Error>>(path: impl Into<PathBuf>) -> impl FnOnce(E) -> Error {
    |source| Error::Write { path: path.into(), source: source.into() }
}

/// The error for input at `place` that cannot be understood.
pub fn input(place: impl ToString, problem: impl ToString) -> Error {
    Error::Input { place: place.to_string(), problem: problem.to_string() }
}

/// The error for `subject` having passed `limit`.
pub fn past_limit(limit: Limit, subject: impl ToString) -> Error {
    Error::Limit { limit, subject: subject.to_string() }
}

/// The error for a socket that takes no connection.
pub fn connecting(address: impl Into<PathBuf>, source: io::Error) -> Error {
    Error::Connect { address: address.into(), source }
}

/// The error for a daemon that gave no answer.
pub fn timeout(address: impl Into<PathBuf>, seconds: u64) -> Error {
    Error::Timeout { address: address.into(), seconds }
}

/// The error for a call that the daemon refused.
pub fn daemon(
    address: impl Into<PathBuf>,
    call: &'static str,
    message: impl Into<String>,
) -> Error {
    Error::Daemon { address: address.into(), call, message: message.into() }
}

/// The error for a discovery that cannot choose.
pub fn several_nodes(choices: Vec<String>) -> Error {
    Error::SeveralNodes { choices }
}

/// The error for a folder that holds no store.
pub fn not_a_root(path: impl Into<PathBuf>) -> Error {
    Error::NotARoot { path: path.into() }
}

/// The error for a name that the node does not have.
pub fn unknown(kind: &'static str, name: impl Into<String>, known: Vec<String>) -> Error {
    Error::Unknown { kind, name: name.into(), known }
}

/// The error for a user namespace that cannot be entered.
pub fn namespace(pid: u32, source: io::Error) -> Error {
    Error::Namespace { pid, source }
}

/// The error for a store that another repair has locked.
pub fn repair_running(root: impl Into<PathBuf>) -> Error {
    Error::RepairRunning { root: root.into() }
}

/// The error for a source that has lost the planned bytes.
pub fn source_changed(origin: String) -> Error {
    Error::SourceChanged { origin }
}

/// The error for a repair that `cause` stopped after it had `done` something.
pub fn unfinished(cause: Error, done: Repair) -> Error {
    Error::Unfinished(Box::new(Unfinished { cause, done }))
}

fn advice(error: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match error.kind() {
        NotFound | NotADirectory | IsADirectory => "check the path",
        // It is not the kernel that refused, so root would be refused too.
        PermissionDenied if error.raw_os_error().is_none() => "run as the user who owns it",
        PermissionDenied => "run as root, or as the user who owns it",
        StorageFull | QuotaExceeded => "free some space",
        ReadOnlyFilesystem => "mount it writable",
        OutOfMemory => "give imgverify more memory",
        _ if matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE)) => {
            "raise the limit on open files (ulimit -n)"
        }
        _ => "check the file and its disk",
    }
}

fn socket_advice(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied => "run as root, or as the user who runs containerd",
        io::ErrorKind::Unsupported => "build with the grpc feature, or read the store with --root",
        _ => "check --address, start containerd, or read its store with --root",
    }
}

fn choices(known: &[String]) -> String {
    match known {
        [] => "it has none, so check that this is the right containerd".into(),
        _ => format!("choose from: {}", known.join(", ")),
    }
}
