//! Owners on disk and owners in the container, which differ under a rootless daemon.

use std::collections::{BTreeMap, HashMap};

use imgverify_engine::{
    fs::{
        disk::{Folder, Inode},
        host::Host,
        idmap::{Extent, IdMap, Ids},
    },
    layer::{Listing, listing::Entry},
};

/// The usual number of subordinate ids in one line of /etc/subuid.
const BLOCK: u32 = 65536;
/// Lower ids belong to the system, and are never subordinate ones.
const FIRST_USER: u32 = 1000;
/// Files that are looked at in each snapshot to work out a mapping.
const SAMPLES: usize = 64;

/// Completes the mapping of a stopped daemon from what its snapshots show: each file with
/// another owner than root votes for where the subordinate ids start.
pub(crate) fn learn<'a>(
    idmap: &mut IdMap,
    snapshots: impl Iterator<Item = (&'a Folder, &'a Listing)>,
    host: &Host,
) {
    let owner = idmap.users.outward(0).unwrap_or(0);
    let (mut users, mut groups) = (Votes::new(&idmap.users), Votes::new(&idmap.groups));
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
    idmap.users.0.extend(users.extents(subordinate_ids(host, "/etc/subuid", owner)));
    idmap.groups.0.extend(groups.extents(subordinate_ids(host, "/etc/subgid", owner)));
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
