//! Reads bolt files that are made page by page, sound and damaged.

use std::{cell::Cell, io};

use super::{Bucket, Bytes, Database, Pages, Sink, feed, salvage, write};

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
    let Database { root, damage, .. } = read(|_| {});
    let v1 = root.bucket("v1");
    assert_eq!(damage, []);
    assert_eq!((v1.text("a"), v1.sequence), ("first".into(), 42));
    assert_eq!((v1.bucket("m").unsigned("size"), v1.bucket("m").signed("size")), (Some(5), -3));
    assert_eq!(root.bytes("old"), b"");
}

#[test]
fn a_torn_meta_page_falls_back_on_the_other() {
    let Database { root, damage, .. } = read(|pages| pages[1][40] ^= 1);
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
        let Database { root, damage, .. } = read(change);
        let found: Vec<_> = damage.iter().map(|own| (own.page, own.why, own.survivable)).collect();
        assert_eq!(found, [(page, why, false)]);
        assert_eq!(root.bucket("v1").text("a"), "first", "{why}");
    }
}

/// A file that is each of `states` for so many reads, and then stays the last.
struct Busy {
    states: Vec<Vec<u8>>,
    reads_of_each: usize,
    reads: Cell<usize>,
}

impl Pages for Busy {
    fn read(&self, offset: u64, size: u64) -> io::Result<Option<Vec<u8>>> {
        let state = self.reads.replace(self.reads.get() + 1) / self.reads_of_each;
        Pages::read(&&self.states[state.min(self.states.len() - 1)][..], offset, size)
    }
}

#[test]
fn a_page_that_is_reused_during_a_read_is_no_damage() {
    let mut later = pages();
    later[0] = meta(0, 2, 10);
    later[6].clear();
    for reads in 1..7 {
        let states = vec![file(pages()), file(later.clone())];
        let database =
            Database::read(&Busy { states, reads_of_each: reads, reads: Cell::new(0) }).unwrap();
        assert_eq!(
            (database.root.bytes("old"), &database.damage[..]),
            (&b"1"[..], &[][..]),
            "{reads}"
        );
    }
}

/// A tree with few and many keys, small and large values, and empty buckets.
fn random_bucket(random: &mut fastrand::Rng, depth: u32) -> Bucket {
    let bytes = |random: &mut fastrand::Rng, least: usize| {
        let most = [8, 80, 80, 80, 80, 80, 3000, 9000][random.usize(..8)];
        (0..random.usize(least..most)).map(|_| random.u8(1..)).collect::<Vec<_>>()
    };
    let mut bucket = Bucket { sequence: random.u64(..), ..Bucket::default() };
    for _ in 0..[0, 1, 2, 3, 5, 60][random.usize(..6)] {
        let key = bytes(random, 1);
        if bucket.values.get(&key).is_some() || bucket.buckets.contains_key(&key[..]) {
            continue;
        }
        if depth > 0 && random.usize(..4) == 0 {
            bucket.buckets.insert(key.into(), random_bucket(random, depth - 1));
        } else {
            bucket.values.insert(&key, &bytes(random, 0));
        }
    }
    bucket
}

fn random_root(seed: u64) -> Bucket {
    let mut root = Bucket::default();
    *root.bucket_mut("v1") = random_bucket(&mut fastrand::Rng::with_seed(seed), 2);
    root
}

fn encode(root: &Bucket, transaction: u64) -> Vec<u8> {
    let mut file = Vec::new();
    write(root, transaction, io::Cursor::new(&mut file)).unwrap();
    file
}

#[test]
fn a_file_with_no_room_is_an_error_and_no_database() {
    let root = random_root(1);
    let size = encode(&root, 0).len();
    for room in [PAGE, 3 * PAGE, size / 2, size - 1] {
        let mut file = vec![0; room];
        let buffered = io::BufWriter::with_capacity(size, io::Cursor::new(&mut file[..]));
        assert!(write(&root, 0, buffered).is_err(), "{room}");
        assert_eq!(Database::read(&&file[..]).unwrap().transaction, None, "{room}");
    }
}

#[test]
fn what_is_written_is_read_back() {
    for seed in 0..60 {
        let root = random_root(seed);
        let read = Database::read(&&encode(&root, seed)[..]).unwrap();
        assert!(read.root == root, "seed {seed}");
        assert_eq!((read.damage, read.is_cut_short), (vec![], false), "seed {seed}");
        assert!(read.transaction.is_some_and(|number| number > seed), "seed {seed}");
    }
}

#[test]
fn numbers_and_times_are_as_go_writes_them() {
    let mut bucket = Bucket::default();
    bucket.put_signed("version", 3);
    bucket.put_signed("size", -300);
    bucket.put_time("createdat", 1_700_000_000_000_000_007);
    assert_eq!((bucket.bytes("version"), bucket.signed("size")), (&[6][..], -300));
    assert_eq!(bucket.bytes("createdat"), b"\x01\0\0\0\x0e\xdc\xe5\xe8\0\0\0\0\x07\xff\xff");
    assert_eq!(bucket.time("createdat"), 1_700_000_000_000_000_007);
}

/// Whether all that `part` holds is in `whole`, and all that it lacks is marked as lost.
fn is_honest_part(part: &Bucket, whole: &Bucket) -> bool {
    let has_all = part.values == whole.values && part.buckets.len() == whole.buckets.len();
    (has_all || part.has_lost_page)
        && part.values.iter().all(|(key, value)| whole.values.get(key) == Some(value))
        && part
            .buckets
            .iter()
            .all(|(key, own)| is_honest_part(own, whole.buckets.get(key).unwrap()))
}

#[test]
fn a_zeroed_page_never_gives_a_wrong_value_or_hides_a_loss() {
    let mut root = Bucket::default();
    for number in 0..150 {
        let record = root.bucket_mut("v1").bucket_mut(&format!("record-{number}"));
        record.put("spec", vec![b'x'; if number % 50 == 0 { 10_000 } else { 30 }]);
    }
    let sound = encode(&root, 0);
    for page in 3..sound.len() / PAGE {
        let mut file = sound.clone();
        file[page * PAGE..][..PAGE].fill(0);
        let read = Database::read(&&file[..]).unwrap();
        assert!(!read.root.is_whole() && is_honest_part(&read.root, &root), "page {page}");
    }
}

#[test]
fn the_transaction_before_fills_what_the_newest_has_lost() {
    let mut pages = pages();
    pages[2] = leaf(2, &[("v1", bucket(5, 41), true)]);
    pages[4].clear();
    let file = file(pages);
    let v1 = salvage(&&file[..], file.len() as u64).unwrap().root.bucket("v1").clone();
    assert_eq!((v1.text("a"), v1.sequence, v1.is_whole()), ("first".into(), 42, true));
}

#[test]
fn a_tree_is_found_without_its_meta_pages() {
    for seed in 0..10 {
        let root = random_root(seed);
        let mut file = encode(&root, 0);
        file[..2 * PAGE].fill(0);
        assert!(salvage(&&file[..], file.len() as u64).unwrap().root == root, "seed {seed}");
    }
}

#[test]
fn a_leaf_that_has_lost_its_parent_is_a_stray() {
    let mut pages = pages();
    pages[4].clear();
    let file = file(pages);
    let strays = salvage(&&file[..], file.len() as u64).unwrap().strays;
    let [stray] = &strays[..] else { panic!("{strays:?}") };
    assert_eq!(stray.buckets["m"].1.unsigned("size"), Some(5));
}

/// Keeps the buckets at the second level, and the sequences of those above.
#[derive(Debug, Default, PartialEq)]
struct SecondLevel(Vec<(Vec<Bytes>, Bucket)>);

impl Sink for SecondLevel {
    fn is_table(&self, path: &[Bytes]) -> bool {
        path.len() < 2
    }

    fn add(&mut self, path: &[Bytes], bucket: &Bucket) {
        let sequence = Bucket { sequence: bucket.sequence, ..Bucket::default() };
        self.0.push((path.into(), if self.is_table(path) { sequence } else { bucket.clone() }));
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

#[test]
fn a_sink_gets_each_record_once_however_busy_the_file_is() {
    for seed in 0..20 {
        let root = random_root(seed);
        let mut expected = SecondLevel::default();
        feed(&mut expected, &root);
        assert_eq!(expected.0.len(), 1 + root.bucket("v1").buckets.len());
        for transactions in [1, 2, 3, 6] {
            let states = (0..transactions).map(|number| encode(&root, 2 * number)).collect();
            let file = Busy { states, reads_of_each: 9, reads: Cell::new(0) };
            let mut sink = SecondLevel::default();
            assert_eq!(Database::read_into(&file, &mut sink).unwrap().damage, []);
            assert!(sink == expected, "seed {seed}, {transactions} transactions");
        }
    }
}

#[test]
fn a_record_that_is_deleted_during_a_busy_read_is_whole_or_absent() {
    let mut root = Bucket::default();
    root.bucket_mut("v1").bucket_mut("empty");
    let later = root.clone();
    root.bucket_mut("v1").bucket_mut("gone").put("name", "gone");
    let mut outcomes = std::collections::BTreeSet::new();
    for deleted_at in 0..12u64 {
        let state =
            |number: u64| encode(if number < deleted_at { &root } else { &later }, 2 * number);
        // Each of the first reads has a transaction of its own, so no deep try succeeds.
        let mut states: Vec<_> = (0..12).map(|number| encode(&root, 100 + 2 * number)).collect();
        states.extend((0..12).flat_map(|number| vec![state(number); 13]));
        let busy = || Busy { states: states.clone(), reads_of_each: 1, reads: Cell::new(0) };
        let read = Database::read(&busy()).unwrap().root;
        assert!(read == root || read == later, "{deleted_at}: {read:?}");

        let (mut sink, mut expected) = (SecondLevel::default(), SecondLevel::default());
        Database::read_into(&busy(), &mut sink).unwrap();
        feed(&mut expected, if sink.0.len() == 3 { &root } else { &later });
        assert_eq!(sink, expected, "{deleted_at}");
        outcomes.insert(sink.0.len());
    }
    assert_eq!(outcomes, [2, 3].into());
}
