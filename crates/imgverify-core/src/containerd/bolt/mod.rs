//! bbolt, the format of containerd's databases: a reader, a salvager and a writer.

mod bucket;
mod database;
mod read;
mod salvage;
#[cfg(test)]
mod tests;
mod values;
mod write;

pub(crate) use self::{
    bucket::{Bucket, Bytes},
    database::{Database, Sink, feed},
    read::Pages,
    salvage::{Salvaged, StrayLeaf, salvage},
    write::write,
};

const MAGIC: u32 = 0xED0C_DAED;
const PAGE_HEADER: usize = 16;
const ELEMENT: usize = 16;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
const META: u16 = 4;
const FREELIST: u16 = 0x10;

/// FNV-1a, which guards a meta page.
fn checksum(bytes: &[u8]) -> u64 {
    let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
    for byte in bytes {
        hash = (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    }
    hash
}
