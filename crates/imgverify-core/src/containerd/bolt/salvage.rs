//! Finds what a damaged file still holds behind the pages that it has lost.
//!
//! bbolt never overwrites a page in use, so the transaction before the newest is whole too. Pages
//! that neither reaches are live ones that have lost their parent, or freed ones, whose pointers
//! may now lead to other records.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashSet},
    io,
};

use super::{
    Bucket, Pages,
    read::{Meta, PAGE_SIZES, Transaction, u64_at},
};

/// A crafted file can make every leaf point at one large tree, so it is read only so many times.
const PASSES: u64 = 64;

#[derive(Debug, Default)]
pub(crate) struct Salvaged {
    /// The newest transaction, with its holes filled from the one before.
    pub(crate) root: Bucket,
    pub(crate) strays: Vec<StrayLeaf>,
}

/// A leaf that no transaction reaches, and that holds nothing but buckets.
#[derive(Debug)]
pub(crate) struct StrayLeaf {
    /// By key, each bucket and its page. One that lies in the leaf itself has page 0.
    pub(crate) buckets: BTreeMap<String, (u64, Bucket)>,
}

/// Reads as empty once its budget of bytes is spent.
struct Bounded<'a> {
    file: &'a dyn Pages,
    left: Cell<u64>,
}

impl Pages for Bounded<'_> {
    fn read(&self, offset: u64, size: u64) -> io::Result<Option<Vec<u8>>> {
        let Some(left) = self.left.get().checked_sub(size) else { return Ok(None) };
        let bytes = self.file.read(offset, size)?;
        if bytes.is_some() {
            self.left.set(left);
        }
        Ok(bytes)
    }
}

/// `size` is that of the file, which nothing may write meanwhile.
pub(crate) fn salvage(file: &dyn Pages, size: u64) -> io::Result<Salvaged> {
    let file = &Bounded { file, left: size.saturating_mul(PASSES).into() };
    let mut metas: Vec<_> = Meta::both(file)?.into_iter().flatten().collect();
    metas.sort_by_key(|meta| std::cmp::Reverse(meta.transaction));
    let page_size = match metas.first() {
        Some(meta) => meta.page_size,
        None => guess_page_size(file, size)?,
    };
    let anywhere = Meta { page_size, pages: size / page_size, ..Meta::default() };
    if metas.is_empty() {
        metas.extend(newest_root(file, anywhere)?);
    }

    let mut root = Bucket::lost();
    let mut reached = HashSet::new();
    for meta in metas {
        let mut transaction = Transaction::new(file, Some(meta));
        fill(&mut root, transaction.root()?);
        reached.extend(transaction.seen);
    }
    let mut strays = Vec::new();
    if !root.is_whole() {
        for id in (2..anywhere.pages).filter(|id| !reached.contains(id)) {
            strays.extend(stray_leaf(file, anywhere, id, &reached)?);
        }
    }
    Ok(Salvaged { root, strays })
}

/// Gives each bucket of `newer` that has lost a page the keys that only `older` has.
fn fill(newer: &mut Bucket, older: Bucket) {
    for (key, child) in older.buckets {
        match newer.buckets.get_mut(&key) {
            Some(own) => fill(own, child),
            None if newer.has_lost_page => {
                newer.buckets.insert(key, child);
            }
            None => {}
        }
    }
    if newer.has_lost_page {
        newer.values = newer.values.iter().chain(older.values.iter()).collect();
        newer.has_lost_page = older.has_lost_page;
    }
}

/// Each page starts with its own number, so the size that gives the most such pages is the file's.
fn guess_page_size(file: &dyn Pages, size: u64) -> io::Result<u64> {
    let mut best = (0, PAGE_SIZES[0]);
    for page_size in PAGE_SIZES {
        let mut numbered = 0;
        for id in 2..size / page_size {
            if file.read(id * page_size, 8)?.is_some_and(|head| u64_at(&head, 0) == Some(id)) {
                numbered += 1;
            }
        }
        if numbered > best.0 {
            best = (numbered, page_size);
        }
    }
    Ok(best.1)
}

/// With both meta pages gone, finds the newest whole tree. All of containerd's start at `v1`.
fn newest_root(file: &dyn Pages, anywhere: Meta) -> io::Result<Option<Meta>> {
    let mut best = None;
    for root in 2..anywhere.pages {
        let items = Transaction::new(file, Some(anywhere)).items_of_leaf(root)?;
        if !items.iter().any(|item| item.is_bucket && item.key[..] == *b"v1") {
            continue;
        }
        let meta = Meta { root, ..anywhere };
        let mut transaction = Transaction::new(file, Some(meta));
        let tree = transaction.root()?;
        let rank = (!is_misplaced(&tree, 0), tree.newest_time(), transaction.seen.len());
        if transaction.damage.is_empty() && best.is_none_or(|(best, _)| rank > best) {
            best = Some((rank, meta));
        }
    }
    Ok(best.map(|(_, meta)| meta))
}

/// Whether one of the upper buckets of containerd's schemas lies at another depth than its own.
/// A freed root gives such a tree, when a page that it points at has been used again.
fn is_misplaced(bucket: &Bucket, depth: usize) -> bool {
    let has = |key| bucket.get(key).is_some();
    let has_version = !bucket.bytes("version").is_empty() && !bucket.buckets.is_empty();
    let own_depth = if has("v1") && bucket.buckets.len() == 1 {
        0
    } else if has_version || (has("snapshots") && has("parents")) {
        1
    } else if has("content") && has("leases") {
        2
    } else {
        depth
    };
    own_depth != depth || bucket.buckets.values().any(|child| is_misplaced(child, depth + 1))
}

/// The leaf at page `id`, unless it points into the `reached` pages: then it was freed.
fn stray_leaf(
    file: &dyn Pages,
    anywhere: Meta,
    id: u64,
    reached: &HashSet<u64>,
) -> io::Result<Option<StrayLeaf>> {
    let mut transaction = Transaction::new(file, Some(anywhere));
    let items = transaction.items_of_leaf(id)?;
    let mut pages = Vec::new();
    for item in &items {
        match u64_at(&item.value, 0) {
            Some(page) if item.is_bucket && !reached.contains(&page) => pages.push(page),
            _ => return Ok(None),
        }
    }
    let mut buckets = BTreeMap::new();
    for (item, page) in items.into_iter().zip(pages) {
        let bucket = transaction.bucket(id, &item.value, 0, true)?;
        buckets.insert(String::from_utf8_lossy(&item.key).into_owned(), (page, bucket));
    }
    Ok(if buckets.is_empty() { None } else { Some(StrayLeaf { buckets }) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_that_holds_an_upper_bucket_further_down_is_told() {
        let mut sound = Bucket::default();
        sound.bucket_mut("v1").put("version", vec![8]);
        let namespace = sound.bucket_mut("v1").bucket_mut("k8s.io");
        namespace.bucket_mut("leases");
        namespace.bucket_mut("content");
        namespace.bucket_mut("labels").put("version", vec![b'1']);
        assert!(!is_misplaced(&sound, 0));

        for upper in [&sound, sound.bucket("v1"), sound.bucket("v1").bucket("k8s.io")] {
            let mut stale = sound.clone();
            *stale.bucket_mut("v1").bucket_mut("k8s.io").bucket_mut("content") = upper.clone();
            assert!(is_misplaced(&stale, 0));
        }
    }
}
