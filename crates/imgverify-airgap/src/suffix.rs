//! What the suffix of an archive's name means.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use imgverify_engine::layer::Compression;

/// k3s picks its decoder by these suffixes alone. The first for each compression is the usual one.
pub const K3S: [(&str, Compression); 8] = [
    (".tar", Compression::None),
    (".tar.gz", Compression::Gzip),
    (".tgz", Compression::Gzip),
    (".tar.bz2", Compression::Bzip2),
    (".tbz", Compression::Bzip2),
    (".tar.lz4", Compression::Lz4),
    (".tar.zst", Compression::Zstd),
    (".tzst", Compression::Zstd),
];

/// The compression that k3s expects of a file called `name`, if it would read it at all.
pub fn compression(name: &[u8]) -> Option<Compression> {
    let known = K3S.iter().find(|(suffix, _)| name.ends_with(suffix.as_bytes()));
    known.map(|(_, compression)| *compression)
}

/// The suffix under which k3s reads `compression`, if it does at all.
pub fn usual(compression: Compression) -> Option<&'static str> {
    K3S.iter().find(|(_, own)| *own == compression).map(|(suffix, _)| *suffix)
}

/// `path` without any suffix of a tar or a compression.
pub fn stem(path: &Path) -> &Path {
    const ENDINGS: [&str; 12] =
        ["tar", "gz", "gzip", "tgz", "bz2", "tbz", "lz4", "zst", "zstd", "tzst", "xz", "txz"];
    let mut name = path.as_os_str().as_bytes();
    while let Some(dot) = name.iter().rposition(|byte| *byte == b'.')
        && ENDINGS.iter().any(|ending| name[dot + 1..].eq_ignore_ascii_case(ending.as_bytes()))
    {
        name = &name[..dot];
    }
    Path::new(OsStr::from_bytes(name))
}
