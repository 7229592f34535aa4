//! Writes the good bytes to staging folders, and proves them, before anything is replaced.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{self, BufReader, Read, Write},
    os::{fd::AsFd, unix::fs::FileExt},
    time::{Duration, UNIX_EPOCH},
};

use super::{
    plan::{BlobJob, BlobSource, SnapshotJob},
    staging::Staging,
    write,
};
use crate::{
    Error, Result, Run,
    digest::Hasher,
    error,
    layer::{Bodies, Compression, Source, codec, tar::Header},
    node::{
        blobs::{BlobCopy, Blobs},
        containerd::Containerd,
        settings::Settings,
        snapshot::difference::Remedy,
    },
    rootfs::tree::EntryId,
    source::Received,
};

/// The name under which the bytes of `entry` are staged for the snapshot `id`.
pub(super) fn body_name(id: u64, entry: EntryId) -> Vec<u8> {
    format!("{id}-{}-{}", entry.layer, entry.index).into()
}

/// By entry, the staging folders and names that its bytes go to.
type Wanted<'a> = HashMap<u32, Vec<(&'a Staging, Vec<u8>)>>;

struct Extractor<'a> {
    wanted: &'a Wanted<'a>,
    /// The first copy of the current entry. The others are made from it.
    current: Option<(File, u32, u64)>,
    header: (u64, u64),
    failure: Option<Error>,
}

impl Extractor<'_> {
    fn fail(&mut self, staging: &Staging, error: io::Error) {
        self.current = None;
        self.failure.get_or_insert(error::writing(&staging.path)(error));
    }

    fn finish(&self, first: &File, entry: u32) -> io::Result<()> {
        let (size, mtime) = self.header;
        first.set_len(size)?;
        // Python, for one, compares a source file's time with that in its cache.
        let mtime = UNIX_EPOCH.checked_add(Duration::from_secs(mtime)).unwrap_or(UNIX_EPOCH);
        for (staging, name) in self.wanted[&entry].iter().skip(1) {
            let (mut from, mut copy) = (first, write::create_file(&staging.folder, name)?);
            io::Seek::rewind(&mut from)?;
            io::copy(&mut from, &mut copy)?;
            copy.set_modified(mtime)?;
        }
        first.set_modified(mtime)
    }
}

impl Bodies for Extractor<'_> {
    fn begin(&mut self, index: u32, _: &[u8], header: &Header) {
        let Some((staging, name)) = self
            .wanted
            .get(&index)
            .and_then(|copies| copies.first())
            .filter(|_| self.failure.is_none())
        else {
            return;
        };
        self.header = (header.size, header.mtime);
        match write::create_file(&staging.folder, name) {
            Ok(file) => self.current = Some((file, index, 0)),
            Err(error) => self.fail(staging, error),
        }
    }

    fn chunk(&mut self, bytes: &[u8]) {
        let Some((file, entry, offset)) = &mut self.current else { return };
        let (written, entry) = (file.write_all_at(bytes, *offset), *entry);
        *offset += bytes.len() as u64;
        written.unwrap_or_else(|error| self.fail(self.wanted[&entry][0].0, error));
    }

    fn end(&mut self) {
        if let Some((file, entry, _)) = self.current.take() {
            self.finish(&file, entry)
                .unwrap_or_else(|error| self.fail(self.wanted[&entry][0].0, error));
        }
    }
}

fn changed(settings: &Settings, copy: &BlobCopy) -> Error {
    let origin = match copy {
        BlobCopy::Node { digest, .. } => format!("the blob {digest}"),
        BlobCopy::Source { source, .. } => settings.against[*source].describe(),
    };
    Error::SourceChanged { origin }
}

/// Stages every file that `jobs` restore. Each layer is read once.
pub(super) fn bodies(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    jobs: &[(&SnapshotJob, &Staging)],
) -> Result<()> {
    let mut layers: BTreeMap<&BlobCopy, Wanted<'_>> = BTreeMap::new();
    for (job, staging) in jobs {
        let restored = job
            .changes
            .iter()
            .filter(|(_, remedy)| *remedy == Remedy::Restore)
            .filter_map(|(path, _)| job.body(path));
        for entry in restored.collect::<std::collections::BTreeSet<_>>() {
            let Some(copy) = &job.copies[usize::from(entry.layer)] else { continue };
            layers
                .entry(copy)
                .or_default()
                .entry(entry.index)
                .or_default()
                .push((staging, body_name(job.id, entry)));
        }
    }
    let (copies, wanted): (Vec<_>, Vec<_>) =
        layers.into_iter().map(|(copy, wanted)| (copy.clone(), wanted)).unzip();
    let blobs = Blobs { root: &containerd.root, sources: &settings.against, run };
    let results = blobs.read_each(&copies, |position, pass, bytes| {
        let wanted = &wanted[position];
        let mut extractor = Extractor { wanted, current: None, header: (0, 0), failure: None };
        let scan = pass.scan(bytes, Some(&mut extractor))?;
        if let Some(failure) = extractor.failure {
            return Err(failure);
        }
        let received = copies[position].accept(scan).map(drop);
        if !matches!(received, Received::Accepted(())) {
            for (staging, name) in wanted.values().flatten() {
                discard(staging, name)?;
            }
        }
        Ok(received)
    })?;
    match copies.iter().zip(results).find(|(_, result)| result.is_err()) {
        Some((copy, _)) => Err(changed(settings, copy)),
        None => Ok(()),
    }
}

/// Removes what was staged from wrong bytes, because a source may offer another copy.
fn discard(staging: &Staging, name: &[u8]) -> Result<()> {
    write::remove_tree(staging.folder.as_fd(), name).map_err(error::writing(&staging.path))
}

/// Stages each blob under its hex digest.
pub(super) fn blobs(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    jobs: &[BlobJob],
    staging: &Staging,
) -> Result<()> {
    let store = |job: &BlobJob, bytes: &mut dyn Read| {
        let mut source = Source::new(bytes, run);
        source.hasher = Some(Hasher::default());
        let written =
            write::create_file(&staging.folder, job.digest.hex().as_bytes()).and_then(|file| {
                let mut file = io::BufWriter::with_capacity(1 << 18, file);
                io::copy(&mut source, &mut file).and_then(|_| file.flush())
            });
        run.proceed()?;
        match (source.failure.is_some(), written) {
            (false, Err(error)) => Err(error::writing(&staging.path)(error)),
            _ => Ok(source.finish().is_ok_and(|digest| digest == Some(job.digest))),
        }
    };
    let blobs = Blobs { root: &containerd.root, sources: &settings.against, run };
    for job in jobs {
        let (copy, decompress) = match &job.source {
            BlobSource::Document(bytes) => {
                store(job, &mut &bytes[..])?;
                continue;
            }
            BlobSource::Copy(copy) => (copy, false),
            BlobSource::Decompress(copy) => (copy, true),
        };
        let results = blobs.read_each(std::slice::from_ref(copy), |_, _, bytes| {
            let mut head = Vec::new();
            let _ = bytes.take(8).read_to_end(&mut head);
            let compression =
                if decompress { Compression::sniff(&head) } else { Compression::None };
            let mut input = BufReader::new(head.chain(bytes));
            let is_proven = match compression {
                Compression::Gzip => store(job, &mut codec::gzip(input))?,
                Compression::Zstd => store(
                    job,
                    &mut codec::Zstd::new(input, &mut 0).map_err(crate::parallel::internal)?,
                )?,
                _ => store(job, &mut input)?,
            };
            if is_proven {
                return Ok(Received::Accepted(()));
            }
            discard(staging, job.digest.hex().as_bytes())?;
            Ok(Received::Wrong)
        })?;
        if !matches!(results[..], [Ok(())]) {
            return Err(changed(settings, copy));
        }
    }
    Ok(())
}
