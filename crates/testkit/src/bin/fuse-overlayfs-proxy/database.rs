//! Writes the snapshotter's `metadata.db`, in bbolt's format and with containerd's keys.
//!
//! Each save appends the whole tree and then writes a meta page, so a reader never sees half of one.

use std::{collections::BTreeMap, fs::File, io, os::unix::fs::FileExt};

use prost::encoding::encode_varint;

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
