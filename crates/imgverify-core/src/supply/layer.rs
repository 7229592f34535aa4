//! Makes a layer's tar again, from its headers in the cache and its files in snapshots.

use std::{
    collections::HashMap,
    io::{self, Read},
};

use imgverify_engine::{
    Digest, Result, Run,
    fs::path,
    layer::{cached::CachedLayer, headers::Headers},
};

use super::files::{Directories, FoundFile, WantedFile};

/// A layer of which every file has been found with the right hash.
pub struct RebuiltLayer {
    headers: Headers,
    /// By entry.
    files: HashMap<u32, FoundFile>,
    /// The size of the tar.
    pub size: u64,
}

/// Why a layer cannot be made again.
#[derive(Clone, Debug)]
pub enum Lack {
    /// The cache does not have its headers and its file list.
    Headers,
    /// No snapshot has a sound copy of the files at these rooted paths.
    Files(Vec<Vec<u8>>),
}

impl RebuiltLayer {
    pub fn find(
        run: &Run,
        directories: &Directories,
        diff_id: Digest,
    ) -> Result<Result<Self, Lack>> {
        let cached = run.cache().and_then(|cache| {
            Some((Headers::load(cache, diff_id)?, CachedLayer::load(cache, diff_id).found()?))
        });
        let Some((headers, layer)) = cached else { return Ok(Err(Lack::Headers)) };
        let mut wanted = Vec::new();
        for (index, entry) in layer.listing.entries() {
            if let Some(&hash) = layer.hashes.get(index) {
                let path = path::join(entry.parent, entry.name);
                wanted.push((index, WantedFile { path, size: entry.size, hash }));
            }
        }

        let found = directories.find(run, &Vec::from_iter(wanted.iter().map(|(_, file)| file)))?;
        let (mut files, mut lacking) = (HashMap::new(), Vec::new());
        for ((index, file), found) in wanted.into_iter().zip(found) {
            if let Some(found) = found {
                files.insert(index, found);
            } else {
                lacking.push(file.path);
            }
        }
        if !lacking.is_empty() {
            return Ok(Err(Lack::Files(lacking)));
        }
        Ok(Ok(Self { headers, files, size: layer.unpacked_size }))
    }

    /// The tar. A file may have changed since it was found, so the reader must check the diff ID.
    pub fn read(&self, run: &Run) -> impl Read {
        self.headers.join(|entry, range| {
            let file = self.files.get(&entry).ok_or(io::ErrorKind::InvalidData)?.open()?;
            Ok(run.reading().stream_of(file, range))
        })
    }
}
