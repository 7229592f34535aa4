//! How far fsck can have shrunk a directory. ext4 splits a full block of names in two, and
//! `e2fsck -D` fills each to four fifths.

/// Each block ends with a checksum of this size.
const TAIL: u64 = 12;
/// An inode lists this many extents without a block.
const INLINE_EXTENTS: u64 = 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Packing {
    /// It is larger than fsck leaves one.
    Loose,
    /// It can have taken this many more bytes.
    Tight(u64),
}

/// For a directory of `size` bytes, on a filesystem with blocks of `block` bytes.
pub(super) fn packing(names: &[Box<[u8]>], size: u64, block: u64) -> Packing {
    let block = block.clamp(1 << 10, 64 << 10);
    if size <= block {
        return Packing::Tight(0);
    }
    let entries = || names.iter().map(|name| (name.len() as u64 + 8).next_multiple_of(4));
    let (total, longest) = (entries().sum::<u64>(), entries().max().unwrap_or(0));
    // One block is the root of the index, and each further one lists a block's worth of leaves.
    let with_index =
        |leaves: u64| 1 + leaves + leaves / (block / 16) + 2 * u64::from(leaves > block / 16);

    let packed = with_index(total.div_ceil((block - TAIL) * 4 / 5));
    if size > packed * block {
        return Packing::Loose;
    }
    let mut grown = with_index(total / (block / 2).saturating_sub(longest + TAIL).max(1));
    if grown > INLINE_EXTENTS {
        grown += 1;
    }
    Packing::Tight((grown * block).saturating_sub(size))
}
