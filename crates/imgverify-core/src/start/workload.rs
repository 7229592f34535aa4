//! The one description of a process to start, whether it comes from an image config, a container
//! record or a Kubernetes manifest.

use crate::image::Process;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The capabilities by number, as in capabilities(7).
const NAMES: [&str; 41] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "DAC_READ_SEARCH",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETGID",
    "SETUID",
    "SETPCAP",
    "LINUX_IMMUTABLE",
    "NET_BIND_SERVICE",
    "NET_BROADCAST",
    "NET_ADMIN",
    "NET_RAW",
    "IPC_LOCK",
    "IPC_OWNER",
    "SYS_MODULE",
    "SYS_RAWIO",
    "SYS_CHROOT",
    "SYS_PTRACE",
    "SYS_PACCT",
    "SYS_ADMIN",
    "SYS_BOOT",
    "SYS_NICE",
    "SYS_RESOURCE",
    "SYS_TIME",
    "SYS_TTY_CONFIG",
    "MKNOD",
    "LEASE",
    "AUDIT_WRITE",
    "AUDIT_CONTROL",
    "SETFCAP",
    "MAC_OVERRIDE",
    "MAC_ADMIN",
    "SYSLOG",
    "WAKE_ALARM",
    "BLOCK_SUSPEND",
    "AUDIT_READ",
    "PERFMON",
    "BPF",
    "CHECKPOINT_RESTORE",
];

/// A set of capabilities, one bit each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities(pub u64);

impl Capabilities {
    /// Every capability.
    pub const ALL: Self = Self((1 << NAMES.len()) - 1);
    pub(super) const DAC_OVERRIDE: u64 = 1 << 1;
    pub(super) const DAC_READ_SEARCH: u64 = 1 << 2;

    /// What CRI and `ctr run` give a container.
    pub fn runtime_default() -> Self {
        Self::named([
            "CHOWN",
            "DAC_OVERRIDE",
            "FSETID",
            "FOWNER",
            "MKNOD",
            "NET_RAW",
            "SETGID",
            "SETUID",
            "SETFCAP",
            "SETPCAP",
            "NET_BIND_SERVICE",
            "SYS_CHROOT",
            "KILL",
            "AUDIT_WRITE",
        ])
    }

    /// The set of `names`, spelled without `CAP_`. Unknown names are ignored, as runc does.
    pub fn named(names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let number = |name: &str| NAMES.iter().position(|known| known.eq_ignore_ascii_case(name));
        Self(
            names
                .into_iter()
                .filter_map(|name| number(name.as_ref()))
                .fold(0, |set, bit| set | 1 << bit),
        )
    }

    pub(super) fn names(self) -> impl Iterator<Item = &'static str> {
        NAMES
            .into_iter()
            .enumerate()
            .filter(move |(bit, _)| self.0 >> bit & 1 == 1)
            .map(|(_, name)| name)
    }
}

/// Who runs the process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum User {
    /// To be looked up in the image.
    Spelled {
        /// `user`, `uid`, `user:group` and so on; empty for root.
        user: String,
        /// More groups, from the pod.
        groups: Vec<u32>,
        /// Whether `/etc/group` adds supplementary groups.
        image_groups: bool,
    },
    /// Already resolved, as in a container's spec.
    Resolved(Identity),
}

/// A user and its groups.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
}

/// Something mounted over the image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// The path in the container.
    pub destination: String,
    /// Whether it starts out empty, like a tmpfs. Any other mount may hold anything.
    pub empty: bool,
}

/// What a pod sets in place of the image's config.
#[derive(Clone, Default)]
pub struct Overrides {
    /// Replaces Entrypoint, and drops Cmd.
    pub command: Vec<String>,
    /// Replaces Cmd.
    pub args: Vec<String>,
    /// `NAME=value` entries that follow the image's.
    pub env: Vec<String>,
    /// Replaces WorkingDir, unless it is empty.
    pub working_dir: String,
}

/// A process to start. Of its arguments and environment it keeps only what decides a start, and
/// it has no `Debug`, so that none of that can reach a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Workload {
    /// The first argument.
    pub command: Option<String>,
    pub(crate) path: String,
    pub(crate) library_path: String,
    pub(crate) working_dir: String,
    /// Who runs it.
    pub user: User,
    /// The effective set while runc looks the command up.
    pub(crate) effective: Capabilities,
    pub(crate) bounding: Capabilities,
    pub(crate) ambient: Capabilities,
    /// Whether setuid bits are ignored.
    pub no_new_privileges: bool,
    /// What is mounted over the image.
    pub mounts: Vec<Mount>,
}

impl Workload {
    /// The process as CRI builds it, with the image's user and the default capabilities.
    pub fn new(image: &Process, pod: &Overrides) -> Self {
        let entrypoint = if image.has_entrypoint() { &image.entrypoint[..] } else { &[] };
        let command =
            pod.command.iter().chain(entrypoint).chain(&pod.args).chain(&image.cmd).next();
        let default_path = [format!("PATH={DEFAULT_PATH}")];
        let env = default_path.iter().chain(&image.env).chain(&pod.env);
        let working_dir =
            [&pod.working_dir, &image.working_dir].into_iter().find(|dir| !dir.is_empty());
        let user =
            User::Spelled { user: image.user.clone(), groups: Vec::new(), image_groups: true };
        let mut workload =
            Self::bare(command.cloned(), env, working_dir.map_or("/", String::as_str), user);
        workload.mounts = ["/proc", "/dev", "/sys"]
            .map(|path| Mount { destination: path.into(), empty: false })
            .into();
        workload.with_capabilities(Capabilities::runtime_default())
    }

    /// A process with no capabilities and no mounts.
    pub(crate) fn bare<'a>(
        command: Option<String>,
        env: impl DoubleEndedIterator<Item = &'a String> + Clone,
        working_dir: &str,
        user: User,
    ) -> Self {
        // The last entry wins, and one with no `=` unsets the name.
        let value = |name: &str| {
            let mut entries =
                env.clone().rev().map(|entry| entry.split_once('=').unwrap_or((entry, "")));
            entries.find(|(key, _)| *key == name).map_or("", |(_, value)| value).to_owned()
        };
        let none = Capabilities::default();
        Self {
            command,
            path: value("PATH"),
            library_path: value("LD_LIBRARY_PATH"),
            working_dir: working_dir.into(),
            user,
            effective: none,
            bounding: none,
            ambient: none,
            no_new_privileges: false,
            mounts: Vec::new(),
        }
    }

    /// Replaces the effective and bounding sets.
    #[must_use]
    pub fn with_capabilities(self, set: Capabilities) -> Self {
        Self { effective: set, bounding: set, ..self }
    }
}
