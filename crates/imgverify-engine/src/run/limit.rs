//! The stated limits on input. Each is far above real use.

use std::fmt;

/// A limit on input. Passing one stops the run with [`Error::Limit`](crate::Error::Limit).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// Bytes in one index, manifest, config, list or Kubernetes manifest.
    DocumentSize,
    /// Bytes in all the JSON members of one archive, or to parse for one image.
    DocumentsTotal,
    /// Indexes nested in one another.
    IndexDepth,
    /// Indexes and manifests below one image name.
    Manifests,
    /// Layers in one image.
    Layers,
    /// Members in one archive.
    Members,
    /// Entries in one layer.
    Entries,
    /// Bytes in one path or link target.
    PathLength,
    /// Bytes in the extended headers of one tar entry.
    HeaderSize,
    /// Bytes that the file list of one layer or archive takes, with its names, link targets and xattrs.
    ListingSize,
    /// Bytes in a zstd window or an xz dictionary.
    DecoderMemory,
    /// Bytes that the input may unpack to, beyond 1,000 times its own size. Entries, the
    /// directories that they imply, and documents that are used many times all count.
    Expansion,
    /// Bytes after the end marker of a tar stream.
    TrailingBytes,
}

impl Limit {
    /// The largest value that is accepted.
    pub const fn value(self) -> u64 {
        self.row().1
    }

    const fn row(self) -> (&'static str, u64, &'static str) {
        match self {
            // containerd's own cap on manifest.json.
            Self::DocumentSize => ("document size", 20 << 20, "20 MiB"),
            Self::DocumentsTotal => ("total JSON size", 128 << 20, "128 MiB"),
            Self::IndexDepth => ("index depth", 16, "16"),
            Self::Manifests => ("manifests per image", 10_000, "10,000"),
            // overlayfs stops at 500.
            Self::Layers => ("layers per image", 1024, "1,024"),
            Self::Members => ("entries per archive", 200_000, "200,000"),
            Self::Entries => ("entries per layer", 5_000_000, "5,000,000"),
            // PATH_MAX: containerd cannot create a longer one.
            Self::PathLength => ("path length", 4096, "4,096 bytes"),
            // Go's archive/tar has the same cap.
            Self::HeaderSize => ("tar header size", 1 << 20, "1 MiB"),
            Self::ListingSize => ("file list size", 192 << 20, "192 MiB"),
            // What containerd's zstd decoder allows.
            Self::DecoderMemory => ("decoder memory", 512 << 20, "512 MiB"),
            Self::Expansion => ("expansion", 16 << 30, "16 GiB plus 1,000 times the packed size"),
            Self::TrailingBytes => ("trailing bytes", 64 << 20, "64 MiB after the end of a tar"),
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, _, value) = self.row();
        write!(f, "{name} limit ({value})")
    }
}

impl std::error::Error for Limit {}

/// Fails if `value` is past `limit`.
pub fn check(limit: Limit, value: u64) -> Result<(), Limit> {
    if value > limit.value() { Err(limit) } else { Ok(()) }
}

/// How many times its own size any input may unpack to.
pub const EXPANSION_RATIO: u64 = 1000;

/// What a byte counts against [`Limit::Expansion`] if it stays in memory to the end of a run.
/// A small input is thus refused at about 128 MiB.
pub const KEPT_BYTE: u64 = 128;

/// What a byte that the start check reads counts against [`Limit::Expansion`].
pub const READ_BYTE: u64 = 16;

/// What a byte of JSON counts against [`Limit::Expansion`], each time that it is parsed.
pub const PARSED_BYTE: u64 = 64;

/// The most that a stream of `packed` bytes may unpack to.
pub fn unpacked_size(packed: u64) -> u64 {
    packed.saturating_mul(EXPANSION_RATIO).saturating_add(Limit::Expansion.value())
}

/// The memory that a problem takes once it is a finding, without its text.
pub const FINDING_SIZE: u64 = size_of::<crate::report::Finding>() as u64;
