//! The kernel's permission check.

use super::{Capabilities, Identity};
use crate::{
    layer::meta::{ACCESS_ACL, AclEntry, Kind},
    rootfs::view::Stat,
};

pub(super) const READ: u32 = 4;
pub(super) const EXECUTE: u32 = 1;

/// An owner on disk that cannot be told in the container's terms. It is given the benefit of the doubt.
pub(crate) const UNKNOWN_ID: u32 = u32::MAX;

/// The credentials that a permission check looks at.
#[derive(Clone, Debug, Default)]
pub(super) struct Credentials {
    pub(super) identity: Identity,
    pub(super) capabilities: Capabilities,
}

impl Credentials {
    pub(super) fn may(&self, access: u32, file: &Stat) -> bool {
        let has = |capability| self.capabilities.0 & capability != 0;
        let executes = access == EXECUTE && file.kind != Kind::Directory;
        let overridden = match executes {
            true => has(Capabilities::DAC_OVERRIDE) && file.meta.mode & 0o111 != 0,
            false => has(Capabilities::DAC_OVERRIDE | Capabilities::DAC_READ_SEARCH),
        };
        overridden || self.identity.permissions(file) & access != 0
    }
}

impl Identity {
    /// Whether it can enter `directory` with no capability.
    pub(crate) fn may_enter(&self, directory: &Stat) -> bool {
        self.permissions(directory) & EXECUTE != 0
    }

    fn permissions(&self, file: &Stat) -> u32 {
        let meta = &file.meta;
        let (owner, group, other) = (meta.mode >> 6 & 7, meta.mode >> 3 & 7, meta.mode & 7);
        let member = |gid| self.gid == gid || self.groups.contains(&gid);
        if meta.uid == self.uid {
            return owner;
        } else if meta.uid == UNKNOWN_ID || meta.gid == UNKNOWN_ID {
            return owner | group | other;
        }
        // With an ACL the group bits are its mask, and the kernel skips an ACL whose mask is empty.
        let Some(acl) = meta.xattr(ACCESS_ACL).filter(|_| group != 0).map(AclEntry::all) else {
            return if member(meta.gid) { group } else { other };
        };
        if let Some(entry) =
            acl.clone().find(|entry| entry.tag == AclEntry::USER && entry.id == self.uid)
        {
            return entry.permissions & group;
        }
        let masked = acl.clone().any(|entry| entry.tag == AclEntry::MASK);
        let granted = acl.filter_map(|entry| match entry.tag {
            AclEntry::OWNING_GROUP if member(meta.gid) => {
                Some(if masked { entry.permissions } else { group })
            }
            AclEntry::GROUP if member(entry.id) => Some(entry.permissions),
            _ => None,
        });
        granted.reduce(|all, more| all | more).map_or(other, |granted| granted & group)
    }
}
