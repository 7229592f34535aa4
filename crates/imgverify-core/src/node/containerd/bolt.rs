//! A read-only reader of bbolt files that takes no lock.
//!
//! A running containerd holds an exclusive lock, and a shared one would block its restart. Pages
//! that one transaction frees can be overwritten by the next but one, before any meta page shows
//! it, so a read counts only if the newest transaction is the same before and after.

use std::{
    collections::{BTreeMap, HashSet},
    fs::File,
    io,
    os::unix::fs::FileExt,
    time::Duration,
};

const MAGIC: u32 = 0xED0C_DAED;
const PAGE_HEADER: usize = 16;
const ELEMENT: usize = 16;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
const FREELIST: u16 = 0x10;
/// Levels of pages and buckets together. Real files have about a dozen.
const DEPTH: usize = 64;
/// Tries at one small read before the file counts as too busy.
const TRIES: usize = 500;

/// A bucket with all that is below it.
#[derive(Debug, Default)]
pub(crate) struct Bucket {
    pub(crate) values: BTreeMap<Vec<u8>, Vec<u8>>,
    pub(crate) buckets: BTreeMap<Vec<u8>, Bucket>,
    /// The last number that it gave out.
    pub(crate) sequence: u64,
}

static EMPTY: Bucket = Bucket { values: BTreeMap::new(), buckets: BTreeMap::new(), sequence: 0 };

impl Bucket {
    /// A bucket that is absent reads as empty.
    pub(crate) fn bucket(&self, name: &str) -> &Bucket {
        self.buckets.get(name.as_bytes()).unwrap_or(&EMPTY)
    }

    pub(crate) fn children(&self) -> impl Iterator<Item = (String, &Bucket)> {
        self.buckets.iter().map(|(name, bucket)| (String::from_utf8_lossy(name).into(), bucket))
    }

    pub(crate) fn bytes(&self, key: &str) -> &[u8] {
        self.values.get(key.as_bytes()).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn text(&self, key: &str) -> String {
        String::from_utf8_lossy(self.bytes(key)).into()
    }

    /// Go's unsigned varint.
    pub(crate) fn unsigned(&self, key: &str) -> Option<u64> {
        prost::encoding::decode_varint(&mut self.bytes(key)).ok()
    }

    /// Go's signed varint.
    pub(crate) fn signed(&self, key: &str) -> i64 {
        self.unsigned(key).map_or(0, |zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }
}

/// A page that is not what its parent says it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Damage {
    pub(crate) page: u64,
    pub(crate) why: &'static str,
    /// bbolt falls back on the other meta page, so nothing is out of reach.
    pub(crate) survivable: bool,
}

/// All that can be reached in a database, and what stands in the way of the rest.
#[derive(Debug, Default)]
pub(crate) struct Database {
    pub(crate) root: Bucket,
    pub(crate) damage: Vec<Damage>,
}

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

impl Database {
    pub(crate) fn read(file: &dyn Pages) -> io::Result<Self> {
        let mut database = Self::default();
        database.root = database.load(file, &mut Vec::new())?;
        database.damage.sort_by_key(|damage| damage.page);
        database.damage.dedup();
        Ok(database)
    }

    /// Reads the bucket at `path` in one transaction, or, if the file is too busy for that, one
    /// child at a time.
    fn load(&mut self, file: &dyn Pages, path: &mut Vec<Vec<u8>>) -> io::Result<Bucket> {
        for attempt in 0..TRIES {
            let deep = attempt < 2 || path.len() >= DEPTH;
            let metas = Meta::both(file)?;
            let mut read = Transaction {
                file,
                meta: Meta::newest(&metas),
                seen: HashSet::new(),
                damage: Vec::new(),
            };
            read.check_metas(&metas)?;
            let mut bucket = read.bucket_at(path, deep)?;
            if Meta::both(file)? != metas {
                std::thread::sleep(Duration::from_micros(20 * attempt as u64));
                continue;
            }
            self.damage.extend(read.damage);
            for (name, child) in bucket.buckets.iter_mut().filter(|_| !deep) {
                path.push(name.clone());
                *child = self.load(file, path)?;
                path.pop();
            }
            // A bucket that was deleted since its name was read comes back empty.
            bucket
                .buckets
                .retain(|_, child| deep || !child.values.is_empty() || !child.buckets.is_empty());
            return Ok(bucket);
        }
        Err(io::Error::other("it changes too fast to be read"))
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

fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    number(bytes, at).map(u64::from_ne_bytes)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Meta {
    page_size: u64,
    root: u64,
    freelist: u64,
    pages: u64,
    transaction: u64,
}

impl Meta {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let fnv = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
        let sum = bytes.get(..56)?.iter().fold(0xcbf2_9ce4_8422_2325, fnv);
        let page_size = u32_at(bytes, 8).filter(|size| (512..=1 << 20).contains(size))?.into();
        let valid =
            u32_at(bytes, 0)? == MAGIC && u32_at(bytes, 4)? == 2 && u64_at(bytes, 56)? == sum;
        let (root, freelist, pages, transaction) =
            (u64_at(bytes, 16)?, u64_at(bytes, 32)?, u64_at(bytes, 40)?, u64_at(bytes, 48)?);
        valid.then_some(Self { page_size, root, freelist, pages, transaction })
    }

    fn both(file: &dyn Pages) -> io::Result<[Option<Self>; 2]> {
        let at = |offset: u64| {
            Ok::<_, io::Error>(
                file.read(offset + PAGE_HEADER as u64, 64)?.as_deref().and_then(Self::parse),
            )
        };
        let first = at(0)?;
        // With the first one lost, the page size is a guess among those that Linux has.
        for size in first.map_or(vec![4 << 10, 16 << 10, 64 << 10], |first| vec![first.page_size]) {
            if let Some(second) = at(size)? {
                return Ok([first, Some(second)]);
            }
        }
        Ok([first, None])
    }

    fn newest(metas: &[Option<Self>; 2]) -> Option<Self> {
        metas.iter().flatten().max_by_key(|meta| meta.transaction).copied()
    }
}

struct Transaction<'a> {
    file: &'a dyn Pages,
    meta: Option<Meta>,
    seen: HashSet<u64>,
    damage: Vec<Damage>,
}

/// A key, its value, and whether that is a bucket.
type Item = (Vec<u8>, Vec<u8>, bool);

impl Transaction<'_> {
    fn damaged<T>(&mut self, page: u64, why: &'static str) -> Option<T> {
        self.damage.push(Damage { page, why, survivable: false });
        None
    }

    fn check_metas(&mut self, metas: &[Option<Meta>; 2]) -> io::Result<()> {
        for (page, _) in (0..).zip(metas).filter(|(_, meta)| meta.is_none()) {
            self.damage.push(Damage {
                page,
                why: "is not a valid meta page",
                survivable: self.meta.is_some(),
            });
        }
        // All ones means that the freelist is not stored.
        if let Some(freelist) = self.meta.map(|meta| meta.freelist).filter(|page| *page != u64::MAX)
        {
            self.page(freelist, &[FREELIST])?;
        }
        Ok(())
    }

    fn page(&mut self, id: u64, kinds: &[u16]) -> io::Result<Option<Vec<u8>>> {
        let Some(meta) = self.meta else { return Ok(None) };
        let offset = id.saturating_mul(meta.page_size);
        let Some(page) = self.file.read(offset, meta.page_size)?.filter(|_| id < meta.pages) else {
            return Ok(self.damaged(id, "lies past the end of the file"));
        };
        let span = 1 + u64::from(u32_at(&page, 12).unwrap_or(0));
        let why = match () {
            () if page.iter().all(|byte| *byte == 0) => "is zeroed",
            () if u64_at(&page, 0) != Some(id) => "holds another page, or other data",
            () if !u16_at(&page, 8).is_some_and(|kind| kinds.contains(&kind)) => {
                "has the wrong type"
            }
            () if span > meta.pages - id => "runs past the end of the file",
            () if span == 1 && self.seen.insert(id) => return Ok(Some(page)),
            () if span == 1 => "is used twice",
            () => match self.file.read(offset, span * meta.page_size)? {
                Some(whole) if (id..id + span).all(|part| self.seen.insert(part)) => {
                    return Ok(Some(whole));
                }
                Some(_) => "is used twice",
                None => "runs past the end of the file",
            },
        };
        Ok(self.damaged(id, why))
    }

    /// Adds the items at and below page `id` to `items`; with `only`, just that key.
    fn walk(
        &mut self,
        id: u64,
        depth: usize,
        only: Option<&[u8]>,
        items: &mut Vec<(u64, Item)>,
    ) -> io::Result<()> {
        let Some(page) = self.page(id, &[BRANCH, LEAF])? else { return Ok(()) };
        if u16_at(&page, 8) == Some(LEAF) {
            self.leaf(id, &page, only, items);
            return Ok(());
        }
        let child = |at: usize| {
            let key = page
                .get(at + u32_at(&page, at)? as usize..)?
                .get(..u32_at(&page, at + 4)? as usize)?;
            Some((key, u64_at(&page, at + 8)?))
        };
        let children =
            elements(&page, child).filter(|children| !children.is_empty() && depth < DEPTH);
        let Some(children) = children.filter(|children| children.is_sorted_by(|a, b| a.0 < b.0))
        else {
            self.damaged::<()>(id, "has broken elements");
            return Ok(());
        };
        let chosen =
            only.map(|key| children.iter().rposition(|(first, _)| *first <= key).unwrap_or(0));
        for (_, (_, child)) in children
            .iter()
            .enumerate()
            .filter(|(index, _)| chosen.is_none_or(|chosen| chosen == *index))
        {
            self.walk(*child, depth + 1, only, items)?;
        }
        Ok(())
    }

    fn leaf(&mut self, id: u64, page: &[u8], only: Option<&[u8]>, items: &mut Vec<(u64, Item)>) {
        // Elements that overlap could multiply a small file into a huge one.
        let mut room = page.len();
        let item = |at: usize| {
            let field = |index: usize| u32_at(page, at + 4 * index).map(|number| number as usize);
            let (key, rest) =
                page.get(at.checked_add(field(1)?)?..)?.split_at_checked(field(2)?)?;
            let value = rest.get(..field(3)?)?;
            room = room.checked_sub(key.len() + value.len())?;
            (!key.is_empty() && field(0)? <= 1).then_some((key, value, field(0)? == 1))
        };
        let found = elements(page, item)
            .filter(|found| u16_at(page, 8) == Some(LEAF) && found.is_sorted_by(|a, b| a.0 < b.0));
        let found = found.or_else(|| self.damaged(id, "has broken elements")).into_iter().flatten();
        let wanted = found.filter(|(key, ..)| only.is_none_or(|only| only == *key));
        items.extend(
            wanted.map(|(key, value, is_bucket)| (id, (key.to_vec(), value.to_vec(), is_bucket))),
        );
    }

    /// The items of the bucket whose header, `value`, was found in page `id`.
    fn items(
        &mut self,
        id: u64,
        value: &[u8],
        depth: usize,
        only: Option<&[u8]>,
    ) -> io::Result<Vec<(u64, Item)>> {
        let mut items = Vec::new();
        match u64_at(value, 0).filter(|_| depth < DEPTH) {
            Some(0) => self.leaf(id, value.get(16..).unwrap_or_default(), only, &mut items),
            Some(root) => self.walk(root, depth, only, &mut items)?,
            None => drop(self.damaged::<()>(id, "has a broken bucket")),
        }
        Ok(items)
    }

    fn bucket_at(&mut self, path: &[Vec<u8>], deep: bool) -> io::Result<Bucket> {
        let Some(meta) = self.meta else { return Ok(Bucket::default()) };
        let (mut id, mut value) = (0, meta.root.to_ne_bytes().to_vec());
        for name in path {
            match self.items(id, &value, 0, Some(name))?.pop() {
                Some((page, (_, inner, true))) => (id, value) = (page, inner),
                _ => return Ok(Bucket::default()),
            }
        }
        self.bucket(id, &value, 0, deep)
    }

    fn bucket(&mut self, id: u64, value: &[u8], depth: usize, deep: bool) -> io::Result<Bucket> {
        let mut bucket = Bucket { sequence: u64_at(value, 8).unwrap_or(0), ..Bucket::default() };
        for (page, (key, value, is_bucket)) in self.items(id, value, depth, None)? {
            if is_bucket {
                let child = if deep {
                    self.bucket(page, &value, depth + 1, true)?
                } else {
                    Bucket::default()
                };
                bucket.buckets.insert(key, child);
            } else {
                bucket.values.insert(key, value);
            }
        }
        Ok(bucket)
    }
}

/// Parses each element of `page` from its offset. `None` if any is out of bounds.
fn elements<T>(page: &[u8], parse: impl FnMut(usize) -> Option<T>) -> Option<Vec<T>> {
    (0..usize::from(u16_at(page, 10)?))
        .map(|index| PAGE_HEADER + index * ELEMENT)
        .map(parse)
        .collect()
}

#[cfg(test)]
#[path = "bolt_tests.rs"]
mod tests;
