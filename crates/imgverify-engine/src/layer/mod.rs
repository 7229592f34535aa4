//! The one pass over a layer: its digests, its file list, and what the start check needs.

pub mod cached;
mod chunks;
pub mod codec;
mod gzip;
pub mod headers;
pub mod keep;
pub mod listing;
pub mod meta;
pub mod program;
pub mod reread;
mod source;
pub mod tar;

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
};

use self::{
    cached::{CachedBlob, CachedLayer, FileHasher},
    chunks::Chunks,
    headers::{Headers, Splitter},
    keep::Keeper,
    listing::Builder,
    tar::Header,
};
pub use self::{
    codec::Compression,
    keep::Requests,
    listing::Listing,
    reread::{Reread, Wanted},
    source::Source,
};
use crate::{
    Digest, Limit, Result, Run,
    fs::path,
    oci::digest::Hasher,
    run::{limit, parallel},
};

/// What one pass learned about a blob. The blob need not be a layer at all.
#[derive(Clone, Debug)]
pub struct Scan {
    /// The digest of the blob as it is stored.
    pub digest: Digest,
    /// Its size as it is stored.
    pub size: u64,
    pub compression: Compression,
    /// The digest of the uncompressed stream, if that could be decoded to its end.
    pub diff_id: Option<Digest>,
    /// The size of the uncompressed stream.
    pub unpacked_size: u64,
    pub listing: Result<Arc<Listing>, Fault>,
}

/// Why a blob has no file list.
#[derive(Clone, Debug)]
pub enum Fault {
    /// containerd could not unpack it either.
    Invalid(String),
    /// It is past a limit.
    Limit(Limit),
}

impl From<Limit> for Fault {
    fn from(limit: Limit) -> Self {
        Self::Limit(limit)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match (tar::limit_in(&error), error.kind()) {
            (Some(limit), _) => Self::Limit(limit),
            (None, io::ErrorKind::UnexpectedEof) => Self::Invalid("it is cut short".into()),
            (None, _) => Self::Invalid(error.to_string()),
        }
    }
}

/// Sees the bodies of a layer's regular files as they stream past.
pub trait Bodies: Send {
    /// Starts the entry `index`, whose name cleans to the rooted `path`.
    fn begin(&mut self, index: u32, path: &[u8], header: &Header);
    /// The next bytes of that entry.
    fn chunk(&mut self, bytes: &[u8]);
    /// Ends that entry. It is not called if the stream breaks.
    fn end(&mut self);
}

/// What the uncompressed stream gave.
struct Unpacked {
    diff_id: Option<Digest>,
    size: u64,
    listing: Result<Arc<Listing>, Fault>,
    /// Present if the run has a cache.
    for_cache: Option<(FileHasher, Headers)>,
}

/// How to make one pass.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub run: &'a Run,
    /// The size of the blob, which bounds what it may unpack to.
    pub size: u64,
    /// Whether a second thread may hash and parse while this one decodes.
    pub two_threads: bool,
    /// Whether reading the blob counts as the run's progress.
    pub metered: bool,
    /// Whether the listing keeps what a start check is likely to need of each file.
    pub keeps: bool,
    /// The files to keep more of, because a check lacked them after an earlier pass.
    pub requests: Option<&'a Requests>,
}

impl<'a> Pass<'a> {
    /// A first, metered pass on one thread.
    pub fn new(run: &'a Run, size: u64) -> Self {
        Self { run, size, two_threads: false, metered: true, keeps: true, requests: None }
    }

    /// Reads `input` to its end. The inner error is the input's own: a bad layer is a [`Scan`].
    ///
    /// If the run has a cache, a sound layer is added to it.
    pub fn scan(
        self,
        input: &mut dyn Read,
        bodies: Option<&mut dyn Bodies>,
    ) -> Result<io::Result<Scan>> {
        let mut head = Vec::new();
        if let Err(error) = input.take(8).read_to_end(&mut head) {
            return Ok(Err(error));
        }
        let sniffed = Compression::sniff(&head);
        let mut source = Source::new(head.chain(input), self.run);
        source.metered = self.metered;
        let compressed = matches!(sniffed, Compression::Gzip | Compression::Zstd);
        source.hasher = compressed.then(Hasher::default);

        let consume = |chunks: Chunks<'_>| self.consume(chunks, compressed, bodies);
        let pump = |decoder: &mut dyn Read| {
            chunks::pump(self.run, decoder, self.size, self.two_threads, consume)
        };
        let buffer = self.size.clamp(512, 128 << 10) as usize;
        let Unpacked { diff_id, size: unpacked_size, listing, for_cache } = match sniffed {
            Compression::Gzip => {
                pump(&mut codec::gzip(BufReader::with_capacity(buffer, &mut source)))
            }
            Compression::Zstd => {
                let (input, mut window) = (BufReader::with_capacity(buffer, &mut source), 0);
                pump(&mut codec::Zstd::new(input, &mut window).map_err(parallel::internal)?)
            }
            _ => pump(&mut source),
        }?;
        let stored = source.finish();
        self.run.proceed()?;
        let listing = listing.map_err(|fault| match sniffed {
            Compression::Bzip2 | Compression::Lz4 | Compression::Xz => Fault::Invalid(format!(
                "it is {sniffed}, and containerd decodes only gzip and zstd"
            )),
            _ => fault,
        });
        // A plain layer's digest and diff ID are one hash.
        let digest = match stored.map(|digest| digest.or(diff_id)) {
            Ok(Some(digest)) => digest,
            Ok(None) => return Ok(Err(io::ErrorKind::UnexpectedEof.into())),
            Err(error) => return Ok(Err(error)),
        };
        let compression = if compressed { sniffed } else { Compression::None };
        let scan = Scan { digest, size: source.size, compression, diff_id, unpacked_size, listing };
        if let Some((hasher, headers)) = for_cache {
            self.add_to_cache(&scan, hasher, &headers);
        }
        Ok(Ok(scan))
    }

    /// Only hashes `input` as it is stored, and gives its digest and size.
    pub fn hash(self, input: &mut dyn Read) -> Result<io::Result<(Digest, u64)>> {
        let mut source = Source::new(input, self.run);
        source.metered = self.metered;
        source.hasher = Some(Hasher::default());
        let digest = source.finish();
        self.run.proceed()?;
        Ok(digest.and_then(|digest| Ok((digest.ok_or(io::ErrorKind::UnexpectedEof)?, source.size))))
    }

    fn add_to_cache(self, scan: &Scan, hasher: FileHasher, headers: &Headers) {
        let (Some(cache), Some(diff_id), Ok(listing)) =
            (self.run.cache(), scan.diff_id, &scan.listing)
        else {
            return;
        };
        let layer = CachedLayer {
            listing: listing.clone(),
            hashes: hasher.finish(),
            unpacked_size: scan.unpacked_size,
        };
        layer.store(cache, diff_id);
        CachedBlob { compression: scan.compression, diff_id }.store(cache, scan.digest);
        headers.store(cache, diff_id);
    }

    fn consume(
        self,
        mut chunks: Chunks<'_>,
        compressed: bool,
        bodies: Option<&mut dyn Bodies>,
    ) -> Unpacked {
        // A pass with requests repeats one that has filled the cache.
        let fills_cache = self.run.cache().is_some() && self.requests.is_none();
        let mut hasher = fills_cache.then(FileHasher::default);
        let mut splitter = Splitter::new(&mut chunks, fills_cache);
        let reader = tar::Reader::new(&mut splitter, limit::unpacked_size(self.size));
        let mut watchers: Vec<&mut dyn Bodies> = Vec::new();
        if let Some(bodies) = bodies {
            watchers.push(bodies);
        }
        if let Some(hasher) = &mut hasher {
            watchers.push(hasher);
        }
        let listing = self.list(reader, watchers);
        if listing.is_err() {
            splitter.give_up();
        }
        let complete = if !compressed {
            // What is stored is no bomb, and its digest is needed whatever it holds.
            tar::discard(&mut splitter, u64::MAX).map(drop).map_err(Fault::from)
        } else if let Err(Fault::Limit(limit)) = &listing {
            Err(Fault::Limit(*limit))
        } else {
            tar::drain(&mut splitter).map_err(Fault::from)
        };
        let for_cache = hasher.zip(splitter.finish());
        let diff_id = (complete.is_ok() && !chunks.broken).then(|| chunks.hasher.finish());
        let listing = match (listing, complete) {
            (Ok(listing), Ok(())) => Ok(Arc::new(listing.with_diff_id(diff_id))),
            (Err(fault), _) | (_, Err(fault)) => Err(fault),
        };
        Unpacked { diff_id, size: chunks.size, listing, for_cache }
    }

    fn list(
        self,
        mut reader: tar::Reader<&mut Splitter<impl BufRead>>,
        mut watchers: Vec<&mut dyn Bodies>,
    ) -> Result<Listing, Fault> {
        let (mut builder, mut keeper) = (Builder::default(), self.keeps.then(Keeper::default));
        loop {
            self.run.charge(builder.take_growth() * limit::KEPT_BYTE)?;
            let Some(header) = reader.next_header()? else { break };
            let path = path::rooted(&header.path);
            // containerd ignores an entry for the root.
            if path.is_empty() {
                continue;
            }
            let index = builder.add_header(&path, &header)?;
            if header.kind != tar::EntryType::Regular {
                continue;
            }
            if header.sparse {
                self.run.charge(header.size)?;
            }
            if builder.is_file(index) {
                let ranges = reader.stored_ranges();
                reader.input().leave_out(index, ranges);
            }
            let asked = self.requests.and_then(|requests| requests.of(index));
            if let Some(keeper) = &mut keeper {
                keeper.begin(&path, header.mode, header.size, asked);
            }
            watchers.iter_mut().for_each(|watcher| watcher.begin(index, &path, &header));
            while let chunk @ [_, ..] = reader.fill_buf()? {
                if let Some(keeper) = &mut keeper {
                    keeper.feed(chunk);
                }
                watchers.iter_mut().for_each(|watcher| watcher.chunk(chunk));
                let size = chunk.len();
                reader.consume(size);
            }
            watchers.iter_mut().for_each(|watcher| watcher.end());
            if let Some(keeper) = &mut keeper {
                builder.keep(keeper.end(), asked.is_some());
            }
        }
        Ok(builder.finish())
    }
}
