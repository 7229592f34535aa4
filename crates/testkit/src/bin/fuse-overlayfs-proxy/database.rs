//! Reads and writes the snapshotter's `metadata.db`, in bbolt's format and with containerd's keys.
//!
//! Each save appends the whole tree and then writes a meta page, so a reader never sees half of one.
//! It shares no code with imgverify, whose rebuilt files it reads.

use std::{collections::BTreeMap, fs::File, io, os::unix::fs::FileExt};

use prost::encoding::{decode_varint, encode_varint};

use crate::store::Snapshot;

const PAGE: usize = 4096;

/// A key, its value, and whether that is a bucket.
type Item = (Vec<u8>, Vec<u8>, bool);

fn page_header(id: u64, flags: u16, count: usize, overflow: usize) -> Vec<u8> {
    [
        &id.to_ne_bytes()[..],
        &flags.to_ne_bytes(),
        &(count as u16).to_ne_bytes(),
        &(overflow as u32).to_ne_bytes(),
    ]
    .concat()
}

/// A leaf's elements and data, without its page header.
fn leaf(items: &[Item]) -> Vec<u8> {
    let (mut elements, mut data) = (Vec::new(), Vec::new());
    for (index, (key, value, is_bucket)) in items.iter().enumerate() {
        let position = 16 * (items.len() - index) + data.len();
        elements.extend(
            [usize::from(*is_bucket), position, key.len(), value.len()]
                .iter()
                .flat_map(|number| (*number as u32).to_ne_bytes()),
        );
        data.extend([&key[..], value].concat());
    }
    [elements, data].concat()
}

fn inline_bucket(name: &str, sequence: u64, items: &[Item]) -> Item {
    let header = [0, sequence].map(u64::to_ne_bytes).concat();
    (name.into(), [header, page_header(0, 2, items.len(), 0), leaf(items)].concat(), true)
}

fn varint(number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(number, &mut bytes);
    bytes
}

pub fn save(file: &File, last_id: u64, snapshots: &BTreeMap<String, Snapshot>) -> io::Result<()> {
    let record = |(key, snapshot): (&String, &Snapshot)| {
        let fields = [
            ("id", varint(snapshot.id)),
            ("inodes", varint(snapshot.inodes << 1)),
            ("kind", vec![snapshot.kind]),
            ("parent", snapshot.parent.clone().into()),
            ("size", varint(snapshot.size << 1)),
        ];
        inline_bucket(key, 0, &fields.map(|(name, value)| (name.into(), value, false)))
    };
    let records: Vec<_> = snapshots.iter().map(record).collect();
    let body = leaf(&[inline_bucket("v1", 0, &[inline_bucket("snapshots", last_id, &records)])]);
    let (root, span) =
        ((file.metadata()?.len() / PAGE as u64).max(2), (16 + body.len()).div_ceil(PAGE));
    let mut page = [page_header(root, 2, 1, span - 1), body].concat();
    page.resize(span * PAGE, 0);
    file.write_all_at(&page, root * PAGE as u64)?;

    // The root's position only grows, so it serves as the transaction id.
    let mut meta = [0xED0C_DAED, 2, PAGE as u32, 0].map(u32::to_ne_bytes).concat();
    meta.extend([root, 0, u64::MAX, root + span as u64, root].map(u64::to_ne_bytes).concat());
    let sum = meta.iter().fold(0xcbf2_9ce4_8422_2325u64, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    });
    (0..2).try_for_each(|id| {
        file.write_all_at(
            &[page_header(id, 4, 0, 0), meta.clone(), sum.to_ne_bytes().into()].concat(),
            id * PAGE as u64,
        )
    })
}

fn number(bytes: &[u8], at: usize, size: usize) -> usize {
    bytes[at..at + size].iter().rev().fold(0, |number, byte| number << 8 | usize::from(*byte))
}

/// Adds the keys and values below `page`.
fn read_page<'a>(file: &'a [u8], page: &'a [u8], entries: &mut BTreeMap<&'a [u8], &'a [u8]>) {
    for index in 0..number(page, 10, 2) {
        let element = &page[16 + 16 * index..];
        if number(page, 8, 2) == 1 {
            read_page(file, &file[number(element, 8, 8) * PAGE..], entries);
        } else {
            let (key, rest) = element[number(element, 4, 4)..].split_at(number(element, 8, 4));
            entries.insert(key, &rest[..number(element, 12, 4)]);
        }
    }
}

/// The entries of the bucket with this header.
fn bucket<'a>(file: &'a [u8], header: &'a [u8]) -> BTreeMap<&'a [u8], &'a [u8]> {
    let mut entries = BTreeMap::new();
    match number(header, 0, 8) {
        0 => read_page(file, &header[16..], &mut entries),
        page => read_page(file, &file[page * PAGE..], &mut entries),
    }
    entries
}

/// The last id and the snapshots in a sound file.
pub fn load(file: &[u8]) -> Option<(u64, BTreeMap<String, Snapshot>)> {
    let metas = [file.get(..PAGE)?, file.get(PAGE..2 * PAGE)?];
    let newest = metas.into_iter().max_by_key(|meta| number(meta, 64, 8))?;
    let v1 = bucket(file, bucket(file, &newest[32..]).get(&b"v1"[..])?);
    let header = v1.get(&b"snapshots"[..])?;
    let mut snapshots = BTreeMap::new();
    for (key, record) in bucket(file, header) {
        let record = bucket(file, record);
        let field = |name: &str| record.get(name.as_bytes()).copied().unwrap_or_default();
        let varint = |name| decode_varint(&mut field(name)).unwrap_or(0);
        let snapshot = Snapshot {
            id: varint("id"),
            kind: field("kind")[0],
            parent: String::from_utf8_lossy(field("parent")).into(),
            size: varint("size") >> 1,
            inodes: varint("inodes") >> 1,
        };
        snapshots.insert(String::from_utf8_lossy(key).into(), snapshot);
    }
    Some((number(header, 8, 8) as u64, snapshots))
}
