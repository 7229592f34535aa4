//! The outside of an archive: its compression, its checksum, and whether it is whole.

use std::io;

use imgverify_engine::{
    Digest,
    layer::{Compression, codec::NoHeader},
};

#[derive(Debug, Default)]
pub struct Envelope {
    pub compression: Compression,
    /// The largest window that a zstd frame asks for.
    pub largest_window: u64,
    /// The size as it is stored.
    pub size: u64,
    /// The first bytes after decompression.
    pub head: Vec<u8>,
    pub checksum: Option<Digest>,
    pub end_marker: bool,
    /// Whether another tar follows the end marker.
    pub joined: bool,
    pub damage: Option<Damage>,
    /// Whether the page cache has other bytes than the disk. All else here is of the disk's.
    pub diverged: bool,
}

#[derive(Debug)]
pub enum Damage {
    /// It ends early, perhaps `inside` a member.
    Cut { inside: Option<Vec<u8>> },
    /// The compression breaks, some way `before` this byte of the file.
    Undecodable { before: u64, why: io::Error },
    /// The tar breaks just `before` this byte of the uncompressed stream.
    BadHeader { before: u64 },
}

impl Envelope {
    pub fn whole(size: u64) -> Self {
        Self { size, end_marker: true, ..Self::default() }
    }

    /// Whether the damage is one that an importer never meets: it needs no end marker, and stops
    /// at one, before any padding or junk that follows the last compressed frame.
    pub fn is_harmless(&self) -> bool {
        match &self.damage {
            None => true,
            Some(Damage::Undecodable { why, .. }) => self.end_marker && NoHeader::is_in(why),
            Some(_) => false,
        }
    }
}
