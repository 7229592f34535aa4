//! Owners on disk and owners in the container, which differ under a rootless daemon.

use std::collections::{BTreeMap, HashMap};

use crate::{
    idmap::{Extent, IdMap, Ids},
    layer::{
        Listing,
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
        let mut votes: [BTreeMap<u32, HashMap<u32, usize>>; 2] = Default::default();
        let roots = [&self.users, &self.groups].map(|ids| ids.outward(0));
        for (folder, listing) in snapshots {
            let having = |owner: fn(&Meta) -> u32| {
                listing
                    .entries()
                    .filter(move |(_, entry)| entry.is_owned() && owner(entry.meta) != 0)
                    .take(SAMPLES)
            };
            for (_, entry) in having(|meta| meta.uid).chain(having(|meta| meta.gid)) {
                let Ok(Some(inode)) =
                    folder.open(entry.parent).and_then(|parent| Inode::at(parent, entry.name))
                else {
                    continue;
                };
                for (side, (id, found)) in
                    [(entry.meta.uid, inode.uid), (entry.meta.gid, inode.gid)]
                        .into_iter()
                        .enumerate()
                {
                    let Some(rank) = id.checked_sub(1).filter(|_| Some(found) != roots[side])
                    else {
                        continue;
                    };
                    if let Some(start) =
                        found.checked_sub(rank % BLOCK).filter(|start| *start >= 1000)
                    {
                        *votes[side].entry(rank / BLOCK).or_default().entry(start).or_default() +=
                            1;
                    }
                }
            }
        }
        let owner = roots[0].unwrap_or(0);
        for ((ids, votes), file) in [&mut self.users, &mut self.groups]
            .into_iter()
            .zip(votes)
            .zip(["/etc/subuid", "/etc/subgid"])
        {
            let winner = |starts: &HashMap<u32, usize>| {
                starts.iter().map(|(start, count)| (*count, *start)).max()
            };
            let extents = votes.iter().filter_map(|(block, starts)| {
                Some(Extent { inside: block * BLOCK + 1, outside: winner(starts)?.1, count: BLOCK })
            });
            let extents: Vec<_> = extents.collect();
            // One file that was chowned could outvote nothing, so the host's own list wins where it agrees with any file.
            let listed = subordinate_ids(host, file, owner);
            let agrees = listed.first().is_some_and(|first| {
                votes.get(&0).is_none_or(|starts| starts.contains_key(&first.outside))
            });
            ids.0.extend(if agrees { listed } else { extents });
        }
    }
}

/// The extents that `file` gives the user `uid`.
fn subordinate_ids(host: &Host, file: &str, uid: u32) -> Vec<Extent> {
    let (uid, passwd) = (uid.to_string(), host.read("/etc/passwd").unwrap_or_default());
    let name = passwd
        .lines()
        .find(|line| line.split(':').nth(2) == Some(&uid))
        .and_then(|line| line.split(':').next());
    let mut next = 1u32;
    let extent = |line: &str| {
        let [user, start, count] = line.trim().split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let extent = Extent {
            inside: next,
            outside: start.parse().ok()?,
            count: count.parse().ok().filter(|_| user == uid || Some(user) == name)?,
        };
        next = next.checked_add(extent.count)?;
        Some(extent)
    };
    host.read(file).unwrap_or_default().lines().filter_map(extent).collect()
}
