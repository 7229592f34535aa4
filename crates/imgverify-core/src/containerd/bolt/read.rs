//! Reads the pages and buckets of one bbolt transaction, and notes the damage that it meets.

use std::{collections::HashSet, fs::File, io, os::unix::fs::FileExt};

use super::{
    BRANCH, Bucket, ELEMENT, FREELIST, LEAF, MAGIC, PAGE_HEADER, Sink, bucket::Bytes, checksum,
};
use crate::inventory::records::Damage;

/// Levels of pages and buckets together. Real files have about a dozen.
pub(super) const DEPTH: usize = 64;
/// The page sizes that Linux has.
pub(super) const PAGE_SIZES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];
/// containerd stores text and short numbers, so no value has this many zeros in a row.
const ZEROS: usize = 32;

/// Something that can be read at any offset.
pub(crate) trait Pages {
    /// `size` bytes at `offset`, or nothing if they reach past the end.
    fn read(&self, offset: u64, size: u64) -> io::Result<Option<Vec<u8>>>;
}

impl Pages for File {
    fn read(&self, offset: u64, size: u64) -> io::Result<Option<Vec<u8>>> {
        // A damaged length must not become a huge allocation.
        if offset > i64::MAX as u64 / 2
            || (size > 1 << 20 && offset.saturating_add(size) > self.metadata()?.len())
        {
            return Ok(None);
        }
        let mut bytes = vec![0; size as usize];
        match self.read_exact_at(&mut bytes, offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            read => read.map(|()| Some(bytes)),
        }
    }
}

impl Pages for &[u8] {
    fn read(&self, offset: u64, size: u64) -> io::Result<Option<Vec<u8>>> {
        let range = usize::try_from(offset).ok().zip(usize::try_from(size).ok());
        Ok(range.and_then(|(offset, size)| self.get(offset..)?.get(..size)).map(<[u8]>::to_vec))
    }
}

fn number<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    number(bytes, at).map(u16::from_ne_bytes)
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    number(bytes, at).map(u32::from_ne_bytes)
}

pub(super) fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    number(bytes, at).map(u64::from_ne_bytes)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Meta {
    pub(super) page_size: u64,
    pub(super) root: u64,
    pub(super) freelist: u64,
    pub(super) pages: u64,
    pub(super) transaction: u64,
}

impl Meta {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let sum = checksum(bytes.get(..56)?);
        let page_size = u32_at(bytes, 8).filter(|size| (512..=1 << 20).contains(size))?.into();
        if u32_at(bytes, 0)? != MAGIC || u32_at(bytes, 4)? != 2 || u64_at(bytes, 56)? != sum {
            return None;
        }
        Some(Self {
            page_size,
            root: u64_at(bytes, 16)?,
            freelist: u64_at(bytes, 32)?,
            pages: u64_at(bytes, 40)?,
            transaction: u64_at(bytes, 48)?,
        })
    }

    pub(super) fn both(file: &dyn Pages) -> io::Result<[Option<Self>; 2]> {
        let at = |offset: u64| {
            Ok::<_, io::Error>(
                file.read(offset + PAGE_HEADER as u64, 64)?.as_deref().and_then(Self::parse),
            )
        };
        let first = at(0)?;
        // With the first one lost, the page size is a guess.
        for size in first.map_or(PAGE_SIZES.into(), |first| vec![first.page_size]) {
            if let Some(second) = at(size)? {
                return Ok([first, Some(second)]);
            }
        }
        Ok([first, None])
    }

    pub(super) fn newest(metas: &[Option<Self>; 2]) -> Option<Self> {
        metas.iter().flatten().max_by_key(|meta| meta.transaction).copied()
    }
}

pub(super) struct Transaction<'a> {
    file: &'a dyn Pages,
    meta: Option<Meta>,
    pub(super) seen: HashSet<u64>,
    pub(super) damage: Vec<Damage>,
}

/// One element of a leaf.
pub(super) struct Item {
    /// The page that it was found in.
    page: u64,
    pub(super) key: Bytes,
    pub(super) value: Bytes,
    pub(super) is_bucket: bool,
}

/// Is called with the items of each leaf, and that leaf's depth.
type Visit<'v, 'a> = &'v mut dyn FnMut(&mut Transaction<'a>, Vec<Item>, usize) -> io::Result<()>;

impl<'a> Transaction<'a> {
    pub(super) fn new(file: &'a dyn Pages, meta: Option<Meta>) -> Self {
        Self { file, meta, seen: HashSet::new(), damage: Vec::new() }
    }

    /// The items of page `id`, or none if it is no sound leaf.
    pub(super) fn items_of_leaf(&mut self, id: u64) -> io::Result<Vec<Item>> {
        let Some(page) = self.page(id, &[LEAF])? else { return Ok(Vec::new()) };
        Ok(self.leaf(id, &page, None))
    }

    fn damaged(&mut self, page: u64, why: &'static str) {
        self.damage.push(Damage { page, why, survivable: false });
    }

    pub(super) fn check_metas(&mut self, metas: &[Option<Meta>; 2]) -> io::Result<()> {
        for (page, meta) in (0..).zip(metas) {
            if meta.is_none() {
                let survivable = self.meta.is_some();
                self.damage.push(Damage { page, why: "is not a valid meta page", survivable });
            }
        }
        // All ones means that the freelist is not stored.
        if let Some(meta) = self.meta
            && meta.freelist != u64::MAX
        {
            self.page(meta.freelist, &[FREELIST])?;
        }
        Ok(())
    }

    /// A page with its overflow pages. If it is damaged, that is recorded.
    fn page(&mut self, id: u64, kinds: &[u16]) -> io::Result<Option<Vec<u8>>> {
        let Some(meta) = self.meta else { return Ok(None) };
        match self.checked_page(&meta, id, kinds)? {
            Ok(page) => Ok(Some(page)),
            Err(why) => {
                self.damaged(id, why);
                Ok(None)
            }
        }
    }

    fn checked_page(
        &mut self,
        meta: &Meta,
        id: u64,
        kinds: &[u16],
    ) -> io::Result<Result<Vec<u8>, &'static str>> {
        let offset = id.saturating_mul(meta.page_size);
        let mut page = match self.file.read(offset, meta.page_size)? {
            Some(page) if id < meta.pages => page,
            _ => return Ok(Err("lies past the end of the file")),
        };
        if page.iter().all(|byte| *byte == 0) {
            return Ok(Err("is zeroed"));
        }
        if u64_at(&page, 0) != Some(id) {
            return Ok(Err("holds another page, or other data"));
        }
        if !u16_at(&page, 8).is_some_and(|kind| kinds.contains(&kind)) {
            return Ok(Err("has the wrong type"));
        }
        let span = 1 + u64::from(u32_at(&page, 12).unwrap_or(0));
        if span > meta.pages - id {
            return Ok(Err("runs past the end of the file"));
        }
        if span > 1 {
            match self.file.read(offset, span * meta.page_size)? {
                Some(whole) => page = whole,
                None => return Ok(Err("runs past the end of the file")),
            }
        }
        if has_zeroed_overflow(&page, meta.page_size as usize) {
            return Ok(Err("goes on in a page that is zeroed"));
        }
        if !(id..id + span).all(|part| self.seen.insert(part)) {
            return Ok(Err("is used twice"));
        }
        Ok(Ok(page))
    }

    /// Visits the leaves at and below page `id`; with `only`, just that key.
    fn walk(
        &mut self,
        id: u64,
        depth: usize,
        only: Option<&[u8]>,
        visit: Visit<'_, 'a>,
    ) -> io::Result<()> {
        let Some(page) = self.page(id, &[BRANCH, LEAF])? else { return Ok(()) };
        if u16_at(&page, 8) == Some(LEAF) {
            let items = self.leaf(id, &page, only);
            return visit(self, items, depth);
        }
        let children = match branch_elements(&page) {
            Some(children) if !children.is_empty() && depth < DEPTH => children,
            _ => {
                self.damaged(id, "has broken elements");
                return Ok(());
            }
        };
        let chosen = match only {
            Some(key) => {
                let position = children.iter().rposition(|(first, _)| *first <= key).unwrap_or(0);
                &children[position..=position]
            }
            None => &children[..],
        };
        for (_, child) in chosen {
            self.walk(*child, depth + 1, only, visit)?;
        }
        Ok(())
    }

    fn leaf(&mut self, id: u64, page: &[u8], only: Option<&[u8]>) -> Vec<Item> {
        let mut items = Vec::new();
        let Some(elements) = leaf_elements(page) else {
            self.damaged(id, "has broken elements");
            return items;
        };
        for (key, value, is_bucket) in elements {
            if only.is_none_or(|only| only == key) {
                items.push(Item { page: id, key: key.into(), value: value.into(), is_bucket });
            }
        }
        items
    }

    /// Visits the leaves of the bucket whose `header` was found in page `id`.
    fn leaves(
        &mut self,
        id: u64,
        header: &[u8],
        depth: usize,
        only: Option<&[u8]>,
        visit: Visit<'_, 'a>,
    ) -> io::Result<()> {
        match (u64_at(header, 0), depth < DEPTH) {
            // A small bucket has its one leaf inline, after the header.
            (Some(0), true) => {
                let items = self.leaf(id, header.get(16..).unwrap_or_default(), only);
                visit(self, items, depth)
            }
            (Some(root), true) => self.walk(root, depth, only, visit),
            _ => {
                self.damaged(id, "has a broken bucket");
                Ok(())
            }
        }
    }

    /// The items of all those leaves.
    fn items(
        &mut self,
        id: u64,
        header: &[u8],
        depth: usize,
        only: Option<&[u8]>,
    ) -> io::Result<Vec<Item>> {
        let mut all = Vec::new();
        self.leaves(id, header, depth, only, &mut |_, items, _| {
            all.extend(items);
            Ok(())
        })?;
        Ok(all)
    }

    pub(super) fn root(&mut self) -> io::Result<Bucket> {
        Ok(self.bucket_at(&[], true)?.unwrap_or_default())
    }

    pub(super) fn bucket_at(&mut self, path: &[Bytes], deep: bool) -> io::Result<Option<Bucket>> {
        let Some(meta) = self.meta else { return Ok(Some(Bucket::lost())) };
        let (mut id, mut header) = (0, Bytes::from_slice(&meta.root.to_ne_bytes()));
        for name in path {
            match self.items(id, &header, 0, Some(name))?.pop() {
                Some(item) if item.is_bucket => (id, header) = (item.page, item.value),
                _ => return Ok(None),
            }
        }
        self.bucket(id, &header, 0, deep).map(Some)
    }

    /// Reads the root as a table.
    pub(super) fn root_into(&mut self, sink: &mut dyn Sink) -> io::Result<Bucket> {
        let Some(meta) = self.meta else { return Ok(Bucket::lost()) };
        self.table(0, &meta.root.to_ne_bytes(), 0, &mut Vec::new(), sink)
    }

    /// Gives `sink` the buckets in a bucket, leaf by leaf. Only its sequence is kept.
    fn table(
        &mut self,
        id: u64,
        header: &[u8],
        depth: usize,
        path: &mut Vec<Bytes>,
        sink: &mut dyn Sink,
    ) -> io::Result<Bucket> {
        self.leaves(id, header, depth, None, &mut |read, items, depth| {
            for Item { page, key, value, .. } in items.into_iter().filter(|item| item.is_bucket) {
                path.push(key);
                let child = if sink.is_table(path) {
                    read.table(page, &value, depth + 1, path, sink)?
                } else {
                    read.bucket(page, &value, depth + 1, true)?
                };
                sink.add(path, &child);
                path.pop();
            }
            Ok(())
        })?;
        Ok(Bucket { sequence: u64_at(header, 8).unwrap_or(0), ..Bucket::default() })
    }

    /// Unless `deep`, the buckets in it are only named.
    pub(super) fn bucket(
        &mut self,
        id: u64,
        header: &[u8],
        depth: usize,
        deep: bool,
    ) -> io::Result<Bucket> {
        let mut bucket = Bucket { sequence: u64_at(header, 8).unwrap_or(0), ..Bucket::default() };
        let damage_before = self.damage.len();
        let items = self.items(id, header, depth, None)?;
        bucket.has_lost_page = self.damage.len() > damage_before;
        let values = items.iter().filter(|item| !item.is_bucket);
        bucket.values = values.map(|item| (&item.key[..], &item.value[..])).collect();
        for Item { page, key, value, .. } in items.into_iter().filter(|item| item.is_bucket) {
            if deep {
                bucket.buckets.insert(key, self.bucket(page, &value, depth + 1, true)?);
            } else {
                bucket.buckets.insert(key, Bucket::default());
            }
        }
        Ok(bucket)
    }
}

fn element_offsets(page: &[u8]) -> Option<impl Iterator<Item = usize>> {
    Some((0..usize::from(u16_at(page, 10)?)).map(|index| PAGE_HEADER + index * ELEMENT))
}

/// The first key and the page of each child. `None` if any is out of bounds or out of order.
fn branch_elements(page: &[u8]) -> Option<Vec<(&[u8], u64)>> {
    let mut children = Vec::new();
    for at in element_offsets(page)? {
        let start = at.checked_add(u32_at(page, at)? as usize)?;
        let key = page.get(start..)?.get(..u32_at(page, at + 4)? as usize)?;
        children.push((key, u64_at(page, at + 8)?));
    }
    children.is_sorted_by(|one, next| one.0 < next.0).then_some(children)
}

/// A key, its value, and whether that is a bucket.
type LeafElement<'a> = (&'a [u8], &'a [u8], bool);

/// `None` if any is out of bounds or out of order.
fn leaf_elements(page: &[u8]) -> Option<Vec<LeafElement<'_>>> {
    if u16_at(page, 8)? != LEAF {
        return None;
    }
    // Elements that overlap could multiply a small file into a huge one.
    let mut room = page.len();
    let mut elements = Vec::new();
    for at in element_offsets(page)? {
        let field = |index: usize| u32_at(page, at + 4 * index).map(|number| number as usize);
        let (flags, start) = (field(0)?, at.checked_add(field(1)?)?);
        let (key, rest) = page.get(start..)?.split_at_checked(field(2)?)?;
        let value = rest.get(..field(3)?)?;
        room = room.checked_sub(key.len() + value.len())?;
        if key.is_empty() || flags > 1 {
            return None;
        }
        elements.push((key, value, flags == 1));
    }
    elements.is_sorted_by(|one, next| one.0 < next.0).then_some(elements)
}

/// An overflow page has no header, so only its bytes can show that it was lost.
fn has_zeroed_overflow(page: &[u8], page_size: usize) -> bool {
    if page.len() <= page_size {
        return false;
    }
    let Some(elements) = leaf_elements(page) else { return false };
    let mut used = PAGE_HEADER;
    for (key, value, _) in elements {
        used += ELEMENT + key.len() + value.len();
    }
    let mut overflow = page[..used.min(page.len())].chunks(page_size).skip(1);
    overflow.any(|part| part.len() >= ZEROS && part.iter().all(|byte| *byte == 0))
}
