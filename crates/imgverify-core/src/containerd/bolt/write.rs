//! Writes a whole bbolt file, from its leaves up. It has no free page.

use std::io::{self, Seek, Write};

use super::{BRANCH, Bucket, ELEMENT, FREELIST, LEAF, MAGIC, META, PAGE_HEADER, checksum};

/// bbolt takes the page size from the file, so one size serves every kernel.
const PAGE: usize = 4096;
/// bbolt's own bound on a bucket that lies inside its parent's leaf.
const INLINE_SIZE: usize = PAGE / 4;
const VERSION: u32 = 2;

/// One element of a page. In a branch, `value` is the number of the child's page.
struct Element<'a> {
    key: &'a [u8],
    value: Vec<u8>,
    is_bucket: bool,
}

struct Writer<W> {
    file: W,
    /// The number of the page at the file's position.
    next_page: u64,
}

/// Writes `root` to an empty `file`. Its transactions go on after the number `transaction`.
///
/// Each page goes out as it is made: the file is several times as large as the buckets.
pub(crate) fn write(
    root: &Bucket,
    transaction: u64,
    mut file: impl Write + Seek,
) -> io::Result<()> {
    file.write_all(&[0; 2 * PAGE])?;
    let mut writer = Writer { file, next_page: 2 };
    let freelist_page = writer.append(page(FREELIST, &[]))?;
    let elements = writer.elements_of(root)?;
    let root_page = writer.append_tree(elements)?;

    // bbolt writes transaction N to the meta page N mod 2.
    let even = (transaction.min(u64::MAX >> 1) | 1) + 1;
    let pages = writer.next_page;
    writer.file.rewind()?;
    writer.next_page = 0;
    for id in 0..2 {
        let mut body = [MAGIC, VERSION, PAGE as u32, 0].map(u32::to_ne_bytes).concat();
        let fields = [root_page, root.sequence, freelist_page, pages, even + id];
        body.extend(fields.map(u64::to_ne_bytes).concat());
        body.extend(checksum(&body).to_ne_bytes());
        writer.append([page(META, &[]), body].concat())?;
    }
    writer.file.flush()
}

impl<W: Write> Writer<W> {
    /// Appends the buckets in `bucket`, and returns the elements of its own leaves, in order.
    fn elements_of<'a>(&mut self, bucket: &'a Bucket) -> io::Result<Vec<Element<'a>>> {
        let mut elements = Vec::new();
        for (key, child) in bucket.buckets.iter() {
            elements.push(Element { key, value: self.append_bucket(child)?, is_bucket: true });
        }
        for (key, value) in bucket.values.iter() {
            // Only a damaged file can give one key both a value and a bucket.
            if !bucket.buckets.contains_key(key) {
                elements.push(Element { key, value: value.to_vec(), is_bucket: false });
            }
        }
        elements.sort_by_key(|element| element.key);
        Ok(elements)
    }

    /// Returns what the parent's leaf holds for `bucket`: its header, and its leaf if that is small.
    fn append_bucket(&mut self, bucket: &Bucket) -> io::Result<Vec<u8>> {
        let elements = self.elements_of(bucket)?;
        let size = PAGE_HEADER + elements.iter().map(|own| own.size(LEAF)).sum::<usize>();
        let header = |root: u64| [root, bucket.sequence].map(u64::to_ne_bytes).concat();
        if bucket.buckets.is_empty() && size <= INLINE_SIZE {
            return Ok([header(0), page(LEAF, &elements)].concat());
        }
        Ok(header(self.append_tree(elements)?))
    }

    /// Appends the leaves that hold `elements` and the branches above them. Returns the top page.
    fn append_tree(&mut self, mut elements: Vec<Element<'_>>) -> io::Result<u64> {
        let mut kind = LEAF;
        loop {
            let groups = split(kind, &elements);
            if groups.len() == 1 {
                return self.append(page(kind, &elements));
            }
            let mut parents = Vec::new();
            for group in groups {
                let child = self.append(page(kind, group))?;
                let value = child.to_ne_bytes().into();
                parents.push(Element { key: group[0].key, value, is_bucket: false });
            }
            (kind, elements) = (BRANCH, parents);
        }
    }

    /// Appends `page` with the overflow pages that it needs, and returns its number.
    fn append(&mut self, mut page: Vec<u8>) -> io::Result<u64> {
        let id = self.next_page;
        let span = page.len().div_ceil(PAGE);
        page[..8].copy_from_slice(&id.to_ne_bytes());
        page[12..16].copy_from_slice(&(span as u32 - 1).to_ne_bytes());
        page.resize(span * PAGE, 0);
        self.file.write_all(&page)?;
        self.next_page += span as u64;
        Ok(id)
    }
}

/// Groups `elements` by page. Of several groups each has at least two, since bbolt panics when it
/// rebalances below a branch with one child.
fn split<'a, 'b>(kind: u16, elements: &'a [Element<'b>]) -> Vec<&'a [Element<'b>]> {
    let mut groups = Vec::new();
    let (mut start, mut size) = (0, PAGE_HEADER);
    for (position, element) in elements.iter().enumerate() {
        let is_full = size + element.size(kind) > PAGE;
        if is_full && position - start >= 2 && elements.len() - position >= 2 {
            groups.push(&elements[start..position]);
            (start, size) = (position, PAGE_HEADER);
        }
        size += element.size(kind);
    }
    groups.push(&elements[start..]);
    groups
}

impl Element<'_> {
    /// The room that it takes in a page of this kind.
    fn size(&self, kind: u16) -> usize {
        ELEMENT + self.key.len() + if kind == LEAF { self.value.len() } else { 0 }
    }
}

/// A page that has no number yet.
fn page(kind: u16, elements: &[Element<'_>]) -> Vec<u8> {
    let mut page = vec![0; PAGE_HEADER];
    page[8..10].copy_from_slice(&kind.to_ne_bytes());
    page[10..12].copy_from_slice(&(elements.len() as u16).to_ne_bytes());
    let mut data = Vec::new();
    for (position, Element { key, value, is_bucket }) in elements.iter().enumerate() {
        // The distance from the element to its key.
        let offset = (elements.len() - position) * ELEMENT + data.len();
        data.extend_from_slice(key);
        if kind == LEAF {
            let fields = [usize::from(*is_bucket), offset, key.len(), value.len()];
            page.extend(fields.map(|field| (field as u32).to_ne_bytes()).concat());
            data.extend_from_slice(value);
        } else {
            page.extend([offset, key.len()].map(|field| (field as u32).to_ne_bytes()).concat());
            page.extend_from_slice(value);
        }
    }
    page.extend(data);
    page
}
