//! What a file is, apart from its bytes.

use std::fmt;

/// The xattr that holds file capabilities.
pub const CAPABILITY: &[u8] = b"security.capability";
pub const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
pub const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

/// The type of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Symlink,
    CharDevice,
    BlockDevice,
    Fifo,
    Socket,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::File => "regular file",
            Self::Directory => "directory",
            Self::Symlink => "symbolic link",
            Self::CharDevice => "character device",
            Self::BlockDevice => "block device",
            Self::Fifo => "FIFO",
            Self::Socket => "socket",
        })
    }
}

/// Mode, owner and xattrs, as a container sees them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Meta {
    /// Permission bits, with setuid, setgid and sticky.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Sorted by name.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// What containerd gives a directory that the tar does not list.
pub static IMPLICIT_DIRECTORY: Meta = Meta { mode: 0o755, uid: 0, gid: 0, xattrs: Vec::new() };

impl Meta {
    pub fn xattr(&self, name: &[u8]) -> Option<&[u8]> {
        self.xattrs.iter().find(|(own, _)| own == name).map(|(_, value)| &value[..])
    }
}

/// Whether an xattr belongs to the image. The others belong to the host's security modules or
/// to an overlay, or containerd and Linux do not store them.
pub fn is_image_xattr(name: &[u8]) -> bool {
    const OVERLAYS: [&[u8]; 3] = [b"user.overlay.", b"user.fuseoverlayfs.", b"user.containers."];
    [CAPABILITY, ACCESS_ACL, DEFAULT_ACL].contains(&name)
        || (name.starts_with(b"user.") && !OVERLAYS.iter().any(|prefix| name.starts_with(prefix)))
}

/// Whether an xattr on disk is held against the layer: the image's own, and those that send
/// overlayfs to another file, which no unpacking writes.
pub fn is_compared_xattr(name: &[u8]) -> bool {
    is_image_xattr(name)
        || matches!(name, b"trusted.overlay.redirect" | b"trusted.overlay.metacopy")
}

/// One entry of a POSIX ACL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AclEntry {
    pub tag: u16,
    pub permissions: u32,
    pub id: u32,
}

impl AclEntry {
    pub const OWNER: u16 = 1;
    pub const USER: u16 = 2;
    pub const OWNING_GROUP: u16 = 4;
    pub const GROUP: u16 = 8;
    pub const MASK: u16 = 16;
    pub const OTHER: u16 = 32;

    /// The entries in the value of an ACL xattr.
    pub fn all(value: &[u8]) -> impl Iterator<Item = Self> + Clone {
        let entries = value.get(4..).unwrap_or_default().as_chunks().0.iter();
        entries.map(|&[t0, t1, permissions, _, i0, i1, i2, i3]| Self {
            tag: u16::from_le_bytes([t0, t1]),
            permissions: u32::from(permissions & 7),
            id: u32::from_le_bytes([i0, i1, i2, i3]),
        })
    }
}

/// The value of a `security.capability` xattr.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileCapabilities {
    pub effective: bool,
    pub permitted: u64,
    inheritable: u64,
    /// They only count in a user namespace whose root is this id.
    pub root: u32,
}

impl FileCapabilities {
    pub fn parse(value: &[u8]) -> Option<Self> {
        let words = value.as_chunks().0;
        let word = |index: usize| words.get(index).copied().map(u32::from_le_bytes);
        let set =
            |low: usize| Some(u64::from(word(low)?) | u64::from(word(low + 2).unwrap_or(0)) << 32);
        Some(Self {
            effective: word(0)? & 1 != 0,
            permitted: set(1)?,
            inheritable: set(2)?,
            root: word(5).unwrap_or(0),
        })
    }

    /// Version 2 for the initial namespace, and version 3 for any other.
    pub fn encode(self) -> Vec<u8> {
        let version: u32 = if self.root == 0 { 2 } else { 3 };
        let words = [
            version << 24 | u32::from(self.effective),
            self.permitted as u32,
            self.inheritable as u32,
            (self.permitted >> 32) as u32,
            (self.inheritable >> 32) as u32,
            self.root,
        ];
        words[..3 + version as usize].iter().flat_map(|word| word.to_le_bytes()).collect()
    }
}
