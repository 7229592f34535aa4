//! Owners on disk and owners in the container, which differ under a rootless daemon.

use std::collections::{BTreeMap, HashMap};

use crate::{
    idmap::{Extent, IdMap, Ids},
    layer::{
        Listing,
        listing::Entry,
        meta::{self, ACCESS_ACL, AclEntry, CAPABILITY, DEFAULT_ACL, FileCapabilities, Meta},
    },
    node::{
        disk::{Folder, Inode, Xattrs},
        host::Host,
    },
    start::UNKNOWN_ID,
};

/// The usual number of subordinate ids in one line of /etc/subuid.
const BLOCK: u32 = 65536;
/// Lower ids belong to the system, and are never subordinate ones.
const FIRST_USER: u32 = 1000;
/// Files that are looked at in each snapshot to work out a mapping.
const SAMPLES: usize = 64;

impl IdMap {
    /// A file's metadata as the container sees it.
    pub(crate) fn inward(&self, inode: &Inode, xattrs: &Xattrs) -> Meta {
        let translate = |ids: &Ids, id| Some(ids.inward(id).unwrap_or(UNKNOWN_ID));
        let own = xattrs
            .iter()
            .filter(|(name, value)| meta::is_compared_xattr(name) && !value.is_empty());
        let xattrs = own
            .filter_map(|(name, value)| {
                Some((name.clone(), self.translate_xattr(name, value, false, translate)?))
            })
            .collect();
        let [uid, gid] = [(&self.users, inode.uid), (&self.groups, inode.gid)]
            .map(|(ids, id)| ids.inward(id).unwrap_or(UNKNOWN_ID));
        Meta { mode: inode.mode, uid, gid, xattrs }
    }

    /// An image's metadata as this process must write it, if its ids are mapped.
    pub(crate) fn outward(&self, meta: &Meta) -> Option<Meta> {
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

    /// Completes the mapping of a stopped daemon from what its snapshots show: each file with
    /// another owner than root votes for where the subordinate ids start.
    pub(crate) fn learn<'a>(
        &mut self,
        snapshots: impl Iterator<Item = (&'a Folder, &'a Listing)>,
        host: &Host,
    ) {
        let owner = self.users.outward(0).unwrap_or(0);
        let (mut users, mut groups) = (Votes::new(&self.users), Votes::new(&self.groups));
        for (folder, listing) in snapshots {
            let entries = || listing.entries().map(|(_, own)| own).filter(Entry::is_owned);
            let with_user = entries().filter(|entry| entry.meta.uid != 0).take(SAMPLES);
            let with_group = entries().filter(|entry| entry.meta.gid != 0).take(SAMPLES);
            for entry in with_user.chain(with_group) {
                let found = folder.open(entry.parent).and_then(|own| Inode::at(own, entry.name));
                if let Ok(Some(inode)) = found {
                    users.add(entry.meta.uid, inode.uid);
                    groups.add(entry.meta.gid, inode.gid);
                }
            }
        }
        self.users.0.extend(users.extents(subordinate_ids(host, "/etc/subuid", owner)));
        self.groups.0.extend(groups.extents(subordinate_ids(host, "/etc/subgid", owner)));
    }
}

/// What files say about where the blocks of subordinate user ids, or of group ids, start.
struct Votes {
    /// The id on disk of the namespace's root.
    root: Option<u32>,
    /// By block and start, the number of files.
    counts: BTreeMap<u32, HashMap<u32, usize>>,
}

impl Votes {
    fn new(known: &Ids) -> Self {
        Self { root: known.outward(0), counts: BTreeMap::new() }
    }

    fn add(&mut self, in_image: u32, on_disk: u32) {
        if in_image == 0 || Some(on_disk) == self.root {
            return;
        }
        let (block, offset) = ((in_image - 1) / BLOCK, (in_image - 1) % BLOCK);
        if let Some(start) = on_disk.checked_sub(offset)
            && start >= FIRST_USER
        {
            *self.counts.entry(block).or_default().entry(start).or_default() += 1;
        }
    }

    /// `listed` is what the host gives the daemon's user. It wins where any file agrees with it,
    /// because a single file that was chowned could otherwise decide.
    fn extents(self, listed: Vec<Extent>) -> Vec<Extent> {
        if let Some(first) = listed.first()
            && self.counts.get(&0).is_none_or(|starts| starts.contains_key(&first.outside))
        {
            return listed;
        }
        let mut extents = Vec::new();
        for (block, starts) in self.counts {
            if let Some((_, outside)) =
                starts.into_iter().map(|(start, count)| (count, start)).max()
            {
                extents.push(Extent { inside: block * BLOCK + 1, outside, count: BLOCK });
            }
        }
        extents
    }
}

/// The extents that `file` gives the user `uid`.
fn subordinate_ids(host: &Host, file: &str, uid: u32) -> Vec<Extent> {
    let uid = uid.to_string();
    let passwd = host.read("/etc/passwd").unwrap_or_default();
    let own_line = passwd.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    let name = own_line.and_then(|line| line.split(':').next());

    let mut extents = Vec::new();
    let mut inside = 1u32;
    for line in host.read(file).unwrap_or_default().lines() {
        let [user, start, count] = line.trim().split(':').collect::<Vec<_>>()[..] else { continue };
        if user != uid && Some(user) != name {
            continue;
        }
        if let (Ok(outside), Ok(count)) = (start.parse(), count.parse())
            && let Some(next) = inside.checked_add(count)
        {
            extents.push(Extent { inside, outside, count });
            inside = next;
        }
    }
    extents
}
