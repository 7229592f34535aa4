//! The kernel's permission check.

use imgverify_engine::{
    fs::idmap::UNKNOWN_ID,
    layer::meta::{ACCESS_ACL, AclEntry, Kind},
    rootfs::view::Stat,
};

use super::capabilities::Capabilities;
use crate::workload::Identity;

pub(crate) const READ: u32 = 4;
pub(crate) const WRITE: u32 = 2;
pub(crate) const EXECUTE: u32 = 1;

/// The credentials that a permission check looks at.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Credentials {
    pub(crate) identity: Identity,
    pub(crate) capabilities: Capabilities,
    /// In a user namespace, capabilities do not apply to a file with a higher owner or group.
    pub(crate) highest_id: Option<u32>,
}

impl Credentials {
    /// Some user who may do anything.
    pub(crate) fn unknown() -> Self {
        let identity = Identity { uid: UNKNOWN_ID, gid: UNKNOWN_ID, groups: Vec::new() };
        Self { identity, capabilities: Capabilities::ALL, highest_id: None }
    }

    pub(crate) fn is_known(&self) -> bool {
        self.identity.uid != UNKNOWN_ID
    }

    pub(crate) fn may(&self, access: u32, file: &Stat) -> bool {
        self.overrides(access, file) || self.identity.permissions(file) & access != 0
    }

    /// Whether it can write to `file`, or give itself the right to.
    pub(crate) fn may_change(&self, file: &Stat) -> bool {
        let owns = [self.identity.uid, UNKNOWN_ID].contains(&file.meta.uid);
        owns || (file.kind != Kind::Symlink && self.may(WRITE, file))
    }

    fn overrides(&self, access: u32, file: &Stat) -> bool {
        let owner = file.meta.uid.max(file.meta.gid);
        if owner != UNKNOWN_ID && self.highest_id.is_some_and(|highest| owner > highest) {
            return false;
        }
        if access == WRITE {
            self.capabilities.has(Capabilities::DAC_OVERRIDE)
        } else if access == EXECUTE && file.kind != Kind::Directory {
            self.capabilities.has(Capabilities::DAC_OVERRIDE) && file.meta.mode & 0o111 != 0
        } else {
            self.capabilities.has(Capabilities::DAC_OVERRIDE | Capabilities::DAC_READ_SEARCH)
        }
    }
}

impl Identity {
    /// Whether it can enter `directory` with no capability.
    pub fn may_enter(&self, directory: &Stat) -> bool {
        self.permissions(directory) & EXECUTE != 0
    }

    fn is_member(&self, gid: u32) -> bool {
        self.gid == gid || self.groups.contains(&gid)
    }

    fn permissions(&self, file: &Stat) -> u32 {
        let meta = &file.meta;
        let (owner, group, other) = (meta.mode >> 6 & 7, meta.mode >> 3 & 7, meta.mode & 7);
        if meta.uid == UNKNOWN_ID {
            return owner | group | other;
        } else if meta.uid == self.uid {
            return owner;
        } else if meta.gid == UNKNOWN_ID {
            return owner | group | other;
        }
        match meta.xattr(ACCESS_ACL) {
            // With an ACL the group bits are its mask, and the kernel skips an ACL whose mask is empty.
            Some(acl) if group != 0 => match self.granted_by(acl, meta.gid) {
                Some(granted) => granted & group,
                None => other,
            },
            _ if self.is_member(meta.gid) => group,
            _ => other,
        }
    }

    /// What the entries of `acl` for this user or its groups grant, before the mask.
    fn granted_by(&self, acl: &[u8], owning_group: u32) -> Option<u32> {
        let has_mask = AclEntry::all(acl).any(|entry| entry.tag == AclEntry::MASK);
        let mut granted = None;
        for entry in AclEntry::all(acl) {
            let permissions = match entry.tag {
                AclEntry::USER if entry.id == self.uid => return Some(entry.permissions),
                AclEntry::GROUP if self.is_member(entry.id) => entry.permissions,
                AclEntry::OWNING_GROUP if self.is_member(owning_group) => {
                    if has_mask {
                        entry.permissions
                    } else {
                        7
                    }
                }
                _ => continue,
            };
            granted = Some(granted.unwrap_or(0) | permissions);
        }
        granted
    }
}
