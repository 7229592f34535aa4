//! Which snapshot files SELinux keeps from containers.
//!
//! Policies differ in their types, so none is named here. The kernel is asked what the loaded
//! policy allows. Where it cannot be asked, the policy's own list of container types serves.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use imgverify_engine::{
    fs::{
        disk::{self, Folder, Inode},
        host::Host,
        path,
    },
    layer::meta::Kind,
};
use rustix::{fs, io::Errno};

use crate::host::process::Process;

const SELINUXFS: &str = "/sys/fs/selinux";
const SELINUXFS_MAGIC: u32 = 0xF97C_FF8C;

/// What a container does with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Access {
    Search,
    Follow,
    Read,
    Execute,
}

impl Access {
    fn to(inode: &Inode) -> Option<Self> {
        match inode.kind {
            Kind::Directory => Some(Self::Search),
            Kind::Symlink => Some(Self::Follow),
            Kind::File if inode.mode & 0o111 != 0 => Some(Self::Execute),
            Kind::File => Some(Self::Read),
            // restorecon refuses to relabel a whiteout, and nothing opens one.
            _ => None,
        }
    }

    fn class_and_permission(self) -> (&'static str, &'static str) {
        match self {
            Self::Search => ("dir", "search"),
            Self::Follow => ("lnk_file", "read"),
            Self::Read => ("file", "read"),
            Self::Execute => ("file", "execute"),
        }
    }
}

enum Rule {
    /// An overlay reaches its layers with the rights of the runtime that mounted it. A container
    /// with a context of its own must also be able to read the files that it maps.
    LoadedPolicy { runtime: String, container: Option<String> },
    /// The types that are taken to be right.
    Types(Vec<String>),
}

/// The files of one snapshot that share a wrong type.
#[derive(Clone, Debug)]
pub struct Mislabelled {
    pub(crate) selinux_type: String,
    pub(crate) first_path: Vec<u8>,
    pub(crate) count: u64,
}

pub(crate) struct Policy<'a> {
    host: &'a Host,
    rule: Rule,
    /// The types that the policy names for containers' files.
    pub(crate) container_types: Vec<String>,
    answers: HashMap<(String, Access), bool>,
}

pub(super) fn is_enforcing(host: &Host) -> bool {
    host.read(format!("{SELINUXFS}/enforce")).is_some_and(|mode| mode.trim() == "1")
}

impl<'a> Policy<'a> {
    /// The policy for the store at `root`, unless there is no way to learn it. `enable_selinux`
    /// is CRI's setting.
    pub(crate) fn of(
        host: &'a Host,
        daemon: Option<&Process>,
        root: &Path,
        enable_selinux: bool,
    ) -> Option<Self> {
        let contexts = container_contexts(host);
        let mut container_types = Vec::new();
        for key in ["ro_file", "file"] {
            container_types.extend(contexts.get(key).map(|context| type_of(context).to_owned()));
        }
        let rule = if let Some(runtime) = daemon.and_then(Process::selinux_context)
            && allows(host, &runtime, &runtime, Access::Read).is_ok()
        {
            let container = if enable_selinux { contexts.get("process").cloned() } else { None };
            Rule::LoadedPolicy { runtime, container }
        } else if container_types.is_empty() {
            return None;
        } else {
            let mut types = container_types.clone();
            // Containers then run with the runtime's rights, and that can use its own store.
            if !enable_selinux && let Ok(Some(context)) = context_of(&root.join(".")) {
                types.push(type_of(&context).into());
            }
            Rule::Types(types)
        };
        Some(Self { host, rule, container_types, answers: HashMap::new() })
    }

    /// Looks at the label of every file in a snapshot.
    pub(crate) fn mislabelled(&mut self, snapshot: &Folder) -> io::Result<Vec<Mislabelled>> {
        let mut found: Vec<Mislabelled> = Vec::new();
        let mut pending = vec![Vec::new()];
        while let Some(parent) = pending.pop() {
            let directory = snapshot.open(&parent)?;
            let mut names = disk::names(&directory)?;
            if parent.is_empty() {
                names.insert(0, b".".as_slice().into());
            }
            for name in names {
                let Some(inode) = Inode::at(&directory, &name)? else { continue };
                let Some(access) = Access::to(&inode) else { continue };
                let is_top = *name == *b".";
                let path = if is_top { Vec::new() } else { path::join(&parent, &name) };
                if access == Access::Search && !is_top {
                    pending.push(path.clone());
                }
                let Some(context) = context_at(&directory, &name)? else { continue };
                if self.accepts(&context, access)? {
                    continue;
                }
                let selinux_type = type_of(&context).to_owned();
                match found.iter_mut().find(|known| known.selinux_type == selinux_type) {
                    Some(known) => known.count += 1,
                    None => found.push(Mislabelled { selinux_type, first_path: path, count: 1 }),
                }
            }
        }
        Ok(found)
    }

    fn accepts(&mut self, context: &str, access: Access) -> io::Result<bool> {
        let (runtime, container) = match &self.rule {
            Rule::Types(types) => return Ok(types.iter().any(|own| own == type_of(context))),
            Rule::LoadedPolicy { runtime, container } => (runtime, container),
        };
        let question = (context.to_owned(), access);
        if let Some(answer) = self.answers.get(&question) {
            return Ok(*answer);
        }
        let mut answer = allows(self.host, runtime, context, access)?;
        if let Some(container) = container
            && access == Access::Execute
        {
            answer &= allows(self.host, container, context, Access::Read)?;
        }
        self.answers.insert(question, answer);
        Ok(answer)
    }
}

/// The third field of `user:role:type:level`.
fn type_of(context: &str) -> &str {
    context.split(':').nth(2).unwrap_or(context)
}

/// The label of any kind of file, which is neither opened nor followed.
fn context_at(directory: &OwnedFd, name: &[u8]) -> io::Result<Option<String>> {
    let folder = format!("/proc/self/fd/{}", directory.as_raw_fd());
    context_of(&Path::new(&folder).join(OsStr::from_bytes(name)))
}

fn context_of(path: &Path) -> io::Result<Option<String>> {
    let mut buffer = [0; 4096];
    match fs::lgetxattr(path, "security.selinux", &mut buffer[..]) {
        Ok(size) => {
            Ok(Some(String::from_utf8_lossy(&buffer[..size]).trim_end_matches('\0').into()))
        }
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// The `key = "context"` lines that runtimes take their labels from.
fn container_contexts(host: &Host) -> HashMap<String, String> {
    let config = settings(&host.read("/etc/selinux/config").unwrap_or_default());
    let policy = config.get("SELINUXTYPE").map_or("targeted", String::as_str);
    let text = host
        .read("/usr/share/containers/selinux/contexts")
        .or_else(|| host.read(format!("/etc/selinux/{policy}/contexts/lxc_contexts")));
    settings(&text.unwrap_or_default())
}

fn settings(text: &str) -> HashMap<String, String> {
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(key, value)| (key.trim().into(), value.trim().trim_matches('"').into())).collect()
}

/// Whether the loaded policy lets a process of the context `subject` use a file of `object`.
fn allows(host: &Host, subject: &str, object: &str, access: Access) -> io::Result<bool> {
    let (class, permission) = access.class_and_permission();
    let number = |file: &str| {
        let text = host.read(format!("{SELINUXFS}/class/{class}/{file}")).unwrap_or_default();
        text.trim().parse::<u32>().map_err(io::Error::other)
    };
    let class_index = number("index")?;
    let bit = number(&format!("perms/{permission}"))?.wrapping_sub(1) % u32::BITS;
    let reply = match ask(host, &format!("{subject} {object} {class_index}")) {
        // The kernel treats a label that its policy does not know as this one.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            let unlabeled = host.read(format!("{SELINUXFS}/initial_contexts/unlabeled"));
            let unlabeled = unlabeled.ok_or(error)?;
            ask(host, &format!("{subject} {} {class_index}", unlabeled.trim_end_matches('\0')))?
        }
        reply => reply?,
    };
    // The permissions that are allowed come first, and last a flag for a permissive domain.
    let field = |index: usize| u32::from_str_radix(reply.split_whitespace().nth(index)?, 16).ok();
    let allowed = field(0).ok_or(io::ErrorKind::InvalidData)?;
    Ok(allowed >> bit & 1 == 1 || field(5) == Some(1))
}

/// Puts a question to selinuxfs's `access`. The write changes nothing, and is not audited.
fn ask(host: &Host, question: &str) -> io::Result<String> {
    let path = host.find(format!("{SELINUXFS}/access")).ok_or(io::ErrorKind::NotFound)?;
    // The width of this field differs between architectures.
    #[allow(clippy::unnecessary_cast)]
    if fs::statfs(&path)?.f_type as u32 != SELINUXFS_MAGIC {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let mut file = File::options().read(true).write(true).open(path)?;
    file.write_all(question.as_bytes())?;
    let mut reply = String::new();
    file.read_to_string(&mut reply)?;
    Ok(reply)
}
