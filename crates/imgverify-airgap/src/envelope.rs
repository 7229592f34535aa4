//! The outside of an archive: its compression, its checksum, and whether it is whole.

use imgverify_core::{Code, Digest, layer::Compression, list::Checksums, report::Draft, text};

use crate::input::Input;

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

    /// The finding, unless `list` vouches for the file.
    pub fn checksum_finding(&self, input: &Input, list: &Checksums) -> Option<Draft> {
        let (name, list_name) = (input.name(), list.path().display());
        let unverified = |why: String| {
            Draft::new(Code::Unverified, format!("the checksum of {name} was not checked: {why}"))
        };
        let Some(found) = self.checksum else { return Some(unverified("it is a folder".into())) };
        // Folders decide only among lines with the same file name, as for amd64/ and arm64/.
        let own = std::path::absolute(&name).unwrap_or_default();
        let likeness = |listed: &str| {
            own.iter()
                .rev()
                .zip(listed.rsplit('/'))
                .take_while(|(own, listed)| own == listed)
                .count()
        };
        let best = list.entries().map(|(listed, _)| likeness(listed)).max();
        let best = best.filter(|best| *best > 0 && !input.is_stream());
        let listed = || list.entries().filter(|(listed, _)| Some(likeness(listed)) == best);
        let twin = list.entries().find(|(_, digest)| *digest == found).map(|(name, _)| name);
        let mismatch =
            Draft::new(Code::ChecksumMismatch, format!("{name} does not match {list_name}"))
                .found(found)
                .fix("fetch the archive and the list again, from the same release");
        match (listed().next(), twin) {
            _ if listed().any(|(_, digest)| digest == found) => None,
            (Some((_, expected)), Some(twin)) => {
                Some(mismatch.expected(expected).cause(format!("it has the checksum of {twin}")))
            }
            (Some((_, expected)), None) => Some(mismatch.expected(expected)),
            // Renamed on the way, or read from a pipe.
            (None, Some(_)) => None,
            (None, None) if input.is_stream() => {
                Some(mismatch.cause("no line of the list has its checksum"))
            }
            (None, None) => Some(
                unverified(format!("{list_name} has neither its name nor its checksum"))
                    .found(text::some_of(list.entries().map(|(name, _)| name), 6))
                    .fix("give the list of the same release and architecture"),
            ),
        }
    }
}
