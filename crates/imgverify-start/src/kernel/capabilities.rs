//! Sets of Linux capabilities.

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
    pub const ALL: Self = Self((1 << NAMES.len()) - 1);
    pub(crate) const CHOWN: u64 = 1;
    pub(crate) const DAC_OVERRIDE: u64 = 1 << 1;
    pub(crate) const DAC_READ_SEARCH: u64 = 1 << 2;
    pub(crate) const FOWNER: u64 = 1 << 3;
    pub(crate) const SETGID: u64 = 1 << 6;
    pub(crate) const SETUID: u64 = 1 << 7;

    /// Whether any of `bits` is in the set.
    pub(crate) fn has(self, bits: u64) -> bool {
        self.0 & bits != 0
    }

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
        let bits = names.into_iter().filter_map(|name| number(name.as_ref()));
        Self(bits.fold(0, |set, bit| set | 1 << bit))
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        (0..NAMES.len()).filter(move |bit| self.has(1 << bit)).map(|bit| NAMES[bit])
    }
}
