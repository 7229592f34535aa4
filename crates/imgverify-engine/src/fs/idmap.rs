//! The id mapping of a rootless daemon's user namespace.

use crate::{
    fs::disk::{Inode, Xattrs},
    layer::{
        Listing,
        meta::{self, ACCESS_ACL, AclEntry, CAPABILITY, DEFAULT_ACL, FileCapabilities, Meta},
    },
    oci::image::{Layer, Problem},
};

/// An id that cannot be told in the container's terms. It is given the benefit of the doubt.
pub const UNKNOWN_ID: u32 = u32::MAX;

/// One line of `uid_map` or `gid_map`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub inside: u32,
    pub outside: u32,
    pub count: u32,
}

/// The mapping of user ids, or of group ids.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ids(pub Vec<Extent>);

impl Ids {
    pub fn identity() -> Self {
        Self(vec![Extent { inside: 0, outside: 0, count: u32::MAX }])
    }

    pub fn parse(text: &str) -> Self {
        let extent = |line: &str| {
            let mut numbers = line.split_whitespace().map(|word| word.parse().ok());
            Some(Extent {
                inside: numbers.next()??,
                outside: numbers.next()??,
                count: numbers.next()??,
            })
        };
        Self(text.lines().filter_map(extent).collect())
    }

    /// The same ids as they look from inside the namespace.
    pub fn seen_from_inside(&self) -> Self {
        Self(self.0.iter().map(|extent| Extent { outside: extent.inside, ..*extent }).collect())
    }

    pub fn outward(&self, id: u32) -> Option<u32> {
        self.0.iter().find_map(|extent| shift(id, extent.inside, extent.outside, extent.count))
    }

    pub(crate) fn inward(&self, id: u32) -> Option<u32> {
        self.0.iter().find_map(|extent| shift(id, extent.outside, extent.inside, extent.count))
    }
}

fn shift(id: u32, from: u32, to: u32, count: u32) -> Option<u32> {
    id.checked_sub(from).filter(|offset| *offset < count)?.checked_add(to)
}

/// A user and a group, of which a namespace lacks one or both.
#[derive(Clone, Copy, Debug)]
pub struct Unmapped {
    pub uid: u32,
    pub gid: u32,
    /// How many ids the namespace has besides root's.
    pub subordinate_ids: u64,
}

/// How the ids of an image appear to this process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdMap {
    pub users: Ids,
    pub groups: Ids,
    /// Whether the extents are all that there is. Those worked out from a disk are not.
    pub complete: bool,
}

impl IdMap {
    pub fn identity() -> Self {
        Self { users: Ids::identity(), groups: Ids::identity(), complete: true }
    }

    /// A namespace with root and `count` subordinate ids.
    pub fn with_subordinate_ids(count: u32) -> Self {
        let ids = Ids(vec![Extent { inside: 0, outside: 0, count: count.saturating_add(1) }]);
        Self { users: ids.clone(), groups: ids, complete: true }
    }

    /// A file's metadata as the container sees it.
    pub fn inward(&self, inode: &Inode, xattrs: &Xattrs) -> Meta {
        let inward = |ids: &Ids, id| ids.inward(id).unwrap_or(UNKNOWN_ID);
        let translate = |ids: &Ids, id| Some(inward(ids, id));
        let own = xattrs
            .iter()
            .filter(|(name, value)| meta::is_compared_xattr(name) && !value.is_empty());
        let xattrs = own
            .filter_map(|(name, value)| {
                Some((name.clone(), self.translate_xattr(name, value, false, translate)?))
            })
            .collect();
        let (uid, gid) = (inward(&self.users, inode.uid), inward(&self.groups, inode.gid));
        Meta { mode: inode.mode, uid, gid, xattrs }
    }

    /// An image's metadata as this process must write it, if its ids are mapped.
    pub fn outward(&self, meta: &Meta) -> Option<Meta> {
        let xattrs = meta.xattrs.iter().map(|(name, value)| {
            Some((name.clone(), self.translate_xattr(name, value, true, Ids::outward)?))
        });
        Some(Meta {
            mode: meta.mode,
            uid: self.users.outward(meta.uid)?,
            gid: self.groups.outward(meta.gid)?,
            xattrs: xattrs.collect::<Option<_>>()?,
        })
    }

    /// File capabilities and ACLs hold ids too.
    fn translate_xattr(
        &self,
        name: &[u8],
        value: &[u8],
        outward: bool,
        translate: impl Fn(&Ids, u32) -> Option<u32>,
    ) -> Option<Vec<u8>> {
        let mut value = value.to_vec();
        if name == CAPABILITY
            && let Some(mut set) = FileCapabilities::parse(&value)
        {
            // On disk, root 0 means that they hold in every namespace.
            set.root =
                if set.root == 0 && !outward { 0 } else { translate(&self.users, set.root)? };
            value = set.encode();
        } else if name == ACCESS_ACL || name == DEFAULT_ACL {
            let entries: Vec<_> = AclEntry::all(&value).collect();
            for (entry, bytes) in entries.iter().zip(value.get_mut(4..)?.chunks_exact_mut(8)) {
                let id = match entry.tag {
                    AclEntry::USER => translate(&self.users, entry.id)?,
                    AclEntry::GROUP => translate(&self.groups, entry.id)?,
                    _ => entry.id,
                };
                bytes[4..].copy_from_slice(&id.to_le_bytes());
            }
        }
        Some(value)
    }

    /// The problem, if `layer` has an owner that the namespace cannot hold.
    pub fn check_layer(&self, layer: &Layer, listing: &Listing) -> Option<Problem> {
        let owned = listing.entries().filter(|(_, entry)| entry.is_owned());
        let (entry, owner) = owned
            .filter_map(|(_, entry)| {
                Some((entry, self.check_user(entry.meta.uid, entry.meta.gid)?))
            })
            .max_by_key(|(_, owner)| owner.uid.max(owner.gid))?;
        Some(Problem::UnmappedOwner { diff_id: layer.diff_id, path: entry.path(), owner })
    }

    /// The problem, if the namespace cannot hold `uid` and `gid`.
    pub fn check_user(&self, uid: u32, gid: u32) -> Option<Unmapped> {
        let is_mapped = self.users.outward(uid).is_some() && self.groups.outward(gid).is_some();
        if is_mapped || !self.complete {
            return None;
        }
        let count = |ids: &Ids| ids.0.iter().map(|extent| u64::from(extent.count)).sum::<u64>();
        let subordinate_ids = count(&self.users).min(count(&self.groups)).saturating_sub(1);
        Some(Unmapped { uid, gid, subordinate_ids })
    }
}
