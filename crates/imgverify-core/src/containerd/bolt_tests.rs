//! Reads bolt files that are made page by page, sound and damaged.

use std::{cell::Cell, io};

use super::{Database, Pages};

const PAGE: usize = 4096;
const NO_FREELIST: u64 = u64::MAX;

fn page(id: u64, kind: u16, count: usize, body: &[u8]) -> Vec<u8> {
    let count = count as u16;
    [&id.to_ne_bytes()[..], &kind.to_ne_bytes(), &count.to_ne_bytes(), &[0; 4], body].concat()
}

fn meta(id: u64, root: u64, transaction: u64) -> Vec<u8> {
    let mut body = [0xED0C_DAED, 2, PAGE as u32, 0].map(u32::to_ne_bytes).concat();
    body.extend([root, 0, NO_FREELIST, 7, transaction].map(u64::to_ne_bytes).concat());
    let fnv = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    body.extend(body.iter().fold(0xcbf2_9ce4_8422_2325, fnv).to_ne_bytes());
    page(id, 4, 0, &body)
}

/// Each item is a key, a value, and whether that is a bucket.
fn leaf(id: u64, items: &[(&str, Vec<u8>, bool)]) -> Vec<u8> {
    let (mut elements, mut data) = (Vec::new(), Vec::new());
    for (position, (key, value, is_bucket)) in items.iter().enumerate() {
        let offset = (items.len() - position) * 16 + data.len();
        let fields = [usize::from(*is_bucket), offset, key.len(), value.len()];
        elements.extend(fields.map(|field| (field as u32).to_ne_bytes()).concat());
        data.extend([key.as_bytes(), value].concat());
    }
    page(id, 2, items.len(), &[elements, data].concat())
}

/// Each child is its first key, of one byte, and its page.
fn branch(id: u64, children: &[(u8, u64)]) -> Vec<u8> {
    let mut body = Vec::new();
    for (position, (_, child)) in children.iter().enumerate() {
        let offset = ((children.len() - position) * 16 + position) as u32;
        body.extend(
            [&offset.to_ne_bytes()[..], &1u32.to_ne_bytes(), &child.to_ne_bytes()].concat(),
        );
    }
    body.extend(children.iter().map(|(key, _)| key));
    page(id, 1, children.len(), &body)
}

fn bucket(root: u64, sequence: u64) -> Vec<u8> {
    [root, sequence].map(u64::to_ne_bytes).concat()
}

/// The older transaction has the value `old`. The newer has the bucket `v1` on two leaves, and an
/// inline bucket in it.
fn pages() -> Vec<Vec<u8>> {
    let inline = [bucket(0, 0), leaf(0, &[("size", vec![5], false)])].concat();
    vec![
        meta(0, 2, 8),
        meta(1, 3, 9),
        leaf(2, &[("old", b"1".into(), false)]),
        leaf(3, &[("v1", bucket(4, 42), true)]),
        branch(4, &[(b'a', 5), (b'm', 6)]),
        leaf(5, &[("a", b"first".into(), false)]),
        leaf(6, &[("m", inline, true)]),
    ]
}

fn file(mut pages: Vec<Vec<u8>>) -> Vec<u8> {
    for page in &mut pages {
        page.resize(PAGE, 0);
    }
    pages.concat()
}

fn read(change: impl FnOnce(&mut Vec<Vec<u8>>)) -> Database {
    let mut pages = pages();
    change(&mut pages);
    Database::read(&&file(pages)[..]).unwrap()
}

#[test]
fn the_newest_transaction_is_read_whole() {
    let Database { root, damage } = read(|_| {});
    let v1 = root.bucket("v1");
    assert_eq!(damage, []);
    assert_eq!((v1.text("a"), v1.sequence), ("first".into(), 42));
    assert_eq!((v1.bucket("m").unsigned("size"), v1.bucket("m").signed("size")), (Some(5), -3));
    assert_eq!(root.bytes("old"), b"");
}

#[test]
fn a_torn_meta_page_falls_back_on_the_other() {
    let Database { root, damage } = read(|pages| pages[1][40] ^= 1);
    assert_eq!(root.bytes("old"), b"1");
    assert_eq!(Vec::from_iter(damage.iter().map(|own| (own.page, own.survivable))), [(1, true)]);
}

#[test]
fn a_damaged_page_is_named_and_the_rest_is_read() {
    type Change = fn(&mut Vec<Vec<u8>>);
    let cases: [(Change, u64, &str); 6] = [
        (|pages| pages[6].clear(), 6, "is zeroed"),
        (|pages| pages.truncate(6), 6, "lies past the end of the file"),
        (|pages| pages[6] = pages[5].clone(), 6, "holds another page, or other data"),
        (|pages| pages[6] = page(6, 0x10, 0, &[]), 6, "has the wrong type"),
        (|pages| pages[6] = page(6, 2, 300, &[0xff; 64]), 6, "has broken elements"),
        (|pages| pages[4] = branch(4, &[(b'a', 5), (b'm', 4)]), 4, "is used twice"),
    ];
    for (change, page, why) in cases {
        let Database { root, damage } = read(change);
        let found: Vec<_> = damage.iter().map(|own| (own.page, own.why, own.survivable)).collect();
        assert_eq!(found, [(page, why, false)]);
        assert_eq!(root.bucket("v1").text("a"), "first", "{why}");
    }
}

/// A file that a transaction changes while it is read: after some reads it is `after`.
struct Changing {
    before: Vec<u8>,
    after: Vec<u8>,
    reads_left: Cell<usize>,
}

impl Pages for Changing {
    fn read(&self, offset: u64, size: u64) -> io::Result<Option<Vec<u8>>> {
        let left = self.reads_left.replace(self.reads_left.get().saturating_sub(1));
        let bytes = if left > 0 { &self.before } else { &self.after };
        Pages::read(&&bytes[..], offset, size)
    }
}

#[test]
fn a_page_that_is_reused_during_a_read_is_no_damage() {
    let mut later = pages();
    later[0] = meta(0, 2, 10);
    later[6].clear();
    for reads in 0..7 {
        let (before, after) = (file(pages()), file(later.clone()));
        let database =
            Database::read(&Changing { before, after, reads_left: reads.into() }).unwrap();
        assert_eq!(
            (database.root.bytes("old"), &database.damage[..]),
            (&b"1"[..], &[][..]),
            "{reads}"
        );
    }
}
