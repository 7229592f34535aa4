//! The outside of an archive: its compression, its checksum, and whether it is whole.

use imgverify_engine::{
    Code, Digest,
    layer::Compression,
    report::{Draft, text},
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
    Undecodable { before: u64, why: String },
    /// The tar breaks just `before` this byte of the uncompressed stream.
    BadHeader { before: u64 },
}

impl Envelope {
    pub fn whole(size: u64) -> Self {
        Self { size, end_marker: true, ..Self::default() }
    }

    /// The finding for a stream that does not reach its proper end.
    pub fn damage_finding(&self, name: &str) -> Option<Draft> {
        let byte = |offset: &u64| format!("byte {}", text::grouped(*offset));
        let cut = |place: String| {
            let draft = Draft::new(
                Code::ArchiveTruncated,
                format!("{name} is cut short at {}{place}", byte(&self.size)),
            );
            let fat32 = self.size == u64::from(u32::MAX);
            let fix = if fat32 {
                "copy it again, and not to FAT32, which holds no larger file"
            } else {
                "download or copy it again"
            };
            draft.found(text::count(self.size, "byte")).symptom("unexpected EOF").fix(fix)
        };
        let corrupt = |place: String, symptom: &str| {
            Draft::new(Code::ArchiveCorrupt, format!("{name} is damaged {place}"))
                .symptom(symptom)
                .fix("download or copy it again")
        };
        Some(match &self.damage {
            None if self.end_marker => return None,
            None => cut(", between two members".into()),
            Some(Damage::Cut { inside: None }) => cut(String::new()),
            Some(Damage::Cut { inside: Some(member) }) => {
                cut(format!(", inside {}", String::from_utf8_lossy(member)))
            }
            Some(Damage::Undecodable { before, why }) => corrupt(
                format!(
                    "before {}: its {} stream cannot be decoded",
                    byte(before),
                    self.compression
                ),
                why,
            ),
            Some(Damage::BadHeader { before }) => corrupt(
                format!("just before {} of its tar", byte(before)),
                "archive/tar: invalid tar header",
            ),
        })
    }

    /// The finding for an archive that is right on the disk, and so wrong in memory.
    pub fn divergence_finding(&self, name: &str) -> Option<Draft> {
        self.diverged.then(|| {
            Draft::new(
                Code::ArchiveCorrupt,
                format!("{name} has other bytes in memory than on the disk"),
            )
            .cause("an import would read the page cache; faulty memory can change that")
            .fix("drop the page cache with sysctl vm.drop_caches=1, or copy the archive again")
        })
    }

    pub fn joined_finding(&self, name: &str) -> Option<Draft> {
        self.joined.then(|| {
            Draft::new(
                Code::Unverified,
                format!("another archive follows the end of {name}, and no importer reads it"),
            )
            .cause("two archives were joined, as cat does")
            .symptom("none: its images are just not there")
            .fix("keep them as separate files, or save all the images with one command")
        })
    }

    /// Whether the damage is one that an importer never meets: it needs no end marker, and stops
    /// at one, before any padding or junk that follows the last compressed frame.
    pub fn is_harmless(&self) -> bool {
        match &self.damage {
            None => true,
            Some(Damage::Undecodable { why, .. }) => {
                self.end_marker
                    && ["invalid gzip header", "Unknown frame descriptor"].contains(&why.as_str())
            }
            Some(_) => false,
        }
    }
}
