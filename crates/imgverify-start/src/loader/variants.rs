//! Builds of a library for certain CPUs, which glibc prefers to the plain one.

use bstr::ByteSlice;
use imgverify_engine::{fs::path, layer::meta::Kind};

use super::Loader;
use crate::{container::Container, failure::Halt};

/// The subfolders, in the order in which they nest. Since glibc 2.37 only the first `CURRENT` count.
const SUBFOLDERS: [&str; 19] = [
    "glibc-hwcaps/x86-64-v4",
    "glibc-hwcaps/x86-64-v3",
    "glibc-hwcaps/x86-64-v2",
    "glibc-hwcaps/power10",
    "glibc-hwcaps/power9",
    "glibc-hwcaps/z15",
    "glibc-hwcaps/z14",
    "tls",
    "haswell",
    "xeon_phi",
    "avx512_1",
    "x86_64",
    "i686",
    "sse2",
    "aarch64",
    "atomics",
    "v7l",
    "neon",
    "vfp",
];
const CURRENT: usize = 7;
/// As in `tls/haswell/avx512_1/x86_64`.
const DEEPEST: usize = 4;

/// The subfolders that the glibc loader with these bytes may search.
pub(super) fn known_to(loader: &[u8]) -> &'static [&'static str] {
    let is_current = loader.contains_str("glibc-hwcaps") && !loader.contains_str("Legacy HWCAP");
    if is_current { &SUBFOLDERS[..CURRENT] } else { &SUBFOLDERS }
}

impl Container<'_> {
    /// `candidates`, each after its builds in the subfolders that `loader` searches.
    pub(super) fn with_variants(
        &mut self,
        loader: &Loader,
        candidates: Vec<Vec<u8>>,
    ) -> Result<Vec<Vec<u8>>, Halt> {
        if loader.variants.is_empty() {
            return Ok(candidates);
        }
        let mut all = Vec::new();
        for candidate in &candidates {
            let (folder, name) = path::split(candidate);
            let key = (folder.to_vec(), loader.variants.len());
            if !self.variant_folders.contains_key(&key) {
                let found = self.subfolders(folder, loader.variants, DEEPEST)?;
                self.variant_folders.insert(key.clone(), found);
            }
            all.extend(self.variant_folders[&key].iter().map(|folder| path::join(folder, name)));
            all.push(candidate.clone());
        }
        self.budget.charge(all.iter().map(Vec::len).sum())?;
        Ok(all)
    }

    /// The directories below `folder` whose paths are made of `names`, deepest first.
    fn subfolders(
        &mut self,
        folder: &[u8],
        names: &[&str],
        depth: usize,
    ) -> Result<Vec<Vec<u8>>, Halt> {
        let mut found = Vec::new();
        for name in names {
            let below = path::join(folder, name.as_bytes());
            if self.resolve(&below)?.is_ok_and(|(_, stat)| stat.kind == Kind::Directory) {
                if depth > 1 {
                    found.extend(self.subfolders(&below, names, depth - 1)?);
                }
                found.push(below);
            }
        }
        Ok(found)
    }
}
